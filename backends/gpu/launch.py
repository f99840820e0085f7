"""A call of a custom kernel, and the text that either compiler is given for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import mlx.core as mx

WARP = 32
# The type of a ticket: an array that nothing reads, which orders launches that write in place.
TICKET = mx.int16
C_TYPES = {
    TICKET: "short",
    mx.float32: "float",
    mx.float16: "float16_t",
    mx.bfloat16: "bfloat16_t",
    mx.bool_: "bool",
    mx.uint8: "uchar",
    mx.int32: "int",
    mx.uint32: "uint",
    mx.int64: "long",
}


class TensorMap(NamedTuple):
    """How Hopper's copy engine reads a 16-bit input: five axes, the first contiguous."""

    shape: tuple[int, ...]  # past its end are zeros
    strides: tuple[int, ...]  # of the other four, in elements
    tile: tuple[int, ...]  # what one copy takes

    @classmethod
    def of_rows(cls, items: int, rows: int, width: int, at_once: int) -> "TensorMap":
        strides = width, width, width, rows * width
        return cls((width, 1, 1, rows, items), strides, (64, 1, 1, at_once, 1))


class Program(NamedTuple):
    """All that a kernel is compiled for. Arrays are (name, dtype)."""

    kernel: str  # a file in kernels/
    threads: int  # in a block: whole warps
    macros: tuple[tuple[str, object], ...]
    inputs: tuple[tuple[str, mx.Dtype], ...]
    outputs: tuple[tuple[str, mx.Dtype], ...]
    sizes: tuple[str, ...]
    aligned: bool = False  # every array starts at a multiple of 16 bytes
    mapped: tuple[str, ...] = ()  # the inputs that it is given as a `TensorMap`

    def header(self, language: str) -> str:
        """What goes before the function, after the `language`'s prelude."""
        types = ((f"{name}_type", C_TYPES[dtype]) for name, dtype in self.inputs + self.outputs)
        macros = (("THREADS", self.threads), ("ALIGNED", int(self.aligned)), *types, *self.macros)
        macros += (("HOPPER", 1),) * bool(self.mapped)
        defines = "".join(f"#define {name} {value}\n" for name, value in macros)
        return language + defines + read_source("common")

    def body(self, block: str, thread: str) -> str:
        """The function's statements, given the language's names for the two indices."""
        source = read_source(self.kernel)
        wait = "" if "wait_for_inputs" in source else " wait_for_inputs();"
        return (
            f"const int block = {block}, thread_id = {thread};\n"
            "const int warp = thread_id / WARP, lane = thread_id % WARP;\n"
            f"start_next_kernel();{wait}\n{source}"
        )

    def parameters(self) -> str:
        """The function's parameters, for a compiler that does not write them itself."""
        kinds = dict.fromkeys(self.mapped, "MAPPED")
        return ", ".join(
            [f"{kinds.get(name, f'const {name}_type*')} {name}" for name, _ in self.inputs]
            + [f"{name}_type* __restrict__ {name}" for name, _ in self.outputs]
            + [f"const int {name}" for name in self.sizes]
        )


@dataclass(frozen=True)
class Launch:
    kernel: str
    blocks: int
    threads: int
    macros: Mapping[str, object]  # fixed by the model; each new set is compiled
    inputs: Mapping[str, mx.array]
    outputs: Mapping[str, tuple[tuple[int, ...], mx.Dtype]]
    sizes: Mapping[str, int] = field(default_factory=dict)  # change from call to call
    maps: Mapping[str, TensorMap] = field(default_factory=dict)  # of inputs, on Hopper alone

    def program(self, aligned: bool = False) -> Program:
        return Program(
            self.kernel,
            self.threads,
            tuple(self.macros.items()),
            tuple((name, array.dtype) for name, array in self.inputs.items()),
            tuple((name, dtype) for name, (_, dtype) in self.outputs.items()),
            tuple(self.sizes),
            aligned,
            tuple(self.maps),
        )

    def layout(self) -> dict[str, Any]:
        """The arguments that MLX's two launchers have in common."""
        return {
            "output_shapes": [shape for shape, _ in self.outputs.values()],
            "output_dtypes": [dtype for _, dtype in self.outputs.values()],
            "grid": (self.blocks * self.threads, 1, 1),
            "threadgroup": (self.threads, 1, 1),
        }


@cache
def read_source(name: str) -> str:
    return (files("runner.backends.gpu") / "kernels" / f"{name}.h").read_text("utf-8")


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def count_rows(x: mx.array) -> int:
    return x.size // x.shape[-1]


def given(**arrays: mx.array | None) -> dict[str, mx.array]:
    return {name: array for name, array in arrays.items() if array is not None}


def broadcast(shape: tuple[int, ...], **arrays: mx.array | None) -> dict[str, mx.array]:
    return {name: mx.broadcast_to(array, shape) for name, array in given(**arrays).items()}


def element_or(inputs: Mapping[str, mx.array], name: str, index: str, default: float) -> str:
    """C for an element of an input that may be absent."""
    return f"float({name}[{index}])" if name in inputs else f"{default}f"


def vector_or(inputs: Mapping[str, mx.array], name: str, index: str, default: float) -> str:
    """The same for a vector of elements."""
    return f"load_vector({name}, {index})" if name in inputs else f"repeat8({default}f)"


def vector_size(width: int) -> int:
    """Elements that a thread loads at once from rows of this width."""
    return 1 if width % 8 else 8
