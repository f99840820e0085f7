"""The kernel interface. Each operation has one plain MLX definition that a backend may override.

Sequences are (batch, time, width) and may have any strides.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, TypeVar

import ml_dtypes
import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends import host, process, recurrences, sampling
from runner.backends.default_device import on_device
from runner.backends.step import QueuedStep, Step, StepFunction
from runner.backends.types import (
    Activation,
    Function,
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
from runner.errors import UsageError
from runner.weights.quantize import Quantized, Tensor, can_quantize, dense, quantize

FLOAT32 = "float32"  # the arithmetic that rounds nothing further, in whatever order it sums
Value = TypeVar("Value")

ACTIVATIONS: dict[Activation, Callable[[mx.array], mx.array]] = {
    "none": lambda x: x,
    "gelu": lambda x: x * (1 + mx.erf(x * 0.5**0.5)) / 2,
    "relu2": lambda x: mx.square(mx.maximum(x, 0)),
    "sigmoid": mx.sigmoid,
    "silu": lambda x: x * mx.sigmoid(x),
    "tanh": mx.tanh,
}


def to_mlx(values: NDArray[Any]) -> mx.array:
    """A copy in the same type, except that float64 is narrowed: no GPU takes it."""
    if values.dtype == ml_dtypes.bfloat16:
        return mx.array(values.view(np.uint16)).view(mx.bfloat16)
    return mx.array(values.astype(np.float32) if values.dtype == np.float64 else values)


class Backend(ABC):
    """A device, a precision, and the operations that models are made of."""

    name: ClassVar[str]
    device: ClassVar[mx.DeviceType] = mx.cpu
    # The precisions it can honour; `auto` means the first.
    precisions: ClassVar[tuple[str, ...]] = ("float32", "int8", "int4")
    # The array module that logit rules and sampling are written against; see `for_sampling`.
    xp: ClassVar[Any] = np
    # Whether a decoding loop should queue the next step before it reads this step's token.
    runs_ahead: ClassVar[bool] = False
    # Prompt tokens in one pass: few enough to stay in a CPU's caches, or enough to fill a GPU.
    prefill_chunk_size: ClassVar[int] = 256
    # Rows in a batch past which it gains little, if the memory has room for that many.
    batch_rows: ClassVar[int] = 8
    # Processes that read recordings for it, if it is faster than one interpreter can read them.
    reader_processes: ClassVar[int] = 0
    _process_cache_limit: ClassVar[int] = 0  # MLX has one limit for the whole process

    def __init__(self, precision: str = "auto", threads: int | None = None) -> None:
        process.claim()
        self.precision = self.precisions[0] if precision == "auto" else precision
        if self.precision not in self.precisions:
            raise UsageError(
                f"backend {self.name} cannot compute in {precision}; "
                f"it takes {', '.join(self.precisions)}"
            )
        self.threads = host.thread_count(threads)
        self.bits = {"int8": 8, "int4": 4}.get(self.precision)
        self.dtype = mx.float32  # of the arithmetic
        self.encoder_batch_size = 1  # windows in one pass of Whisper's encoder
        # With no limit, MLX on a GPU or a Mac caches freed buffers until memory is full.
        Backend._process_cache_limit = max(Backend._process_cache_limit, self.buffer_cache_limit())
        mx.set_cache_limit(Backend._process_cache_limit)

    @classmethod
    @abstractmethod
    def find_device(cls) -> str:
        """Describe the hardware, or raise BackendError with the reason it is missing."""

    def arithmetic(self, family: str) -> str:
        """Names how it rounds when it runs that family of models in this precision.

        `compare` holds two runs of one precision and one name to float32's tolerance. Coarser
        rounding magnifies a change in any last bit, so every name but FLOAT32 promises the same
        bits from the same input, and must change whenever they may.
        """
        return FLOAT32

    def memory(self) -> int:
        """Bytes that weights may take."""
        return host.usable_memory()

    def buffer_cache_limit(self) -> int:
        """Bytes of freed buffers that MLX may keep for reuse, which saves page faults."""
        return 96 << 20

    # Running

    def active(self) -> AbstractContextManager[Any]:
        """Stock MLX operations made inside this context run on this backend's device."""
        process.enter()
        return on_device(self.device)

    def compile(self, function: Function) -> Function:
        """The same function, with less overhead a call. Any MLX operation may be used inside.

        Arguments and results are MLX arrays, None and Python scalars, nested in tuples,
        NamedTuples, lists and dicts. A backend may trace the function once for each combination of
        nesting, scalars, shapes and dtypes, and replay the trace from then on. So the function:

        - must not read or evaluate an array that comes from its arguments (`item`, `np.asarray`,
          `mx.eval`, `if array:`). `embed` and `for_sampling` do on a CPU, so call them outside;
        - must be pure. Its side effects happen only while it is traced, and whatever else it
          reads, such as weights, is fixed then. Pass random keys in, and return updated caches;
        - is traced again for each new scalar, so pass a number that often changes as an array.
        """
        return function

    def compile_step(self, function: StepFunction) -> Step:
        """`function(rows, shared) -> (results, shared)` as a decoding step, which a GPU replays.

        `rows` and `results` are nested arrays that have the batch's rows first; `rows` may hold
        NumPy arrays, and earlier results. `shared` holds caches and pools, and is used up.

        The function follows `compile`'s rules, except that it may call `embed` and `for_sampling`.
        Equal functions share their traces. It may also be run on spare rows of zeros, which must do
        no harm. Results are sure to have only `len`, `shape`, `tolist`, and indexing by row.
        """
        return QueuedStep(function) if self.runs_ahead else Step(function)

    def to_device(self, values: NDArray[Any] | mx.array) -> mx.array:
        """A copy of a NumPy array, where the device reads it fastest. MLX's stay as they are."""
        return values if isinstance(values, mx.array) else to_mlx(values)

    def lend(self, owner: object, key: Hashable, make: Callable[[], Value]) -> Value:
        """Caches from `make`, for as long as `owner` lives. They may be an earlier owner's."""
        return make()

    def for_sampling(self, logits: mx.array) -> Any:
        """float32 logits as an `xp` array: NumPy's on a CPU, where stock MLX is not vectorised."""
        mx.eval(logits)  # NumPy would drop a kernel's error, such as a MemoryError
        return np.asarray(logits)

    # Weights

    def constant(self, values: NDArray[Any]) -> mx.array:
        """A small parameter, always float32."""
        return mx.array(values.astype(np.float32, order="C"))

    def pack(self, weight: Tensor, exact: bool = False) -> Matrix:
        """Lay out an (outputs, inputs) weight, quantised if the precision asks and not `exact`."""
        if (
            isinstance(weight, Quantized)
            and self.bits
            and (weight.bits == self.bits or weight.pinned)
        ):
            return self.pack_quantized(weight)
        values = dense(weight)
        if self.bits and not exact and can_quantize(values.shape):
            return self.pack_quantized(self.quantize(values, self.bits))
        return self.pack_dense(values)

    def quantize(self, weight: NDArray[Any], bits: int) -> Quantized:
        return quantize(weight, bits)

    def pack_dense(self, weight: NDArray[Any]) -> Matrix:
        return Matrix(weight.shape[0], weight.shape[1], (self.constant(weight),))

    def pack_quantized(self, weight: Quantized) -> Matrix:
        return self.pack_dense(dense(weight))

    def for_sparse_inputs(self, matrix: Matrix) -> Matrix:
        """The same matrix, laid out for `sparse_linear`. The one passed in is used up."""
        return matrix

    def pack_table(self, table: NDArray[Any]) -> Any:
        """An embedding table. A CPU leaves it mapped from its file: few rows are ever read."""
        return table

    # Operations

    def embed(self, table: Any, ids: Any) -> mx.array:
        """The table's rows, float32. `ids` is a NumPy or MLX array, known to be in range."""
        return self.constant(table[np.asarray(ids)])

    def matmul(self, a: mx.array, b: mx.array) -> mx.array:
        # On a CPU, MLX's CUDA build reads freed memory in an empty product of strided arrays.
        product = a @ b
        return product if product.size else mx.zeros(product.shape, product.dtype)

    def linear(
        self,
        x: mx.array,
        projection: Projection,
        gate: mx.array | None = None,
        residual: mx.array | None = None,
    ) -> mx.array:
        """`activation(x @ matrix.T + bias) * gate + residual`, over the last axis."""
        y = self.matmul(x.astype(self.dtype), projection.matrix.arrays[0].T)
        if projection.bias is not None:
            y = y + projection.bias
        y = ACTIVATIONS[projection.activation](y)
        if gate is not None:
            y = y * gate
        return y if residual is None else y + residual

    def linears(
        self, inputs: Sequence[mx.array], projections: Sequence[Projection]
    ) -> list[mx.array]:
        """A grouped linear: independent layers on equally many rows, which may run as one."""
        return [self.linear(*pair) for pair in zip(inputs, projections, strict=True)]

    def sparse_linear(
        self,
        x: mx.array,
        projection: Projection,
        gate: mx.array | None = None,
        residual: mx.array | None = None,
    ) -> mx.array:
        """`linear` of an input that is mostly zeros, whose weights a backend need not read."""
        return self.linear(x, projection, gate, residual)

    def conv1d(
        self,
        x: mx.array,
        projection: Projection,
        stride: int,
        residual: mx.array | None = None,
    ) -> mx.array:
        """A zero-padded, centred convolution; the matrix is (outputs, taps * width)."""
        taps = projection.matrix.inputs // x.shape[2]
        return self.linear(self.unfold(x, taps, stride), projection, residual=residual)

    def unfold(self, x: mx.array, taps: int, stride: int) -> mx.array:
        """im2col: (batch, time / stride, taps * width), each frame beside its neighbours."""
        padded = mx.pad(x, [(0, 0), (taps // 2, taps // 2), (0, 0)])
        frames = [padded[:, tap : tap + x.shape[1] : stride] for tap in range(taps)]
        return mx.concatenate(frames, axis=-1)

    def layer_norm(
        self, x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float
    ) -> mx.array:
        """Over the last axis, with the biased variance."""
        x = x.astype(mx.float32)
        return mx.fast.layer_norm(x, weight, bias, eps) if x.size else x

    def keys_values(self, keys: mx.array, values: mx.array, heads: int) -> KeysValues:
        """Lay out (items, length, width) keys and values for `attention`."""
        shape = (*keys.shape[:2], heads, keys.shape[2] // heads)
        return KeysValues(*(part.astype(self.dtype).reshape(shape) for part in (keys, values)))

    def new_keys_values(self, items: int, length: int, width: int, heads: int) -> KeysValues:
        """A pool for `attention`, whose items are undefined until `store_keys_values`."""
        shape = (items, length, heads, width // heads)
        return KeysValues(self.allocate(shape), self.allocate(shape))

    def store_keys_values(
        self, pool: KeysValues, item: int, keys: mx.array, values: mx.array
    ) -> KeysValues:
        """Write (n, length, width) keys and values to the pool's items `item` to `item + n`.

        The pool passed in is used up. The write may be in place, so first evaluate any result
        that reads the items being replaced.
        """
        if not 0 <= item <= len(pool.keys) - len(keys):
            raise ValueError("the items do not fit in the pool")
        for stored, new in zip(pool, (keys, values), strict=True):
            stored[item : item + len(new)] = new.reshape(len(new), *stored.shape[1:])
        return pool

    def attention(
        self,
        queries: mx.array,
        source: KeysValues,
        items: mx.array | None = None,
        spans: mx.array | None = None,
    ) -> mx.array:
        """Non-causal attention. Row `i` attends to the source's item `items[i]`, or else `i`.

        With (rows, 2) int32 `spans`, it sees only that item's positions `spans[i, 0]:spans[i, 1]`,
        a slice that must not be empty.
        """
        length, heads = source.keys.shape[1:3]
        keys, values = (part.swapaxes(1, 2) for part in source)
        if items is not None:
            keys, values = keys[items], values[items]
        visible = None
        if spans is not None:
            positions = mx.arange(length)
            visible = ((spans[:, :1] <= positions) & (positions < spans[:, 1:]))[:, None, None]
        return self._attend(split_heads(queries, heads), keys, values, visible)

    def new_cache(self, slots: int, width: int) -> KvCache:
        """Room for `slots` tokens' keys and values, for `cached_attention`."""
        return KvCache(self.allocate((slots, width)), self.allocate((slots, width)))

    def allocate(self, shape: tuple[int, ...]) -> mx.array:
        """Storage for a cache or a pool."""
        return mx.zeros(shape, self.dtype)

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
        """Store new tokens, then attend causally. The cache passed in is used up.

        Row `i`'s token at position `t` lives in the cache at `slots[i, t]`, so rows can share a
        past, and are dropped or reordered with no copy. `start` is (rows,) int32: each row's first
        new position. A row's slots after its last new position are ignored.
        """
        if queries.size == 0:
            return queries, cache
        new = start[:, None] + mx.arange(queries.shape[1])
        written = mx.take_along_axis(slots, new, axis=1)
        cache.keys[written] = keys
        cache.values[written] = values
        visible = mx.arange(slots.shape[1]) <= new[:, :, None]
        # An unused slot may hold another row's NaN, which a weight of zero would not hide.
        used = mx.where(visible[:, -1], slots, slots[:, :1])
        keys, values = (split_heads(part[used], heads) for part in cache)
        return self._attend(split_heads(queries, heads), keys, values, visible[:, None]), cache

    def _attend(
        self, queries: mx.array, keys: mx.array, values: mx.array, visible: mx.array | None
    ) -> mx.array:
        if queries.size == 0:
            return join_heads(queries)
        scores = self.matmul(queries * queries.shape[-1] ** -0.5, keys.swapaxes(-1, -2))
        if visible is not None:
            scores = mx.where(visible, scores, -mx.inf)
        return join_heads(self.matmul(mx.softmax(scores, axis=-1), values))

    def token_shift(
        self, x: mx.array, previous: mx.array, mixes: Sequence[mx.array]
    ) -> tuple[list[mx.array], mx.array]:
        """For each mix, `lerp(x, x one step earlier, mix)`; and the last token, as the state.

        `previous` (batch, width) comes before the first token. A mix is (width,) or a sequence.
        """
        joined = mx.concatenate([previous[:, None], x], axis=1)
        step = joined[:, :-1] - x
        # A copy, or the state would keep the whole sequence alive.
        return [x + step * mix for mix in mixes], mx.contiguous(joined[:, -1])

    def wkv4(
        self, r: mx.array, k: mx.array, v: mx.array, weights: Wkv4Weights, state: mx.array
    ) -> tuple[mx.array, mx.array]:
        return recurrences.wkv4(r, k, v, weights, state)

    def wkv6(
        self, inputs: Wkv6Inputs, weights: Wkv6Weights, state: mx.array
    ) -> tuple[mx.array, mx.array]:
        return recurrences.wkv6(inputs, weights, state)

    def wkv7(
        self, inputs: Wkv7Inputs, weights: Wkv7Weights, state: mx.array
    ) -> tuple[mx.array, mx.array]:
        return recurrences.wkv7(inputs, weights, state)

    def timestamp_rules(
        self, logits: Any, vocabulary: sampling.Vocabulary, bans: sampling.Bans
    ) -> Any:
        """New `xp` logits, in which what Whisper may not choose next is minus infinity."""
        return sampling.timestamp_rules(self.xp, logits, vocabulary, bans)

    def sample(self, logits: Any, options: Any, logprobs: bool) -> tuple[Any, Any | None]:
        """(rows,) ids from `xp` logits, and if asked, their log-probabilities.

        `options` has a row of `sampling.Options` for each row of logits.
        """
        ids = sampling.sample(self.xp, logits, options)
        if not logprobs:
            return ids, None
        return ids, sampling.log_softmax_at(self.xp, logits, ids[:, None])[:, 0]

    # Fusions: runs of the operations above, which a backend may do in fewer launches

    def normed_linears(
        self, x: mx.array, norm: Norm, projections: Sequence[Projection]
    ) -> list[mx.array]:
        """`layer_norm`, then `linears` that all take its result."""
        return self.linears([self.layer_norm(x, *norm)] * len(projections), projections)

    def feed_forward(self, x: mx.array, norm: Norm, up: Projection, down: Projection) -> mx.array:
        """`x + down(up(norm(x)))`."""
        [hidden] = self.normed_linears(x, norm, [up])
        return self.linear(hidden, down, residual=x)

    def shifted_linears(
        self,
        x: mx.array,
        norm: Norm,
        previous: mx.array,
        mixes: Sequence[mx.array],
        projections: Sequence[tuple[int, Projection]],
    ) -> tuple[list[mx.array], mx.array]:
        """`layer_norm`, `token_shift` by (width,) mixes, then `linears`; and the last token.

        Each projection comes after the index of the mix that it takes.
        """
        mixed, last = self.token_shift(self.layer_norm(x, *norm), previous, mixes)
        inputs = [mixed[index] for index, _ in projections]
        return self.linears(inputs, [projection for _, projection in projections]), last

    def low_rank_wkv7(
        self,
        inputs: Wkv7Inputs,
        expansions: Sequence[Projection],
        weights: Wkv7Weights,
        state: mx.array,
    ) -> tuple[mx.array, mx.array]:
        """`wkv7`, after `linears` that expand w, a, the gate and any v_mix from their low ranks."""
        r, w, k, v, a, gate, v_first, v_mix = inputs
        low_ranks = [w, a, gate] if v_mix is None else [w, a, gate, v_mix]
        w, a, gate, *rest = self.linears(low_ranks, expansions)
        return self.wkv7(Wkv7Inputs(r, w, k, v, a, gate, v_first, *rest), weights, state)


def split_heads(x: mx.array, heads: int) -> mx.array:
    """(batch, time, width) to (batch, heads, time, head size)."""
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def join_heads(x: mx.array) -> mx.array:
    return x.swapaxes(1, 2).flatten(2)
