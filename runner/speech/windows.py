"""A window of speech without its long silences, and the way back to the recording's clock."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from runner.audio import SAMPLE_RATE
from runner.speech import thresholds
from runner.speech.buffer import Floats
from runner.speech.gain import with_gain
from runner.speech.mel import log_mel
from runner.speech.silero import CHUNK, CHUNK_SECONDS
from runner.speech.vad import Chunks

SLACK = 0.4  # seconds by which a segment may start before, or end after, the speech detected
PART_MARGIN = 0.5  # seconds of silence kept at each end of a part of a window


class Span(NamedTuple):
    """Seconds, on a window's clock."""

    start: float
    end: float

    @property
    def length(self) -> float:
        return self.end - self.start

    def overlap(self, start: float, end: float) -> float:
        """Negative for something outside it: the nearer, the higher."""
        return min(end, self.end) - max(start, self.start)


class Stretch(NamedTuple):
    """A part of a window with no long silence inside."""

    span: Span  # of its speech, with the slack
    shift: float  # seconds, to the recording's clock

    def on_recording(self, seconds: float) -> float:
        """A time on the window's clock, held inside this stretch, on the recording's."""
        return min(max(seconds, self.span.start), self.span.end) + self.shift


class Window:
    """Chunks in order, some of which are speech or other sound. It never changes."""

    def __init__(self, chunks: Chunks) -> None:
        self.chunks, last = chunks, len(chunks) - 1
        self.start = int(chunks.starts[0])  # samples, on the recording's clock
        self.end = chunks.end_of(last)
        self.duration = last * CHUNK_SECONDS + (len(chunks.samples) - last * CHUNK) / SAMPLE_RATE
        self._mel: Floats | None = None
        self.stretches: list[Stretch] = []
        jumps = np.flatnonzero(np.diff(chunks.starts) != CHUNK) + 1
        spans = []
        for first, stop in pairwise([0, *jumps.tolist(), len(chunks)]):
            begins = int(chunks.starts[first])
            spans.append((begins, begins + (stop - first) * CHUNK))
            if wanted := (first + np.flatnonzero(chunks.wanted[first:stop])).tolist():
                lead = SLACK if chunks.speech[wanted[0]] else thresholds.LEAST_SOUND_S
                start = max(wanted[0] * CHUNK_SECONDS - lead, first * CHUNK_SECONDS)
                end = min((wanted[-1] + 1) * CHUNK_SECONDS + SLACK, self.duration)
                shift = (begins - first * CHUNK) / SAMPLE_RATE
                self.stretches.append(Stretch(Span(start, end), shift))
        self.spans = tuple(spans)  # its unbroken runs of samples

    def mel(self, bins: int) -> Floats:
        if self._mel is None:
            self._mel = log_mel(with_gain(self.chunks), bins)
        return self._mel

    def speech_in(self, start: float = 0, end: float = math.inf) -> float:
        """Seconds that the detector takes for speech."""
        return float(self.chunks.speech[self._indices(start, end)].sum()) * CHUNK_SECONDS

    def sound_in(self, start: float = 0, end: float = math.inf) -> float:
        """Seconds of speech or other sound."""
        return float(self.chunks.wanted[self._indices(start, end)].sum()) * CHUNK_SECONDS

    def likely_speech_in(self, start: float, end: float) -> float:
        """Seconds of sound, each weighted by its probability of being speech."""
        own = self._indices(start, end)
        return (
            float((self.chunks.probabilities[own] * self.chunks.wanted[own]).sum()) * CHUNK_SECONDS
        )

    def speech_until(self, least: float) -> float:
        """The latest time that is followed by `least` seconds of speech, or else 0."""
        speech, count = np.flatnonzero(self.chunks.speech), math.ceil(least / CHUNK_SECONDS)
        return int(speech[-count]) * CHUNK_SECONDS if count <= len(speech) else 0

    @cached_property
    def phrases(self) -> list[Span]:
        """Its sound, split at pauses; and where there are none, at the detector's lowest points."""
        wanted = np.flatnonzero(self.chunks.wanted)
        pauses = np.diff(wanted) * CHUNK_SECONDS > thresholds.LEAST_PAUSE_S
        runs = [run for run in np.split(wanted, np.flatnonzero(pauses) + 1) if len(run)]
        edges = [self._edges(int(run[0]), int(run[-1]) + 1) for run in runs]
        pairs = (pair for each in edges for pair in pairwise(each))
        return [Span(a * CHUNK_SECONDS, min(b * CHUNK_SECONDS, self.duration)) for a, b in pairs]

    def part(self, start: float, end: float) -> "Window | None":
        """The sound between two times as a window of its own, if there is any."""
        own, margin = self._indices(start, end), round(PART_MARGIN / CHUNK_SECONDS)
        wanted = own.start + np.flatnonzero(self.chunks.wanted[own])
        if not len(wanted):
            return None
        # Other sound is flagged only once it has gone on for a while.
        lead = (
            margin
            if self.chunks.speech[wanted[0]]
            else round(thresholds.LEAST_SOUND_S / CHUNK_SECONDS)
        )
        first, stop = max(wanted[0] - lead, own.start), min(wanted[-1] + 1 + margin, own.stop)
        return Window(self.chunks[first:stop])

    def from_sample(self, position: int) -> "Window | None":
        """What is left of it from there on. An earlier release may have cut it elsewhere."""
        if position <= self.start:
            return self
        return self.part(self.time_of(position), math.inf)

    def time_of(self, position: int) -> float:
        """Seconds on its own clock, of a sample on the recording's."""
        return int((self.chunks.starts < position).sum()) * CHUNK_SECONDS

    def split(self, groups: Sequence[Span]) -> list["Window"]:
        """A window for each of these spans of its phrases, parted in the middle of the pauses."""
        cuts = [(before.end + after.start) / 2 for before, after in pairwise(groups)]
        parts = (self.part(*edges) for edges in pairwise([0, *cuts, math.inf]))
        return [part for part in parts if part]

    def _indices(self, start: float, end: float) -> slice:
        first, stop = (
            round(min(max(t / CHUNK_SECONDS, 0), len(self.chunks))) for t in (start, end)
        )
        return slice(first, stop)

    def _edges(self, first: int, stop: int) -> list[int]:
        if (stop - first) * CHUNK_SECONDS <= thresholds.LONGEST_PHRASE_S:
            return [first, stop]
        third = (stop - first) // 3
        smooth = np.convolve(self.chunks.probabilities[first:stop], np.ones(5), "same")
        cut = first + third + int(smooth[third:-third].argmin())
        return [*self._edges(first, cut)[:-1], *self._edges(cut, stop)]
