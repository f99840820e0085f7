"""Launch configurations for linear layers: one row, tensor cores, sparse inputs, and epilogues."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx

from runner.backends.gpu.launch import (
    C_TYPES,
    WARP,
    Launch,
    TensorMap,
    broadcast,
    ceil_div,
    count_rows,
    element_or,
    given,
    vector_or,
    vector_size,
)
from runner.backends.types import Matrix, Norm, Projection

MAX_BUFFERS = 31  # that Metal binds to a kernel
MAX_NORM_WIDTH = 7680  # float32s that fit in Metal's threadgroup memory
MAX_SPARSE_ROWS = 2
TILE = 128  # rows, and outputs, in a job of tiled_linear.h
_SPAN = 64  # inputs that a warp of mma_linear.h takes at once


class Layer(NamedTuple):
    """One of the linear layers that share a launch."""

    x: mx.array
    projection: Projection
    dtype: mx.Dtype  # of its output
    mix: mx.array | None = None  # of a token shift that the launch does first


def fits(matrix: Matrix) -> bool:
    """Lines are whole chunks of eight, indices fit 32 bits, and no array is under 8 elements."""
    size = matrix.outputs * matrix.inputs
    return matrix.inputs % 8 == 0 and matrix.outputs >= 8 and 0 < size < 2**33


def fits_tiles(matrix: Matrix) -> bool:
    return matrix.bits is None and fits(matrix) and matrix.outputs % 16 == 0


def fits_sparse(matrix: Matrix) -> bool:
    """Its list of inputs must fit in shared memory."""
    return matrix.bits is None and matrix.outputs % 16 == 0 and 0 < matrix.inputs <= 20480


def groups(layers: Sequence[Layer]) -> list[list[int]]:
    """The layers' indices, in groups that one launch can take."""
    kinds: dict[Hashable, list[int]] = {}
    for index, (x, (matrix, _, _), dtype, _) in enumerate(layers):
        kinds.setdefault((matrix.bits, matrix.group, x.dtype, dtype), []).append(index)
    found: list[list[int]] = []
    for indices in kinds.values():
        buffers = MAX_BUFFERS
        for index in indices:
            matrix, bias, _ = layers[index].projection
            own = 2 + len(matrix.arrays) + (bias is not None)  # with its output, and input or mix
            if buffers + own > MAX_BUFFERS:
                found.append([])
                buffers = 6  # a norm and a shift, and the flag of an idle run
            found[-1].append(index)
            buffers += own
    return found


def gemv(
    layers: Sequence[Layer],
    gate: mx.array | None = None,
    residual: mx.array | None = None,
    norm: Norm | None = None,
    previous: mx.array | None = None,
) -> Launch:
    """One row. With a norm the layers share an input; with `previous`, `last` is an output too."""
    threads, outs = 256, 2
    launch = _grouped("gemv", layers, threads, threads // WARP * outs, gate, residual, bool(norm))
    inputs, outputs = dict(launch.inputs), dict(launch.outputs)
    macros = {**launch.macros, "OUTS": outs, "AHEAD": 4}
    if norm:
        inputs |= given(norm_weight=norm.weight, norm_bias=norm.bias, previous=previous)
        macros |= {"NORM_WIDTH": layers[0].x.shape[-1], "EPS": f"{float(norm.eps)}f"}
    if previous is not None:
        macros["SHIFTS"] = 1
        outputs["last"] = (previous.shape, mx.float32)
    return Launch("gemv", launch.blocks, threads, macros, inputs, outputs)


class Tiling(NamedTuple):
    """The macros of mma_linear.h that decide its speed."""

    warps: int
    split: int
    output_tiles: int
    row_tiles: int
    ahead: int


def choose_tiling(rows: int, outputs: int, inputs: int) -> Tiling:
    """As timed on an H100."""
    spans = ceil_div(inputs, _SPAN)
    row_tiles = next((n for n in (1, 2) if rows <= 8 * n), 4)
    if spans <= 4 and rows > 64:  # a low rank's expansion, whose work is mostly its epilogue
        return Tiling(4, 1, 2, row_tiles, 1) if rows > 128 else Tiling(4, 1, 1, row_tiles, 2)
    warps = next((n for n in (8, 10, 6) if spans % n == 0), 8) if spans > 4 else 4
    # More outputs a block spread the cost of reading its rows; fewer make more blocks.
    blocks = ceil_div(outputs, 16) * ceil_div(rows, 32)
    output_tiles = 1
    if rows > 8 and spans > 4:
        output_tiles = 4 if blocks >= 384 else 2 if rows > 32 and blocks >= 100 else 1
    ahead = min(ceil_div(spans, warps), 4 // output_tiles, 8 // row_tiles)
    return Tiling(warps, warps, output_tiles, row_tiles, ahead)


def mma_linear(
    layers: Sequence[Layer],
    operand: mx.Dtype,
    gate: mx.array | None = None,
    residual: mx.array | None = None,
) -> Launch:
    """Any number of rows, whose products are taken in the 16-bit type `operand`."""
    rows, matrices = count_rows(layers[0].x), [layer.projection.matrix for layer in layers]
    widths = [matrix.inputs for matrix in matrices]
    warps, split, output_tiles, row_tiles, ahead = choose_tiling(
        rows, sum(matrix.outputs for matrix in matrices), max(widths)
    )
    outs = warps // split * output_tiles * 16
    launch = _grouped("mma_linear", layers, warps * WARP, outs, gate, residual)
    tile_bytes = split * 8 * (outs + 4) * 4
    macros = {
        **launch.macros,
        "OPERAND": C_TYPES[operand],
        "OUTPUT_TILES": output_tiles,
        "ROW_TILES": row_tiles,
        "AHEAD": ahead,
        "SPLIT": split,
        "ONE_ROUND": int(max(widths) <= ahead * split * _SPAN),
        "WHOLE_ROUNDS": int(all(width % (ahead * split * _SPAN) == 0 for width in widths)),
        "LAP": next(n for n in (8, 4, 2, 1) if n <= row_tiles and n * tile_bytes <= 40 << 10),
    }
    blocks = launch.blocks * ceil_div(rows, 8 * row_tiles)
    return Launch(
        "mma_linear", blocks, launch.threads, macros, launch.inputs, launch.outputs, {"rows": rows}
    )


def tiled_linear(
    layers: Sequence[Layer], residual: mx.array | None, multiprocessors: int
) -> Launch:
    """The inputs are in the weights' type, and start at aligned addresses."""
    launch = _grouped("tiled_linear", layers, 384, TILE, None, residual)
    rows, maps = count_rows(layers[0].x), {}
    for n, layer in enumerate(layers):
        outputs, width = layer.projection.matrix.arrays[0].shape
        maps[f"x{n}"] = TensorMap.of_rows(1, rows, width, TILE)
        # Each 16 lines come in the order 0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15.
        strides = width, 4 * width, 2 * width, 16 * width
        shape, tile = (width, 2, 4, 2, outputs // 16), (64, 2, 4, 2, TILE // 16)
        maps[f"weights{n}"] = TensorMap(shape, strides, tile)
    activations = sorted({layer.projection.activation for layer in layers})
    macros = {
        "LAYERS": launch.macros["LAYERS"],
        "RUNS": launch.blocks,
        "OPERAND": "x0_type",
        "ACTIVATIONS": " ".join(f"ACTIVATE(ACT_{each})" for each in activations),
    }
    blocks = min(launch.blocks * ceil_div(rows, TILE), multiprocessors)
    sizes = {"rows": rows, "blocks": blocks}
    return replace(launch, blocks=blocks, macros=macros, sizes=sizes, maps=maps)


def _grouped(
    kernel: str,
    layers: Sequence[Layer],
    threads: int,
    outs: int,
    gate: mx.array | None,
    residual: mx.array | None,
    one_input: bool = False,
) -> Launch:
    """What those kernels take, for `outs` outputs a block. A gate or residual needs one layer."""
    inputs: dict[str, mx.array] = {}
    outputs: dict[str, tuple[tuple[int, ...], mx.Dtype]] = {}
    lines, blocks = [], 0
    for n, (x, (matrix, bias, activation), dtype, mix) in enumerate(layers):
        source = "x0" if one_input else f"x{n}"
        inputs |= given(**{source: x, f"bias{n}": bias, f"mix{n}": mix})
        inputs |= zip((f"weights{n}", f"scales{n}", f"offsets{n}"), matrix.arrays, strict=False)
        outputs[f"y{n}"] = ((*x.shape[:-1], matrix.outputs), dtype)
        bias_name, mix_name = (
            name if name in inputs else "nullptr" for name in (f"bias{n}", f"mix{n}")
        )
        lines.append(
            f"LAYER({n}, {blocks}, {source}, {matrix.inputs}, {matrix.outputs}, {bias_name}, "
            f"ACT_{activation}, {mix_name})"
        )
        blocks += ceil_div(matrix.outputs, outs)
    inputs |= broadcast(outputs["y0"][0], gate=gate, residual=residual)
    macros = {
        "BITS": matrix.bits or 0,
        "GROUP": matrix.group,
        "LAYERS": " ".join(lines),
        "GATE": element_or(inputs, "gate", "at", 1.0),
        "RESIDUAL": element_or(inputs, "residual", "at", 0.0),
    }
    return Launch(kernel, blocks, threads, macros, inputs, outputs)


def sparse_linear(
    layer: Layer, transposed: mx.array, gate: mx.array | None, residual: mx.array | None
) -> Launch:
    x, (matrix, bias, activation), dtype, _ = layer
    shape, rows = (*x.shape[:-1], matrix.outputs), count_rows(x)
    threads, lanes, ahead = 1024, 2, 4
    inputs = given(x=x, weights=transposed, bias=bias)
    inputs |= broadcast(shape, gate=gate, residual=residual)
    macros = {
        "INPUTS": matrix.inputs,
        "OUTPUTS": matrix.outputs,
        "ROWS": rows,
        "LANES": lanes,
        "AHEAD": ahead,
        "ACTIVATION": f"ACT_{activation}",
        "BIAS": element_or(inputs, "bias", "output", 0.0),
        "GATE": element_or(inputs, "gate", "at", 1.0),
        "RESIDUAL": element_or(inputs, "residual", "at", 0.0),
    }
    blocks = matrix.outputs // (8 * lanes)
    return Launch("sparse_linear", blocks, threads, macros, inputs, {"y": (shape, dtype)})


def dequantize(matrix: Matrix, dtype: mx.Dtype, after: mx.array) -> Launch:
    """It waits for `after`, or a replayed step would begin by expanding all its weights at once."""
    chunks = matrix.outputs * matrix.inputs // 8
    inputs = dict(
        zip(("words", "scales", "offsets", "after"), (*matrix.arrays, after), strict=True)
    )
    macros = {"BITS": matrix.bits, "GROUP": matrix.group, "CHUNKS": chunks}
    outputs = {"y": ((matrix.outputs, matrix.inputs), dtype)}
    return Launch("dequantize", ceil_div(chunks, 256), 256, macros, inputs, outputs)


def epilogue(
    product: mx.array,
    scale: float,
    projection: Projection,
    gate: mx.array | None,
    residual: mx.array | None,
    dtype: mx.Dtype,
) -> Launch:
    width, threads = product.shape[-1], 256
    inputs = given(product=product, bias=projection.bias)
    inputs |= broadcast(product.shape, gate=gate, residual=residual)
    macros = {
        "WIDTH": width,
        "VECTOR": vector_size(width),
        "SCALE": f"{scale}f",
        "ACTIVATION": f"ACT_{projection.activation}",
        "BIAS": vector_or(inputs, "bias", "column", 0.0),
        "GATE": vector_or(inputs, "gate", "at", 1.0),
        "RESIDUAL": vector_or(inputs, "residual", "at", 0.0),
    }
    blocks = ceil_div(product.size, threads * vector_size(width))
    outputs, sizes = {"y": (product.shape, dtype)}, {"rows": count_rows(product)}
    return Launch("epilogue", blocks, threads, macros, inputs, outputs, sizes)
