"""Cutting segments into cues: at long pauses, and where the lines are full."""

from dataclasses import dataclass
from typing import NamedTuple

from runner.errors import UsageError
from runner.transcripts.segments import Segment, Word
from runner.transcripts.wrapping import one_line, wrap

LONG_PAUSE = 2.0  # seconds between two words; no cue stays up for longer


@dataclass(frozen=True)
class LineLimits:
    width: int  # columns; a Chinese, Japanese or Korean character takes two
    count: int = 2  # lines in a cue

    def __post_init__(self) -> None:
        if self.width < 2 or self.count < 1:
            raise UsageError("a subtitle needs a line width of 2 or more, and 1 line or more")


class Cue(NamedTuple):
    number: int  # from 1
    start: int  # milliseconds
    end: int
    text: str  # one or more lines, none empty


class Cues:
    """Makes one transcript's cues: in order, never overlapping, each ending after it starts."""

    def __init__(self, limits: LineLimits | None) -> None:
        self._limits = limits
        self._last = Cue(0, 0, 0, "")

    def of(self, segment: Segment) -> list[Cue]:
        spans = [span for phrase in _phrases(segment) for span in self._spans(phrase)]
        cues = []
        for index, (start, end, text) in enumerate(spans):
            # Words may have no length: leave a millisecond for each cue still to come.
            latest = round(segment.end * 1000) - (len(spans) - 1 - index)
            start_ms = max(min(round(start * 1000), latest - 1), self._last.end)
            end_ms = max(min(round(end * 1000), latest), start_ms + 1)
            self._last = Cue(self._last.number + 1, start_ms, end_ms, text)
            cues.append(self._last)
        return cues

    def _spans(self, words: list[Word]) -> list[tuple[float, float, str]]:
        text = one_line("".join(word.word for word in words))
        if not text:
            return []
        if self._limits is None:
            return [(words[0].start, words[-1].end, text)]
        # Each character but a space gets an equal share of its word's time.
        times: list[tuple[float, float]] = []
        for word in words:
            length = _length(one_line(word.word))
            share = (word.end - word.start) / max(length, 1)
            times += [(word.start + share * i, word.start + share * (i + 1)) for i in range(length)]
        lines, count = wrap(text, self._limits.width), self._limits.count
        spans, done = [], 0
        for first in range(0, len(lines), count):
            shown = "\n".join(lines[first : first + count])
            spans.append((times[done][0], times[done + _length(shown) - 1][1], shown))
            done += _length(shown)
        return spans


def _length(text: str) -> int:
    return len(text) - text.count(" ") - text.count("\n")


def _phrases(segment: Segment) -> list[list[Word]]:
    """Runs of words with no long pause. Without word times, the segment is one long word."""
    phrases: list[list[Word]] = []
    for word in segment.words or [Word(segment.text, segment.start, segment.end, 1.0)]:
        if not phrases or word.start - phrases[-1][-1].end > LONG_PAUSE:
            phrases.append([])
        phrases[-1].append(word)
    return phrases
