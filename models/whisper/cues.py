"""A window's tokens, split at its timestamps. Times are seconds from the window's start."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from runner.models.whisper.vocabulary import Vocabulary


@dataclass
class Span:
    """A word, with its tokens, while its times are being worked out."""

    text: str
    tokens: list[int]
    start: float
    end: float
    probability: float


@dataclass
class Cue:
    """A segment, while its times are being worked out."""

    start: float
    end: float
    tokens: list[int]
    pieces: list[str]  # the text that each token completes
    closed: bool = True  # by a timestamp
    words: list[Span] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def move(self, shift: float, earliest: float = 0, latest: float = math.inf) -> None:
        """Hold every time between `earliest` and `latest`, then add `shift`."""
        timed: list[Cue | Span] = [self, *self.words]
        for each in timed:
            each.start = min(max(each.start, earliest), latest) + shift
            each.end = min(max(each.end, earliest), latest) + shift

    def absorb(self, later: "Cue") -> None:
        self.tokens += later.tokens
        self.pieces += later.pieces
        self.words += later.words
        self.end = max(self.end, later.end)

    def split_off(self, count: int) -> "Cue":
        """Remove the first `count` words, as a cue of their own."""
        words, self.words = self.words[:count], self.words[count:]
        cut = 0
        for token in (token for word in words for token in word.tokens):
            cut = self.tokens.index(token, cut) + 1
        first = Cue(self.start, words[-1].end, self.tokens[:cut], self.pieces[:cut], True, words)
        self.start = self.words[0].start
        del self.tokens[:cut], self.pieces[:cut]
        return first


def split_cues(tokens: Sequence[int], vocabulary: Vocabulary, duration: float) -> list[Cue]:
    """A cue ends where two timestamps meet. The last may be open, and then lasts to `duration`."""
    pieces = vocabulary.pieces(tokens)
    is_time = [token >= vocabulary.time_zero for token in tokens]
    meetings = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
    cues = []
    for first, stop in pairwise([0, *meetings, len(tokens)]):
        closed = stop - first > 1 and is_time[stop - 1]
        start = vocabulary.seconds(tokens[first])
        end = vocabulary.seconds(tokens[stop - 1]) if closed else duration
        cues.append(Cue(start, end, list(tokens[first:stop]), pieces[first:stop], closed))
    return cues
