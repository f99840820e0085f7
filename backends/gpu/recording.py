"""Traces a step into a list of kernel calls over numbered buffers, which `replay.py` can capture.

MLX does the tracing, with a stand-in primitive for each launch of ours. Its own elementwise
operations and row reductions in between become kernels too; any other makes the step unsupported.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from runner.backends.gpu import expressions
from runner.backends.gpu.expressions import Buffer, Expression, Shape, UnsupportedError, stored
from runner.backends.gpu.launch import Launch, Program, TensorMap, ceil_div
from runner.backends.process import guarded
from runner.backends.types import Graph

Spec = tuple[Shape, mx.Dtype]
# MLX's number for a reduction: what it starts from, and how it takes in a value.
_REDUCTIONS = {
    2: ("0.0f", "(a + b)"),
    4: ("INFINITY", "minimum(a, b)"),
    5: ("-INFINITY", "maximum(a, b)"),
}


class Kernel(NamedTuple):
    program: Program
    blocks: int
    sizes: tuple[int, ...]
    maps: tuple[tuple[int, TensorMap], ...] = ()  # each after its input's index

    @classmethod
    def of(cls, launch: Launch, program: Program) -> "Kernel":
        maps = tuple((list(launch.inputs).index(name), each) for name, each in launch.maps.items())
        return cls(program, launch.blocks, tuple(launch.sizes.values()), maps)


class Gemm(NamedTuple):
    """cuBLAS's `x @ weights.T`, plus any bias and residual. A second output is its workspace."""

    rows: int
    outputs: int
    inputs: int
    operand: mx.Dtype
    result: mx.Dtype
    biased: bool
    adds: bool  # a residual
    gelu: bool  # after the bias. It is the tanh form, within 5e-4 of ours: float16's rounding at 1.


class Call(NamedTuple):
    work: Kernel | Gemm
    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]


@dataclass(frozen=True, eq=False)
class Recording:
    arguments: Sequence[Buffer]
    stages: Sequence[Sequence[Call]]  # each takes only what earlier ones gave
    results: Sequence[tuple[Buffer, Spec]]  # each is written by a call, and is no other result

    @property
    def programs(self) -> set[Program]:
        works = (call.work for stage in self.stages for call in stage)
        return {work.program for work in works if isinstance(work, Kernel)}


class Recorder:
    """Takes a backend's launches while a step is traced."""

    def __init__(self) -> None:
        self.works: list[Kernel | Gemm] = []

    def launch(self, launch: Launch, program: Program) -> list[mx.array]:
        kernel = Kernel.of(launch, program)
        return self.add(kernel, list(launch.inputs.values()), list(launch.outputs.values()))

    def add(
        self, work: Kernel | Gemm, inputs: Sequence[mx.array], outputs: Sequence[Spec]
    ) -> list[mx.array]:
        # The one custom primitive that MLX traces on every machine. It is never compiled or run.
        stand_in: Any = mx.fast.metal_kernel(
            name=f"work{len(self.works)}_",
            input_names=[f"x{n}" for n in range(len(inputs))],
            output_names=[f"y{n}" for n in range(len(outputs))],
            source="",
        )
        self.works.append(work)
        shapes, dtypes = zip(*outputs, strict=True)
        one = (1, 1, 1)
        return list(
            stand_in(
                inputs=inputs, output_shapes=shapes, output_dtypes=dtypes, grid=one, threadgroup=one
            )
        )


_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
current = _recorder.get


@contextmanager
def paused(recorder: Recorder | None = None) -> Iterator[None]:
    """Launches inside run as usual, or go to another recorder."""
    token = _recorder.set(recorder)
    try:
        yield
    finally:
        _recorder.reset(token)


def record(graph: Graph, arguments: Sequence[Spec]) -> Recording:
    """Raises UnsupportedError if only MLX can run the graph."""
    recorder = Recorder()
    events: list[dict[str, Any]] = []
    with paused(recorder):
        mx.export_function(events.append, guarded(graph), *(mx.zeros(*spec) for spec in arguments))
    trace = {event["type"]: event for event in events}
    builder = _Builder(recorder.works)
    inputs = [builder.new(*entry) for entry in trace["inputs"]["inputs"]]
    for name, array in trace["constants"]["constants"]:
        if array.ndim:
            builder.new(name, array.shape, array.dtype).constant = array
        else:
            builder.values[name] = expressions.literal(array)
    for event in events:
        if event["type"] == "primitive":
            builder.add(event["name"], event["arguments"], event["inputs"], event["outputs"])
    results: dict[Buffer, Spec] = {}
    for name, *spec in trace["outputs"]["outputs"]:
        buffer = builder.store(name)
        if buffer in inputs or buffer in results or buffer.constant is not None:
            buffer = builder.launch_map(builder.values[name])
        results[buffer] = (spec[0], spec[1])
    return Recording(inputs, _in_stages(builder.calls), list(results.items()))


def _in_stages(calls: Sequence[Call]) -> list[list[Call]]:
    """Each call in the first stage that has its inputs."""
    stages: list[list[Call]] = []
    ready: dict[Buffer, int] = {}
    for call in calls:
        stage = max((ready.get(buffer, 0) for buffer in call.inputs), default=0)
        if stage == len(stages):
            stages.append([])
        stages[stage].append(call)
        ready |= dict.fromkeys(call.outputs, stage + 1)
    return stages


class _Builder:
    """Turns a trace's primitives, in order, into calls. Arrays are (name, shape, dtype)."""

    def __init__(self, works: Sequence[Kernel | Gemm]) -> None:
        self.values: dict[str, Expression] = {}
        self.calls: list[Call] = []
        self._works = works
        self._dtypes: dict[Buffer, mx.Dtype] = {}

    def new(self, name: str, shape: Shape, dtype: mx.Dtype) -> Buffer:
        buffer = self._allocate(shape, dtype)
        self.values[name] = stored(buffer, shape, dtype)
        return buffer

    def store(self, name: str) -> Buffer:
        """The array's memory, after a launch to fill it if it is still an expression."""
        value = self.values[name]
        if value.buffer is not None:
            return value.buffer
        buffer = self.launch_map(value)
        self.values[name] = stored(buffer, value.shape, value.dtype)
        return buffer

    def add(
        self,
        primitive: str,
        arguments: Sequence[Any],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
    ) -> None:
        names = [name for name, _, _ in inputs]
        name, shape, dtype = outputs[0]
        if primitive == "CustomKernel" and (number := re.search(r"work(\d+)_", arguments[0])):
            buffers = [self.store(each) for each in names]
            self.calls.append(
                Call(self._works[int(number[1])], buffers, [self.new(*y) for y in outputs])
            )
        elif primitive == "Reduce":
            kind, axes = arguments
            self._reduce(self.values[names[0]], kind, axes, self.new(name, shape, dtype))
        elif self._is_view(primitive, names, shape):
            self.values[name] = stored(self.store(names[0]), shape, dtype)
        else:
            operands = [self.values[each] for each in names]
            self.values[name] = expressions.apply(primitive, arguments, operands, shape, dtype)

    def launch_map(self, value: Expression) -> Buffer:
        shape, threads = value.shape or (1,), 256
        buffer = self._allocate(shape, value.dtype)
        index = expressions.unravel("at", value.shape)
        macros = {"ROW_SIZE": math.prod(shape[1:])}
        blocks = ceil_div(math.prod(shape), threads)
        self._launch("map", blocks, threads, macros, {"rows": shape[0]}, value, index, buffer)
        return buffer

    def _is_view(self, primitive: str, names: Sequence[str], shape: Shape) -> bool:
        """Whether the result is its input's memory, under another shape."""
        if primitive not in (*expressions.RESHAPES, "Broadcast", "Contiguous"):
            return False
        source = self.values[names[0]]
        if math.prod(shape) != math.prod(source.shape):
            return False
        moves_axes = [n for n in shape if n > 1] != [n for n in source.shape if n > 1]
        return moves_axes or source.buffer is not None

    def _reduce(self, value: Expression, kind: int, axes: Sequence[int], result: Buffer) -> None:
        *outer, width = value.shape
        if kind not in _REDUCTIONS or list(axes) != [len(outer)] or value.dtype != mx.float32:
            raise UnsupportedError("Reduce")
        identity, fold = _REDUCTIONS[kind]
        macros = {"WIDTH": width, "IDENTITY": identity, "FOLD(a, b)": fold}
        index = [*expressions.unravel("block", tuple(outer)), "column"]
        threads = 1024 if width > 4096 else 128
        self._launch("reduce", math.prod(outer), threads, macros, {}, value, index, result)

    def _launch(
        self,
        kernel: str,
        blocks: int,
        threads: int,
        macros: dict[str, Any],
        sizes: dict[str, int],
        value: Expression,
        index: Sequence[str],
        result: Buffer,
    ) -> None:
        inputs: dict[Buffer, str] = {}
        text = value.element(index, lambda buffer: inputs.setdefault(buffer, f"x{len(inputs)}"))
        program = Program(
            kernel,
            threads,
            (*macros.items(), ("VALUE", text)),
            tuple((name, self._dtypes[buffer]) for buffer, name in inputs.items()),
            (("y", self._dtypes[result]),),
            tuple(sizes),
        )
        self.calls.append(
            Call(Kernel(program, blocks, tuple(sizes.values())), list(inputs), [result])
        )

    def _allocate(self, shape: Shape, dtype: mx.Dtype) -> Buffer:
        buffer = Buffer(math.prod(shape) * dtype.size)
        self._dtypes[buffer] = dtype
        return buffer
