"""Each operation as a launch or two of our own kernels, with stock MLX as the fallback."""

import copy
import os
import warnings
from abc import abstractmethod
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, ClassVar

import mlx.core as mx

from runner.backends.base import FLOAT32
from runner.backends.gpu import recording
from runner.backends.gpu.checks import CHECKS, Check, describe, find_fault
from runner.backends.gpu.kernels import attention, linear, rows, wkv
from runner.backends.gpu.launch import TICKET, Launch, Program, count_rows
from runner.backends.gpu.stock import Stock
from runner.backends.types import (
    KeysValues,
    KvCache,
    Norm,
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
# Add one when any kernel, or the choice of one, gives a family other bits in a precision other than
# float32: see `Backend.arithmetic`.
_REVISIONS = {"rwkv": 4, "whisper": 4}


class Gpu(Stock):
    """The kernels that Metal and CUDA share. Products of more than one row are MLX's."""

    max_threads: ClassVar[int] = 512  # in a block
    max_queries: ClassVar[int] = 8  # in a row, for our attention: MLX's is made for more
    max_expanding_rows: ClassVar[int] = 4  # each row of wkv_step.h reads the low ranks again

    def __init__(self, precision: str = "auto", threads: int | None = None) -> None:
        super().__init__(precision, threads)
        self.uses_kernels = os.environ.get("RUNNER_KERNELS") != "stock"
        self.checking = False  # a kernel, so none is second-guessed
        self._verdicts: dict[Check | Program, bool] = {}

    def arithmetic(self, family: str) -> str:
        if self.dtype == mx.float32:
            return FLOAT32
        kernels = _REVISIONS[family] if self.uses_kernels else "stock"
        return f"gpu {kernels} ({self.find_device()}, MLX {version('mlx')})"

    @abstractmethod
    def build(self, program: Program, launch: Launch | None) -> None:
        """Raises RuntimeError if this GPU cannot run it. A replayed one comes with no launch."""

    @abstractmethod
    def launch(self, launch: Launch) -> list[mx.array]:
        """Queue it."""

    # Fallback

    def run(self, launch: Launch) -> list[mx.array]:
        """The launch's outputs, or none if its kernel is wrong here or its program cannot run."""
        recorder = recording.current()
        program = launch.program(aligned=recorder is not None)
        if not (self.checking or self.works(launch.kernel)):
            return []
        if recorder:  # its programs are built together, once the step has been traced
            return recorder.launch(launch, program)
        return self.launch(launch) if self.checking or self.builds(program, launch) else []

    def works(self, kernel: str) -> bool:
        """Whether the kernel agrees with its plain definition on a small problem. Tried once."""
        check = CHECKS[kernel]
        if self.uses_kernels and check not in self._verdicts:
            trusting = copy.copy(self)
            trusting.checking = True
            with recording.paused():
                self._judge(check, kernel, find_fault(check, trusting))
        return self.uses_kernels and self._verdicts[check]

    def builds(self, program: Program, launch: Launch | None = None) -> bool:
        """Whether it compiles here. Tried once."""
        if program not in self._verdicts:
            try:
                self.build(program, launch)
                self._judge(program, program.kernel, None)
            except RuntimeError as error:
                self._judge(
                    program, program.kernel, f"did not build for one use ({describe(error)})"
                )
        return self._verdicts[program]

    def _judge(self, subject: Check | Program, kernel: str, fault: str | None) -> None:
        self._verdicts[subject] = fault is None
        if fault:
            message = f"the {self.name} {kernel} kernel {fault}; using slower plain operations"
            warnings.warn(message, RunnerWarning, stacklevel=1)

    # Linear layers

    def activation_type(self, x: mx.array) -> mx.Dtype:
        """Of a product's input: one row stays float32, since only its weights take time to read."""
        return mx.float32 if count_rows(x) == 1 else self.dtype

    def streams_one_row(self, x: mx.array, projections: Sequence[Projection]) -> bool:
        """Whether these products are for gemv.h."""
        return x.size == x.shape[-1] and all(linear.fits(each.matrix) for each in projections)

    def kernel_linears(
        self,
        inputs: Sequence[mx.array],
        projections: Sequence[Projection],
        gate: mx.array | None = None,
        residual: mx.array | None = None,
    ) -> list[mx.array]:
        """The layers by a kernel of ours, or none if it does not suit them."""
        if not self.streams_one_row(inputs[0], projections):
            return []
        layers = [linear.Layer(*pair, mx.float32) for pair in zip(inputs, projections, strict=True)]
        return self.run_grouped(layers, lambda group: linear.gemv(group, gate, residual))

    def run_grouped(
        self, layers: Sequence[linear.Layer], configure: Callable[[list[linear.Layer]], Launch]
    ) -> list[mx.array]:
        """Each layer's output, then any others of the last launch; or none if a launch fails."""
        results: dict[int, mx.array] = {}
        for group in linear.groups(layers):
            if not (outputs := self.run(configure([layers[index] for index in group]))):
                return []
            results.update(zip(group, outputs, strict=False))
        return [results[index] for index in range(len(layers))] + outputs[len(group) :]

    def linear(
        self,
        x: mx.array,
        projection: Projection,
        gate: mx.array | None = None,
        residual: mx.array | None = None,
    ) -> mx.array:
        found = (
            x.size
            and projection.matrix.outputs
            and (
                self.kernel_linears([x], [projection], gate, residual)
                or self.library_linear(x.astype(self.dtype), projection, gate, residual)
            )
        )
        return found[0] if found else super().linear(x, projection, gate, residual)

    def library_linear(
        self, x: mx.array, projection: Projection, gate: mx.array | None, residual: mx.array | None
    ) -> list[mx.array]:
        """MLX's product, then our epilogue."""
        matrix, bias, activation = projection
        if activation == "none" and gate is None and residual is None:
            return [self.product(x, matrix, bias)]
        scale = HEADROOM if residual is not None and self.dtype == mx.float16 else 1.0
        product = self.product(x, matrix, scale=1 / scale)
        dtype = self.dtype if residual is None else mx.float32
        return self.run(linear.epilogue(product, scale, projection, gate, residual, dtype))

    def linears(
        self, inputs: Sequence[mx.array], projections: Sequence[Projection]
    ) -> list[mx.array]:
        found = inputs[0].size and self.kernel_linears(inputs, projections)
        return found or super().linears(inputs, projections)

    def normed_linears(
        self, x: mx.array, norm: Norm, projections: Sequence[Projection]
    ) -> list[mx.array]:
        layers = [linear.Layer(x, projection, mx.float32) for projection in projections]
        found = self._fuses_norm(x, norm, projections) and self.run_grouped(
            layers, lambda group: linear.gemv(group, norm=norm)
        )
        return found or super().normed_linears(x, norm, projections)

    def shifted_linears(
        self,
        x: mx.array,
        norm: Norm,
        previous: mx.array,
        mixes: Sequence[mx.array],
        projections: Sequence[tuple[int, Projection]],
    ) -> tuple[list[mx.array], mx.array]:
        own = [projection for _, projection in projections]
        if self._fuses_norm(x, norm, own):
            layers = [linear.Layer(x, each, mx.float32, mixes[n]) for n, each in projections]
            if found := self.run_grouped(
                layers, lambda group: linear.gemv(group, norm=norm, previous=previous)
            ):
                return found[:-1], found[-1]
        if x.size and (
            found := self.run(rows.layer_norm(x, norm, self.activation_type(x), previous, mixes))
        ):
            return self.linears([found[n] for n, _ in projections], own), found[-1]
        return super().shifted_linears(x, norm, previous, mixes, projections)

    def _fuses_norm(self, x: mx.array, norm: Norm, projections: Sequence[Projection]) -> bool:
        whole = norm.weight is not None and norm.bias is not None
        return whole and x.size <= linear.MAX_NORM_WIDTH and self.streams_one_row(x, projections)

    # Rows

    def embed(self, table: mx.array, ids: Any) -> mx.array:
        found = ids.size and self.run(rows.embed(table, self.to_device(ids)))
        return found[0] if found else super().embed(table, ids)

    def layer_norm(
        self, x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float
    ) -> mx.array:
        norm = Norm(weight, bias, eps)
        found = x.size and self.run(rows.layer_norm(x, norm, self.activation_type(x)))
        return found[0] if found else super().layer_norm(x, *norm)

    def token_shift(
        self, x: mx.array, previous: mx.array, mixes: Sequence[mx.array]
    ) -> tuple[list[mx.array], mx.array]:
        found = x.size and self.run(rows.token_shift(x, previous, mixes, self.activation_type(x)))
        return (found[:-1], found[-1]) if found else super().token_shift(x, previous, mixes)

    def sample(self, logits: Any, options: Any, logprobs: bool) -> tuple[Any, Any | None]:
        found = self.run(rows.sample(logits, options, logprobs, self.max_threads))
        if not found:
            return super().sample(logits, options, logprobs)
        return found[0], found[1] if logprobs else None

    # Attention

    def attention(
        self,
        queries: mx.array,
        source: KeysValues,
        items: mx.array | None = None,
        spans: mx.array | None = None,
    ) -> mx.array:
        # Ours reads each row's item where it lies, and needs no new plan for a new prompt length.
        fits = source.keys.size and source.keys.shape[3] in attention.HEAD_SIZES
        if fits and queries.size and queries.shape[1] <= self.max_queries:
            dtype = self.activation_type(queries)
            launch = attention.attention(queries, source, items, spans, dtype, self.max_threads)
            if found := self.run(launch):
                return found[0]
        return super().attention(queries, source, items, spans)

    def new_cache(self, slots: int, width: int) -> KvCache:
        """The (slots, 2, width) storage, which the kernel writes in place, and a ticket.

        MLX cannot see that write. So each launch takes the last one's ticket and gives a new
        one, which puts them in order.
        """
        return KvCache(self.allocate((slots, 2, width)), mx.zeros(8, TICKET))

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
        if queries.size and queries.shape[2] // heads in attention.HEAD_SIZES:
            new, dtype = (queries, keys, values), self.activation_type(queries)
            if found := self.run(
                attention.cached_attention(new, heads, cache, slots, start, dtype)
            ):
                return found[0], KvCache(storage, found[1])
        # It is zero. `mx.depends` would not do: a GPU orders launches by what they read and write.
        storage = storage + ticket[0].astype(storage.dtype)
        plain = KvCache(storage[:, 0], storage[:, 1])
        answers, plain = super().cached_attention(queries, keys, values, heads, plain, slots, start)
        return answers, KvCache(mx.stack(list(plain), axis=1), ticket)

    # Recurrences

    def wkv4(
        self, r: mx.array, k: mx.array, v: mx.array, weights: Wkv4Weights, state: mx.array
    ) -> tuple[mx.array, mx.array]:
        found = r.size and self.run(wkv.wkv4(r, k, v, weights, state))
        return (found[0], found[1]) if found else super().wkv4(r, k, v, weights, state)

    def wkv6(
        self, inputs: Wkv6Inputs, weights: Wkv6Weights, state: mx.array
    ) -> tuple[mx.array, mx.array]:
        return self._wkv_heads(inputs, weights, state) or super().wkv6(inputs, weights, state)

    def wkv7(
        self, inputs: Wkv7Inputs, weights: Wkv7Weights, state: mx.array
    ) -> tuple[mx.array, mx.array]:
        return self._wkv_heads(inputs, weights, state) or super().wkv7(inputs, weights, state)

    def low_rank_wkv7(
        self,
        inputs: Wkv7Inputs,
        expansions: Sequence[Projection],
        weights: Wkv7Weights,
        state: mx.array,
    ) -> tuple[mx.array, mx.array]:
        batch, time, _ = inputs.r.shape
        dense = all(each.matrix.bits is None and linear.fits(each.matrix) for each in expansions)
        suits = time == 1 and 0 < batch <= self.max_expanding_rows
        if dense and suits and state.shape[2] in wkv.STEP_HEAD_SIZES:
            dtype = self.activation_type(inputs.r)
            if found := self.run(wkv.step(inputs, weights, state, dtype, expansions)):
                return found[0], found[1]
        return super().low_rank_wkv7(inputs, expansions, weights, state)

    def _wkv_heads(
        self, inputs: wkv.Inputs, weights: wkv.Weights, state: mx.array
    ) -> tuple[mx.array, mx.array] | None:
        size = state.shape[2]
        if not (inputs.r.size and size in wkv.SCAN_HEAD_SIZES):
            return None
        dtype = self.activation_type(inputs.r)
        if inputs.r.shape[1] == 1 and size in wkv.STEP_HEAD_SIZES:
            found = self.run(wkv.step(inputs, weights, state, dtype))
            return (found[0], found[1]) if found else None
        scanned = self.run(wkv.scan(inputs, weights, state))
        found = scanned and self.run(wkv.head_norm(scanned[1:], inputs.gate, weights, size, dtype))
        return (found[0], scanned[0]) if found else None
