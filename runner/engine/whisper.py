"""The engine for Whisper. Each row attends to one encoded window, of any recording."""

import time
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends.types import KeysValues, KvCache
from runner.engine.base import Engine, Rows, queued
from runner.engine.beams import BeamSearch
from runner.engine.hypothesis import Hypothesis
from runner.engine.request import GREEDY, Request
from runner.engine.sampler import Sampling
from runner.models.whisper.network import AUDIO_POSITIONS, Placement, WhisperNetwork


@dataclass(eq=False)
class EncodedWindow:
    """Up to 30 s of audio, encoded for its first request and kept until `WhisperEngine.release`."""

    mel: NDArray[np.float32]  # (frames, bins)
    origin: Any = None  # the client's note of where it is from
    features: mx.array | None = None  # (1, AUDIO_POSITIONS, width)


class WhisperRequest(Request):
    """A question to the decoder about one window. With no `max_tokens` it only reads its prompt.

    It attends to the window's audio positions in `span`, or else to all.
    """

    def __init__(
        self,
        window: EncodedWindow,
        prompt: Sequence[int],
        max_tokens: int = 0,
        sampling: Sampling = GREEDY,
        span: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(prompt, max_tokens, sampling)
        self.window, self.span = window, span
        if not max_tokens:
            self.prefill_length = len(prompt)
        # Set it to a list to get each prefill chunk's cross-attention queries, a block at a time.
        self.queries: list[Sequence[mx.array]] | None = None


class DecodingRequest(WhisperRequest):
    """Decodes until eot, a loop or the token limit. Its sampling must give log-probabilities."""

    def __init__(
        self,
        window: EncodedWindow,
        prompt: Sequence[int],
        max_tokens: int,
        sampling: Sampling,
        eot: int,
        beam_size: int = 1,
        cut_loops: bool = False,
    ) -> None:
        super().__init__(window, prompt, max_tokens, sampling)
        self.rows = beam_size
        self.hypothesis = Hypothesis()  # the best so far
        self._extend = partial(Hypothesis.extended, eot=eot, cut_loops=cut_loops)
        self.beams = BeamSearch(beam_size, self._extend)
        self._steps = 0

    def accept(self, token: int, logprob: float | None) -> None:
        assert logprob is not None
        self.hypothesis = self._extend(self.hypothesis, token, logprob)
        if self.hypothesis.finished:
            self.finish("stop")
        super().accept(token, logprob)

    def search(self, xp: Any, logits: Any) -> list[tuple[int, int]]:
        parents = self.beams.step(xp, logits)
        self.hypothesis = self.beams.best()
        self._steps += 1
        if not parents or self._steps == self.max_tokens:
            self.finish("length" if parents else "stop")
        choices = list(zip(parents, (one.tokens[-1] for one in self.beams.open), strict=True))
        return choices + choices[:1] * (self.rows - len(choices))  # spare rows idle


@dataclass(frozen=True)
class _State:
    """Where each row's past is in the self-attention cache. The caches are the engine's."""

    placement: Placement
    lengths: NDArray[np.int32]  # (rows,): tokens so far


class WhisperEngine(Engine[WhisperRequest, _State]):
    """It holds up to `windows` encoded windows; a request for one more waits for a `release`."""

    def __init__(
        self, network: WhisperNetwork, windows: int, capacity: int, lockstep: bool = False
    ) -> None:
        super().__init__(network.backend, network.decoder.step, capacity, lockstep)
        self.windows = windows
        self.encode_s = 0.0  # spent in the encoder and on cross-attention keys and values
        self._encoder, self._decoder = network.encoder, network.decoder
        self._items: dict[EncodedWindow, int] = {}  # each window's place in `_audio`
        self._lanes: dict[WhisperRequest, list[int]] = {}  # each row's own run of `_cache`'s slots
        self._shared: tuple[list[KvCache], list[KeysValues]] = [], []  # each block's

    @property
    def _cache(self) -> list[KvCache]:
        return self._shared[0]

    @property
    def _audio(self) -> list[KeysValues]:
        return self._shared[1]

    @property
    def audio_bytes(self) -> int:
        """Of the cross-attention keys and values that it has room for."""
        return sum(part.nbytes for pair in self._audio for part in pair)

    def release(self, window: EncodedWindow) -> None:
        """The client has no more requests about it."""
        self._items.pop(window, None)
        window.features = None

    def snapshot(self, request: WhisperRequest) -> Hypothesis:
        if isinstance(request, DecodingRequest):
            return request.hypothesis
        return Hypothesis(tuple(request.tokens))

    def _admit(self, requests: Sequence[WhisperRequest]) -> dict[WhisperRequest, _State]:
        self._encode([request.window for request in requests])
        self._lanes = {request: own for request, own in self._lanes.items() if not request.done}
        free = sorted(set(range(self.capacity)).difference(*self._lanes.values()))
        slots, zero = np.zeros((1, self._decoder.n_text_ctx), np.int32), np.zeros(1, np.int32)
        blank = _State(Placement(slots, zero, None), zero)
        admitted = {}
        for request in requests:
            if request.window in self._items and request.rows <= len(free):
                self._lanes[request], free = free[: request.rows], free[request.rows :]
                admitted[request] = blank
        return admitted

    def _encode(self, wanted: Iterable[EncodedWindow]) -> None:
        """On a CPU one pass of the encoder, so that the rows being decoded wait for no more."""
        began, size = time.perf_counter(), self.backend.encoder_batch_size
        new = [window for window in dict.fromkeys(wanted) if window not in self._items]
        free = sorted(set(range(self.windows)) - set(self._items.values()))
        new = new[: len(free) if self.lockstep or self.backend.runs_ahead else min(len(free), size)]
        if new and not self._audio:
            key = self._decoder.step, self.windows, self.capacity
            self._shared = self.backend.lend(self, key, self._new_caches)
        for first in range(0, len(new), size):
            windows = new[first : first + size]
            features = self._encoder([each.mel for each in windows])
            items, free = free[: len(windows)], free[len(windows) :]
            self._shared = self._cache, self._decoder.store_audio(self._audio, items, features)
            rows = queued([features[row : row + 1] for row in range(len(windows))])
            for window, item, own in zip(windows, items, rows, strict=True):
                self._items[window], window.features = item, own
        self.encode_s += time.perf_counter() - began

    def _new_caches(self) -> tuple[list[KvCache], list[KeysValues]]:
        return self._decoder.new_cache(self.capacity), self._decoder.new_audio(self.windows)

    def _gather(self, parts: Sequence[Rows[_State]], requests: Sequence[WhisperRequest]) -> _State:
        slots = np.concatenate([state.placement.slots[list(rows)] for state, rows in parts])
        lengths = np.concatenate([state.lengths[list(rows)] for state, rows in parts])
        # A row writes what is to come in its own lane, so beams share a past with no copy.
        seen: Counter[WhisperRequest] = Counter()
        context = self._decoder.n_text_ctx
        for row, request in enumerate(requests):
            lane = self._lanes[request][seen[request]]
            slots[row, lengths[row] :] = 1 + lane * context + np.arange(lengths[row], context)
            seen[request] += 1
        items = np.array([self._items[request.window] for request in requests], np.int32)
        spans = [request.span or (0, AUDIO_POSITIONS) for request in requests]
        narrowed = any(request.span for request in requests)
        placement = Placement(slots, items, np.array(spans, np.int32) if narrowed else None)
        return _State(placement, lengths)

    def _forward(
        self, ids: Any, state: _State, requests: Iterable[WhisperRequest]
    ) -> tuple[mx.array, _State]:
        x, cache, queries = self._decoder(
            ids, state.lengths, state.placement, self._cache, self._audio
        )
        self._shared = cache, self._audio
        for row, request in enumerate(requests):
            if request.queries is not None:
                request.queries.append(queued([part[row : row + 1] for part in queries]))
        return x, replace(state, lengths=state.lengths + np.int32(ids.shape[1]))

    def _step(self, ids: Any, state: _State) -> tuple[Any, _State]:
        rows = ids, state.lengths, state.placement
        logits, self._shared = self._network_step(rows, self._shared)
        return logits, _State(state.placement, state.lengths + np.int32(1))

    def _logits(self, features: mx.array) -> mx.array:
        return self._decoder.logits(features)

    def _settle(self, features: mx.array, state: _State) -> None:
        """A GPU is still encoding, so the first step is made ready meanwhile."""
        (queued if self.backend.runs_ahead else mx.eval)(features)

    def _prefill_key(self, request: WhisperRequest) -> Hashable:
        return request if request.queries is not None else None  # a long text fills a chunk alone

    def _recover(self) -> None:
        """The caches may be half written, so the windows are encoded again when next needed."""
        super()._recover()
        self._items, self._shared = {}, ([], [])
