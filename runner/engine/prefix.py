"""A prefix cache of RWKV states, and the engine that uses one.

A state cannot be wound back, so it serves only a prompt that starts with all of its tokens.
What matters is where states are kept: where prompts part, and where they are likely to.
"""

from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from runner.engine.base import Rows
from runner.engine.rwkv import HostState, RwkvEngine, RwkvRequest
from runner.errors import BackendError
from runner.models.rwkv.network import RwkvNetwork, State

MIN_SAVING = 16  # tokens. Fewer are prefilled in about the time that one more pass takes.
MAX_TOKENS = 1 << 20  # of a prompt that the cache looks at
ORIGIN_BYTES = 16
_TOKEN_BYTES = 4


def _packed(tokens: Sequence[int]) -> bytes:
    return np.asarray(tokens, np.int32).tobytes()


def _length(key: bytes) -> int:
    """In tokens. A key is a request's origin, then its packed tokens."""
    return (len(key) - ORIGIN_BYTES) // _TOKEN_BYTES


def _first(key: bytes, tokens: int) -> bytes:
    return key[: ORIGIN_BYTES + tokens * _TOKEN_BYTES]


def _shared(key: bytes, other: bytes) -> int:
    """How many tokens both start with; negative if their origins differ."""
    count = min(len(key), len(other)) // _TOKEN_BYTES
    differ = np.frombuffer(key, np.int32, count) != np.frombuffer(other, np.int32, count)
    return int(differ.argmax() if differ.any() else count) - ORIGIN_BYTES // _TOKEN_BYTES


class PrefixCache:
    """States in host memory, by their tokens. The least recently used one goes first."""

    def __init__(self, megabytes: float) -> None:
        self.limit = int(megabytes * (1 << 20))
        self.nbytes = 0
        self._states: OrderedDict[bytes, HostState] = OrderedDict()
        self._sorted: list[bytes] = []

    def longest(self, key: bytes) -> tuple[int, HostState | None]:
        """The state that has taken in the most of `key` and nothing else, and how many tokens."""
        while index := bisect_right(self._sorted, key):
            before = self._sorted[index - 1]
            if key.startswith(before):
                self._states.move_to_end(before)
                return _length(before), self._states[before]
            if (shared := _shared(key, before)) <= 0:
                break
            key = _first(key, shared)
        return 0, None

    def neighbours(self, key: bytes) -> list[bytes]:
        """No other key shares a longer beginning with it than one of these does."""
        index = bisect_left(self._sorted, key)
        return self._sorted[max(index - 1, 0) : index + 1]

    def put(self, key: bytes, state: HostState) -> None:
        if key in self._states or _size(key, state) > self.limit:
            return
        self._states[key] = state
        insort(self._sorted, key)
        self.nbytes += _size(key, state)
        while self.nbytes > self.limit:
            oldest = self._states.popitem(last=False)
            del self._sorted[bisect_left(self._sorted, oldest[0])]
            self.nbytes -= _size(*oldest)


def _size(key: bytes, state: HostState) -> int:
    return len(key) + sum(array.nbytes for array in state)


@dataclass(eq=False)
class _Plan:
    """How far a request's prompt has been prefilled, and where its states are still to be kept."""

    key: bytes
    position: int
    client_keeps_state: bool
    stops: set[int] = field(default_factory=set)


class CachingEngine(RwkvEngine):
    """Starts each request from the cache. Prompts that begin alike wait for one to prefill it.

    With `keeps_ends` it also keeps the states after each prompt and each answer, which is where a
    conversation goes on from.
    """

    def __init__(
        self, network: RwkvNetwork, capacity: int, cache: PrefixCache, keeps_ends: bool
    ) -> None:
        super().__init__(network, capacity)
        self._cache, self._keeps_ends = cache, keeps_ends
        self._plans: dict[RwkvRequest, _Plan] = {}
        self._awaited: dict[RwkvRequest, tuple[RwkvRequest, int]] = {}  # which, and its stop
        self._previous = b""  # the key of the last prompt that started

    def step(self) -> None:
        super().step()
        self._awaited = {each: value for each, value in self._awaited.items() if not each.done}
        for request in [request for request in self._plans if request.done]:
            plan = self._plans.pop(request)
            if self._keeps_ends and request.tokens and request.kept and not request.error:
                with suppress(BackendError):  # a state that is not finite is worth nothing
                    state, generated = self.snapshot(request)
                    taken = (plan.key + _packed(request.tokens[:generated]))[:-_TOKEN_BYTES]
                    if _length(taken) >= MIN_SAVING:
                        self._cache.put(taken, state)
            if not plan.client_keeps_state:
                request.kept = None  # it holds the state of a whole batch

    def _admit(self, requests: Sequence[RwkvRequest]) -> dict[RwkvRequest, State]:
        starting = [request for request in requests if self._plan(request)]
        states = super()._admit(starting) if starting else {}
        for request in starting:
            if request.cached_tokens:
                request.start = None  # or it would outlive its place in the cache
        return states

    def _plan(self, request: RwkvRequest) -> bool:
        """Find where it starts and where it stops. False if it had better wait for another."""
        if request.origin is None or len(request.prompt) > MAX_TOKENS:
            return True
        other, stop = self._awaited.get(request, (request, 0))
        if other in self._plans and stop in self._plans[other].stops:
            return False
        end = request.prefill_length
        key = request.origin + _packed(request.prompt)
        usable = _first(key, min([end, *request.logit_positions[:1]]))
        cached, state = self._cache.longest(usable)
        if awaited := self._find_prefilling(usable, cached + MIN_SAVING):
            self._plans[awaited[0]].stops.add(awaited[1])
            self._awaited[request] = awaited
            return False
        self._awaited.pop(request, None)
        if state:
            request.start, request.cached_tokens = state, cached
        plan = self._plans[request] = _Plan(key, cached, request.keeps_state)
        others = [self._previous, *self._cache.neighbours(key)]
        likely = [max(_shared(usable, other) for other in others)]
        if self._keeps_ends:
            # The end of the last whole chunk costs no pass: a document, before its question.
            likely += [*request.checkpoints, end - (end - cached) % self.backend.prefill_chunk_size]
            request.keeps_state = True
            if end >= MIN_SAVING and end > cached:
                plan.stops.add(end)
        last = cached
        for stop in sorted(likely):
            if last + MIN_SAVING <= stop <= end:
                plan.stops.add(stop)
                last = stop
        self._previous = key
        return True

    def _find_prefilling(self, key: bytes, least: int) -> tuple[RwkvRequest, int] | None:
        """The running request with the longest start of `key` yet to prefill, and that length."""
        if _length(key) < least:
            return None
        beginning = _first(key, least)
        found = [
            (request, shared)
            for request, plan in self._plans.items()
            if not request.done and plan.key.startswith(beginning)
            if (shared := min(_shared(key, plan.key), request.prefill_length)) > plan.position
        ]
        return max(found, key=lambda each: each[1], default=None)

    def _chunk_end(self, request: RwkvRequest, stop: int) -> int:
        return min([stop, *self._plans[request].stops]) if request in self._plans else stop

    def _chunk_done(self, request: RwkvRequest, position: int, state: Rows[State]) -> None:
        if plan := self._plans.get(request):
            plan.position = position
            if position in plan.stops:
                plan.stops.remove(position)
                parts, [row] = state
                self._cache.put(_first(plan.key, position), tuple(np.array(p[row]) for p in parts))
