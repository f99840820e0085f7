"""NVIDIA GPUs."""

import ctypes
import os
import sys
from functools import cache

import mlx.core as mx

from runner.backends.gpu.launch import Launch, Program, read_source
from runner.backends.gpu.merging import Gpu
from runner.errors import BackendError

# Or MLX raises once it has seen 800 different graphs, as a long-lived process will.
os.environ.setdefault("MLX_ENABLE_CACHE_THRASHING_CHECK", "0")


class Cuda(Gpu):
    name = "cuda"
    memory_entry = "total_memory"
    few_rows = 32

    @classmethod
    def find_device(cls) -> str:
        if sys.platform != "linux":
            raise BackendError("it needs Linux and an NVIDIA GPU")
        if not mx.cuda.is_available():
            raise BackendError("it needs an NVIDIA GPU and MLX's CUDA build (make cuda)")
        if not mx.device_count(mx.gpu):
            raise BackendError("no NVIDIA GPU is visible")
        return str(mx.device_info(mx.Device(mx.gpu))["device_name"])

    def settle(self, array: mx.array) -> mx.array:
        # What the host writes is in managed memory, whose pages move between host and card.
        copied = array + 0
        mx.eval(copied)  # while `array` lives, so that its memory is not reused for the result
        return copied

    def launch(self, launch: Launch) -> list[mx.array]:
        # MLX's `cuda_kernel` parses its large headers for every kernel, at about 2 s each.
        return mx.fast.precompiled_cuda_kernel(
            name=launch.kernel,
            compiled_source=_build(launch.program()),
            inputs=list(launch.inputs.values()),
            scalars=list(launch.sizes.values()),
            ensure_row_contiguous=True,
            **launch.layout(),
        )


def source_of(program: Program) -> str:
    return (
        f"{program.header(read_source('cuda'))}"
        f'extern "C" __global__ void __launch_bounds__(THREADS) {program.kernel}'
        f"({program.parameters()}) {{\n{program.body('blockIdx.x', 'threadIdx.x')}}}\n"
    )


@cache
def _build(program: Program) -> bytes:
    return compile_source(
        source_of(program), str(mx.device_info(mx.Device(mx.gpu))["architecture"])
    )


@cache
def _nvrtc() -> ctypes.CDLL:
    """NVIDIA's run-time compiler: the copy that MLX has loaded."""
    try:
        return ctypes.CDLL("libnvrtc.so.13", os.RTLD_NOLOAD)
    except OSError:
        return ctypes.CDLL("libnvrtc.so.12", os.RTLD_NOLOAD)


def compile_source(source: str, architecture: str) -> bytes:
    """Machine code for an architecture such as sm_90."""
    nvrtc, program = _nvrtc(), ctypes.c_void_p()

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    if code := nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), None, 0, None, None
    ):
        raise RuntimeError(f"NVRTC error {code}")
    try:
        options = (ctypes.c_char_p * 1)(f"--gpu-architecture={architecture}".encode())
        if nvrtc.nvrtcCompileProgram(program, len(options), options):
            raise RuntimeError(fetch("ProgramLog").decode(errors="replace").rstrip("\0"))
        return fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
