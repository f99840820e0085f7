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
_EPILOGUE, _BIAS_POINTER, _ADD_BIAS, _GELU = 7, 8, 4, 32


@cache
def _library() -> ctypes.CDLL:
    return loaded_library("libcublasLt")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise BackendError(f"cublasLt{name} failed with status {status}")


def _create(name: str, *arguments: int) -> c_void_p:
    handle = c_void_p()
    _call(f"{name}Create", byref(handle), *map(c_int64, arguments))
    return handle


_shared = cache(_create)  # for descriptors that never change


def _set(name: str, handle: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{name}SetAttribute", handle, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def _operation(work: Gemm, bias: c_void_p | None) -> c_void_p:
    operation = _create("MatmulDesc", _COMPUTE_32F, _TYPES[mx.float32])
    _set("MatmulDesc", operation, _TRANSA, c_int(_TRANSPOSED))
    if bias:
        _set("MatmulDesc", operation, _EPILOGUE, c_int(_ADD_BIAS | _GELU * work.gelu))
        _set("MatmulDesc", operation, _BIAS_POINTER, bias)
    return operation


def _layouts(work: Gemm) -> list[c_void_p]:
    """Of the weights, x and the result. To cuBLAS every matrix is transposed."""
    operand, result = _TYPES[work.operand], _TYPES[work.result]
    return [
        _shared("MatrixLayout", operand, work.inputs, work.outputs, work.inputs),
        _shared("MatrixLayout", operand, work.inputs, work.rows, work.inputs),
        _shared("MatrixLayout", result, work.outputs, work.rows, work.outputs),
    ]


@cache
def _algorithm(work: Gemm) -> Any:
    preference, layouts = _shared("MatmulPreference"), _layouts(work)
    _set("MatmulPreference", preference, _MAX_WORKSPACE, c_size_t(WORKSPACE_BYTES))
    operation = _operation(work, c_void_p(256) if work.biased else None)  # any aligned address
    algorithm, found = (c_int64 * 12)(), c_int()
    problem = _shared(""), operation, *layouts, layouts[2]
    _call("MatmulAlgoGetHeuristic", *problem, preference, 1, algorithm, byref(found))
    _call("MatmulDescDestroy", operation)
    return algorithm


def gemm(work: Gemm, addresses: Sequence[int], stream: c_void_p) -> None:
    """The addresses are of x, the weights, any bias, any residual, the result, and a workspace."""
    weights_layout, x_layout, layout = _layouts(work)
    x, weights, *rest, workspace = map(c_void_p, addresses)
    operation = _operation(work, rest.pop(0) if work.biased else None)
    _call(
        "Matmul",
        *(_shared(""), operation, byref(c_float(1)), weights, weights_layout, x, x_layout),
        *(byref(c_float(work.adds)), rest[0], layout, rest[-1], layout),
        *(_algorithm(work), workspace, c_size_t(WORKSPACE_BYTES), stream),
    )
    _call("MatmulDescDestroy", operation)
