"""Launch configurations for kernels that take a row at a time: embedding, norm, shift, sampling."""

from collections.abc import Sequence

import mlx.core as mx

from runner.backends.gpu.launch import (
    WARP,
    Launch,
    ceil_div,
    count_rows,
    given,
    vector_or,
    vector_size,
)
from runner.backends.types import Norm


def embed(table: mx.array, ids: mx.array) -> Launch:
    inputs = {"table": table, "ids": ids if ids.dtype == mx.uint32 else ids.astype(mx.int32)}
    outputs = {"y": ((*ids.shape, table.shape[1]), mx.float32)}
    return Launch("embed", ids.size, 256, {"WIDTH": table.shape[1]}, inputs, outputs)


def layer_norm(
    x: mx.array,
    norm: Norm,
    dtype: mx.Dtype,
    previous: mx.array | None = None,
    mixes: Sequence[mx.array] = (),
) -> Launch:
    """With `previous` and (width,) mixes, its outputs are those of `token_shift` after the norm."""
    width = x.shape[-1]
    threads = min(ceil_div(width, WARP * vector_size(width)) * WARP, 512)
    parameters = given(weight=norm.weight, bias=norm.bias)
    inputs = {"x": x, **parameters}
    macros: dict[str, object] = {
        "WIDTH": width,
        "VECTOR": vector_size(width),
        "EPS": f"{float(norm.eps)}f",
        "WEIGHT": vector_or(inputs, "weight", "column", 1.0),
        "BIAS": vector_or(inputs, "bias", "column", 0.0),
        "PREFETCH_PARAMETERS": " ".join(
            f"prefetch({name}, WIDTH * sizeof({name}_type));" for name in parameters
        ),
    }
    outputs, sizes = {"y": (x.shape, dtype)}, {}
    if previous is not None:
        inputs |= {"previous": previous} | {f"mix{n}": mix for n, mix in enumerate(mixes)}
        macros["MIXES"] = " ".join(f"MIX({n})" for n in range(len(mixes)))
        outputs = {f"y{n}": (x.shape, dtype) for n in range(len(mixes))}
        outputs["last"], sizes = (previous.shape, mx.float32), {"time": x.shape[1]}
    return Launch("layer_norm", count_rows(x), threads, macros, inputs, outputs, sizes)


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
    blocks = batch * time * ceil_div(width, threads)
    return Launch("token_shift", blocks, threads, macros, inputs, outputs, {"time": time})


def sample(logits: mx.array, options: mx.array, logprobs: bool, max_threads: int) -> Launch:
    rows, width = logits.shape
    threads = max_threads if width > 4096 else 128
    outputs = {"ids": ((rows,), mx.int32), "logprobs": ((rows,), mx.float32)}
    inputs = {"logits": logits, "options": options}
    return Launch(
        "sample", rows, threads, {"WIDTH": width, "LOGPROBS": int(logprobs)}, inputs, outputs
    )
