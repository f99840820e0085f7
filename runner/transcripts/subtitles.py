"""Segments into cues. Times are in ticks, the smallest step that the file format can write.

Cues come in order of their starts, and each ends after it starts. They overlap only where two
speakers talk at once.
"""

import math
from bisect import insort
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from runner.transcripts.cutting import Piece, cut, lay_out
from runner.transcripts.rules import LONG_PAUSE, SubtitleRules
from runner.transcripts.segments import Segment, Word
from runner.transcripts.wrapping import columns, one_line, unbreakable, wrap

_MOST_HELD = 400  # pieces of one passage that wait to be cut
_RECUT = 3  # of its last cues wait on, since what follows may change them
_LEAD = 0.25  # seconds by which a cue may come early for the sake of reading speed


class Cue(NamedTuple):
    start: int
    end: int
    text: str  # one or more lines, none empty
    speaker: str | None


class Cues:
    """A cue for each segment, or several where it pauses for long or overfills its lines.

    If `named`, the format has no place for the speaker but the text.
    """

    def __init__(self, rules: SubtitleRules, ticks_per_second: int, named: bool) -> None:
        self._rules, self._rate, self._named = rules, ticks_per_second, named
        self._held: list[Cue] = []  # in order
        self._ends: dict[str | None, int] = {}  # of each speaker's last cue
        self._speaker: str | None = None  # of the last words
        self._estimated = 0  # segments whose words had to be timed by their length

    def add(self, segment: Segment) -> list[Cue]:
        """The cues whose turn has come."""
        spans = [span for words in self._phrases(segment) for span in self._spans(words)]
        for index, (start, end, text) in enumerate(spans):
            # Words may have no length: leave a tick for each cue still to come.
            latest = self._ticks(segment.end) - (len(spans) - 1 - index)
            first = max(min(self._ticks(start), latest - 1), self._ends.get(segment.speaker, 0))
            last = self._ends[segment.speaker] = max(min(self._ticks(end), latest), first + 1)
            insort(self._held, Cue(first, last, text, segment.speaker), key=_start)
        # Another speaker may yet come in at any time after this segment's start.
        horizon = self._ticks(segment.start) if segment.speaker else math.inf
        ready = [cue for cue in self._held if cue.start <= horizon]
        del self._held[: len(ready)]
        return ready

    def end(self, duration: float | None) -> list[Cue]:
        """The rest, once the recording is known to last `duration` seconds."""
        return self._held

    def shortfalls(self) -> list[str]:
        if not self._estimated:
            return []
        return [
            f"cuts are timed by the length of the text in {self._estimated} segments "
            "that have no word times, or whose text was edited"
        ]

    def _ticks(self, seconds: float) -> int:
        return round(seconds * self._rate)

    def _phrases(self, segment: Segment) -> list[list[Word]]:
        """Runs of words with no long pause. Without word times, the segment is one long word."""
        words: Sequence[Word] = segment.words or ()
        if _letters("".join(word.word for word in words)) != _letters(segment.text):
            words = [Word(segment.text, segment.start, segment.end, 1.0)]
            self._estimated += bool(self._rules)
        phrases: list[list[Word]] = []
        for word in words:
            if not phrases or word.start - phrases[-1][-1].end > LONG_PAUSE:
                phrases.append([])
            phrases[-1].append(word)
        phrases = [each for each in phrases if any(_letters(word.word) for word in each)]
        for phrase in phrases:
            # Under rules there is little room, so a speaker is named only on taking over.
            if self._named and segment.speaker and not (self._rules and self._is_on(segment)):
                phrase.insert(0, Word(_label(segment), phrase[0].start, phrase[0].start, 1.0))
            self._speaker = segment.speaker
        return phrases

    def _is_on(self, segment: Segment) -> bool:
        return segment.speaker == self._speaker

    def _spans(self, words: list[Word]) -> list[tuple[float, float, str]]:
        text, width = one_line("".join(word.word for word in words)), self._rules.max_line_width
        if width is None:
            return [(words[0].start, words[-1].end, text)]
        lines, count = wrap(text, width), self._rules.line_count
        shown = ["\n".join(lines[first : first + count]) for first in range(0, len(lines), count)]
        return [(piece.start, piece.end, piece.text) for piece in _timed(shown, words)]


class TimedCues(Cues):
    """Cues under timing rules, which are cut without regard to segments.

    A passage, which is one speaker's words up to a long pause, is cut as a whole. Then each cue is
    lengthened into the free time around it, so it waits until the next is known.
    """

    def __init__(self, rules: SubtitleRules, ticks_per_second: int, named: bool) -> None:
        super().__init__(rules, ticks_per_second, named)
        self._least = self._at_least(rules.min_duration or 0) or 1
        self._most = math.floor(round((rules.max_duration or 1e9) * ticks_per_second, 6))
        self._gap = self._at_least(rules.min_gap or 0)
        self._passage: list[Piece] = []
        self._passage_speaker: str | None = None
        self._spoken_until = 0.0  # seconds
        self._free = 0  # the tick from which the screen is free
        self._last_start = 0
        self._given = 0
        self._missed: Counter[str] = Counter()

    def add(self, segment: Segment) -> list[Cue]:
        for words in self._phrases(segment):
            pieces = list(self._pieces(words, segment))
            if self._passage:
                pause = pieces[0].start - self._passage[-1].end
                if segment.speaker != self._passage_speaker:
                    # Someone who talks over the passage does not cut it short.
                    self._cut(pieces[0].start if pause > -1e-6 else math.inf)
                elif pause > LONG_PAUSE:
                    self._cut(pieces[0].start)
                elif len(self._passage) > _MOST_HELD:
                    self._cut(pieces[0].start, _RECUT)
            if self._passage and segment.text[:1].isspace():
                last = self._passage[-1]
                self._passage[-1] = last._replace(text=last.text.rstrip(" ") + " ")
            self._passage += pieces
            self._passage_speaker = segment.speaker
        waiting = min([segment.start, *(piece.start for piece in self._passage[:1])])
        return self._release(self._ticks(waiting), math.inf)

    def end(self, duration: float | None) -> list[Cue]:
        self._cut(math.inf)
        return self._release(math.inf, math.inf if duration is None else duration * self._rate)

    def shortfalls(self) -> list[str]:
        counts = ", ".join(f"{count} {rule}" for rule, count in sorted(self._missed.items()))
        missed = [f"of {self._given} cues, the speech leaves {counts}"] if counts else []
        return missed + super().shortfalls()

    def _at_least(self, seconds: float) -> int:
        return math.ceil(round(seconds * self._rate, 6))

    def _pieces(self, words: list[Word], segment: Segment) -> Iterator[Piece]:
        width, parts = self._rules.max_line_width, []
        for part in unbreakable(one_line("".join(word.word for word in words))):
            if width and columns(bare := part.rstrip(" ")) > width:
                *heads, tail = wrap(bare, width)
                parts += [*heads, tail + part[len(bare) :]]
            else:
                parts.append(part)
        for piece in _timed(parts, words):
            yield piece._replace(is_label=bool(segment.speaker) and piece.text == _label(segment))

    def _cut(self, next_start: float, waiting: int = 0) -> None:
        cues, speaker = cut(self._passage, next_start, self._rules), self._passage_speaker
        done = max(len(cues) - waiting, 0)
        self._passage = [piece for cue in cues[done:] for piece in cue]
        for pieces in cues[:done]:
            first = max(self._ticks(pieces[0].start), self._ends.get(speaker, 0))
            if pieces[0].start >= self._spoken_until:  # it is not talking over anyone
                first = max([first, *self._ends.values()])
            last = self._ends[speaker] = max(self._ticks(pieces[-1].end), first + 1)
            self._spoken_until = max(self._spoken_until, pieces[-1].end - 1e-6)
            insort(self._held, Cue(first, last, lay_out(pieces, self._rules), speaker), key=_start)

    def _release(self, horizon: float, duration: float) -> list[Cue]:
        """The cues whose successors are known. No new one can start before `horizon`."""
        ready = []
        for index, cue in enumerate(self._held):
            after = range(index + 1, len(self._held))
            starts = (self._held[at].start for at in after)
            following = next((start for start in starts if start >= cue.end), math.inf)
            if following > horizon:
                break
            ready.append(self._fitted(cue, following, duration))
        del self._held[: len(ready)]
        return ready

    def _fitted(self, cue: Cue, following: float, duration: float) -> Cue:
        """Lengthened: at its end as far as there is room, and then at its start."""
        speed = self._rules.max_cps or math.inf
        reading = self._at_least(len(cue.text) / speed)
        wanted = min(max(self._least, reading), self._most)
        latest = min(following - self._gap, max(duration, cue.end, cue.start + self._least))
        end = int(min(max(cue.end, cue.start + wanted), cue.start + self._most, latest))
        early = min(max(end - wanted, cue.start - self._ticks(_LEAD)), end - self._least)
        start = min(cue.start, max(early, end - self._most, self._free, self._last_start))
        end = max(end, start + 1)
        self._free, self._last_start = max(self._free, end + self._gap), start
        self._given += 1
        missed = {
            f"under {self._least / self._rate:.2g} s": end - start < self._least,
            f"over {speed:g} characters a second": end - start < reading,
            "too near the next": following - end < self._gap,
        }
        self._missed.update(rule for rule, found in missed.items() if found)
        return cue._replace(start=start, end=end)


def _start(cue: Cue) -> int:
    return cue.start


def _label(segment: Segment) -> str:
    return f"{one_line(segment.speaker or '')}: "


def _letters(text: str) -> str:
    return one_line(text).replace(" ", "")


def _timed(parts: Sequence[str], words: Sequence[Word]) -> Iterator[Piece]:
    """The words' text, cut otherwise. Each character but a space has an equal share of its word."""
    times: list[tuple[float, float]] = []
    for word in words:
        length = len(_letters(word.word))
        share = (word.end - word.start) / max(length, 1)
        times += pairwise(word.start + share * at for at in range(length + 1))
    done = 0
    for part in parts:
        first, done = done, done + len(_letters(part))
        yield Piece(part, times[first][0], times[done - 1][1])
