"""The fast CPU backend: the threaded SIMD kernels in native/, as MLX primitives."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends import host, sampling
from runner.backends.base import FLOAT32, Backend
from runner.backends.process import guarded
from runner.backends.tracing import trace_per_signature
from runner.backends.types import (
    Function,
    Graph,
    KeysValues,
    KvCache,
    Matrix,
    Norm,
    Projection,
    Wkv4Weights,
    Wkv6Inputs,
    Wkv6Weights,
    Wkv7Inputs,
    Wkv7Weights,
)
from runner.errors import BackendError
from runner.weights.quantize import GROUP, Quantized

if TYPE_CHECKING:
    from runner.backends import _native

_MAX_PROGRAMS = 64  # for each function; a new set of shapes takes about a millisecond to record
# Add one when any kernel gives a family other bits in int8 or int4: see `Backend.arithmetic`.
_REVISIONS = {"rwkv": 2, "whisper": 2}


@cache
def _extension() -> Any:
    """The extension, tried once: one built for another MLX imports, then rejects every array."""
    try:
        module = import_module("runner.backends._native")
        module.Program.signature([mx.array(0)])
    except (ImportError, TypeError) as error:
        missing = isinstance(error, ModuleNotFoundError)
        problem = "were not built" if missing else f"do not load ({str(error).splitlines()[0]})"
        raise BackendError(
            f"its kernels {problem}; install a C++20 compiler (g++, or Xcode's command line "
            "tools), then reinstall runner with pip's --force-reinstall --no-cache-dir"
        ) from error
    return module


def _build() -> str:
    """The fastest build of the kernels that this processor runs, or the one asked for."""
    builds: list[str] = _extension().builds()
    chosen = os.environ.get("RUNNER_KERNELS") or builds[0]
    if chosen not in builds:
        raise BackendError(f"RUNNER_KERNELS is {chosen}; this processor runs {', '.join(builds)}")
    return chosen


def open_engine(threads: int) -> "_native.Engine":
    """The kernels and a thread pool. Raises BackendError if they are not installed."""
    engine: _native.Engine = _extension().Engine(_build(), threads)
    return engine


def as_byte_rows(weight: NDArray[Any]) -> tuple[NDArray[np.uint8], "_native.Format"]:
    """A matrix as the kernels take it, with no copy if it is contiguous and in a type they read."""
    if weight.dtype.name not in ("float16", "bfloat16") or not weight.dtype.isnative:
        weight = weight.astype(np.float32, copy=False)
    return np.ascontiguousarray(weight).view(np.uint8), _extension().Format[weight.dtype.name]


@dataclass(frozen=True, eq=False)
class _Packed(Matrix):
    packed: "_native.PackedMatrix" = field(kw_only=True)

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes


class Accelerate(Backend):
    name = "accelerate"

    def __init__(self, precision: str = "auto", threads: int | None = None) -> None:
        super().__init__(precision, threads)
        self._module = _extension()
        self._engine = open_engine(self.threads)

    @classmethod
    def find_device(cls) -> str:
        return f"{host.processor_name()} ({_build()})"

    def arithmetic(self, family: str) -> str:
        # Apple's BLAS, which takes the convolutions, may differ from one Mac to the next.
        where = self.find_device() if sys.platform == "darwin" else _build()
        return f"accelerate {_REVISIONS[family]} ({where})" if self.bits else FLOAT32

    def compile(self, function: Function) -> Function:
        program_type: type[_native.Program] = self._module.Program

        def record(graph: Graph, examples: Sequence[mx.array]) -> Graph:
            with self.active():
                program = program_type(guarded(lambda arrays: graph(*arrays)), examples)
            return lambda *arrays: program(arrays)

        return trace_per_signature(function, record, _MAX_PROGRAMS, program_type.signature)

    def quantize(self, weight: NDArray[Any], bits: int) -> Quantized:
        outputs, inputs = weight.shape
        words = np.empty((outputs, inputs * bits // 32), np.uint32)
        scales, biases = np.empty((2, outputs, inputs // GROUP), np.uint16)
        target = self._module.Format[f"int{bits}"]
        self._engine.quantize(*as_byte_rows(weight), words, scales, biases, target)
        return Quantized(words, scales.view(np.float16), biases.view(np.float16), bits)

    def pack_dense(self, weight: NDArray[Any]) -> Matrix:
        packed = self._engine.pack(*as_byte_rows(weight))
        return _Packed(weight.shape[0], weight.shape[1], (), packed=packed)

    def pack_quantized(self, weight: Quantized) -> Matrix:
        scales, biases = (
            np.require(part, np.float16, ["C", "A"]).view(np.uint16)
            for part in (weight.scales, weight.biases)
        )
        words, stored = (
            np.require(weight.words, None, ["C", "A"]),
            self._module.Format[f"int{weight.bits}"],
        )
        packed = self._engine.pack_quantized(words, scales, biases, stored)
        return _Packed(*weight.shape, (), weight.bits, weight.group, packed=packed)

    def for_sparse_inputs(self, matrix: Matrix) -> Matrix:
        assert isinstance(matrix, _Packed), "the matrix was packed by another backend"
        return replace(matrix, packed=self._engine.for_sparse_inputs(matrix.packed))

    def _native_projection(self, projection: Projection) -> Any:
        matrix, bias, activation = projection
        assert isinstance(matrix, _Packed), "the matrix was packed by another backend"
        return matrix.packed, bias, self._module.Activation[activation]

    def linear(
        self,
        x: mx.array,
        projection: Projection,
        gate: mx.array | None = None,
        residual: mx.array | None = None,
    ) -> mx.array:
        return self._linears([x], [projection], gate, residual)[0]

    def linears(
        self, inputs: Sequence[mx.array], projections: Sequence[Projection]
    ) -> list[mx.array]:
        return self._linears(inputs, projections)

    def sparse_linear(
        self,
        x: mx.array,
        projection: Projection,
        gate: mx.array | None = None,
        residual: mx.array | None = None,
    ) -> mx.array:
        return self._linears([x], [projection], gate, residual, sparse=True)[0]

    def normed_linears(
        self, x: mx.array, norm: Norm, projections: Sequence[Projection]
    ) -> list[mx.array]:
        if not all(projection.matrix.bits for projection in projections):
            return super().normed_linears(x, norm, projections)
        return self._linears([x] * len(projections), projections, norm=norm)

    def feed_forward(self, x: mx.array, norm: Norm, up: Projection, down: Projection) -> mx.array:
        if not (up.matrix.bits and down.matrix.group == GROUP):
            return super().feed_forward(x, norm, up, down)
        return self._engine.feed_forward(x, norm, *map(self._native_projection, (up, down)))

    def _linears(
        self,
        inputs: Sequence[mx.array],
        projections: Sequence[Projection],
        gate: mx.array | None = None,
        residual: mx.array | None = None,
        norm: Norm | None = None,
        sparse: bool = False,
    ) -> list[mx.array]:
        native = [self._native_projection(each) for each in projections]
        return self._engine.linears(inputs, native, gate, residual, norm, sparse)

    def unfold(self, x: mx.array, taps: int, stride: int) -> mx.array:
        return self._engine.unfold(x, taps, stride)

    def layer_norm(
        self, x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float
    ) -> mx.array:
        return self._engine.layer_norm(x, weight, bias, eps)

    def _attends_in_integers(self, width: int, heads: int) -> bool:
        return self.bits is not None and width == heads * GROUP

    def keys_values(self, keys: mx.array, values: mx.array, heads: int) -> KeysValues:
        quantized = self._attends_in_integers(keys.shape[-1], heads)
        return KeysValues(*self._engine.keys_values(keys, values, heads, quantized))

    def new_keys_values(self, items: int, length: int, width: int, heads: int) -> KeysValues:
        quantized = self._attends_in_integers(width, heads)
        return KeysValues(*self._engine.new_keys_values(items, length, width, heads, quantized))

    def store_keys_values(
        self, pool: KeysValues, item: int, keys: mx.array, values: mx.array
    ) -> KeysValues:
        return KeysValues(*self._engine.store_keys_values(*pool, item, keys, values))

    def attention(
        self,
        queries: mx.array,
        source: KeysValues,
        items: mx.array | None = None,
        spans: mx.array | None = None,
    ) -> mx.array:
        return self._engine.attention(queries, *source, items, spans)

    def new_cache(self, slots: int, width: int) -> KvCache:
        return KvCache(*self._engine.new_cache(slots, width))

    def cached_attention(
        self,
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        heads: int,
        cache: KvCache,
        slots: mx.array,
        start: mx.array,
    ) -> tuple[mx.array, KvCache]:
        y, *after = self._engine.cached_attention(
            queries, keys, values, heads, *cache, slots, start
        )
        return y, KvCache(*after)

    def token_shift(
        self, x: mx.array, previous: mx.array, mixes: Sequence[mx.array]
    ) -> tuple[list[mx.array], mx.array]:
        *mixed, last = self._engine.token_shift(x, previous, mixes)
        return mixed, last

    def wkv4(
        self, r: mx.array, k: mx.array, v: mx.array, weights: Wkv4Weights, state: mx.array
    ) -> tuple[mx.array, mx.array]:
        sequences = [r, weights.decay, k, v, None, None, None, None]
        y, state = self._engine.wkv(4, sequences, [weights.bonus, None, None, None, None], state)
        return y, state

    def wkv6(
        self, inputs: Wkv6Inputs, weights: Wkv6Weights, state: mx.array
    ) -> tuple[mx.array, mx.array]:
        r, w, k, v, gate = inputs
        bonus, *norm = weights
        sequences = [r, w, k, v, None, gate, None, None]
        y, state = self._engine.wkv(6, sequences, [bonus, None, None, *norm], state)
        return y, state

    def wkv7(
        self, inputs: Wkv7Inputs, weights: Wkv7Weights, state: mx.array
    ) -> tuple[mx.array, mx.array]:
        k_k, k_a, r_k, *norm = weights
        y, state = self._engine.wkv(7, inputs, [r_k, k_k, k_a, *norm], state)
        return y, state

    def timestamp_rules(
        self, logits: Any, vocabulary: sampling.Vocabulary, bans: sampling.Bans
    ) -> Any:
        ruled, (suppress, eot, begin) = np.empty(logits.shape, np.float32), vocabulary
        columns = np.concatenate(bans, axis=1, dtype=np.int32)
        self._engine.timestamp_rules(logits, suppress[None], eot, begin, columns, ruled)
        return ruled

    def sample(self, logits: Any, options: Any, logprobs: bool) -> tuple[Any, Any | None]:
        best = np.empty((len(logits), 1), np.int32)
        totals = np.empty(best.shape, np.float32) if logprobs else None
        self._engine.likeliest(logits, best, totals)
        ids = sampling.draw_rows(logits, options, best[:, 0].copy())
        if totals is None:
            return ids, None
        rows = np.arange(len(ids))
        return ids, logits[rows, ids] - logits[rows, best[:, 0]] - totals[:, 0]
