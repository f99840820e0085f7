"""How likely a model finds a text, and each token of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from runner.backends.sampling import log_softmax_at
from runner.engine.base import require_finite
from runner.engine.rwkv import HostState, RwkvEngine, RwkvRequest
from runner.errors import UsageError
from runner.models.rwkv.tokenizer import Tokenizer
from runner.text.tokens import Token, scored


@dataclass(frozen=True)
class Score:
    scored_tokens: int  # the first token of a text has nothing to be predicted from
    log_likelihood: float  # in nats, over the scored tokens
    logprobs: tuple[Token, ...] = field(default=(), repr=False)  # each of them, if asked for

    @property
    def mean_nll(self) -> float:
        return -self.log_likelihood / self.scored_tokens

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.mean_nll, 700))  # a float holds no more


def score(
    engine: RwkvEngine,
    ids: Sequence[int],
    start: HostState | None,
    each: tuple[Tokenizer, int] | None = None,
) -> Score:
    """Of every token after the first. `each` asks for those too, with that many alternatives."""
    if len(ids) < 2:
        raise UsageError("a text needs two tokens to be scored, or one after a loaded state")
    xp, count, total = engine.backend.xp, 0, 0.0
    tokens: list[Token] = []

    def add(logits: Any) -> None:
        nonlocal count, total
        targets = ids[count + 1 : count + 1 + len(logits)]
        column = xp.array(np.array(targets, np.int32)[:, None])
        total += sum(log_softmax_at(xp, logits, column)[:, 0].tolist())
        count += len(logits)
        require_finite([total])
        if each:
            rows = zip(np.asarray(logits), targets, strict=True)
            tokens.extend(scored(row, token, *each) for row, token in rows)

    request = RwkvRequest(ids, 0, start=start)
    request.report_logits(range(len(ids) - 1), add)
    engine.run(request)
    return Score(count, total, tuple(tokens))
