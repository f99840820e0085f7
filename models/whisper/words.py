"""From token times to words, with the pauses that alignment stretches them over trimmed off."""

import string
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median

from runner.models.whisper.alignment import Alignment
from runner.models.whisper.cues import Cue, Span

OPENING_MARKS = frozenset("\"'“¿¡([{-")
CLOSING_MARKS = frozenset("\"'.。,，!！?？:：;；”)]}、…")
SENTENCE_ENDS = frozenset(".。!！?？")
MAX_TYPICAL_WORD = 0.7  # seconds
MAX_OVERHANG = 0.5  # seconds by which a word may stick out of its cue's own timestamps


def add_words(cues: Sequence[Cue], alignment: Alignment, end_token: int, spaced: bool) -> None:
    """Give each cue its words, and its words' times. `alignment` is of all their text tokens."""
    first = 0
    for cue in cues:
        text = [pair for pair in zip(cue.tokens, cue.pieces, strict=True) if pair[0] < end_token]
        for group in _group(text, spaced):
            tokens, pieces = zip(*group, strict=True)
            stop = first + len(group)
            times = alignment.times[first], alignment.times[stop]
            chance = fmean(alignment.probabilities[first:stop])
            cue.words.append(Span("".join(pieces), list(tokens), *times, chance))
            first = stop
    words = [word for cue in cues for word in cue.words]
    lengths = [word.end - word.start for word in words if word.end > word.start]
    typical = min(median(lengths or [0.0]), MAX_TYPICAL_WORD)
    _trim_sentence_starts(words, 2 * typical)
    silent_since = 0.0
    for cue in cues:
        cue.words = _attach_marks(cue.words)
        _trim_after_pause(cue.words, silent_since, typical)
        _agree_on_edges(cue, typical)
        silent_since = cue.end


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


def _attach_marks(words: Sequence[Span]) -> list[Span]:
    """Punctuation joins its word, and takes no time."""
    joined: list[Span] = []
    for word in words:
        last = joined[-1] if joined else None
        if last and set(word.text) <= CLOSING_MARKS:
            last.text += word.text
            last.tokens += word.tokens
        elif last and last.text[0] == " " and set(last.text.replace(" ", "")) <= OPENING_MARKS:
            word.text, word.tokens = last.text + word.text, last.tokens + word.tokens
            joined[-1] = word
        else:
            joined.append(word)
    return joined


def _trim_sentence_starts(words: Sequence[Span], longest: float) -> None:
    for before, word in pairwise(words):
        if before.text in SENTENCE_ENDS:
            word.start = max(word.start, word.end - longest)


def _trim_after_pause(words: Sequence[Span], silent_since: float, typical: float) -> None:
    """A cue's first word or two soak up the pause before it."""
    longest = 2 * typical
    first, second = words[0], words[:2][-1]
    stretched = first.end - first.start > longest or second.end - first.start > 2 * longest
    if stretched and first.end - silent_since > 2 * longest:
        if second is not first and second.end - second.start > longest:
            first.end = second.start = second.end - longest
        first.start = max(first.end - longest, 0)


def _agree_on_edges(cue: Cue, typical: float) -> None:
    """Words are the more exact, unless one reaches well outside the cue."""
    first, last = cue.words[0], cue.words[-1]
    if first.start + MAX_OVERHANG < cue.start < first.end:
        first.start = max(min(first.end - typical, cue.start), 0)
    if last.start < cue.end < last.end - MAX_OVERHANG:
        last.end = max(last.start + typical, cue.end)
    cue.start, cue.end = first.start, last.end
