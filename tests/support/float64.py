"""Every kernel's mathematics in NumPy float64, written apart from the backends."""

import math

import numpy as np

ACTIVATIONS = {
    "none": lambda x: x,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2,
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "tanh": np.tanh,
}


def layer_norm(x, weight=1.0, bias=0.0, eps=1e-5):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + eps) * weight + bias


def conv1d(x, weight, stride):
    """(batch, time, inputs) by (outputs, taps, inputs)."""
    taps = weight.shape[1]
    y = np.zeros((len(x), x.shape[1], len(weight)))
    for t in range(x.shape[1]):
        for tap in range(taps):
            if 0 <= (source := t + tap - taps // 2) < x.shape[1]:
                y[:, t] += x[:, source] @ weight[:, tap].T
    return y[:, ::stride]


def attention(q, k, v, heads, causal=False):
    y = np.zeros(q.shape)
    size = q.shape[2] // heads
    for item, t, head in np.ndindex(*q.shape[:2], heads):
        own = slice(head * size, (head + 1) * size)
        seen = t + 1 if causal else k.shape[1]
        scores = k[item, :seen, own] @ q[item, t, own] / math.sqrt(size)
        weights = np.exp(scores - scores.max())
        y[item, t, own] = weights @ v[item, :seen, own] / weights.sum()
    return y


def wkv4(r, k, v, decay, bonus):
    """From an empty state, as the sum over the past that the recurrence stands for."""
    y = np.zeros(r.shape)
    for t in range(r.shape[1]):
        ages = np.arange(t - 1, -1, -1)[:, None]
        exponents = np.concatenate([k[:, :t] - ages * np.exp(decay), k[:, t : t + 1] + bonus], 1)
        weights = np.exp(exponents - exponents.max(1, keepdims=True))
        y[:, t] = (weights * v[:, : t + 1]).sum(1) / weights.sum(1)
    return r * y


def _each_head_step(r, state):
    heads, size = state.shape[1:3]
    for item, t, head in np.ndindex(*r.shape[:2], heads):
        channels = slice(head * size, (head + 1) * size)
        yield (item, t, channels), channels, state[item, head]


def wkv6(r, w, k, v, gate, bonus, norm_weight, norm_bias, state):
    y, state, w = np.zeros(r.shape), state.copy(), np.broadcast_to(w, r.shape)
    for at, own, cells in _each_head_step(r, state):
        pair = np.outer(k[at], v[at])
        read = r[at] @ (np.diag(bonus[own]) @ pair + cells)
        y[at] = layer_norm(read, norm_weight[own], norm_bias[own], 64e-5)
        cells[:] = pair + np.diag(np.exp(-np.exp(w[at]))) @ cells
    return y if gate is None else y * gate, state


def wkv7(r, w, k, v, a, gate, v_first, v_mix, k_k, k_a, r_k, norm_weight, norm_bias, state):
    y, state = np.zeros(r.shape), state.copy()
    if v_first is not None:
        v = (1 - v_mix) * v + v_mix * v_first
    for at, own, cells in _each_head_step(r, state):
        unit = k[at] * k_k[own] / max(np.linalg.norm(k[at] * k_k[own]), 1e-12)
        key = k[at] * (1 - k_a[own] + k_a[own] * a[at])
        transition = np.diag(np.exp(-math.exp(-0.5) * w[at])) - np.outer(unit * a[at], unit)
        cells[:] = transition @ cells + np.outer(key, v[at])
        y[at] = layer_norm(r[at] @ cells, norm_weight[own], norm_bias[own], 64e-5)
        y[at] += (r[at] * r_k[own]) @ key * v[at]
    return y * gate, state


def lstm(inputs, weight_hh, h, c):
    sigmoid, states = ACTIVATIONS["sigmoid"], np.zeros((len(inputs), len(h)))
    for t, projected in enumerate(inputs):
        i, f, g, o = np.split(projected + weight_hh @ h, 4)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        states[t] = h = sigmoid(o) * np.tanh(c)
    return states, h, c
