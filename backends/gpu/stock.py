"""A GPU backend from stock MLX operations alone: weights, precisions and plain definitions."""

import gc
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends.base import Backend, split_heads
from runner.backends.gpu import recording
from runner.backends.process import guarded
from runner.backends.step import QueuedStep, Step, StepFunction
from runner.backends.tracing import trace_per_signature
from runner.backends.types import Function, Graph, KeysValues, Matrix, Projection
from runner.weights.quantize import Quantized

MAX_TRACES = 64  # of one function; the least recently used goes first


@dataclass(frozen=True, eq=False)
class GpuMatrix(Matrix):
    """Its arrays are the (outputs, inputs) weight, or else MLX's words, scales and biases."""

    @cached_property
    def transposed(self) -> mx.array:
        """A second copy of a dense weight, made when first asked for."""
        copied = mx.contiguous(self.arrays[0].T)
        mx.eval(copied)
        return copied

    @property
    def is_transposed(self) -> bool:
        return "transposed" in vars(self)


class Stock(Backend):
    """Matrices and their products are 16-bit; state, sums and the residual stream are float32."""

    device = mx.gpu
    precisions = ("float16", "bfloat16", "float32", "int8", "int4")
    xp: ClassVar[Any] = mx
    runs_ahead = True
    prefill_chunk_size = 2048
    # The entry of `mx.device_info` that says how many bytes a process can have.
    memory_entry: ClassVar[str]

    def __init__(self, precision: str = "auto", threads: int | None = None) -> None:
        # MLX reads this at its first matrix product. TF32 would give float32 a 10-bit mantissa.
        os.environ["MLX_ENABLE_TF32"] = "0"
        super().__init__(precision, threads)
        # A dropped model waits for Python's collector, which knows nothing of the card's memory.
        if mx.get_active_memory() > self.memory() // 64:
            gc.collect()
        self.dtype = mx.float16 if self.bits else getattr(mx, self.precision)
        # A few windows fill the card. float32 attention also holds all its scores.
        self.encoder_batch_size = 2 if self.dtype == mx.float32 else 4
        self._compiled_steps = lru_cache(MAX_TRACES)(self.compile)

    def memory(self) -> int:
        return int(mx.device_info(mx.Device(self.device))[self.memory_entry])

    def buffer_cache_limit(self) -> int:
        return self.memory() // 4

    def compile(self, function: Function) -> Function:
        def trace(graph: Graph, _examples: Sequence[mx.array]) -> Graph:
            # A new function each time: MLX files its traces under the function, for good.
            compiled = mx.compile(guarded(graph))
            return lambda *arrays: (graph if recording.current() else compiled)(*arrays)

        return trace_per_signature(function, trace, MAX_TRACES)

    def compile_step(self, function: StepFunction) -> Step:
        return QueuedStep(self._compiled_steps(function))

    def for_sampling(self, logits: mx.array) -> mx.array:
        return logits

    # Weights

    def upload(self, values: NDArray[Any], dtype: mx.Dtype | None = None) -> mx.array:
        """Queued, so that the host's copy can go and any thread can use it."""
        with self.active():
            array = self.to_device(np.ascontiguousarray(values))
            array = array.astype(dtype or array.dtype)
            mx.async_eval(array)  # type: ignore[no-untyped-call]
        return array

    def constant(self, values: NDArray[Any]) -> mx.array:
        return self.upload(values, mx.float32)

    def pack_dense(self, weight: NDArray[Any]) -> Matrix:
        return GpuMatrix(weight.shape[0], weight.shape[1], (self.upload(weight, self.dtype),))

    def pack_quantized(self, weight: Quantized) -> Matrix:
        levels = (self.upload(part, self.dtype) for part in (weight.scales, weight.biases))
        arrays = (self.upload(weight.words), *levels)
        return GpuMatrix(*weight.shape, arrays, weight.bits, weight.group)

    def pack_table(self, table: NDArray[Any]) -> mx.array:
        return self.upload(table, None if table.itemsize == 2 else self.dtype)

    def unpack(self, matrix: Matrix) -> mx.array:
        """(outputs, inputs). On CUDA, MLX's own quantised product compiles for a minute."""
        if matrix.bits is None:
            return matrix.arrays[0]
        words, scales, biases = matrix.arrays
        return mx.dequantize(words, scales, biases, group_size=matrix.group, bits=matrix.bits)

    # Operations

    def embed(self, table: mx.array, ids: Any) -> mx.array:
        return mx.take(table, self.to_device(ids), axis=0).astype(mx.float32)

    def matmul(self, a: mx.array, b: mx.array) -> mx.array:
        return (a @ b).astype(mx.float32)

    def product(
        self, x: mx.array, matrix: Matrix, bias: mx.array | None = None, scale: float = 1.0
    ) -> mx.array:
        """`x @ matrix.T * scale + bias` by MLX, scaled before it is rounded to 16 bits."""
        weight = self.unpack(matrix).T
        if bias is None and scale == 1:
            return x @ weight
        added = mx.zeros(matrix.outputs, self.dtype) if bias is None else bias.astype(self.dtype)
        return mx.addmm(added, x, weight, alpha=scale)

    def linear(
        self,
        x: mx.array,
        projection: Projection,
        gate: mx.array | None = None,
        residual: mx.array | None = None,
    ) -> mx.array:
        packed = projection.matrix
        matrix = Matrix(packed.outputs, packed.inputs, (self.unpack(packed),))
        return super().linear(x, projection._replace(matrix=matrix), gate, residual)

    def attention(
        self,
        queries: mx.array,
        source: KeysValues,
        items: mx.array | None = None,
        spans: mx.array | None = None,
    ) -> mx.array:
        if queries.size == 0:
            return queries
        keys, values = (part if items is None else part[items] for part in source)
        heads, size = keys.shape[2:]
        visible = None
        if spans is not None:
            positions = mx.arange(keys.shape[1])
            visible = ((spans[:, :1] <= positions) & (positions < spans[:, 1:]))[:, None, None]
        answers = mx.fast.scaled_dot_product_attention(
            split_heads(queries.astype(self.dtype), heads),
            keys.swapaxes(1, 2),
            values.swapaxes(1, 2),
            scale=size**-0.5,
            mask=visible,
        )
        return answers.swapaxes(1, 2).flatten(2)
