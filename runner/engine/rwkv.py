"""The engine for RWKV, whose rows each carry a state of a fixed size."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends.step import gather_rows
from runner.engine.base import Engine, Rows, require_finite
from runner.engine.request import GREEDY, Request
from runner.engine.sampler import Sampling
from runner.errors import UsageError
from runner.models.rwkv.network import RwkvNetwork, State

HostState = tuple[NDArray[np.float32], ...]  # one row of a `State`, without the batch axis


class Snapshot(NamedTuple):
    """The network has read all but the last token, so going on needs no stored logits."""

    state: HostState
    generated: int  # how many of the request's tokens it goes with


class RwkvRequest(Request):
    def __init__(
        self,
        prompt: Sequence[int],
        max_tokens: int,
        sampling: Sampling = GREEDY,
        start: HostState | None = None,
    ) -> None:
        super().__init__(prompt, max_tokens, sampling)
        self.start = start
        # For a prefix cache: a name for `start`, and the lengths of the prompt's beginnings that
        # later prompts are likely to share. With no name, the cache is not used.
        self.origin: bytes | None = None
        self.checkpoints: Sequence[int] = ()
        # Set it for `snapshot`. The latest state is then kept, and with it that of its whole batch.
        self.keeps_state = False
        self.kept: tuple[Rows[State], int] | None = None


class RwkvEngine(Engine[RwkvRequest, State]):
    def __init__(self, network: RwkvNetwork, capacity: int = 1, lockstep: bool = False) -> None:
        super().__init__(network.backend, network.step, capacity, lockstep)
        self._network = network

    def snapshot(self, request: RwkvRequest) -> Snapshot:
        if request.kept is None:
            raise UsageError(
                "a generation has a state once it has read its prompt, outside a batch"
            )
        (state, [row]), generated = request.kept
        with self.backend.active():
            arrays = tuple(np.array(part[row : row + 1])[0] for part in state)
        require_finite(np.abs(array).max() for array in arrays)
        return Snapshot(arrays, generated)

    def _admit(self, requests: Sequence[RwkvRequest]) -> dict[RwkvRequest, State]:
        blank = self._network.new_state()
        return {
            request: [mx.array(array[None]) for array in request.start] if request.start else blank
            for request in requests
        }

    def _gather(self, parts: Sequence[Rows[State]], requests: Sequence[RwkvRequest]) -> State:
        gather = self._network_step.gather if self.phase == "decode" else gather_rows
        state: State = gather(parts)
        return state

    def _forward(
        self, ids: Any, state: State, requests: Iterable[RwkvRequest]
    ) -> tuple[mx.array, State]:
        return self._network(ids, state)

    def _step(self, ids: Any, state: State) -> tuple[Any, State]:
        (logits, state), _ = self._network_step((ids, state))
        return logits, state

    def _logits(self, features: mx.array) -> mx.array:
        return self._network.logits(features)

    def _copy_row(self, state: Rows[State]) -> State:
        parts, [row] = state
        return [mx.array(np.array(part[row : row + 1])) for part in parts]

    def _reached(self, request: RwkvRequest, state: Rows[State]) -> None:
        if request.keeps_state:
            request.kept = state, len(request.tokens)
