"""The reference backend: the plain definitions in float32, with NumPy's matrix products."""

import mlx.core as mx
import numpy as np

from runner.backends import host
from runner.backends.base import Backend
from runner.backends.types import KeysValues, KvCache


class Cpu(Backend):
    name = "cpu"

    @classmethod
    def find_device(cls) -> str:
        return host.processor_name()

    def matmul(self, a: mx.array, b: mx.array) -> mx.array:
        # NumPy's BLAS is tuned everywhere, while MLX's is 70 times slower on Linux. NumPy also
        # multiplies each item of a batch on its own, so an item cannot depend on the others.
        with host.blas_threads(self.threads):
            return mx.array(np.asarray(a) @ np.asarray(b))

    # The plain definitions mask what a row cannot see, so that they can be traced. Nothing is
    # traced here, so each row is cut down to the positions that it sees, which is less work.

    def attention(
        self,
        queries: mx.array,
        source: KeysValues,
        items: mx.array | None = None,
        spans: mx.array | None = None,
    ) -> mx.array:
        if spans is None or queries.size == 0:
            return super().attention(queries, source, items)
        chosen = mx.arange(len(queries)) if items is None else items
        rows = []
        for row, (start, end) in enumerate(np.asarray(spans).tolist()):
            if not 0 <= start < end <= source.keys.shape[1]:
                raise ValueError("a span is empty or out of range")
            visible = KeysValues(*(part[:, start:end] for part in source))
            rows.append(super().attention(queries[row : row + 1], visible, chosen[row : row + 1]))
        return mx.concatenate(rows)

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
        if queries.size == 0:
            return queries, cache
        ends = np.asarray(start) + queries.shape[1]
        y = mx.zeros(queries.shape)
        for end in np.unique(ends).tolist():
            rows = mx.array(np.flatnonzero(ends == end))
            y[rows], cache = super().cached_attention(
                queries[rows],
                keys[rows],
                values[rows],
                heads,
                cache,
                slots[rows, :end],
                start[rows],
            )
        return y, cache
