"""The one list of kernel cases. A case yields pairs of a backend's result and the float64 one.

To add one, write a generator that takes a `Bench`, and give its sizes to `@case`.
"""

import ml_dtypes
import mlx.core as mx
import numpy as np

from runner.backends import types
from runner.models.layers import Conv1d, LayerNorm, Linear, grouped_linear
from support import float64

CASES = {}


def _every_other(x):
    return mx.array(np.repeat(x, 2, axis=-1))[..., ::2]


def _odd_unit_strides(x):
    strides = [
        977 if size == 1 else step // 4 for size, step in zip(x.shape, x.strides, strict=True)
    ]
    return mx.as_strided(mx.array(x.ravel()), x.shape, strides)


# Ways to hold the same values.
LAYOUTS = {
    "contiguous": mx.array,
    "transposed": lambda x: mx.array(np.ascontiguousarray(x.T)).T,
    "sliced": _every_other,
    "reversed": lambda x: mx.array(x[::-1].copy())[::-1],
    "broadcast": lambda x: mx.broadcast_to(mx.array(x[:1]), x.shape),
    "odd-unit-strides": _odd_unit_strides,
}


class Bench:
    """Makes seeded inputs in one layout, and remembers their values."""

    def __init__(self, backend, layout="contiguous"):
        self.backend, self.layout = backend, layout
        self.random = np.random.default_rng(0)

    def host(self, *shape, scale=1.0):
        return self.random.normal(0, scale, shape).astype(np.float32).astype(float)

    def array(self, *shape, scale=1.0, unit=False):
        values = self.random.random(shape) if unit else self.host(*shape, scale=scale)
        values = values.astype(np.float32)
        return LAYOUTS[self.layout](values) if values.size else mx.array(values)


def exact(*arrays):
    return [None if x is None else np.array(x.astype(mx.float32), float) for x in arrays]


def case(*sizes):
    def register(function):
        for size in sizes:
            name = "-".join([function.__name__, *(str(part).replace(" ", "") for part in size)])
            CASES[name] = lambda bench, size=size: function(bench, *size)
        return function

    return register


@case(
    ((1, 1, 64), 64),
    ((7,), 3),
    ((2, 1, 33), 17),
    ((1, 3, 130), 129),
    ((3, 5, 70), 200),
    ((1, 203, 96), 67),
    ((1, 32, 64, 1), 64),
    ((2, 0, 8), 5),
    ((0, 8), 5),
)
def linear(bench, shape, outputs):
    x, weight = bench.array(*shape), bench.host(outputs, shape[-1], scale=shape[-1] ** -0.5)
    yield Linear(bench.backend, weight)(x), exact(x)[0] @ weight.T


@case(("float16",), ("bfloat16",))
def linear_from_16_bits(bench, name):
    weight = bench.host(70, 45, scale=0.2).astype(getattr(ml_dtypes, name, name))
    x = bench.array(1, 9, 45)
    for stored in (weight, weight.astype(np.float32), np.asfortranarray(weight)):
        yield Linear(bench.backend, stored)(x), exact(x)[0] @ weight.astype(float).T


@case(*((name, time) for name in float64.ACTIVATIONS for time in (1, 13)))
def fused_linear(bench, activation, time):
    x, gate, residual = bench.array(2, time, 40), bench.array(2, time, 75), bench.array(time, 75)
    weight, bias = bench.host(75, 40, scale=0.4), bench.host(75)
    y = Linear(bench.backend, weight, bias, activation)(x, gate, residual)
    x, gate, residual = exact(x, gate, residual)
    yield y, float64.ACTIVATIONS[activation](x @ weight.T + bias) * gate + residual


@case((1, 1), (3, 1), (1, 20))
def linears(bench, batch, time):
    shapes = [(64, 64), (10, 64), (130, 24)]
    weights = [bench.host(*shape, scale=0.1) for shape in shapes]
    first = bench.array(batch, time, 64)
    inputs, names = [first, first, bench.array(batch, time, 24)], ["none", "tanh", "sigmoid"]
    layers = [Linear(bench.backend, w, None, name) for w, name in zip(weights, names, strict=True)]
    for y, x, w, name in zip(grouped_linear(layers, inputs), inputs, weights, names, strict=True):
        yield y, float64.ACTIVATIONS[name](exact(x)[0] @ w.T)


@case((1, 20, 1), (2, 21, 2), (1, 1, 2), (1, 0, 1))
def conv1d(bench, batch, time, stride):
    x, bias = bench.array(batch, time, 10), bench.host(19)
    weight = bench.host(19, 10, 3, scale=0.2).swapaxes(1, 2)  # as published: taps last
    y = Conv1d(bench.backend, weight, bias, "gelu", stride)(x)
    yield y, float64.ACTIVATIONS["gelu"](float64.conv1d(exact(x)[0], weight, stride) + bias)


@case(((1, 1, 64),), ((2, 3, 37),), ((5, 1),), ((1, 200, 130),), ((2, 0, 8),))
def layer_norm(bench, shape):
    x, weight, bias = bench.array(*shape), bench.host(shape[-1]), bench.host(shape[-1])
    yield LayerNorm(bench.backend, weight, bias)(x), float64.layer_norm(*exact(x), weight, bias)
    yield LayerNorm(bench.backend, eps=0.1)(x + 5), float64.layer_norm(*exact(x + 5), eps=0.1)


@case((1, 1, 150, 2, 64), (2, 7, 1, 1, 64), (1, 101, 67, 2, 64), (2, 3, 9, 3, 10), (1, 0, 5, 1, 64))
def attention(bench, batch, queries, keys, heads, size):
    backend, width = bench.backend, heads * size
    q = bench.array(batch, queries, width, scale=2)
    k, v = bench.array(batch, keys, width), bench.array(batch, keys, width)
    y = backend.attention(q, backend.keys_values(k, v, heads))
    yield y, float64.attention(*exact(q, k, v), heads)


@case((1,), (4,))
def attention_to_chosen_items(bench, time):
    backend, items = bench.backend, [2, 0, 2, 1]
    q, k, v = bench.array(4, time, 128), bench.array(3, 70, 128), bench.array(3, 70, 128)
    y = backend.attention(q, backend.keys_values(k, v, 2), mx.array(items))
    q, k, v = exact(q, k, v)
    yield y, float64.attention(q, k[items], v[items], 2)


@case((1, 2, 64), (8, 1, 72))
def attention_to_spans(bench, time, heads, size):
    backend, items, width = bench.backend, [1, 0, 1, 1, 0], heads * size
    spans = [(0, 150), (149, 150), (63, 65), (70, 128), (5, 131)]
    q, k, v = bench.array(5, time, width), bench.array(2, 150, width), bench.array(2, 150, width)
    y = backend.attention(q, backend.keys_values(k, v, heads), mx.array(items), mx.array(spans))
    q, k, v = exact(q, k, v)
    for row, (item, (start, end)) in enumerate(zip(items, spans, strict=True)):
        seen = k[None, item, start:end], v[None, item, start:end]
        yield y[row : row + 1], float64.attention(q[None, row], *seen, heads)


@case((2, 64), (3, 10))
def attention_to_a_pool(bench, heads, size):
    backend, width = bench.backend, heads * size
    q, k, v = bench.array(3, 1, width), bench.array(4, 70, width), bench.array(4, 70, width)
    pool = backend.new_keys_values(5, 70, width, heads)
    pool = backend.store_keys_values(pool, 3, k[:2], v[:2])
    pool = backend.store_keys_values(pool, 0, k[2:3], v[2:3])
    pool = backend.store_keys_values(pool, 3, k[3:], v[3:])  # replaces the first
    y = backend.attention(q, pool, mx.array([4, 0, 3]))
    q, k, v = exact(q, k, v)
    yield y, float64.attention(q, k[1:], v[1:], heads)


@case((1, 2, 64), (3, 3, 64), (2, 3, 10))
def cached_attention(bench, batch, heads, size):
    backend, width, time = bench.backend, heads * size, 21
    q, k, v = (bench.array(batch, time, width) for _ in range(3))
    expected = float64.attention(*exact(q, k, v), heads, causal=True)
    slots = mx.array(bench.random.permutation(batch * 24).astype(np.int32).reshape(batch, 24))
    cache = backend.new_cache(batch * 24, width)
    for start, end in [(0, 17), (17, 17), (17, 18), (18, 19), (19, 21)]:
        new = (x[:, start:end] for x in (q, k, v))
        y, cache = backend.cached_attention(*new, heads, cache, slots, mx.array([start] * batch))
        yield y, expected[:, start:end]


@case((1,), (3,))
def cached_attention_at_different_positions(bench, time):
    backend, starts = bench.backend, [9, 0, 20, 9]
    q, k, v = (bench.array(4, 24, 128) for _ in range(3))
    expected = float64.attention(*exact(q, k, v), 2, causal=True)
    slots = mx.array(bench.random.permutation(96).astype(np.int32).reshape(4, 24))
    cache = backend.new_cache(96, 128)
    for row, start in enumerate(starts):
        past = (x[row : row + 1, :start] for x in (q, k, v))
        y, cache = backend.cached_attention(*past, 2, cache, slots[row : row + 1], mx.array([0]))
    rows, new = np.c_[:4], np.c_[starts] + np.arange(time)
    tokens = (x[mx.array(rows), mx.array(new)] for x in (q, k, v))
    y, cache = backend.cached_attention(*tokens, 2, cache, slots, mx.array(starts))
    yield y, expected[rows, new]


@case((1, 1, 64), (2, 5, 37), (1, 0, 8))
def token_shift(bench, batch, time, width):
    x, previous = bench.array(batch, time, width), bench.array(batch, width)
    mixes = [bench.array(width, unit=True), bench.array(batch, time, width, unit=True)]
    mixed, last = bench.backend.token_shift(x, previous, mixes)
    x, previous = exact(x, previous)
    joined = np.concatenate([previous[:, None], x], axis=1)
    for y, share in zip(mixed, exact(*mixes), strict=True):
        yield y, (1 - share) * x + share * joined[:, :-1]
    yield last, joined[:, -1]


@case((1, 64, 1), (2, 37, 1), (1, 20, 60))
def wkv4(bench, batch, width, key_scale):
    r, v = bench.array(batch, 9, width, unit=True), bench.array(batch, 9, width)
    k = bench.array(batch, 9, width, scale=key_scale)  # exp(k) overflows float32 when it is large
    weights = types.Wkv4Weights(bench.array(width), bench.array(width))
    expected = float64.wkv4(*exact(r, k, v, *weights))
    state = mx.zeros((batch, 3, width)) + mx.array([[0], [0], [-1e30]])
    for part in (slice(0, 6), slice(6, 6), slice(6, 7), slice(7, 9)):
        y, state = bench.backend.wkv4(r[:, part], k[:, part], v[:, part], weights, state)
        yield y, expected[:, part]


_HEADS = [(1, 1, 2, 64), (2, 7, 3, 8), (1, 33, 1, 64), (2, 3, 2, 21), (1, 0, 1, 8)]


@case(*((*size, version) for size in _HEADS for version in (5, 6)))
def wkv6(bench, batch, time, heads, size, version):
    shape = (batch, time, heads * size)
    r, k, v, gate, w = (bench.array(*shape) for _ in range(5))
    if version == 5:
        w, gate = bench.array(shape[2]), None
    inputs = types.Wkv6Inputs(r, w, k, v, gate)
    weights = types.Wkv6Weights(*(bench.array(shape[2]) for _ in range(3)))
    state = bench.array(batch, heads, size, size)
    expected = float64.wkv6(*exact(*inputs, *weights, state))
    yield from zip(bench.backend.wkv6(inputs, weights, state), expected, strict=True)


@case(*((*size, block) for size in _HEADS for block in ("first", "later")))
def wkv7(bench, batch, time, heads, size, block):
    shape = (batch, time, heads * size)
    r, k, v, gate, v_first = (bench.array(*shape) for _ in range(5))
    w, a, v_mix = (bench.array(*shape, unit=True) for _ in range(3))
    inputs = types.Wkv7Inputs(r, w, k, v, a, gate, *([v_first, v_mix] if block == "later" else []))
    weights = types.Wkv7Weights(*(bench.array(shape[2]) for _ in range(5)))
    state = bench.array(batch, heads, size, size)
    expected = float64.wkv7(*exact(*inputs, *weights, state))
    yield from zip(bench.backend.wkv7(inputs, weights, state), expected, strict=True)
