"""cuBLASLt's matrix product, for a replayed step of many rows. MLX has no way to lend its own."""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

import mlx.core as mx

from runner.backends.gpu.nvrtc import loaded_library
from runner.backends.gpu.recording import Gemm
from runner.errors import BackendError

WORKSPACE_BYTES = 16 << 20
_TYPES = {mx.float32: 0, mx.float16: 2, mx.bfloat16: 14}
_COMPUTE_32F, _TRANSA, _TRANSPOSED, _MAX_WORKSPACE = 68, 3, 1, 1


@cache
def _library() -> ctypes.CDLL:
    return loaded_library("libcublasLt")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise BackendError(f"cublasLt{name} failed with status {status}")


@cache
def _create(name: str, *arguments: int) -> c_void_p:
    """A descriptor, which all that ask for the same one share."""
    handle = c_void_p()
    _call(f"{name}Create", byref(handle), *map(c_int64, arguments))
    return handle


@cache
def _describe(work: Gemm) -> tuple[c_void_p, Sequence[c_void_p], Any]:
    """The operation, its three layouts and its algorithm. To cuBLAS every matrix is transposed."""
    operand, result = _TYPES[work.operand], _TYPES[work.result]
    operation = _create("MatmulDesc", _COMPUTE_32F, _TYPES[mx.float32])
    _call("MatmulDescSetAttribute", operation, _TRANSA, byref(c_int(_TRANSPOSED)), c_size_t(4))
    layouts = [
        _create("MatrixLayout", operand, work.inputs, work.outputs, work.inputs),
        _create("MatrixLayout", operand, work.inputs, work.rows, work.inputs),
        _create("MatrixLayout", result, work.outputs, work.rows, work.outputs),
    ]
    preference, limit = _create("MatmulPreference"), c_size_t(WORKSPACE_BYTES)
    _call("MatmulPreferenceSetAttribute", preference, _MAX_WORKSPACE, byref(limit), c_size_t(8))
    algorithm, found = (c_int64 * 12)(), c_int()
    problem = _create(""), operation, *layouts, layouts[2]
    _call("MatmulAlgoGetHeuristic", *problem, preference, 1, algorithm, byref(found))
    return operation, layouts, algorithm


def gemm(work: Gemm, addresses: Sequence[int], stream: c_void_p) -> None:
    """The addresses are of x, the weights, anything to add, the result, and a workspace."""
    operation, (weights_layout, x_layout, layout), algorithm = _describe(work)
    x, weights, *rest, workspace = map(c_void_p, addresses)
    _call(
        "Matmul",
        *(_create(""), operation, byref(c_float(1)), weights, weights_layout, x, x_layout),
        *(byref(c_float(work.adds)), rest[0], layout, rest[-1], layout),
        *(algorithm, workspace, c_size_t(WORKSPACE_BYTES), stream),
    )
