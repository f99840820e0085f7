"""Launch configurations for RWKV's recurrences."""

from collections.abc import Sequence

import mlx.core as mx

from runner.backends.gpu.launch import WARP, Launch, ceil_div, count_rows, given, vector_or
from runner.backends.types import (
    HEAD_NORM_EPS,
    MAX_DECAY_RATE,
    Projection,
    Wkv4Weights,
    Wkv6Inputs,
    Wkv6Weights,
    Wkv7Inputs,
    Wkv7Weights,
)

SCAN_HEAD_SIZES = (8, 16, 32, 64, 128)
STEP_HEAD_SIZES = (32, 64, 128)
LOW_RANK_INPUTS = ("w", "a", "gate", "v_mix")
STEP_AHEAD_BYTES = 2 << 20  # of state, asked for early: what an H100 moves in about a microsecond

Inputs = Wkv6Inputs | Wkv7Inputs
Weights = Wkv6Weights | Wkv7Weights


def wkv4(r: mx.array, k: mx.array, v: mx.array, weights: Wkv4Weights, state: mx.array) -> Launch:
    batch, time, width = r.shape
    inputs = given(r=r, k=k, v=v, state=state, **weights._asdict())
    outputs = {"y": (r.shape, r.dtype), "next_state": (state.shape, mx.float32)}
    blocks = batch * ceil_div(width, WARP)
    return Launch("wkv4", blocks, WARP, {"WIDTH": width}, inputs, outputs, {"time": time})


def step_parts(blocks: int) -> int:
    """Threads that share a column: more to finish one head sooner, fewer to read longer runs."""
    return 16 if blocks <= 256 else 8 if blocks <= 4096 else 4


def step(
    inputs: Inputs,
    weights: Weights,
    state: mx.array,
    dtype: mx.Dtype,
    expansions: Sequence[Projection] = (),
) -> Launch:
    """One token. With `expansions`, the LOW_RANK_INPUTS are first put through those."""
    batch, heads, size, _ = state.shape
    arrays = given(**inputs._asdict(), **weights._asdict(), state=state)
    macros = _macros(inputs, state) | {
        "AHEAD": STEP_AHEAD_BYTES // (size * size * 4),
        "GATED": int(inputs.gate is not None),
        "HEAD_NORM_EPS": f"{HEAD_NORM_EPS}f",
        "PREFETCH_PARAMETERS": " ".join(
            f"prefetch({name} + head, SIZE * 4);" for name in weights._fields
        ),
    }
    lines = []
    for n, (matrix, bias, activation) in enumerate(expansions):
        arrays[f"low{n}"], arrays[f"weights{n}"] = arrays.pop(LOW_RANK_INPUTS[n]), matrix.arrays[0]
        arrays |= given(**{f"bias{n}": bias})
        own_bias = "0.0f" if bias is None else f"bias{n}[own_channel]"
        lines.append(f"EXPAND({n}, {matrix.inputs}, {own_bias}, ACT_{activation})")
    if lines:
        macros["EXPANSIONS"] = " ".join(lines)
    blocks = batch * heads
    threads = size // 4 * (16 if expansions else step_parts(blocks))
    outputs = {"y": (inputs.r.shape, dtype), "next_state": (state.shape, mx.float32)}
    return Launch("wkv_step", blocks, threads, macros, arrays, outputs, {"blocks": blocks})


def scan(inputs: Inputs, weights: Weights, state: mx.array) -> Launch:
    """Its outputs are the next state, then what `head_norm` takes."""
    batch, heads, size, _ = state.shape
    tokens = min(16, 1024 // size)  # shared memory must stay under Metal's 32 KB
    columns = min(tokens, size)
    arrays = given(**inputs._asdict(), **weights._asdict(), state=state)
    for unused in ("gate", "norm_weight", "norm_bias"):
        arrays.pop(unused, None)
    names = ["y", "own_values"] if isinstance(inputs, Wkv7Inputs) else ["y"]
    outputs = {"next_state": (state.shape, mx.float32)}
    outputs |= dict.fromkeys(names, (inputs.r.shape, mx.float32))
    macros = _macros(inputs, state) | {"COLUMNS": columns}
    blocks, sizes = batch * heads * size // columns, {"time": inputs.r.shape[1]}
    return Launch("wkv_scan", blocks, tokens * size // 4, macros, arrays, outputs, sizes)


def head_norm(
    scanned: Sequence[mx.array],
    gate: mx.array | None,
    weights: Weights,
    size: int,
    dtype: mx.Dtype,
) -> Launch:
    x, threads = scanned[0], 256
    inputs = dict(zip(("x", "own_values"), scanned, strict=False))
    inputs |= given(gate=gate, norm_weight=weights.norm_weight, norm_bias=weights.norm_bias)
    macros = {
        "WIDTH": x.shape[-1],
        "SIZE": size,
        "VECTOR": 8,
        "HEAD_NORM_EPS": f"{HEAD_NORM_EPS}f",
        "OWN_VALUES": vector_or(inputs, "own_values", "at", 0.0),
        "GATE": vector_or(inputs, "gate", "at", 1.0),
    }
    blocks, sizes = ceil_div(x.size, 8 * threads), {"rows": count_rows(x)}
    return Launch("head_norm", blocks, threads, macros, inputs, {"y": (x.shape, dtype)}, sizes)


def _macros(inputs: Inputs, state: mx.array) -> dict[str, object]:
    seventh = isinstance(inputs, Wkv7Inputs)
    return {
        "VERSION": 7 if seventh else 6,
        "HEADS": state.shape[1],
        "SIZE": state.shape[2],
        "MAX_DECAY_RATE": f"{MAX_DECAY_RATE}f",
        "DECAY_INDEX": "channel" if inputs.w.ndim == 1 else "at",
        "MIXES_VALUES": int(seventh and all(part is not None for part in inputs)),
    }
