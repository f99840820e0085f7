"""Launch configurations for attention from a few queries, and for filling a pool of keys."""

from collections.abc import Sequence

import mlx.core as mx

from runner.backends.gpu.launch import TICKET, Launch, TensorMap, ceil_div, given, vector_size
from runner.backends.types import KeysValues, KvCache

HEAD_SIZES = (8, 16, 32, 64, 128)


def tiling(blocks: int, max_threads: int) -> tuple[int, int]:
    """Threads, and keys in flight for each. Few blocks must each keep more of the memory busy."""
    return (max_threads, 4) if blocks <= 128 else (512, 2) if blocks <= 512 else (256, 4)


def attention(
    queries: mx.array,
    source: KeysValues,
    items: mx.array | None,
    spans: mx.array | None,
    dtype: mx.Dtype,
    max_threads: int,
) -> Launch:
    """The source's arrays are (items, length, heads, head size)."""
    rows, time, _ = queries.shape
    _, length, heads, size = source.keys.shape
    blocks = rows * time * heads
    threads, ahead = tiling(blocks, max_threads)
    inputs = given(queries=queries, **source._asdict(), items=items, spans=spans)
    macros = {
        "CACHED": 0,
        "HEADS": heads,
        "SIZE": size,
        "AHEAD": ahead,
        "STORED": "keys_type",
        "ITEM": "row" if items is None else "items[row]",
        "BEGIN": 0 if spans is None else "max(spans[2 * row], 0)",
        "END": "length" if spans is None else "min(spans[2 * row + 1], length)",
    }
    outputs, sizes = {"y": (queries.shape, dtype)}, {"time": time, "length": length}
    return Launch("attention", blocks, threads, macros, inputs, outputs, sizes)


def flash_attention(queries: mx.array, source: KeysValues, multiprocessors: int) -> Launch:
    """All three are 16-bit, and start at aligned addresses."""
    items, time, width = queries.shape
    _, length, heads, _ = source.keys.shape
    inputs = {"queries": queries, **source._asdict()}
    maps = dict.fromkeys(inputs, TensorMap.of_rows(items, length, width, 128))
    maps["queries"] = TensorMap.of_rows(items, time, width, 192)
    blocks = min(items * heads * ceil_div(time, 192), multiprocessors)
    outputs = {"y": (queries.shape, queries.dtype)}
    sizes = {"items": items, "time": time, "length": length, "blocks": blocks}
    return Launch("flash_attention", blocks, 512, {"HEADS": heads}, inputs, outputs, sizes, maps)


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
    inputs |= given(storage=storage, ticket=ticket, slots=slots, start=start)
    macros = {
        "CACHED": 1,
        "HEADS": heads,
        "SIZE": width // heads,
        "AHEAD": 2,
        "STORED": "storage_type",
    }
    outputs = {"y": (new[0].shape, dtype), "next_ticket": (ticket.shape, ticket.dtype)}
    sizes = {"time": time, "length": slots.shape[1]}
    return Launch("attention", rows * time * heads, 256, macros, inputs, outputs, sizes)


def store_items(pool: KeysValues, item: int, keys: mx.array, values: mx.array) -> Launch:
    item_size, threads = keys.size // len(keys), 256
    vector = vector_size(item_size)
    inputs = given(pool_keys=pool.keys, pool_values=pool.values, keys=keys, values=values)
    macros = {"ITEM_SIZE": item_size, "VECTOR": vector}
    outputs, sizes = {"ticket": ((8,), TICKET)}, {"item": item, "count": len(keys)}
    blocks = ceil_div(keys.size, threads * vector)
    return Launch("store_items", blocks, threads, macros, inputs, outputs, sizes)
