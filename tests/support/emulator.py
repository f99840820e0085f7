"""A GPU backend for machines with none: the kernels' own text, compiled for the CPU."""

import ctypes
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import mlx.core as mx
import numpy as np

from runner.backends.gpu.merging import Gpu
from runner.backends.tracing import trace_per_signature

PRELUDE = Path(__file__).with_name("emulator.h").read_text()


@cache
def build(source):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-o", library, "-xc++", "-"]
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return ctypes.CDLL(str(library))


class Emulated(Gpu):
    """Runs each launch at once, so nothing is compiled by MLX."""

    name = "emulated"
    device = mx.cpu
    few_rows = 32

    @classmethod
    def find_device(cls):
        return "no GPU"

    def memory(self):
        return 2**28  # or it would raise MLX's cache limit for every later test

    def compile(self, function):
        return trace_per_signature(function, lambda graph, _: partial(self.merged, graph), 1)

    def edit(self, body):
        """Where a test plants a fault."""
        return body

    def launch(self, launch):
        program = launch.program()
        body = self.edit(program.body("this_block", "this_thread"))
        names = [name for name, _ in (*program.inputs, *program.outputs)] + list(program.sizes)
        library = build(
            f"{program.header(PRELUDE)}"
            f"static void kernel({program.parameters()}) {{\n{body}}}\n"
            f'extern "C" void run({program.parameters()}, int blocks) {{\n'
            f"  run_blocks(blocks, THREADS, [=] {{ kernel({', '.join(names)}); }});\n}}\n"
        )
        inputs = [mx.contiguous(array) for array in launch.inputs.values()]
        # NaN shows up any element that the kernel leaves unwritten.
        outputs = [mx.full(shape, mx.nan).astype(dtype) for shape, dtype in launch.outputs.values()]
        views = [np.asarray(memoryview(array).cast("B")) for array in map(_bits, inputs + outputs)]
        addresses = [ctypes.c_void_p(view.ctypes.data) for view in views]
        library.run(*addresses, *launch.sizes.values(), launch.blocks)
        return outputs


def _bits(array):
    mx.eval(array)  # or the view would take over its memory
    return array.reshape(-1).view(mx.uint8)
