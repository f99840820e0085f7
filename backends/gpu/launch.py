"""A call of a custom kernel, and the text that either compiler is given for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import mlx.core as mx

C_TYPES = {
    mx.float32: "float",
    mx.float16: "float16_t",
    mx.bfloat16: "bfloat16_t",
    mx.int32: "int",
    mx.uint32: "uint",
}


class Program(NamedTuple):
    """All that a kernel is compiled for. Arrays are (name, C type)."""

    kernel: str
    threads: int
    macros: tuple[tuple[str, object], ...]
    inputs: tuple[tuple[str, str], ...]
    outputs: tuple[tuple[str, str], ...]
    sizes: tuple[str, ...]

    def header(self, language: str) -> str:
        """What goes before the function, after the `language`'s prelude."""
        macros = (("THREADS", self.threads), *self.macros)
        defines = "".join(f"#define {name} {value}\n" for name, value in macros)
        return language + defines + read_source("common")

    def body(self, block: str, thread: str) -> str:
        """The function's statements, given the language's names for the two indices."""
        return (
            f"const int block = {block}, thread_id = {thread};\n"
            "const int warp = thread_id / WARP, lane = thread_id % WARP;\n"
        ) + read_source(self.kernel)

    def parameters(self) -> str:
        """The function's parameters, for a compiler that does not write them itself."""
        return ", ".join(
            [f"const {kind}* {name}" for name, kind in self.inputs]
            + [f"{kind}* __restrict__ {name}" for name, kind in self.outputs]
            + [f"const int {name}" for name in self.sizes]
        )


@dataclass(frozen=True)
class Launch:
    kernel: str  # a file in kernels/
    blocks: int
    threads: int  # in a block: a multiple of 32
    macros: Mapping[str, object]  # fixed by the model; each new set is compiled
    inputs: Mapping[str, mx.array]
    outputs: Mapping[str, tuple[tuple[int, ...], mx.Dtype]]
    sizes: Mapping[str, int]  # change from call to call

    def program(self) -> Program:
        return Program(
            self.kernel,
            self.threads,
            tuple(self.macros.items()),
            tuple((name, C_TYPES[array.dtype]) for name, array in self.inputs.items()),
            tuple((name, C_TYPES[dtype]) for name, (_, dtype) in self.outputs.items()),
            tuple(self.sizes),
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
