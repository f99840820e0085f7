"""The types of the kernel interface."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

import mlx.core as mx

Activation = Literal["none", "gelu", "relu2", "sigmoid", "silu", "tanh"]

# A function from flat arrays to flat arrays.
Graph = Callable[..., Sequence[mx.array]]
Function = TypeVar("Function", bound=Callable[..., Any])

HEAD_NORM_EPS = 64e-5  # of the per-head norm in RWKV 5 to 7; no checkpoint's config states it
MAX_DECAY_RATE = 0.6065306597126334  # exp(-0.5): RWKV-7's decay is exp(-this * w)


@dataclass(frozen=True, eq=False)
class Matrix:
    """An (outputs, inputs) weight, in a layout known only to the backend that packed it."""

    outputs: int
    inputs: int
    arrays: tuple[mx.array, ...]
    bits: int | None = None  # if it is held quantised
    group: int = 0

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)


class Projection(NamedTuple):
    """`activation(x @ matrix.T + bias)`."""

    matrix: Matrix
    bias: mx.array | None = None
    activation: Activation = "none"


class Norm(NamedTuple):
    """The arguments of `layer_norm` after its input."""

    weight: mx.array | None
    bias: mx.array | None
    eps: float


class KeysValues(NamedTuple):
    """Keys and values to attend to, in a layout known only to the backend that made them."""

    keys: mx.array
    values: mx.array


class KvCache(NamedTuple):
    """A self-attention cache from `new_cache`, in a layout known only to its backend."""

    keys: mx.array
    values: mx.array


class Wkv4Weights(NamedTuple):
    """Each is (width,), float32."""

    decay: mx.array  # the state decays by exp(-exp(decay)) a step
    bonus: mx.array  # added to the current token's key


class Wkv6Inputs(NamedTuple):
    """Each is (batch, time, width)."""

    r: mx.array
    w: mx.array  # the state decays by exp(-exp(w)) a step; (width,) if it is constant
    k: mx.array
    v: mx.array
    gate: mx.array | None = None


class Wkv6Weights(NamedTuple):
    """Each is (width,), float32."""

    bonus: mx.array  # the current token's weight
    norm_weight: mx.array
    norm_bias: mx.array


class Wkv7Inputs(NamedTuple):
    """Each is (batch, time, width)."""

    r: mx.array
    w: mx.array  # the decay rate, 0 to 1
    k: mx.array
    v: mx.array
    a: mx.array  # the in-context learning rate, 0 to 1
    gate: mx.array
    v_first: mx.array | None = None  # the first block's `v`
    v_mix: mx.array | None = None  # the value residual's gate: `lerp(v, v_first, v_mix)`


class Wkv7Weights(NamedTuple):
    """Each is (width,), float32, and named as in the checkpoint."""

    k_k: mx.array
    k_a: mx.array
    r_k: mx.array
    norm_weight: mx.array
    norm_bias: mx.array
