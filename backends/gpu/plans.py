"""For each custom kernel, the launch that computes an operation with it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import mlx.core as mx

from runner.backends.gpu.launch import C_TYPES, Launch
from runner.backends.types import (
    HEAD_NORM_EPS,
    MAX_DECAY_RATE,
    KeysValues,
    KvCache,
    Matrix,
    Projection,
    Wkv4Weights,
    Wkv6Inputs,
    Wkv6Weights,
    Wkv7Inputs,
    Wkv7Weights,
)

WARP = 32
# Metal binds 31 buffers. A layer takes 4, or 6 if it is quantised, and the row count takes one.
MAX_DENSE_LAYERS, MAX_QUANTIZED_LAYERS = 7, 5
ATTENTION_HEAD_SIZES = (8, 16, 32, 64, 128)
WKV_HEAD_SIZES = range(8, 129, 8)


def _spans(size: int, span: int) -> int:
    return -(-size // span)


def _given(**arrays: mx.array | None) -> dict[str, mx.array]:
    return {name: array for name, array in arrays.items() if array is not None}


def _spread(shape: tuple[int, ...], **arrays: mx.array | None) -> dict[str, mx.array]:
    return {name: mx.broadcast_to(array, shape) for name, array in _given(**arrays).items()}


def _optional(inputs: Mapping[str, mx.array], name: str, index: str, default: float) -> str:
    """C for an element of an input that may be absent."""
    return f"float({name}[{index}])" if name in inputs else f"{default}f"


def _extras(inputs: Mapping[str, mx.array]) -> dict[str, str]:
    return {
        "GATE": _optional(inputs, "gate", "at", 1.0),
        "RESIDUAL": _optional(inputs, "residual", "at", 0.0),
    }


def embed(table: mx.array, ids: mx.array) -> Launch:
    inputs = {"table": table, "ids": ids if ids.dtype == mx.uint32 else ids.astype(mx.int32)}
    outputs = {"y": ((*ids.shape, table.shape[1]), mx.float32)}
    return Launch("embed", ids.size, 256, {"WIDTH": table.shape[1]}, inputs, outputs, {})


def fits_linear(matrix: Matrix) -> bool:
    """Rows are whole chunks of eight, indices fit 32 bits, and no array is under 8 elements."""
    size = matrix.outputs * matrix.inputs
    return matrix.inputs % 8 == 0 and matrix.outputs >= 8 and 0 < size < 2**33


def linear_groups(projections: Sequence[Projection]) -> list[list[int]]:
    """The layers' indices, in groups that one launch can take."""
    formats: dict[tuple[int | None, int], list[int]] = {}
    for index, (matrix, _, _) in enumerate(projections):
        formats.setdefault((matrix.bits, matrix.group), []).append(index)
    groups = []
    for (bits, _), indices in formats.items():
        most = MAX_QUANTIZED_LAYERS if bits else MAX_DENSE_LAYERS
        groups += [indices[at : at + most] for at in range(0, len(indices), most)]
    return groups


class Norm(NamedTuple):
    """A layer norm of the layers' one input, and perhaps a token shift, done on the way in."""

    table: mx.array  # the norm's weight and bias, then each layer's mix
    eps: float
    previous: mx.array | None  # if there is a shift; the launch's last output is then the next


def linear(
    xs: Sequence[mx.array],
    projections: Sequence[Projection],
    gate: mx.array | None = None,
    residual: mx.array | None = None,
    norm: Norm | None = None,
    joined: bool = False,
) -> Launch:
    """One of `linear_groups`. A gate or residual needs a layer on its own.

    If `joined`, the outputs follow each other in one flat array.
    """
    matrix, threads = projections[0].matrix, 128
    rows = xs[0].size // matrix.inputs
    tile = 1 if rows == 1 else 4 if rows <= 4 else 8
    # More outputs a warp spread the cost of reading the input; fewer make more warps.
    outs, ahead = (2, 4) if tile == 1 and not norm else (4, 2)
    inputs: dict[str, mx.array] = {}
    outputs: dict[str, tuple[tuple[int, ...], mx.Dtype]] = {}
    layers, runs, columns = [], 0, 0
    for n, (x, (own, bias, activation)) in enumerate(zip(xs, projections, strict=True)):
        source, target = "x0" if norm else f"x{n}", f"y0 + rows * {columns}" if joined else f"y{n}"
        inputs |= _given(**{source: x.astype(mx.float32), f"bias{n}": bias})
        inputs |= zip((f"weights{n}", f"scales{n}", f"offsets{n}"), own.arrays, strict=False)
        outputs[f"y{n}"] = ((*x.shape[:-1], own.outputs), mx.float32)
        layers.append(
            f"LAYER({n}, {runs}, {source}, {own.inputs}, {target}, {own.outputs}, "
            f"{'nullptr' if bias is None else f'bias{n}'}, ACT_{activation})"
        )
        runs += _spans(own.outputs, threads // WARP * outs)
        columns += own.outputs
    inputs |= _spread(outputs["y0"][0], gate=gate, residual=residual)
    if joined:
        outputs = {"y0": ((rows * columns,), mx.float32)}
    macros = {
        "BITS": matrix.bits or 0,
        "GROUP": matrix.group,
        "WEIGHT": C_TYPES[matrix.arrays[0].dtype],
        "TILE": tile,
        "OUTS": outs,
        "AHEAD": ahead,
        "LAYERS": " ".join(layers),
        **_extras(inputs),
    }
    if norm:
        inputs |= _given(table=norm.table, previous=norm.previous)
        macros |= {"NORM_WIDTH": matrix.inputs, "EPS": f"{float(norm.eps)}f"}
        if norm.previous is not None:
            macros["SHIFTS"] = 1
            outputs["last"] = (norm.previous.shape, mx.float32)
    blocks = runs * _spans(rows, tile)
    return Launch("linear", blocks, threads, macros, inputs, outputs, {"rows": rows})


def epilogue(
    product: mx.array,
    scale: float,
    projection: Projection,
    gate: mx.array | None,
    residual: mx.array | None,
    dtype: mx.Dtype,
) -> Launch:
    width, threads = product.shape[-1], 256
    each = _spans(width, threads * _spans(width, threads * 8))  # up to 8, with little left over
    inputs = _given(product=product, bias=projection.bias)
    inputs |= _spread(product.shape, gate=gate, residual=residual)
    macros = {
        "WIDTH": width,
        "EACH": each,
        "SCALE": f"{scale}f",
        "BIAS": _optional(inputs, "bias", "column", 0.0),
        "ACTIVATION": f"ACT_{projection.activation}",
        **_extras(inputs),
    }
    blocks = product.size // width * _spans(width, threads * each)
    return Launch("epilogue", blocks, threads, macros, inputs, {"y": (product.shape, dtype)}, {})


def layer_norm(
    x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float, dtype: mx.Dtype
) -> Launch:
    inputs = _given(x=x, weight=weight, bias=bias)
    macros = {
        "WIDTH": x.shape[-1],
        "EPS": f"{float(eps)}f",
        "WEIGHT": _optional(inputs, "weight", "column", 1.0),
        "BIAS": _optional(inputs, "bias", "column", 0.0),
    }
    rows = x.size // x.shape[-1]
    return Launch("layer_norm", rows, 256, macros, inputs, {"y": (x.shape, dtype)}, {})


def token_shift(
    x: mx.array, previous: mx.array, mixes: Sequence[mx.array], dtype: mx.Dtype
) -> Launch:
    batch, time, width = x.shape
    threads = 256
    inputs = {"x": x, "previous": previous}
    outputs, steps = {}, []
    for n, mix in enumerate(mixes):
        inputs[f"mix{n}"] = mix if mix.ndim == 1 else mx.broadcast_to(mix, x.shape)
        outputs[f"y{n}"] = (x.shape, dtype)
        steps.append(f"MIX({n}, {'column' if mix.ndim == 1 else 'at'})")
    outputs["last"] = ((batch, width), mx.float32)
    macros = {"WIDTH": width, "MIXES": " ".join(steps)}
    blocks = batch * time * _spans(width, threads)
    return Launch("token_shift", blocks, threads, macros, inputs, outputs, {"time": time})


def attention(
    queries: mx.array, source: KeysValues, items: mx.array | None, dtype: mx.Dtype
) -> Launch:
    """The source's arrays are (items, length, heads, head size)."""
    rows, time, _ = queries.shape
    _, length, heads, size = source.keys.shape
    inputs = _given(queries=queries, keys=source.keys, values=source.values, items=items)
    item = "row" if items is None else "items[row]"
    macros = {"CACHED": 0, "HEADS": heads, "SIZE": size, "ITEM": item}
    outputs = {"y": (queries.shape, dtype)}
    sizes = {"time": time, "length": length}
    return Launch("attention", rows * time * heads, 512, macros, inputs, outputs, sizes)


def cached_attention(
    new: Sequence[mx.array],
    heads: int,
    cache: KvCache,
    slots: mx.array,
    start: mx.array,
    dtype: mx.Dtype,
) -> Launch:
    """`new` is the queries, keys and values. The cache is its storage and its ticket."""
    rows, time, width = new[0].shape
    storage, ticket = cache
    inputs = dict(zip(("queries", "keys", "values"), new, strict=True))
    inputs |= _given(storage=storage, ticket=ticket, slots=slots, start=start)
    macros = {"CACHED": 1, "HEADS": heads, "SIZE": width // heads, "STORED": C_TYPES[storage.dtype]}
    outputs = {"y": (new[0].shape, dtype), "next_ticket": (ticket.shape, ticket.dtype)}
    sizes = {"time": time, "length": slots.shape[1]}
    return Launch("attention", rows * time * heads, 256, macros, inputs, outputs, sizes)


def wkv4(r: mx.array, k: mx.array, v: mx.array, weights: Wkv4Weights, state: mx.array) -> Launch:
    batch, time, width = r.shape
    inputs = _given(r=r, k=k, v=v, state=state, **weights._asdict())
    outputs = {"y": (r.shape, r.dtype), "next_state": (state.shape, mx.float32)}
    blocks = batch * _spans(width, WARP)
    return Launch("wkv4", blocks, WARP, {"WIDTH": width}, inputs, outputs, {"time": time})


def wkv6(inputs: Wkv6Inputs, weights: Wkv6Weights, state: mx.array) -> Launch:
    arrays = _given(**inputs._asdict(), **weights._asdict())
    macros = {
        "VERSION": 6,
        "DECAY_INDEX": "channel" if inputs.w.ndim == 1 else "at",
        "GATED": int("gate" in arrays),
    }
    return _wkv_heads(arrays, state, macros, inputs.r.shape[1], inputs.r.dtype)


def wkv7(inputs: Wkv7Inputs, weights: Wkv7Weights, state: mx.array) -> Launch:
    arrays = _given(**inputs._asdict(), **weights._asdict())
    macros = {"VERSION": 7, "GATED": 1, "MIXES_VALUES": int({"v_first", "v_mix"} <= set(arrays))}
    return _wkv_heads(arrays, state, macros, inputs.r.shape[1], inputs.r.dtype)


def expanding_wkv7(
    wide: mx.array,
    starts: Sequence[int],
    narrow: mx.array,
    expansions: Sequence[tuple[int, Projection]],
    table: mx.array,
    v_first: mx.array | None,
    state: mx.array,
) -> Launch:
    """One token's `wkv7`, which first makes w, a, the gate and any v_mix from their low ranks.

    `wide` and `narrow` are joined outputs of `linear`: r, k and v are at `starts` in the one, and
    each expansion's input at its number in the other. `table` is Wkv7Weights, then the biases.
    """
    arrays = _given(wide=wide, narrow=narrow, table=table, v_first=v_first)
    steps, row = [], len(Wkv7Weights._fields)
    for n, (start, (matrix, bias, activation)) in enumerate(expansions):
        arrays[f"weights{n}"] = matrix.arrays[0]
        shift = "0.0f" if bias is None else f"table[{row} * WIDTH + head + column]"
        steps.append(f"EXPAND({n}, {start}, {matrix.inputs}, {shift}, ACT_{activation})")
        row += bias is not None
    macros = {
        "VERSION": 7,
        "GATED": 1,
        "MIXES_VALUES": int(v_first is not None and len(expansions) == 4),
        "EXPANSIONS": " ".join(steps),
        **dict(zip(("R_START", "K_START", "V_START"), starts, strict=True)),
    }
    return _wkv_heads(arrays, state, macros, 1, mx.float32)


def _wkv_heads(
    arrays: Mapping[str, mx.array],
    state: mx.array,
    own: Mapping[str, object],
    time: int,
    dtype: mx.Dtype,
) -> Launch:
    batch, heads, size, _ = state.shape
    macros = {
        **own,
        "HEADS": heads,
        "SIZE": size,
        # Shared memory must stay under Metal's 32 KB.
        "TOKENS": 1 if "EXPANSIONS" in own else min(16, 1024 // size),
        "HEAD_NORM_EPS": f"{HEAD_NORM_EPS}f",
        "MAX_DECAY_RATE": f"{MAX_DECAY_RATE}f",
    }
    inputs = {**arrays, "state": state}
    outputs = {"y": ((batch, time, heads * size), dtype), "next_state": (state.shape, mx.float32)}
    sizes = {"rows": batch} if "EXPANSIONS" in own else {"time": time}
    return Launch("wkv_heads", batch * heads, 4 * size, macros, inputs, outputs, sizes)
