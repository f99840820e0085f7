"""How likely a model finds a text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from runner.errors import BackendError, UsageError
from runner.models.rwkv.engine import NOT_FINITE, starting_state
from runner.models.rwkv.network import RwkvNetwork
from runner.models.rwkv.state import RwkvState
from runner.models.softmax import log_softmax_at

MAX_PIECE = 512  # every token's logits are held: 128 MiB for the World vocabulary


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


def score(network: RwkvNetwork, prompt: Sequence[int], start: RwkvState | None) -> Score:
    ids = np.array([*(start._history[-1:] if start else ()), *prompt], np.int32)
    if len(ids) < 2:
        raise UsageError("a text needs two tokens to be scored, or one after a loaded state")
    backend, xp = network.backend, network.backend.xp
    piece = min(backend.prefill_chunk_size, MAX_PIECE)
    state, total = starting_state(network, start), 0.0
    for first in range(0, len(ids) - 1, piece):
        window = ids[first : first + piece + 1]
        with backend.active(), np.errstate(all="ignore"):
            features, state = network(window[None, :-1], state)
            output = network.logits(features, last_only=False)
            mx.eval(output, state)
            logits = backend.for_sampling(output)[0]
            total += sum(log_softmax_at(xp, logits, xp.array(window[1:, None]))[:, 0].tolist())
        if not math.isfinite(total):
            raise BackendError(NOT_FINITE)
    return Score(len(ids) - 1, total)
