"""Each operation as one launch of a custom kernel, where that kernel works."""

import copy
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import mlx.core as mx

from runner.backends.gpu import plans
from runner.backends.gpu.checks import CHECKS, find_fault
from runner.backends.gpu.launch import Launch
from runner.backends.gpu.stock import Stock
from runner.backends.types import (
    KeysValues,
    KvCache,
    Projection,
    Wkv4Weights,
    Wkv6Inputs,
    Wkv6Weights,
    Wkv7Inputs,
    Wkv7Weights,
)
from runner.errors import RunnerWarning

# What a deep RWKV adds to its residual stream can pass 65504, float16's greatest. Such a
# product is divided by this before it is rounded to 16 bits, and multiplied after.
HEADROOM = 64.0


class Custom(Stock):
    """With few rows, launches are the cost: activations stay float32 and every kernel is ours.

    With many, activations are 16-bit, and products and attention go to MLX's tuned libraries.
    """

    few_rows: ClassVar[int]

    def __init__(self, precision: str = "auto", threads: int | None = None) -> None:
        super().__init__(precision, threads)
        self.verdicts: dict[str, bool] = {}

    @abstractmethod
    def launch(self, launch: Launch) -> list[mx.array]:
        """Compile the kernel if this is its first use, and queue it."""

    def works(self, kernel: str) -> bool:
        """Whether the kernel compiles here and agrees with its plain definition. Tried once."""
        if kernel not in self.verdicts:
            trusting = copy.copy(self)
            trusting.verdicts = dict.fromkeys(CHECKS, True)
            fault = find_fault(kernel, trusting)
            self.verdicts[kernel] = fault is None
            if fault:
                message = f"the {self.name} {kernel} kernel {fault}; using slower plain operations"
                warnings.warn(message, RunnerWarning, stacklevel=1)
        return self.verdicts[kernel]

    def _is_few(self, x: mx.array) -> bool:
        return x.size <= self.few_rows * x.shape[-1]

    def _result_type(self, x: mx.array) -> mx.Dtype:
        return mx.float32 if self._is_few(x) else self.dtype

    def _streams(self, x: mx.array, projection: Projection) -> bool:
        """Whether this product is one for our kernel, which streams the weights past few rows."""
        fits = x.size > 0 and self._is_few(x) and plans.fits_linear(projection.matrix)
        return fits and self.works("linear")

    def embed(self, table: mx.array, ids: Any) -> mx.array:
        if not (ids.size and self.works("embed")):
            return super().embed(table, ids)
        return self.launch(plans.embed(table, ids if isinstance(ids, mx.array) else mx.array(ids)))[
            0
        ]

    def linear(
        self,
        x: mx.array,
        projection: Projection,
        gate: mx.array | None = None,
        residual: mx.array | None = None,
    ) -> mx.array:
        if self._streams(x, projection):
            return self.launch(plans.linear([x], [projection], gate, residual))[0]
        matrix, bias, activation = projection
        if not (x.size and matrix.outputs and self.works("epilogue")):
            return super().linear(x, projection, gate, residual)
        x, weight = x.astype(self.dtype), self.unpack(matrix).T
        if activation == "none" and gate is None and residual is None:
            return x @ weight if bias is None else mx.addmm(bias.astype(self.dtype), x, weight)
        if residual is not None and self.dtype == mx.float16:
            nothing = mx.zeros(matrix.outputs, self.dtype)
            product, scale = mx.addmm(nothing, x, weight, alpha=1 / HEADROOM), HEADROOM
        else:
            product, scale = x @ weight, 1.0
        dtype = self.dtype if residual is None else mx.float32
        return self.launch(plans.epilogue(product, scale, projection, gate, residual, dtype))[0]

    def linears(
        self, inputs: Sequence[mx.array], projections: Sequence[Projection]
    ) -> list[mx.array]:
        if not all(map(self._streams, inputs, projections)):
            return super().linears(inputs, projections)
        results: dict[int, mx.array] = {}
        for group in plans.linear_groups(projections):
            plan = plans.linear([inputs[i] for i in group], [projections[i] for i in group])
            results.update(zip(group, self.launch(plan), strict=True))
        return [results[index] for index in range(len(inputs))]

    def layer_norm(
        self, x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float
    ) -> mx.array:
        if not (x.size and self.works("layer_norm")):
            return super().layer_norm(x, weight, bias, eps)
        return self.launch(plans.layer_norm(x, weight, bias, eps, self._result_type(x)))[0]

    def attention(
        self,
        queries: mx.array,
        source: KeysValues,
        items: mx.array | None = None,
        spans: mx.array | None = None,
    ) -> mx.array:
        # Ours reads each row's item where it lies, and needs no new plan for a new prompt length.
        suits = queries.size and (items is not None or self._is_few(queries))
        fits = source.keys.size and source.keys.shape[3] in plans.ATTENTION_HEAD_SIZES
        if not (spans is None and suits and fits and self.works("attention")):
            return super().attention(queries, source, items, spans)
        return self.launch(plans.attention(queries, source, items, self._result_type(queries)))[0]

    def new_cache(self, slots: int, width: int) -> KvCache:
        """The (slots, 2, width) storage, which the kernel writes in place, and a ticket.

        MLX cannot see that write. So each launch takes the last one's ticket and gives a new
        one, which puts them in order.
        """
        self.works("cached_attention")  # `compile` must know before it traces a step
        return KvCache(mx.zeros((slots, 2, width), self.dtype), mx.zeros(1, mx.int32))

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
        storage, ticket = cache
        fits = queries.size and queries.shape[2] // heads in plans.ATTENTION_HEAD_SIZES
        if fits and self.works("cached_attention"):
            dtype = self._result_type(queries)
            plan = plans.cached_attention(
                (queries, keys, values), heads, cache, slots, start, dtype
            )
            answers, ticket = self.launch(plan)
            return answers, KvCache(storage, ticket)
        plain = KvCache(storage[:, 0], storage[:, 1])
        answers, plain = super().cached_attention(queries, keys, values, heads, plain, slots, start)
        return answers, KvCache(mx.stack(list(plain), axis=1), ticket)

    def token_shift(
        self, x: mx.array, previous: mx.array, mixes: Sequence[mx.array]
    ) -> tuple[list[mx.array], mx.array]:
        if not (x.size and self.works("token_shift")):
            return super().token_shift(x, previous, mixes)
        *mixed, last = self.launch(plans.token_shift(x, previous, mixes, self._result_type(x)))
        return mixed, last

    def wkv4(
        self, r: mx.array, k: mx.array, v: mx.array, weights: Wkv4Weights, state: mx.array
    ) -> tuple[mx.array, mx.array]:
        if not (r.size and self.works("wkv4")):
            return super().wkv4(r, k, v, weights, state)
        y, state = self.launch(plans.wkv4(r, k, v, weights, state))
        return y, state

    def wkv6(
        self, inputs: Wkv6Inputs, weights: Wkv6Weights, state: mx.array
    ) -> tuple[mx.array, mx.array]:
        if not (inputs.r.size and state.shape[2] in plans.WKV_HEAD_SIZES and self.works("wkv6")):
            return super().wkv6(inputs, weights, state)
        y, state = self.launch(plans.wkv6(inputs, weights, state))
        return y, state

    def wkv7(
        self, inputs: Wkv7Inputs, weights: Wkv7Weights, state: mx.array
    ) -> tuple[mx.array, mx.array]:
        if not (inputs.r.size and state.shape[2] in plans.WKV_HEAD_SIZES and self.works("wkv7")):
            return super().wkv7(inputs, weights, state)
        y, state = self.launch(plans.wkv7(inputs, weights, state))
        return y, state
