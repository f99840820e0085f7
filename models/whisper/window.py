"""A window of speech with its long silences taken out, and the way back to the original clock."""

import math
from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from runner.models.whisper.cues import Cue, Span
from runner.models.whisper.levels import levelled
from runner.models.whisper.mel import encoder_input, read_frames
from runner.models.whisper.silero import CHUNK
from runner.models.whisper.tape import SAMPLE_RATE, Floats, Tape
from runner.models.whisper.voice import Chunk

CHUNK_SECONDS = CHUNK / SAMPLE_RATE
SLACK = 0.4  # seconds by which a cue may start before, or end after, the speech detected


class Stretch(NamedTuple):
    """A part of a window with no long silence inside. Seconds, on the window's clock."""

    start: float  # of its speech, with the slack
    end: float
    shift: float  # to the recording's clock

    def overlap(self, timed: Cue | Span) -> float:
        """Negative for something outside it: the nearer, the higher."""
        return min(timed.end, self.end) - max(timed.start, self.start)


class Window:
    """Chunks in order, some of which are speech."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self.chunks = chunks
        self.start = chunks[0].start  # samples, on the recording's clock
        self.end = chunks[-1].start + len(chunks[-1].samples)
        self.duration = (len(chunks) - 1) * CHUNK_SECONDS + len(chunks[-1].samples) / SAMPLE_RATE
        self._speech = [at for at, chunk in enumerate(chunks) if chunk.speech]
        self._stretches = []
        for shift, run in groupby(range(len(chunks)), lambda at: chunks[at].start - at * CHUNK):
            members = list(run)
            if speech := [at for at in members if chunks[at].speech]:
                start = max(speech[0] * CHUNK_SECONDS - SLACK, members[0] * CHUNK_SECONDS)
                end = min((speech[-1] + 1) * CHUNK_SECONDS + SLACK, self.duration)
                self._stretches.append(Stretch(start, end, shift / SAMPLE_RATE))

    def mel(self, bins: int) -> Floats:
        return encoder_input(*read_frames(Tape([levelled(self.chunks)]), 0, bins))

    def speech_until(self, least: float) -> float:
        """The latest time that is followed by `least` seconds of speech, or else 0."""
        count = math.ceil(least / CHUNK_SECONDS)
        return self._speech[-count] * CHUNK_SECONDS if count <= len(self._speech) else 0

    def after(self, heard: float, least: float) -> "Window | None":
        """What follows the first `heard` seconds, if it holds `least` seconds of speech."""
        if heard >= self.speech_until(least):
            return None
        first = max(int(heard / CHUNK_SECONDS), 1)
        speech = next(at for at in self._speech if at >= first)
        return Window(self.chunks[max(first, speech - int(SLACK / CHUNK_SECONDS)) :])

    def straddles(self, cue: Cue) -> bool:
        """Whether it has speech on both sides of a long silence, and so needs words to `place`."""
        return sum(stretch.overlap(cue) > 0 for stretch in self._stretches) > 1

    def place(self, cue: Cue) -> list[Cue]:
        """Move a cue to the recording's clock, split where it would span a long silence."""
        homes = [self._home(word) for word in cue.words] or [self._home(cue)]
        edges = [at for at in range(1, len(homes)) if homes[at] != homes[at - 1]]
        parts = []
        for first, stop in pairwise([0, *edges, len(homes)]):
            parts.append(cue.split_off(stop - first) if stop < len(homes) else cue)
            parts[-1].move(homes[first].shift, homes[first].start, homes[first].end)
        return parts

    def _home(self, timed: Cue | Span) -> Stretch:
        return max(self._stretches, key=lambda stretch: stretch.overlap(timed))
