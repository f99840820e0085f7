"""From token times to words, with the pauses that alignment stretches them over trimmed off."""

import string
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import NamedTuple

from runner.speech.drafts import Draft, DraftWord

OPENING_MARKS = frozenset("\"'“¿¡([{-")
CLOSING_MARKS = frozenset("\"'.。,，!！?？:：;；”)]}、…")
_SENTENCE_ENDS = frozenset(".。!！?？")
MAX_TYPICAL_WORD = 0.7  # seconds
MAX_OVERHANG = 0.5  # seconds by which a word may stick out of its draft's own timestamps


class Alignment(NamedTuple):
    times: list[float]  # seconds at which each token starts, then at which the last one ends
    probabilities: list[float]


def with_words(
    drafts: Sequence[Draft], alignment: Alignment, eot: int, spaced: bool
) -> list[Draft]:
    """The drafts with their words, and their words' times. `alignment` is of all their text."""
    split = list(_split_words(drafts, alignment, eot, spaced))
    lengths = [word.end - word.start for words in split for word in words if word.end > word.start]
    typical = min(median(lengths or [0.0]), MAX_TYPICAL_WORD)
    timed: list[Draft] = []
    before = ""
    for draft, words in zip(drafts, split, strict=True):
        trimmed = list(_trim_sentence_starts(words, before, 2 * typical))
        trimmed = _trim_after_pause(_attach_marks(trimmed), timed[-1].end if timed else 0, typical)
        timed.append(_agree_on_edges(draft, trimmed, typical))
        before = words[-1].text
    return timed


def _split_words(
    drafts: Sequence[Draft], alignment: Alignment, eot: int, spaced: bool
) -> Iterator[list[DraftWord]]:
    first = 0
    for draft in drafts:
        words = []
        text = [pair for pair in zip(draft.tokens, draft.pieces, strict=True) if pair[0] < eot]
        for group in _group(text, spaced):
            tokens, pieces = zip(*group, strict=True)
            stop = first + len(group)
            times = alignment.times[first], alignment.times[stop]
            probability = fmean(alignment.probabilities[first:stop])
            words.append(DraftWord("".join(pieces), tokens, *times, probability))
            first = stop
        yield words


def _group(text: Sequence[tuple[int, str]], spaced: bool) -> list[list[tuple[int, str]]]:
    """Tokens by word, or by whole characters in a script with no spaces. Marks stand alone."""
    groups: list[list[tuple[int, str]]] = []
    held: list[tuple[int, str]] = []  # the start of a character
    for token, piece in text:
        held.append((token, piece))
        if not piece.strip():
            continue
        unit = "".join(piece for _, piece in held)
        if not groups or not spaced or unit[0].isspace() or unit in string.punctuation:
            groups.append([])
        groups[-1] += held
        held = []
    groups[-1] += held
    return groups


def _attach_marks(words: Sequence[DraftWord]) -> list[DraftWord]:
    """Punctuation joins its word, and takes no time."""
    joined: list[DraftWord] = []
    for word in words:
        last = joined[-1] if joined else None
        if last and set(word.text) <= CLOSING_MARKS:
            joined[-1] = replace(last, text=last.text + word.text, tokens=last.tokens + word.tokens)
        elif last and last.text[0] == " " and set(last.text.replace(" ", "")) <= OPENING_MARKS:
            joined[-1] = replace(word, text=last.text + word.text, tokens=last.tokens + word.tokens)
        else:
            joined.append(word)
    return joined


def _trim_sentence_starts(
    words: Sequence[DraftWord], before: str, longest: float
) -> Iterator[DraftWord]:
    for word in words:
        opens = before in _SENTENCE_ENDS
        yield replace(word, start=max(word.start, word.end - longest)) if opens else word
        before = word.text


def _trim_after_pause(
    words: list[DraftWord], silent_since: float, typical: float
) -> list[DraftWord]:
    """A segment's first word or two soak up the pause before it."""
    longest = 2 * typical
    first, *rest = words
    second = words[:2][-1]
    stretched = first.end - first.start > longest or second.end - first.start > 2 * longest
    if not (stretched and first.end - silent_since > 2 * longest):
        return words
    if rest and second.end - second.start > longest:
        rest[0] = replace(second, start=second.end - longest)
        first = replace(first, end=rest[0].start)
    return [replace(first, start=max(first.end - longest, 0)), *rest]


def _agree_on_edges(draft: Draft, words: list[DraftWord], typical: float) -> Draft:
    """Words are the more exact, unless one reaches well outside the draft's timestamps."""
    if (first := words[0]).start + MAX_OVERHANG < draft.start < first.end:
        words = [replace(first, start=max(min(first.end - typical, draft.start), 0)), *words[1:]]
    if (last := words[-1]).start < draft.end < last.end - MAX_OVERHANG:
        words = [*words[:-1], replace(last, end=max(last.start + typical, draft.end))]
    return replace(draft, start=words[0].start, end=words[-1].end, words=tuple(words))
