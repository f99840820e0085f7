"""A window of speech without its long silences, and the way back to the recording's clock."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from runner.audio import SAMPLE_RATE
from runner.speech.buffer import Floats
from runner.speech.drafts import Draft, DraftWord
from runner.speech.gain import with_gain
from runner.speech.mel import log_mel
from runner.speech.silero import CHUNK
from runner.speech.vad import Chunk

CHUNK_SECONDS = CHUNK / SAMPLE_RATE
SLACK = 0.4  # seconds by which a segment may start before, or end after, the speech detected


class Stretch(NamedTuple):
    """A part of a window with no long silence inside. Seconds, on the window's clock."""

    start: float  # of its speech, with the slack
    end: float
    shift: float  # to the recording's clock

    def overlap(self, timed: Draft | DraftWord) -> float:
        """Negative for something outside it: the nearer, the higher."""
        return min(timed.end, self.end) - max(timed.start, self.start)

    def on_recording(self, seconds: float) -> float:
        """A time on the window's clock, held inside this stretch, on the recording's."""
        return min(max(seconds, self.start), self.end) + self.shift


class Window:
    """Chunks in order, some of which are speech. It never changes."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.chunks = chunks
        self.start = chunks[0].start  # samples, on the recording's clock
        self.end = chunks[-1].start + len(chunks[-1].samples)
        self.duration = (len(chunks) - 1) * CHUNK_SECONDS + len(chunks[-1].samples) / SAMPLE_RATE
        self._speech = [at for at, chunk in enumerate(chunks) if chunk.speech]
        self._stretches = []
        spans = []
        for shift, run in groupby(range(len(chunks)), lambda at: chunks[at].start - at * CHUNK):
            members = list(run)
            spans.append((chunks[members[0]].start, chunks[members[-1]].start + CHUNK))
            if speech := [at for at in members if chunks[at].speech]:
                start = max(speech[0] * CHUNK_SECONDS - SLACK, members[0] * CHUNK_SECONDS)
                end = min((speech[-1] + 1) * CHUNK_SECONDS + SLACK, self.duration)
                self._stretches.append(Stretch(start, end, shift / SAMPLE_RATE))
        self.spans = tuple(spans)  # its unbroken runs of samples

    def mel(self, bins: int) -> Floats:
        return log_mel(with_gain(self.chunks), bins)

    def speech_until(self, least: float) -> float:
        """The latest time that is followed by `least` seconds of speech, or else 0."""
        count = math.ceil(least / CHUNK_SECONDS)
        return self._speech[-count] * CHUNK_SECONDS if count <= len(self._speech) else 0

    def after(self, seconds: float, least: float) -> "Window | None":
        """What follows the first `seconds`, if it holds `least` seconds of speech."""
        if seconds >= self.speech_until(least):
            return None
        first = max(int(seconds / CHUNK_SECONDS), 1)
        speech = next(at for at in self._speech if at >= first)
        return Window(self.chunks[max(first, speech - int(SLACK / CHUNK_SECONDS)) :])

    def straddles(self, draft: Draft) -> bool:
        """Whether it has speech on both sides of a long silence, and so needs words to `place`."""
        return sum(stretch.overlap(draft) > 0 for stretch in self._stretches) > 1

    def place(self, draft: Draft) -> Iterator[tuple[Draft, Stretch]]:
        """The draft, split where it would span a long silence, and the stretch of each part."""
        homes = [self._home(word) for word in draft.words] or [self._home(draft)]
        edges = [at for at in range(1, len(homes)) if homes[at] != homes[at - 1]]
        for first, stop in pairwise([0, *edges]):
            part, draft = draft.split(stop - first)
            yield part, homes[first]
        yield draft, homes[-1]

    def _home(self, timed: Draft | DraftWord) -> Stretch:
        return max(self._stretches, key=lambda stretch: stretch.overlap(timed))
