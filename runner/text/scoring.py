"""How likely a model finds a text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.backends.sampling import log_softmax_at
from runner.engine.base import require_finite
from runner.engine.rwkv import HostState, RwkvEngine, RwkvRequest
from runner.errors import UsageError


@dataclass(frozen=True)
class Score:
    scored_tokens: int  # the first token of a text has nothing to be predicted from
    log_likelihood: float  # in nats, over the scored tokens

    @property
    def mean_nll(self) -> float:
        return -self.log_likelihood / self.scored_tokens

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.mean_nll, 700))  # a float holds no more


def score(engine: RwkvEngine, ids: Sequence[int], start: HostState | None) -> Score:
    """Of every token after the first."""
    if len(ids) < 2:
        raise UsageError("a text needs two tokens to be scored, or one after a loaded state")
    xp, scored, total = engine.backend.xp, 0, 0.0

    def add(logits: Any) -> None:
        nonlocal scored, total
        targets = np.array(ids[scored + 1 : scored + 1 + len(logits)], np.int32)
        total += sum(log_softmax_at(xp, logits, xp.array(targets[:, None]))[:, 0].tolist())
        scored += len(logits)
        require_finite([total])

    request = RwkvRequest(ids, 0, start=start)
    request.report_logits(range(len(ids) - 1), add)
    engine.run(request)
    return Score(scored, total)
