"""NVIDIA GPUs: tensor cores from a few rows up, sparse inputs, and decoding steps that replay."""

import os
import sys
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends.base import Value
from runner.backends.gpu import cublas, nvrtc, recording
from runner.backends.gpu.backend import Gpu
from runner.backends.gpu.driver import driver
from runner.backends.gpu.kernels import attention, linear
from runner.backends.gpu.launch import Launch, Program, ceil_div, count_rows
from runner.backends.gpu.replay import ReplayedStep, Replayer
from runner.backends.gpu.slots import Device, Pool
from runner.backends.gpu.stock import GpuMatrix
from runner.backends.step import Step, StepFunction
from runner.backends.types import Function, KeysValues, Matrix, Projection
from runner.errors import BackendError

# Rows that our tensor-core kernel takes. cuBLAS is faster for more.
MAX_MMA_ROWS, MAX_QUANTIZED_ROWS, MAX_LOW_RANK_ROWS = 32, 128, 1024
# Tiles from which tiled_linear.h is faster: than one launch of cuBLAS's, and than several launches.
MIN_TILES, MIN_FUSED_TILES = 100, 48
LOW_RANK = 512  # a matrix with a side this short is too little work for a launch of its own
MIN_VOCABULARY = 1 << 15  # outputs; no other layer has so many


class Cuda(Gpu):
    name = "cuda"
    memory_entry = "total_memory"
    max_threads = 1024
    max_queries = 448  # all of a decoder's
    max_expanding_rows = 0  # a replayed launch of their own costs the low ranks less
    batch_rows = 64
    reader_processes = 14

    def __init__(self, precision: str = "auto", threads: int | None = None) -> None:
        # Or MLX raises once it has seen 800 different graphs, as a long-lived process will.
        os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")
        super().__init__(precision, threads)
        self._returned: dict[Hashable, Any] = {}

    @classmethod
    def find_device(cls) -> str:
        if sys.platform != "linux":
            raise BackendError("it needs Linux and an NVIDIA GPU")
        if not mx.cuda.is_available():
            raise BackendError("it needs an NVIDIA GPU and MLX's CUDA build (make cuda)")
        if not mx.device_count(mx.gpu):
            raise BackendError("no NVIDIA GPU is visible")
        return str(mx.device_info(mx.Device(mx.gpu))["device_name"])

    @cached_property
    def has_tensor_cores(self) -> bool:
        """Of the kind that mma_linear.h uses, for this precision."""
        return self.dtype != mx.float32 and nvrtc.compute_capability() >= 80

    @cached_property
    def has_warpgroups(self) -> bool:
        """The tensor cores that flash_attention.h and tiled_linear.h use."""
        return self.has_tensor_cores and nvrtc.compute_capability() == 90

    @cached_property
    def driver(self) -> Device:
        return driver()

    @cached_property
    def replayer(self) -> Replayer:
        return Replayer(Pool(self.driver, self.buffer_cache_limit()), self._build_all)

    # Running

    def build(self, program: Program, launch: Launch | None) -> None:
        nvrtc.machine_code(program)

    def _build_all(self, programs: Collection[Program]) -> bool:
        # Once the main thread has ended, an executor takes no work. They are then built in turn.
        with suppress(RuntimeError), ThreadPoolExecutor(self.threads) as pool:
            for program in programs:
                pool.submit(self.build, program, None)  # a failure shows again, below
        return all([self.builds(program) for program in programs])  # noqa: C419

    def launch(self, launch: Launch) -> list[mx.array]:
        return self.replayer.pool.run_alone(launch) if launch.maps else self.driver.launch(launch)

    def compile(self, function: Function) -> Function:
        # Between stock operations, MLX would compile each run of elementwise ones for 2 s.
        return super().compile(function) if self.uses_kernels else function

    def compile_step(self, function: StepFunction) -> Step:
        step = super().compile_step(function)
        return ReplayedStep(function, self.replayer, step) if self.uses_kernels else step

    def lend(self, owner: object, key: Hashable, make: Callable[[], Value]) -> Value:
        """Graphs hold the addresses of caches, so the next engine gets the last one's."""
        value: Value = self._returned.pop(key, None) or make()
        self._returned.clear()
        weakref.finalize(owner, self._returned.__setitem__, key, value)
        return value

    def to_device(self, values: NDArray[Any] | mx.array) -> mx.array:
        if isinstance(values, mx.array) or not (values.size and self.uses_kernels):
            return super().to_device(values)
        values = values.astype(np.float32) if values.dtype == np.float64 else values
        return self.driver.uploader(values, getattr(mx, values.dtype.name))

    # Operations

    def activation_type(self, x: mx.array) -> mx.Dtype:
        return self.dtype if self.has_tensor_cores else super().activation_type(x)

    def streams_one_row(self, x: mx.array, projections: Sequence[Projection]) -> bool:
        return not self.has_tensor_cores and super().streams_one_row(x, projections)

    def kernel_linears(
        self,
        inputs: Sequence[mx.array],
        projections: Sequence[Projection],
        gate: mx.array | None = None,
        residual: mx.array | None = None,
    ) -> list[mx.array]:
        rows = count_rows(inputs[0])
        if self.streams_one_row(inputs[0], projections) or not all(
            self._suits_mma(rows, each.matrix) for each in projections
        ):
            return super().kernel_linears(inputs, projections, gate, residual)
        layers = []
        for x, projection in zip(inputs, projections, strict=True):
            # A feed-forward layer's many outputs are the next product's input, and need no more.
            narrow = rows > MAX_MMA_ROWS or projection.activation in ("gelu", "relu2")
            dtype = self.dtype if narrow and residual is None else mx.float32
            own = x if x.dtype in (self.dtype, mx.float32) else x.astype(self.dtype)
            layers.append(linear.Layer(own, projection, dtype))
        return self.run_grouped(
            layers, lambda group: linear.mma_linear(group, self.dtype, gate, residual)
        )

    def _suits_mma(self, rows: int, matrix: Matrix) -> bool:
        if not (self.has_tensor_cores and linear.fits(matrix)):
            return False
        low_rank = min(matrix.outputs, matrix.inputs) <= LOW_RANK
        most = MAX_LOW_RANK_ROWS if low_rank else MAX_QUANTIZED_ROWS if matrix.bits else 0
        return rows <= max(most, MAX_MMA_ROWS)

    def linears(
        self, inputs: Sequence[mx.array], projections: Sequence[Projection]
    ) -> list[mx.array]:
        """Those that suit the tensor-core kernel share its launch, even if others do not."""
        if found := self._tiled_linears(inputs, projections):
            return found
        rows = count_rows(inputs[0]) if inputs[0].size else 0
        suited = [n for n, each in enumerate(projections) if self._suits_mma(rows, each.matrix)]
        if len(suited) in (0, len(projections)):
            return super().linears(inputs, projections)
        outputs = super().linears([inputs[n] for n in suited], [projections[n] for n in suited])
        grouped = dict(zip(suited, outputs, strict=True))
        return [
            grouped[n] if n in grouped else self.linear(*pair)
            for n, pair in enumerate(zip(inputs, projections, strict=True))
        ]

    @property
    def _can_map(self) -> bool:
        """Whether a launch may have a `TensorMap`, which holds a fixed and aligned address."""
        return self.has_warpgroups and bool(recording.current() or self.checking)

    def _tiled_linears(
        self,
        inputs: Sequence[mx.array],
        projections: Sequence[Projection],
        residual: mx.array | None = None,
    ) -> list[mx.array]:
        """By tiled_linear.h, or none. A long input always suits it, whatever its batch."""
        matrices = [each.matrix for each in projections]
        if not (self._can_map and inputs[0].size and all(map(linear.fits_tiles, matrices))):
            return []
        rows, outputs = count_rows(inputs[0]), sum(each.outputs for each in matrices)
        tiles = ceil_div(rows, linear.TILE) * ceil_div(outputs, linear.TILE)
        fuses = len(projections) > 1 or projections[0].activation != "none"
        fills = rows > MAX_MMA_ROWS and tiles >= (MIN_FUSED_TILES if fuses else MIN_TILES)
        if not (fills or rows > MAX_LOW_RANK_ROWS) or outputs >= MIN_VOCABULARY:
            return []
        dtype = self.dtype if residual is None else mx.float32
        pairs = zip(inputs, projections, strict=True)
        layers = [linear.Layer(x.astype(self.dtype), each, dtype) for x, each in pairs]
        return self.run_grouped(
            layers, lambda group: linear.tiled_linear(group, residual, self.driver.multiprocessors)
        )

    def library_linear(
        self, x: mx.array, projection: Projection, gate: mx.array | None, residual: mx.array | None
    ) -> list[mx.array]:
        matrix, bias, activation = projection
        if matrix.bits and (expanded := self.run(linear.dequantize(matrix, self.dtype, x))):
            matrix = GpuMatrix(matrix.outputs, matrix.inputs, (expanded[0],))
        projection = projection._replace(matrix=matrix)
        if gate is None and (found := self._tiled_linears([x], [projection], residual)):
            return found
        if not (recorder := recording.current()) or matrix.bits:
            return super().library_linear(x, projection, gate, residual)
        shape = (*x.shape[:-1], matrix.outputs)
        dtype = self.dtype if residual is None and matrix.outputs < MIN_VOCABULARY else mx.float32
        gelu = activation == "gelu" and bias is not None and dtype != mx.float32
        whole = (gelu or activation == "none") and gate is None  # then cuBLAS does the epilogue too
        biased, adds = whole and bias is not None, whole and residual is not None
        inputs = [x, matrix.arrays[0]]
        if whole and bias is not None:
            inputs.append(bias.astype(dtype))
            mx.eval(inputs[-1])  # once, and not at every replay
        if whole and residual is not None:
            inputs.append(mx.broadcast_to(residual, shape).astype(dtype))
        sizes = count_rows(x), matrix.outputs, matrix.inputs
        outputs = [(shape, dtype), ((cublas.WORKSPACE_BYTES,), mx.uint8)]
        gemm = recording.Gemm(*sizes, self.dtype, dtype, biased, adds, whole and gelu)
        y, _ = recorder.add(gemm, inputs, outputs)
        return (
            [y] if whole else self.run(linear.epilogue(y, 1.0, projection, gate, residual, dtype))
        )

    def attention(
        self,
        queries: mx.array,
        source: KeysValues,
        items: mx.array | None = None,
        spans: mx.array | None = None,
    ) -> mx.array:
        # Outside a replay, where an input may start at any address, MLX has cuDNN's.
        plain = items is None and spans is None and source.keys.shape[3] == 64
        if plain and self._can_map and queries.shape[1] > 64 and queries.size and source.keys.size:
            narrow, blocks = queries.astype(self.dtype), self.driver.multiprocessors
            if found := self.run(attention.flash_attention(narrow, source, blocks)):
                return found[0]
        return super().attention(queries, source, items, spans)

    def sparse_linear(
        self,
        x: mx.array,
        projection: Projection,
        gate: mx.array | None = None,
        residual: mx.array | None = None,
    ) -> mx.array:
        matrix = projection.matrix
        assert isinstance(matrix, GpuMatrix), "the matrix was packed by another backend"
        suits = x.size and count_rows(x) <= linear.MAX_SPARSE_ROWS and self.dtype != mx.float32
        # The kernel reads a second copy of the weights, which only a card with room is given.
        roomy = matrix.is_transposed or mx.get_active_memory() < self.memory() // 2
        if suits and roomy and linear.fits_sparse(matrix):
            layer = linear.Layer(x, projection, mx.float32)
            if found := self.run(linear.sparse_linear(layer, matrix.transposed, gate, residual)):
                return found[0]
        return super().sparse_linear(x, projection, gate, residual)

    def store_keys_values(
        self, pool: KeysValues, item: int, keys: mx.array, values: mx.array
    ) -> KeysValues:
        """Truly in place, since graphs hold the pool's address."""
        fits = keys.size and 0 <= item <= len(pool.keys) - len(keys)
        if fits and (ticket := self.run(attention.store_items(pool, item, keys, values))):
            mx.async_eval(ticket)  # type: ignore[no-untyped-call]  # before whatever reads it
            return pool
        return super().store_keys_values(pool, item, keys, values)
