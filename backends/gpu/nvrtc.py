"""Compiles kernels with NVIDIA's run-time compiler, and keeps the machine code on disk.

MLX's `cuda_kernel` parses its large headers for every kernel, at about 2 s each.
"""

import ctypes
import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import mlx.core as mx

from runner.backends.gpu.launch import Program, read_source
from runner.errors import OutputError
from runner.files import atomic_write


def loaded_library(name: str) -> ctypes.CDLL:
    """One of NVIDIA's libraries: the copy that MLX has loaded, of CUDA 13 or 12."""
    try:
        return ctypes.CDLL(f"{name}.so.13", os.RTLD_NOLOAD)
    except OSError:
        return ctypes.CDLL(f"{name}.so.12", os.RTLD_NOLOAD)


def source_of(program: Program) -> str:
    bounds = "THREADS, 1" if program.mapped else "THREADS"  # or its warps could not trade registers
    return (
        f"{program.header(read_source('cuda') + read_source('hopper'))}"
        f'extern "C" __global__ void __launch_bounds__({bounds}) {program.kernel}'
        f"({program.parameters()}) {{\n{program.body('blockIdx.x', 'threadIdx.x')}}}\n"
    )


@cache
def compute_capability() -> int:
    """Such as 90."""
    return int(str(mx.device_info(mx.Device(mx.gpu))["architecture"]).removeprefix("sm_"))


@cache
def machine_code(program: Program) -> bytes:
    """A file in the cache starts with its contents' hash, since damaged code could crash a card."""
    source, target = source_of(program), f"sm_{compute_capability()}".replace("90", "90a")
    name = hashlib.sha256(f"{target} {source}".encode()).hexdigest()
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = home / "runner" / "kernels" / f"{program.kernel}-{name[:32]}"
    with suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    code = compile_source(source, target)
    with suppress(OSError, OutputError):  # then the next run compiles it too
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(hashlib.sha256(code).digest() + code)
    return code


def compile_source(source: str, target: str) -> bytes:
    nvrtc, program = loaded_library("libnvrtc"), ctypes.c_void_p()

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
        options = (ctypes.c_char_p * 1)(f"--gpu-architecture={target}".encode())
        if nvrtc.nvrtcCompileProgram(program, len(options), options):
            raise RuntimeError(fetch("ProgramLog").decode(errors="replace").rstrip("\0"))
        return fetch("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
