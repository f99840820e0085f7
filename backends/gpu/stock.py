"""A GPU backend from stock MLX operations alone: weights, precisions and plain definitions."""

import os
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends.base import Backend, split_heads, to_mlx
from runner.backends.types import KeysValues, Matrix, Projection
from runner.weights.quantize import Quantized

# MLX reads this once, at its first matrix product. TF32 would give float32 a 10-bit mantissa.
os.environ["MLX_ENABLE_TF32"] = "0"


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
        super().__init__(precision, threads)
        self.dtype = mx.float16 if self.bits else getattr(mx, self.precision)
        # A few windows fill the card. float32 attention also holds all its scores.
        self.encoder_batch_size = 2 if self.dtype == mx.float32 else 8

    def memory(self) -> int:
        return int(mx.device_info(mx.Device(self.device))[self.memory_entry])

    def buffer_cache_limit(self) -> int:
        return self.memory() // 4

    def for_sampling(self, logits: mx.array) -> mx.array:
        return logits

    # Weights

    def upload(self, values: NDArray[Any], dtype: mx.Dtype | None = None) -> mx.array:
        """Evaluated, so that the host's copy can go and any thread can use it."""
        with self.active():
            array = to_mlx(np.ascontiguousarray(values))
            array = self.settle(array.astype(dtype or array.dtype))
            mx.eval(array)
        return array

    def settle(self, array: mx.array) -> mx.array:
        """The array, in the memory where the GPU reads it fastest."""
        return array

    def constant(self, values: NDArray[Any]) -> mx.array:
        return self.upload(values, mx.float32)

    def pack_dense(self, weight: NDArray[Any]) -> Matrix:
        return Matrix(weight.shape[0], weight.shape[1], (self.upload(weight, self.dtype),))

    def pack_quantized(self, weight: Quantized) -> Matrix:
        levels = (self.upload(part, self.dtype) for part in (weight.scales, weight.biases))
        arrays = (self.upload(weight.words), *levels)
        return Matrix(*weight.shape, arrays, weight.bits, weight.group)

    def pack_table(self, table: NDArray[Any]) -> mx.array:
        return self.upload(table, None if table.itemsize == 2 else self.dtype)

    def unpack(self, matrix: Matrix) -> mx.array:
        """(outputs, inputs). MLX's own product with many quantised rows compiles for a minute."""
        if matrix.bits is None:
            return matrix.arrays[0]
        words, scales, biases = matrix.arrays
        return mx.dequantize(words, scales, biases, group_size=matrix.group, bits=matrix.bits)

    # Operations

    def embed(self, table: mx.array, ids: Any) -> mx.array:
        rows = ids if isinstance(ids, mx.array) else mx.array(ids)
        return mx.take(table, rows, axis=0).astype(mx.float32)

    def matmul(self, a: mx.array, b: mx.array) -> mx.array:
        return (a @ b).astype(mx.float32)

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
        if spans is not None:
            return super().attention(queries, source, items, spans)
        keys, values = (part if items is None else part[items] for part in source)
        heads, size = keys.shape[2:]
        answers = mx.fast.scaled_dot_product_attention(
            split_heads(queries.astype(self.dtype), heads),
            keys.swapaxes(1, 2),
            values.swapaxes(1, 2),
            scale=size**-0.5,
        )
        return answers.swapaxes(1, 2).flatten(2)
