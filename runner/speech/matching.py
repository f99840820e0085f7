"""Sequence alignment of a script's letters with those that the model heard, at any length.

Small differences cost by the letter. Passing over a stretch of either text costs only by where it
begins and ends, so that a missing sentence is one gap and not many chance matches.
"""

from bisect import bisect_left
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int32]

MATCH, MISMATCH, INDEL = 2, -2, -2
MAX_CELLS = 4_000_000  # of one table of scores; longer texts are first cut where they agree
_ANCHORS = 16, 8  # letters that must agree there; the shorter if there is no such place
_PART = 8000  # letters; a longer text is cut in many places at once, so time stays linear
_NEVER = -(1 << 29)


class Letters(NamedTuple):
    text: str
    edges: Ints  # what a gap costs for beginning or ending before each letter, and after the last

    def part(self, first: int, stop: int) -> "Letters":
        return Letters(self.text[first:stop], self.edges[first : stop + 1])


def match(script: Letters, heard: Letters) -> Ints:
    """For each letter of the script, the heard letter that stands in its place, or else -1."""
    paired = np.full(len(script.text), -1, np.int32)
    blocks = [(0, len(script.text), 0, len(heard.text))]
    while blocks:
        top, bottom, left, right = blocks.pop()
        rows, columns = script.part(top, bottom), heard.part(left, right)
        if (bottom - top) * (right - left) <= MAX_CELLS:
            for row, column in _best_path(rows, columns):
                paired[top + row] = left + column
        elif anchors := _anchors(rows.text, columns.text):
            cuts = [(top, left), *((top + a, left + b) for a, b in anchors), (bottom, right)]
            blocks += [(a[0], b[0], a[1], b[1]) for a, b in pairwise(cuts)]
    return paired


def _anchors(script: str, heard: str) -> list[tuple[int, int]]:
    """Places inside both where they agree, spread along the longest chain of such places."""
    for length in _ANCHORS:
        ours, theirs = _places(script, length), _places(heard, length)
        shared = [(ours[gram], theirs[gram]) for gram in ours if gram in theirs]
        # What recurs is paired off in order, which is safest where the counts are equal.
        even = [(a, b) for a, b in shared if len(a) == len(b)]
        pairs = sorted(pair for a, b in even or shared for pair in zip(a, b, strict=False))
        if chain := _longest_rising(pairs):
            parts = max(len(script) // _PART, 2)
            chosen = dict.fromkeys(chain[len(chain) * at // parts] for at in range(1, parts))
            return [(row + length // 2, column + length // 2) for row, column in chosen]
    return []


def _places(text: str, length: int) -> dict[str, list[int]]:
    places = defaultdict(list)
    for at in range(len(text) - length + 1):
        places[text[at : at + length]].append(at)
    return places


def _longest_rising(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The longest subsequence whose second members rise, by patience sorting."""
    tops: list[int] = []
    holders: list[int] = []  # the pair at each top
    before = []
    for index, (_, value) in enumerate(pairs):
        pile = bisect_left(tops, value)
        tops[pile : pile + 1], holders[pile : pile + 1] = [value], [index]
        before.append(holders[pile - 1] if pile else -1)
    chain, index = [], holders[-1] if holders else -1
    while index >= 0:
        chain.append(pairs[index])
        index = before[index]
    return chain[::-1]


def _best_path(script: Letters, heard: Letters) -> list[tuple[int, int]]:
    """Needleman and Wunsch's algorithm, a row at a time. Returns the pairs, the last first."""
    scores = _scores(script, heard)
    row, column, pairs = len(script.text), len(heard.text), []
    while row and column:
        score, here = scores[row, column], script.edges[row] + heard.edges[column]
        same = script.text[row - 1] == heard.text[column - 1]
        if score == scores[row - 1, column - 1] + (
            _gain(script.text[row - 1]) if same else MISMATCH
        ):
            row, column = row - 1, column - 1
            pairs.append((row, column))
        elif score == scores[row - 1, column] + INDEL:
            row -= 1
        elif score == scores[row, column - 1] + INDEL:
            column -= 1
        elif score == (above := scores[:row, column] - script.edges[:row]).max() - here:
            row = int(above.argmax())
        else:
            column = int((scores[row, :column] - heard.edges[:column]).argmax())
    return pairs


def _gain(letter: str) -> int:
    """A Chinese or Japanese character is a syllable, and seldom agrees by chance."""
    return 3 * MATCH if letter >= "\u3040" else MATCH


def _scores(script: Letters, heard: Letters) -> Ints:
    """The best score for each count of script letters, and each count of heard ones."""
    codes = np.array(list(map(ord, heard.text)), np.int32)
    slope = INDEL * np.arange(len(codes) + 1, dtype=np.int32)
    scores = np.full((len(script.text) + 1, len(slope)), _NEVER, np.int32)
    scores[0, 0] = 0
    opened = scores[0] + _NEVER  # the best in each column from which to pass over script
    for row, (own, edge) in enumerate(zip(scores, script.edges, strict=True)):
        if row:
            letter = script.text[row - 1]
            gains = np.where(codes == ord(letter), _gain(letter), MISMATCH)
            own[:] = np.maximum(scores[row - 1] + INDEL, opened - edge - heard.edges)
            own[1:] = np.maximum(own[1:], scores[row - 1, :-1] + gains)
        own[:] = np.maximum.accumulate(own - slope) + slope
        own[:] = np.maximum(own, np.maximum.accumulate(own - heard.edges) - heard.edges - edge)
        own[:] = np.maximum.accumulate(own - slope) + slope
        opened = np.maximum(opened, own - edge)
    return scores
