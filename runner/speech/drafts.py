"""A window's tokens, split into segments at its timestamps. Times are on the window's clock."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from runner.models.whisper.tokenizer import Tokenizer


@dataclass(frozen=True)
class DraftWord:
    text: str
    tokens: tuple[int, ...]
    start: float
    end: float
    probability: float


@dataclass(frozen=True)
class Draft:
    """A segment that is not yet on the recording's clock."""

    start: float
    end: float
    tokens: tuple[int, ...]
    pieces: tuple[str, ...]  # the text that each token completes
    closed: bool = True  # by a timestamp
    words: tuple[DraftWord, ...] = ()  # once it has been aligned
    logprob: float = 0.0  # the mean of its text tokens', as they were decoded

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def split(self, count: int) -> tuple["Draft", "Draft"]:
        """After the first `count` words."""
        head, tail, cut = self.words[:count], self.words[count:], 0
        for token in (token for word in head for token in word.tokens):
            cut = self.tokens.index(token, cut) + 1
        first = Draft(
            self.start, head[-1].end, self.tokens[:cut], self.pieces[:cut], True, head, self.logprob
        )
        rest = self.tokens[cut:], self.pieces[cut:]
        return first, Draft(tail[0].start, self.end, *rest, self.closed, tail, self.logprob)


def split_at_timestamps(
    tokens: Sequence[int], tokenizer: Tokenizer, duration: float, logprobs: Sequence[float] = ()
) -> list[Draft]:
    """One ends where two timestamps meet. The last may be open, and then lasts to `duration`."""
    if not tokens:
        return []
    pieces = tokenizer.pieces(tokens)
    is_time = [token >= tokenizer.timestamp_begin for token in tokens]
    meetings = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
    drafts = []
    for first, stop in pairwise([0, *meetings, len(tokens)]):
        closed = stop - first > 1 and is_time[stop - 1]
        start = tokenizer.seconds(tokens[first]) if is_time[first] else 0
        end = tokenizer.seconds(tokens[stop - 1]) if closed else duration
        own = tuple(tokens[first:stop]), tuple(pieces[first:stop])
        spoken = [each for at, each in enumerate(logprobs[first:stop], first) if not is_time[at]]
        drafts.append(Draft(start, end, *own, closed, logprob=fmean(spoken or [0.0])))
    return drafts
