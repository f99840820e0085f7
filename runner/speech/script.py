"""Forced alignment: a script's words take the times of those that the model heard in their place.

Speech that the script lacks is passed over. Script that was not heard gets no time, and is listed.
"""

import re
import unicodedata
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from runner.audio import Source
from runner.errors import InputError, RunnerWarning, UsageError
from runner.models.whisper.languages import LANGUAGES
from runner.speech.matching import Ints, Letters, match
from runner.speech.options import SpeechOptions
from runner.speech.pauses import Pause, clear_of_pauses, find_pauses
from runner.transcripts.rules import LONG_PAUSE
from runner.transcripts.segments import Segment, Word
from runner.transcripts.transcript import Transcript
from runner.transcripts.wrapping import ends_clause, ends_sentence, one_line, unbreakable

MAX_CHARACTERS = 4_000_000  # some 80 hours of speech
LONGEST_SEGMENT = 20.0  # seconds; a longer sentence is cut at its pauses

# What a gap costs in `matching`, for each of its ends.
_AT_BOUNDARY, _AT_CLAUSE, _AT_WORD, _IN_WORD = 2, 4, 6, 12
_PAUSE = 0.3  # seconds between heard words that make a boundary

_MOST_MISHEARD = 20  # letters in a row that may still have been said, if there is time for them
_MOST_SWALLOWED = 5  # likewise, if there is none
_MOST_SPELT = 60  # likewise, beside figures
_FASTEST = 0.03  # seconds that a letter takes
_SLOWEST = 0.15
_LEAST_FOUND = 0.4  # of the shorter text; below this, the script is likely not this recording's
_BY_CHANCE = 0.05  # below this, it surely is not
_NAMED_PASSAGES = 5  # in the warning
_MARKED_UP = re.compile(
    r'(?P<RTF>\{\\rtf)|(?P<JSON>\{\s*")|(?P<WebVTT>WEBVTT)|(?P<SRT>\d+\s+[\d:,]+ -->)'
)


class ScriptWord(NamedTuple):
    text: str  # with the space before it, if any
    letters: str  # as they are compared; never empty
    line: int  # from 1
    closes: bool  # its line or its sentence


class _Place(NamedTuple):
    start: float
    end: float
    agreement: float  # the share of its letters that were heard
    near: int  # the heard word that it takes its speaker from


def read_script(text: str) -> list[ScriptWord]:
    """Marks that stand alone, such as a dash, join a word beside them."""
    if not isinstance(text, str):
        raise UsageError(f"the script must be the text itself, not {type(text).__name__}")
    if found := _MARKED_UP.match(text[:1000].lstrip("\ufeff \r\n")):
        raise InputError(f"the script is {found.lastgroup}; give its words alone, as plain text")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"the script is over the limit of {MAX_CHARACTERS:,} characters; split it")
    words: list[ScriptWord] = []
    waiting = ""
    for number, line in enumerate(text.removeprefix("\ufeff").split("\n"), 1):
        first, space = len(words), " "
        for part in unbreakable(one_line(line)):
            waiting += space + part.rstrip(" ")
            space = " " * part.endswith(" ")
            if letters := _letters(part):
                words.append(ScriptWord(waiting, letters, number, ends_sentence(part)))
                waiting = ""
        if len(words) > first:
            words[-1] = words[-1]._replace(text=words[-1].text + waiting, closes=True)
            waiting = ""
    if not words:
        raise InputError("the script has no words")
    return [*words[:-1], words[-1]._replace(text=words[-1].text + waiting)]


def _letters(text: str) -> str:
    """Without case, accents or punctuation."""
    plain = unicodedata.normalize("NFKD", text).casefold()
    return "".join(char for char in plain if char.isalnum())


def align_script(
    script: Sequence[ScriptWord], transcript: Transcript, source: Source, options: SpeechOptions
) -> Transcript:
    """`transcript` is the model's, of `source`."""
    return time_script(script, transcript, find_pauses(source, options), options.start_s)


def time_script(
    script: Sequence[ScriptWord],
    transcript: Transcript,
    pauses: Sequence[Pause] = (),
    begins: float = 0.0,
) -> Transcript:
    """`transcript` has word times from `begins` on. The result's summary lists the `unspoken`."""
    heard = _Transcribed(transcript, pauses, begins)
    if not heard.words:
        raise InputError("no speech was heard, so the script cannot be aligned")
    places = _places(script, heard)
    timed = [(word, place) for word, place in zip(script, places, strict=True) if place]
    segments = [heard.segment(run, at) for at, run in enumerate(_segments(script, places, heard))]
    unspoken = list(_unspoken(script, places))
    found = sum(len(word.letters) * place.agreement for word, place in timed)
    shorter = min(len(heard.letters.text), sum(len(word.letters) for word in script))
    if found < _LEAST_FOUND * shorter:
        language = LANGUAGES.get(transcript.summary.get("language") or "", "an unknown language")
        problem = (
            f"{len(timed)} of the script's {len(script)} words were heard, "
            f"in speech taken as {language.title()}; "
            "is the script in another language, or for another recording?"
        )
        if found < _BY_CHANCE * shorter:
            raise InputError(problem)
        warnings.warn(problem, RunnerWarning, stacklevel=1)
    elif unspoken:
        named = [f'line {each["line"]} ("{_opening(each["text"])}")' for each in unspoken]
        more = len(named) - _NAMED_PASSAGES
        warnings.warn(
            f"{len(script) - len(timed)} words of the script were not heard, and are left out: "
            + ", ".join(named[:_NAMED_PASSAGES])
            + f" and {more} more" * (more > 0),
            RunnerWarning,
            stacklevel=1,
        )
    return Transcript(segments, transcript.summary | {"unspoken": unspoken})


def _opening(text: str) -> str:
    return text if len(text) <= 30 else text[:30] + "..."


def _edges(lengths: Sequence[int], costs: Sequence[int]) -> Ints:
    """`costs` are of the edges between words."""
    edges = np.full(sum(lengths) + 1, _IN_WORD, np.int32)
    edges[np.cumsum(lengths, dtype=int)[:-1]] = costs
    edges[[0, -1]] = 0
    return edges


def _edge_cost(text: str, boundary: bool) -> int:
    return _AT_BOUNDARY if boundary else _AT_CLAUSE if ends_clause(text) else _AT_WORD


class _Transcribed:
    """The model's words, as letters that each have a time."""

    def __init__(self, transcript: Transcript, pauses: Sequence[Pause], begins: float) -> None:
        self.begins = begins
        listed = [(w, each) for each in transcript.segments for w in each.words or ()]
        listed = [(word, each) for word, each in listed if _letters(word.word)]
        self.words = clear_of_pauses([word for word, _ in listed], pauses)
        self._sources = [segment for _, segment in listed]
        self.duration = transcript.summary.get("duration") or max([0, *(w.end for w in self.words)])
        spelt = [_letters(word.word) for word in self.words]
        self._firsts = [0, *accumulate(map(len, spelt))]
        costs = [
            _edge_cost(a.word, ends_sentence(a.word) or b.start - a.end >= _PAUSE)
            for a, b in pairwise(self.words)
        ]
        self.letters = Letters("".join(spelt), _edges(list(map(len, spelt)), costs))

    def agreement(self, letters: str, partners: Ints) -> float:
        pairs = zip(letters, partners.tolist(), strict=True)
        return sum(at >= 0 and self.letters.text[at] == own for own, at in pairs) / len(letters)

    def word_at(self, letter: int) -> int:
        return bisect_right(self._firsts, letter) - 1

    def start_of(self, letter: int) -> float:
        return self._time(letter, 0) if letter < self._firsts[-1] else self.duration

    def end_of(self, letter: int) -> float:
        return self._time(letter, 1) if letter >= 0 else self.begins

    def whole_words(self, first: int, stop: int, low: int, high: int) -> tuple[int, int]:
        """Letters `first` to `stop`, widened to their words' edges if those are `low` to `high`."""
        before = self._firsts[self.word_at(first)]
        after = self._firsts[bisect_left(self._firsts, stop)]
        return before if before >= low else first, after if after <= high else stop

    def segment(self, run: Sequence[tuple[ScriptWord, _Place]], number: int) -> Segment:
        """With the scores of the window that its first word was heard in."""
        source = self._sources[run[0][1].near]
        words = tuple(Word(w.text, p.start, p.end, p.agreement, source.speaker) for w, p in run)
        text, start, end = "".join(word.word for word in words), words[0].start, words[-1].end
        return replace(source, id=number, start=start, end=end, text=text, tokens=(), words=words)

    def _time(self, letter: int, offset: int) -> float:
        at = self.word_at(letter)
        word, (first, stop) = self.words[at], self._firsts[at : at + 2]
        return word.start + (word.end - word.start) * (letter + offset - first) / (stop - first)


def _places(script: Sequence[ScriptWord], heard: _Transcribed) -> list[_Place | None]:
    """Each word's, in order and not overlapping; None for one that was not heard."""
    lengths = [len(word.letters) for word in script]
    costs = [_edge_cost(word.text, word.closes) for word in script[:-1]]
    letters = Letters("".join(word.letters for word in script), _edges(lengths, costs))
    pairs = np.split(match(letters, heard.letters), list(accumulate(lengths))[:-1])
    agreements = [heard.agreement(w.letters, own) for w, own in zip(script, pairs, strict=True)]
    # A word is placed by its own letters if most have a partner. The rest go by their neighbours.
    spans = {
        at: (int(own[own >= 0][0]), int(own.max()) + 1)
        for at, own in enumerate(pairs)
        if 2 * (own >= 0).sum() >= len(own)
    }
    places: list[_Place | None] = [None] * len(script)
    order, done = list(spans), 0
    for at, following in zip(order, [*order[1:], None], strict=False):
        high = len(heard.letters.text) if following is None else spans[following][0]
        first, done = spans[at] = heard.whole_words(*spans[at], done, high)
        times = heard.start_of(first), heard.end_of(done - 1)
        places[at] = _Place(*times, agreements[at], heard.word_at((first + done - 1) // 2))
    for before, after in pairwise([-1, *order, len(script)]):
        if after - before > 1 and order:
            first = spans[before][1] if before >= 0 else 0
            stop = spans[after][0] if after < len(script) else len(heard.letters.text)
            _fill(places, script, range(before + 1, after), heard, range(first, stop))
    return _in_order(places)


def _fill(
    places: list[_Place | None],
    script: Sequence[ScriptWord],
    run: range,
    heard: _Transcribed,
    spare: range,
) -> None:
    """Time a run of unmatched words, if it is likely that they were said and only misheard.

    `spare` is the heard letters between its neighbours.
    """
    opens, closes = not run.start or script[run.start - 1].closes, script[run[-1]].closes
    before = places[run.start - 1] if run.start else None
    after = places[run.stop] if run.stop < len(places) else None
    lengths = [len(script[at].letters) for at in run]
    total, around = sum(lengths), heard.letters.text[max(spare.start - 1, 0) : spare.stop + 1]
    start, end = before.end if before else heard.begins, after.start if after else heard.duration
    if any(map(str.isdigit, around)) and len(spare) <= total <= _MOST_SPELT:
        said = bool(spare) or not (opens and closes)  # figures are far shorter than their words
    else:
        room = end - start >= _FASTEST * total or total <= _MOST_SWALLOWED
        said = room and total <= _MOST_MISHEARD and not (opens and closes)
    if not said:
        return
    if spare and len(spare) <= 2 * total + _MOST_MISHEARD:
        start, end = heard.start_of(spare.start), heard.end_of(spare[-1])
    elif after and (opens or not before):
        start = max(start, end - _SLOWEST * total)
    else:
        end = min(end, start + _SLOWEST * total)
    beside = after if after and (opens or not before) else before
    assert beside is not None
    times = start + (end - start) * np.array([0, *accumulate(lengths)]) / total
    for at, (first, last) in zip(run, pairwise(times.tolist()), strict=True):
        places[at] = _Place(first, last, 0.0, beside.near)


def _in_order(places: list[_Place | None]) -> list[_Place | None]:
    """In whole milliseconds. A word with no length takes a little from the next."""
    reached, ordered = 0, []
    for place in places:
        if place:
            start = max(round(place.start * 1000), reached)
            reached = max(round(place.end * 1000), start + 10)
            place = place._replace(start=start / 1000, end=reached / 1000)
        ordered.append(place)
    return ordered


_Run = list[tuple[ScriptWord, _Place]]


def _segments(
    script: Sequence[ScriptWord], places: Sequence[_Place | None], heard: _Transcribed
) -> Iterator[_Run]:
    """A line or a sentence each, cut where it pauses for long or the speaker changes."""
    run: _Run = []
    for word, place in zip(script, places, strict=True):
        if run and not (place and _goes_on(*run[-1], place, heard)):
            yield from _shortened(run)
            run = []
        if place:
            run.append((word, place))
    yield from _shortened(run) if run else ()


def _goes_on(word: ScriptWord, place: _Place, following: _Place, heard: _Transcribed) -> bool:
    same = heard.words[place.near].speaker == heard.words[following.near].speaker
    return same and not word.closes and following.start - place.end <= LONG_PAUSE


def _shortened(run: _Run) -> Iterator[_Run]:
    """Cut at the clearest pause in the later part of each LONGEST_SEGMENT."""
    first = 0
    for at, (_, place) in enumerate(run):
        if at > first and place.end - run[first][1].start > LONGEST_SEGMENT:
            cuts = range((3 * first + at) // 4 + 1, at + 1)
            cut = max(cuts, key=lambda cut: run[cut][1].start - run[cut - 1][1].end)
            yield run[first:cut]
            first = cut
    yield run[first:]


def _unspoken(
    script: Sequence[ScriptWord], places: Sequence[_Place | None]
) -> Iterator[dict[str, Any]]:
    reached = 0.0
    pairs = zip(script, places, strict=True)
    for line, group in groupby(pairs, lambda pair: None if pair[1] else pair[0].line):
        run = list(group)
        if last := run[-1][1]:
            reached = last.end
        else:
            text = "".join(word.text for word, _ in run).lstrip()
            yield {"line": line, "text": text, "after": reached}
