"""The plain definitions of RWKV's recurrences, in float32, one token at a time.

Sequences are (batch, time, width). Each function returns its output and the next state.
"""

import mlx.core as mx

from runner.backends.types import (
    HEAD_NORM_EPS,
    MAX_DECAY_RATE,
    Wkv4Weights,
    Wkv6Inputs,
    Wkv6Weights,
    Wkv7Inputs,
    Wkv7Weights,
)


def _heads(x: mx.array, state: mx.array) -> mx.array:
    """(..., width) to float32 (..., heads, head size)."""
    return x.astype(mx.float32).reshape(*x.shape[:-1], *state.shape[1:3])


def _head_norm(y: mx.array, weights: Wkv6Weights | Wkv7Weights) -> mx.array:
    normed = mx.fast.layer_norm(y, None, None, HEAD_NORM_EPS).flatten(2)
    return normed * weights.norm_weight + weights.norm_bias


def wkv4(
    r: mx.array, k: mx.array, v: mx.array, weights: Wkv4Weights, state: mx.array
) -> tuple[mx.array, mx.array]:
    """A decaying average of `v` weighted by exp(k), times `r`.

    The state is (batch, 3, width): the average's numerator and denominator, and the exponent
    that was taken out of both to keep them finite.
    """
    if r.size == 0:
        return r, state
    k, v = k.astype(mx.float32), v.astype(mx.float32)
    log_decay = -mx.exp(weights.decay)
    total, weight, exponent = state[:, 0], state[:, 1], state[:, 2]
    steps = []
    for t in range(r.shape[1]):
        key, value = k[:, t], v[:, t]
        top = mx.maximum(exponent, weights.bonus + key)
        past, now = mx.exp(exponent - top), mx.exp(weights.bonus + key - top)
        steps.append((past * total + now * value) / (past * weight + now))
        top = mx.maximum(exponent + log_decay, key)
        past, now = mx.exp(exponent + log_decay - top), mx.exp(key - top)
        total, weight, exponent = past * total + now * value, past * weight + now, top
    y = r * mx.stack(steps, axis=1)
    return y.astype(r.dtype), mx.stack([total, weight, exponent], axis=1)


def wkv6(inputs: Wkv6Inputs, weights: Wkv6Weights, state: mx.array) -> tuple[mx.array, mx.array]:
    """RWKV 5 and 6, with the head norm and the gate. The state is (batch, heads, key, value)."""
    r, w, k, v, gate = inputs
    if r.size == 0:
        return r, state
    dtype = r.dtype
    decay = mx.exp(-mx.exp(_heads(mx.broadcast_to(w, r.shape), state)))
    r, k, v, bonus = (_heads(x, state) for x in (r, k, v, weights.bonus))
    steps = []
    for t in range(r.shape[1]):
        pairs = k[:, t, :, :, None] * v[:, t, :, None, :]
        steps.append((r[:, t, :, :, None] * (state + bonus[..., None] * pairs)).sum(axis=-2))
        state = state * decay[:, t, :, :, None] + pairs
    y = _head_norm(mx.stack(steps, axis=1), weights)
    return (y if gate is None else y * gate).astype(dtype), state


def wkv7(inputs: Wkv7Inputs, weights: Wkv7Weights, state: mx.array) -> tuple[mx.array, mx.array]:
    """RWKV-7, with the head norm and the gate. The state is (batch, heads, key, value)."""
    r, w, k, v, a, gate, v_first, v_mix = inputs
    if r.size == 0:
        return r, state
    dtype = r.dtype
    r, w, k, v, a = (_heads(x, state) for x in (r, w, k, v, a))
    k_k, k_a, r_k = (_heads(x, state) for x in weights[:3])
    if v_first is not None and v_mix is not None:
        v = v + (_heads(v_first, state) - v) * _heads(v_mix, state)
    decay = mx.exp(-MAX_DECAY_RATE * w)
    erase = k * k_k  # the paper's removal key, normalised next
    erase = erase / mx.maximum(mx.sqrt(mx.square(erase).sum(axis=-1, keepdims=True)), 1e-12)
    k = k * (1 + (a - 1) * k_a)
    steps = []
    for t in range(r.shape[1]):
        old = (erase[:, t, :, :, None] * state).sum(axis=-2, keepdims=True)
        state = (
            state * decay[:, t, :, :, None]
            - (erase[:, t] * a[:, t])[..., None] * old
            + k[:, t, :, :, None] * v[:, t, :, None, :]
        )
        steps.append((r[:, t, :, :, None] * state).sum(axis=-2))
    bonus = (r * k * r_k).sum(axis=-1, keepdims=True) * v
    y = _head_norm(mx.stack(steps, axis=1), weights) + bonus.flatten(2)
    return (y * gate).astype(dtype), state
