"""GPU backends for machines with none: the kernels' own text, compiled for the CPU."""

import ctypes
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from runner.backends.gpu.backend import Gpu
from runner.backends.gpu.cuda import Cuda
from runner.backends.gpu.recording import Gemm, Kernel
from runner.backends.gpu.slots import Uploader, as_bytes

PRELUDE = Path(__file__).with_name("emulator.h").read_text()
emulates = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="the emulator needs Linux and g++"
)


@cache
def compile_source(source):
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "kernel.so")
        command = [
            "g++",
            "-std=c++17",
            "-U_FORTIFY_SOURCE",
            "-shared",
            "-fPIC",
            "-o",
            library,
            "-xc++",
            "-",
        ]
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return ctypes.CDLL(str(library))


class Emulated(Gpu):
    """The kernels that Metal runs. Each launch runs at once, so nothing is compiled by MLX."""

    name = "emulated"
    device = mx.cpu
    max_threads = 256

    @classmethod
    def find_device(cls):
        return "no GPU"

    def memory(self):
        return 2**28  # or it would raise MLX's cache limit for every later test

    def compile(self, function):
        return function

    def edit(self, program, body):
        """Where a test plants a fault."""
        return body

    def build(self, program, launch=None):
        body = self.edit(program, program.body("this_block", "this_thread"))
        names = [name for name, _ in (*program.inputs, *program.outputs)] + list(program.sizes)
        return compile_source(
            f"{program.header(PRELUDE)}"
            f"static void kernel({program.parameters()}) {{\n{body}}}\n"
            f'extern "C" void run({program.parameters()}, int block_count) {{\n'
            f"  run_blocks(block_count, THREADS, [=] {{ kernel({', '.join(names)}); }});\n}}\n"
        )

    def call(self, kernel, addresses):
        arrays = [*map(ctypes.c_void_p, addresses)]
        for index, (shape, strides, tile) in kernel.maps:
            arrays[index] = (ctypes.c_int64 * 15)(addresses[index], *shape, *strides, *tile)
        self.build(kernel.program).run(*arrays, *kernel.sizes, kernel.blocks)

    def launch(self, launch):
        with self.active():
            # NaN shows up any element that the kernel leaves unwritten.
            outputs = [
                mx.full(shape, mx.nan).astype(kind) for shape, kind in launch.outputs.values()
            ]
            mx.eval(outputs, list(launch.inputs.values()))  # or a view would take over its memory
            views = [np.asarray(_bytes(array)) for array in (*launch.inputs.values(), *outputs)]
        addresses = [view.ctypes.data for view in views]
        self.call(Kernel.of(launch, launch.program()), addresses)
        return outputs


def _bytes(array):
    return array if array.dtype == mx.uint8 else as_bytes(array)


class EmulatedCuda(Emulated, Cuda):
    """Also those that only CUDA runs, and replay. It stands in for CUDA's driver itself."""

    alignment = 8
    multiprocessors = 2

    def __init__(self, precision="auto", threads=None):
        super().__init__(precision, threads)
        self.has_tensor_cores = self.has_warpgroups = self.dtype != mx.float32
        self.driver, self.uploader = self, Uploader(self)

    def launch(self, launch):
        return (Cuda if launch.maps else Emulated).launch(self, launch)

    def pin(self, nbytes):
        return np.empty(nbytes, np.uint8)

    def fence(self):
        return lambda: None

    def capture(self, stages):
        def replay():
            for work, addresses in (call for stage in stages for call in stage[::-1]):
                if isinstance(work, Gemm):
                    _gemm(work, addresses)
                else:
                    self.call(work, addresses)
            return lambda: None

        return replay


def _gemm(work, addresses):
    def matrix(address, dtype, *shape):
        memory = (ctypes.c_char * (shape[0] * shape[1] * dtype.size)).from_address(address)
        return np.frombuffer(memory, str(dtype).rpartition(".")[2]).reshape(shape)

    x = matrix(addresses[0], work.operand, work.rows, work.inputs)
    weights = matrix(addresses[1], work.operand, work.outputs, work.inputs)
    result = matrix(addresses[-2], work.result, work.rows, work.outputs)
    added = [matrix(addresses[2], work.result, 1, work.outputs)] if work.biased else []
    added += [matrix(addresses[-3], work.result, *result.shape)] if work.adds else []
    y = x.astype(np.float32) @ weights.astype(np.float32).T + sum(added)
    result[:] = y / 2 * (1 + np.tanh(0.79788456 * (y + 0.044715 * y**3))) if work.gelu else y
