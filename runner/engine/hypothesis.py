"""One way to decode a window of speech, and noticing when it has begun to repeat itself."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

# People do repeat themselves, so a loop takes this many rounds and this many tokens.
MIN_LOOP_ROUNDS = 4
MIN_LOOP_TOKENS = 32


@dataclass(frozen=True)
class Hypothesis:
    tokens: tuple[int, ...] = ()  # without eot
    text: tuple[int, ...] = ()  # those of them that are text
    logprob: float = 0.0  # the sum over every choice made
    logprobs: tuple[float, ...] = ()  # each token's
    ended: bool = False  # by eot
    looped: int = 0  # if it was stopped in a loop: how many of the last text tokens are repeats

    @property
    def finished(self) -> bool:
        return self.ended or self.looped > 0

    def extended(self, token: int, logprob: float, eot: int, cut_loops: bool) -> "Hypothesis":
        total = self.logprob + logprob
        if token == eot:
            return replace(self, logprob=total, ended=True)
        tokens, logprobs = (*self.tokens, token), (*self.logprobs, logprob)
        if token > eot:
            return Hypothesis(tokens, self.text, total, logprobs)
        text = (*self.text, token)
        looped = looping_tokens(text) if cut_loops else 0
        return Hypothesis(tokens, text, total, logprobs, looped=looped)


def looping_tokens(text: Sequence[int]) -> int:
    """How many of the last text tokens repeat an earlier round of a loop; 0 if there is none."""
    for period in range(1, len(text) // MIN_LOOP_ROUNDS + 1):
        if text[-1] == text[-1 - period]:
            length = period * max(MIN_LOOP_ROUNDS, -(-MIN_LOOP_TOKENS // period))
            if length <= len(text) and text[-length:-period] == text[period - length :]:
                return length - period
    return 0
