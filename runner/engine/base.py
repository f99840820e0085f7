"""Continuous batching, for both models: the one prefill loop and the one decoding loop.

Requests join and leave between steps, each with its own position, options and seed, and each gets
the answer that it would get alone. A step's work is bounded, and the requests' owners take turns at
rows and at prefill. A subclass says only how its network is called.
"""

import math
import time
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

import mlx.core as mx
import numpy as np

from runner.backends.base import Backend
from runner.backends.step import StepFunction, runs
from runner.engine.request import Request
from runner.engine.sampler import Sampled, Sampler, Sampling
from runner.engine.turns import TURN, WaitingQueue
from runner.errors import BackendError

MAX_REPORTED = 512  # prompt positions whose logits are held at once: 128 MiB for RWKV World
# While another owner decodes, long prompts get a chunk only once in this many steps. A prompt is
# short if that many of it fit a chunk.
PREFILL_PERIOD = 4

Arrays = TypeVar("Arrays")
R = TypeVar("R", bound=Request)
S = TypeVar("S")  # the network's state for some rows
Rows = tuple[S, Sequence[int]]  # a state, and which of its rows are meant


def require_finite(values: Iterable[float]) -> None:
    if not all(map(math.isfinite, values)):
        raise _not_finite()


def queued(arrays: Arrays) -> Arrays:
    """For what outlasts a step: only the thread that made a lazy array can evaluate it."""
    mx.async_eval(arrays)  # type: ignore[no-untyped-call]
    return arrays


def _not_finite() -> BackendError:
    return BackendError(
        "the model's logits are not finite (NaN or infinity)\n"
        "Try precision float32 or another backend; if those fail too, the weights are damaged."
    )


@dataclass(eq=False)
class _Prefill(Generic[R, S]):
    """A request, its state as one row, and how much of its prompt that has taken in."""

    request: R
    state: Rows[S]
    position: int
    sampling: Sampling
    served: bool = False  # whether it has had a chunk, which is a whole turn, since it got its row

    @property
    def left(self) -> int:
        return self.request.prefill_length - self.position


@dataclass(eq=False)
class _Step(Generic[R, S]):
    """A token for each row of the batch, perhaps still being computed."""

    rows: dict[R, range]
    state: S
    logits: Any
    sampled: Sampled
    delivered: bool = False
    # For a beam search: each row's parent row and token, in place of those sampled.
    searched: dict[R, list[tuple[int, int]]] = field(default_factory=dict)


class Engine(ABC, Generic[R, S]):
    """Call `step` until the requests are done. One thread at a time may use it.

    `step` is the network's decoding step, and `capacity` the most rows in a batch. With `lockstep`,
    prompts are prefilled whole and in order before anything is decoded, so the order of the work is
    the same on every backend.
    """

    def __init__(
        self, backend: Backend, step: StepFunction, capacity: int, lockstep: bool = False
    ) -> None:
        self.backend = backend
        self.capacity = capacity
        self.lockstep = lockstep
        self.phase: Literal["prefill", "decode"] = "prefill"  # of the network's latest call
        self.batch: Iterable[R] = ()  # the requests in that call, in the order of their rows
        self.on_finish: Callable[[R], None] = lambda _: None  # called at the end of a step
        self._requests: list[R] = []
        self._waiting = WaitingQueue[R]()
        self._paused: dict[R, _Prefill[R, S]] = {}  # those of the waiting that have run before
        self._joined: dict[R, int] = {}  # the step at which each last joined the decoding batch
        self._steps = self._next_long_prefill = 0
        self._prefilling: deque[_Prefill[R, S]] = deque()
        self._latest: _Step[R, S] | None = None
        self._network_step = backend.compile_step(step)
        self._sampler = Sampler(backend)

    def __len__(self) -> int:
        """Requests that are not done."""
        return sum(not request.done for request in self._requests)

    def submit(self, request: R) -> None:
        self._requests.append(request)
        self._waiting.append(request)

    def cancel(self, request: R) -> None:
        """End it here, unless it has ended. Its rows are free at the next step."""
        request.finish("cancelled")

    @abstractmethod
    def snapshot(self, request: R) -> Any:
        """Where a request has got to, as a value that later steps do not change."""

    def step(self) -> None:
        """Prefill about one chunk, then decode a token for each request that is past its prompt.

        A failure ends the requests that were running, each with the error.
        """
        active = self.backend.active()  # if this fails, so would every later step
        try:
            with active:
                self._advance()
        except Exception as error:
            waiting = set(self._waiting)
            for request in self._requests:
                if request not in waiting:
                    request.finish("error", error)
            self._recover()
        except BaseException:  # Ctrl-C: half a step cannot be resumed
            for request in self._requests:
                self.cancel(request)
            self._recover()
            raise
        for request in self._requests:
            if request.done:
                self._paused.pop(request, None)
                self._joined.pop(request, None)
                self.on_finish(request)
        self._requests = [request for request in self._requests if not request.done]
        if not self._requests:
            self._latest, self._sampler = None, Sampler(self.backend)
            self.batch = ()
            self._waiting = WaitingQueue()
            self._prefilling.clear()

    def run(self, *requests: R) -> None:
        """Submit the requests and step until they are done. Raises the first one's error."""
        for request in requests:
            self.submit(request)
        for request in requests:
            while not request.done:
                self.step()
            if request.error:
                raise request.error

    # What a subclass defines

    @abstractmethod
    def _admit(self, requests: Sequence[R]) -> dict[R, S]:
        """The starting state, as one row, of as many of these as can start now."""

    @abstractmethod
    def _gather(self, parts: Sequence[Rows[S]], requests: Sequence[R]) -> S:
        """One state from rows of others, for `requests`: one for each row."""

    @abstractmethod
    def _forward(self, ids: Any, state: S, requests: Iterable[R]) -> tuple[mx.array, S]:
        """Prefill: (rows, time) ids to (rows, time, width) features, and the state after them."""

    @abstractmethod
    def _step(self, ids: Any, state: S) -> tuple[Any, S]:
        """Decode: (rows,) ids to logits through `_network_step`, and the state after them."""

    @abstractmethod
    def _logits(self, features: mx.array) -> mx.array:
        """float32 (rows, time, vocabulary)."""

    def _copy_row(self, state: Rows[S]) -> S:
        """One row as a state of its own, for a request that is paused while it decodes."""
        raise NotImplementedError

    def _settle(self, features: mx.array, state: S) -> None:
        """Evaluate a chunk's results, so that no lazy graph grows."""
        mx.eval(features, state)

    def _prefill_key(self, request: R) -> Hashable:
        """Prompts with equal keys may be prefilled as one batch."""
        return request

    def _chunk_end(self, request: R, stop: int) -> int:
        """Where the next chunk of a prompt ends, if it may go as far as `stop`."""
        return stop

    def _chunk_done(self, request: R, position: int, state: Rows[S]) -> None:
        """The network is in `state` after that many tokens of the prompt."""

    def _reached(self, request: R, state: Rows[S]) -> None:
        """The request has finished its prefill, or taken a token, with the network in `state`."""

    def _recover(self) -> None:
        """A step broke off."""
        self._latest, self._sampler = None, Sampler(self.backend)

    # The loops

    def _advance(self) -> None:
        """A backend that runs ahead is given this step before the last one's tokens are read."""
        previous = self._latest
        ahead = bool(previous and not previous.delivered)
        staying = [
            request
            for request in (previous.rows if previous else ())
            if not request.done and len(request.tokens) + ahead < request.max_tokens
        ]
        self._steps += 1
        joining: list[_Prefill[R, S]] = []
        if self._waiting or self._prefilling:
            self.phase = "prefill"
            staying = self._start_waiting(staying)
            joining = self._prefill({request.owner for request in staying})
        latest = self._latest = self._decode(staying, joining) if staying or joining else None
        if previous and not previous.delivered:
            self._deliver(previous)
        if latest and (not self.backend.runs_ahead or any(map(_needs_host, latest.rows))):
            self._deliver(latest)

    def _start_waiting(self, decoding: list[R]) -> list[R]:
        """As far as there are rows, or others must give them up. Returns those still decoding."""
        self._prefilling = deque(each for each in self._prefilling if not each.request.done)
        ages = {request: self._steps - self._joined[request] for request in decoding}
        ages |= {each.request: TURN * each.served for each in self._prefilling}
        first, pausing = self._waiting.take(ages, self.capacity)
        new = [request for request in first if request not in self._paused]
        admitted = self._admit(new) if new else {}
        for request, state in admitted.items():
            request.times.append(time.perf_counter())
            start = _Prefill(request, (state, [0]), request.cached_tokens, request.sampling)
            self._paused[request] = start
        declined = [request for request in new if request not in admitted]
        for request in reversed(declined):
            self._waiting.put_back(request)
        self._prefilling += [self._paused.pop(each) for each in first if each in self._paused]
        pausing = pausing[: max(len(pausing) - len(declined), 0)]
        for request in pausing:
            self._pause(request)
        return [request for request in decoding if request not in pausing]

    def _pause(self, request: R) -> None:
        """Take its row away. It will go on as a prompt does that has been read."""
        if prefill := next((each for each in self._prefilling if each.request is request), None):
            self._prefilling.remove(prefill)
            prefill.served = False
        else:
            last = self._latest
            assert last is not None
            if not last.delivered:
                self._deliver(last)
            if request.done:
                return
            state = self._copy_row((last.state, last.rows[request])), [0]
            sampling = self._sampler.paused(last.rows[request][0], request.tokens[-1])
            prefill = _Prefill(request, state, request.prefill_length, sampling)
            self._reached(request, state)
        self._paused[request] = prefill
        self._waiting.put_back(request)

    def _prefill(self, decoding: set[Hashable]) -> list[_Prefill[R, S]]:
        """Those that are ready to decode beside these owners.

        Prompts take turns, so a long one holds up no other. Among several owners, the turns go by
        owner, and short prompts come first.
        """
        budget = math.inf if self.lockstep else self.backend.prefill_chunk_size
        ready: list[_Prefill[R, S]] = []
        unfinished: list[_Prefill[R, S]] = []
        shared = len(decoding | {each.request.owner for each in self._prefilling}) > 1
        if shared:
            self._prefilling = deque(sorted(self._prefilling, key=self._is_long))
        while self._prefilling and budget > 0:
            owner = self._prefilling[0].request.owner
            if shared and self._is_long(self._prefilling[0]):
                if decoding - {owner} and self._steps < self._next_long_prefill:
                    break
                self._next_long_prefill = self._steps + PREFILL_PERIOD
            group = self._next_group()
            budget -= self._prefill_chunk(group)
            while self.lockstep and group[0].left:
                self._prefill_chunk(group)
            if group[0].left:
                unfinished += group
            else:
                ready += filter(self._prefilled, group)
            if shared:
                self._end_turn(owner)
        self._prefilling += unfinished
        return ready

    def _is_long(self, prefill: _Prefill[R, S]) -> bool:
        return prefill.left * PREFILL_PERIOD > self.backend.prefill_chunk_size

    def _end_turn(self, owner: Hashable) -> None:
        """Its prompts go behind the others of their kind."""
        self._prefilling = deque(
            sorted(self._prefilling, key=lambda p: (self._is_long(p), p.request.owner == owner))
        )

    def _prefilled(self, prefill: _Prefill[R, S]) -> bool:
        """Whether it goes on to decode."""
        request = prefill.request
        self._joined[request] = self._steps
        if not request.tokens:  # or it was only paused
            request.times.append(time.perf_counter())
            self._reached(request, prefill.state)
        if not request.max_tokens:
            request.finish("length")
        return not request.done

    def _next_group(self) -> list[_Prefill[R, S]]:
        def key(prefill: _Prefill[R, S]) -> object:
            request = prefill.request
            wanted = _within(request.logit_positions, 0, request.prefill_length)
            return self._prefill_key(request), prefill.position, prefill.left, wanted

        group = [self._prefilling.popleft()]
        while self._prefilling and key(self._prefilling[0]) == key(group[0]):
            group.append(self._prefilling.popleft())
        return group

    def _prefill_chunk(self, group: Sequence[_Prefill[R, S]]) -> int:
        """Take the next chunk of equally long prompts through the network; count its tokens."""
        requests, start = [prefill.request for prefill in group], group[0].position
        stop = start + min(group[0].left, self.backend.prefill_chunk_size)
        if len(_within(requests[0].logit_positions, start, stop)) > MAX_REPORTED:
            stop = start + MAX_REPORTED
        stop = self._chunk_end(requests[0], stop)
        if start == stop:
            return 0
        ids = np.array([request.prompt[start:stop] for request in requests], np.int32)
        state = self._gather([prefill.state for prefill in group], requests)
        self.batch = requests
        features, state = self._forward(ids, state, requests)
        if wanted := _within(requests[0].logit_positions, start, stop):
            parts = [features[:, run] for run in runs([position - start for position in wanted])]
            chosen = mx.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
            logits = self.backend.for_sampling(self._logits(chosen))
            with np.errstate(all="ignore"):
                for request, own in zip(requests, queued(list(logits)), strict=True):
                    request.on_logits(own)
        self._settle(features, state)
        for row, prefill in enumerate(group):
            prefill.state, prefill.position, prefill.served = (state, [row]), stop, True
            self._chunk_done(prefill.request, stop, prefill.state)
        return ids.size

    def _decode(self, staying: list[R], joining: list[_Prefill[R, S]]) -> _Step[R, S]:
        self.phase = "decode"
        last = self._latest
        if last and not joining and not last.searched and len(staying) == len(last.rows):
            rows, state, ids = last.rows, last.state, last.sampled.ids
            self._sampler.advance(ids)
        else:
            rows, state, ids = self._regroup(staying, joining)
        self.batch = rows
        logits, state = self._step(ids, state)
        return _Step(rows, state, logits, self._sampler(logits))

    def _regroup(
        self, staying: list[R], joining: list[_Prefill[R, S]]
    ) -> tuple[dict[R, range], S, Any]:
        """The rows of the next step, their state, and their input ids."""
        last = self._latest
        parts: list[Rows[S]] = []
        ids: list[Rows[Any]] = []
        if last and staying:
            parents, tokens = self._parents(last, staying)
            self._sampler.keep(parents)
            self._sampler.advance(tokens)
            parts.append((last.state, parents))
            ids.append((tokens, range(len(parents))))
        else:
            self._sampler.keep([])
        new = [prefill for prefill in joining for _ in range(prefill.request.rows)]
        if new:
            self._sampler.extend([prefill.sampling for prefill in new])
            parts += [prefill.state for prefill in new]
            firsts = [(each.request.tokens or each.request.prompt)[-1] for each in new]
            ids.append((np.array(firsts, np.int32), range(len(new))))
        rows: dict[R, range] = {}
        owners: list[R] = []
        for request in [*staying, *(prefill.request for prefill in joining)]:
            rows[request] = range(len(owners), len(owners) + request.rows)
            owners += [request] * request.rows
        return rows, self._gather(parts, owners), self._network_step.gather(ids)

    def _parents(self, step: _Step[R, S], staying: list[R]) -> tuple[list[int], Any]:
        """For each row that goes on: its row in `step`, and its token."""
        if not step.searched:
            parents = [step.rows[request][0] for request in staying]
            return parents, self._network_step.gather([(step.sampled.ids, parents)])
        choices = [
            (step.rows[request][parent], token)
            for request in staying
            for parent, token in step.searched.get(request) or [(0, request.tokens[-1])]
        ]
        return [row for row, _ in choices], np.array([token for _, token in choices], np.int32)

    def _deliver(self, step: _Step[R, S]) -> None:
        step.delivered = True
        sampled = step.sampled
        ids, checksums = sampled.ids.tolist(), sampled.checksums.tolist()
        logprobs = [None] * len(ids) if sampled.logprobs is None else sampled.logprobs.tolist()
        for request, rows in step.rows.items():
            if request.done:
                continue
            row = rows[0]
            position = len(request.prompt) - 1 + len(request.tokens)
            if _within(request.logit_positions, position, position + 1):
                with np.errstate(all="ignore"):
                    request.on_logits(queued(step.logits[row : row + 1]))
            if not (request.sampling.forced or math.isfinite(sum(checksums[row : rows.stop]))):
                request.finish("error", _not_finite())
            elif len(rows) > 1:
                logits = sampled.logits[row : rows.stop]
                step.searched[request] = request.search(self.backend.xp, logits)
            else:
                count = len(request.tokens)
                request.accept(ids[row], logprobs[row])
                if len(request.tokens) > count:
                    self._reached(request, (step.state, rows))


def _needs_host(request: Request) -> bool:
    """A beam search, or a grammar, must see each token before the next can be chosen."""
    return request.rows > 1 or request.sampling.mask is not None


def _within(positions: Sequence[int], start: int, stop: int) -> Sequence[int]:
    """Those of the rising `positions` that are from `start` up to `stop`."""
    return positions[bisect_left(positions, start) : bisect_left(positions, stop)]
