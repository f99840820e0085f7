"""A token as callers get it, with its log-probability if they asked."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from runner.backends.sampling import log_softmax_at
from runner.models.rwkv.tokenizer import Tokenizer


@dataclass(frozen=True, repr=False)
class Token:
    """A token. A generated one has the text that became certain with it, which may be empty."""

    id: int
    text: str
    logprob: float | None = None  # the model's own: before penalties, grammars and temperature
    top_logprobs: tuple["Token", ...] = ()  # the likeliest tokens in its place, in falling order

    def __repr__(self) -> str:
        more = "" if self.logprob is None else f", logprob={self.logprob:.4f}"
        return f"Token(id={self.id}, text={self.text!r}{more})"


def scored(logits: NDArray[np.float32], token: int, tokenizer: Tokenizer, top: int) -> Token:
    """The token, and the `top` likeliest ones, under (vocabulary,) logits."""
    best: list[int] = []
    if top := min(top, len(logits)):
        tied = np.flatnonzero(logits >= np.partition(logits, -top)[-top])
        best = tied[np.argsort(-logits[tied], kind="stable")[:top]].tolist()
    with np.errstate(all="ignore"):
        own, *values = log_softmax_at(np, logits[None], np.array([[token, *best]]))[0].tolist()
    others = (Token(i, tokenizer.decode([i]), v) for i, v in zip(best, values, strict=True))
    return Token(token, tokenizer.decode([token]), own, tuple(others))
