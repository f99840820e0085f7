"""What the RWKV versions share: the channel mix, and the shape of a time mix."""

from collections.abc import Sequence
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends.types import Activation
from runner.models.builder import Builder
from runner.models.layers import Layer, LayerNorm, Linear, SparseLinear


class Mix(Layer):
    """Half of a block: it normalises the residual stream, shifts tokens, and adds to the stream."""

    mixes: list[mx.array]  # how far each input moves towards the previous token

    def project(
        self, x: mx.array, ln: LayerNorm, shift: mx.array, layers: Sequence[tuple[int, Linear]]
    ) -> tuple[list[mx.array], mx.array]:
        """Each layer on the mix whose index comes before it; and the next shift."""
        projections = [(index, layer.projection) for index, layer in layers]
        return self.backend.shifted_linears(x, ln.norm, shift, self.mixes, projections)


class TimeMix(Mix):
    """A block's recurrent half. Each version is a subclass."""

    version: ClassVar[int]
    # A tensor that this version has and no earlier one does, under `blocks.0.att`.
    marker: ClassVar[str]

    def __init__(self, builder: Builder, width: int) -> None:
        super().__init__(builder.backend)
        self.key = builder.linear("key", width, width)
        self.value = builder.linear("value", width, width)
        self.output = builder.linear("output", width, width)

    @staticmethod
    def mix(builder: Builder, letter: str, width: int) -> mx.array:
        """How far input `letter` of a time or channel mix moves towards the previous token."""
        # RWKV 4 and 5 store the current token's share.
        current = builder.flat(f"time_mix_{letter}", width).astype(np.float32)
        return builder.backend.constant(1 - current)

    def new_state(self) -> NDArray[np.float32]:
        """The recurrence's state before any token, for one sequence."""
        raise NotImplementedError

    def __call__(
        self, x: mx.array, ln: LayerNorm, shift: mx.array, state: mx.array, carry: Any
    ) -> tuple[mx.array, mx.array, mx.array, Any]:
        """The new residual stream, shift and state, and what to `carry` to the next block."""
        raise NotImplementedError


class ChannelMix(Mix):
    """A block's feed-forward half, gated before RWKV-7."""

    def __init__(self, builder: Builder, width: int, kind: type[TimeMix]) -> None:
        super().__init__(builder.backend)
        gated = kind.version < 7
        self.mixes = [kind.mix(builder, letter, width) for letter in ("kr" if gated else "k")]
        self.key = builder.linear("key", None, width, "relu2")
        # In a trained model, about seven in eight squared ReLUs are zero.
        self.value = SparseLinear(
            builder.linear("value", width, self.key.projection.matrix.outputs)
        )
        self.receptance = builder.linear("receptance", width, width, "sigmoid") if gated else None

    def __call__(self, x: mx.array, ln: LayerNorm, shift: mx.array) -> tuple[mx.array, mx.array]:
        layers = [self.key] if self.receptance is None else [self.key, self.receptance]
        (hidden, *gate), shift = self.project(x, ln, shift, list(enumerate(layers)))
        return self.value(hidden, gate[0] if gate else None, x), shift


def low_rank(
    builder: Builder,
    name: str,
    width: int,
    inner: Activation = "none",
    outer: Activation = "none",
    bias: NDArray[Any] | None = None,
) -> tuple[Linear, Linear]:
    """`outer(inner(x @ name1) @ name2 + bias)`. Small and sensitive, so never quantised."""
    down = builder.array(f"{name}1", width, None)
    up = builder.array(f"{name}2", down.shape[1], width)
    return (
        Linear(builder.backend, down.T, None, inner, exact=True),
        Linear(builder.backend, up.T, bias, outer, exact=True),
    )


def count_heads(builder: Builder, name: str, width: int) -> int:
    """From a tensor with a row a head."""
    shape = builder.tensor(name).shape
    if not shape or width % shape[0]:
        raise builder.misshapen(name, "heads, head size")
    return int(shape[0])


def matrix_state(heads: int, width: int) -> NDArray[np.float32]:
    """(heads, key, value)."""
    return np.zeros((heads, width // heads, width // heads), np.float32)
