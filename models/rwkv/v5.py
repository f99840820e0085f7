"""RWKV-5: a matrix of state a head, with a fixed decay."""

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends.types import Wkv6Inputs, Wkv6Weights
from runner.models.builder import Builder
from runner.models.layers import LayerNorm, Linear
from runner.models.rwkv.blocks import TimeMix, count_heads, matrix_state


class TimeMix5(TimeMix):
    """Early checkpoints have one decay and bonus a head, and may lack the gate."""

    version = 5
    marker = "ln_x.weight"

    def __init__(self, builder: Builder, width: int) -> None:
        super().__init__(builder, width)
        gated = "gate.weight" in builder
        bonus_name = "time_faaaa" if "time_faaaa" in builder else "time_first"
        self.heads = count_heads(builder, bonus_name, width)
        self.mixes = [self.mix(builder, letter, width) for letter in ("rkvg" if gated else "rkv")]
        self.receptance = builder.linear("receptance", width, width)
        self.gate = builder.linear("gate", width, width, "silu") if gated else None
        self.decay = self.backend.constant(self._by_channel(builder, "time_decay", width))
        bonus = self._by_channel(builder, bonus_name, width)
        self.weights = Wkv6Weights(
            self.backend.constant(np.exp(bonus) if bonus_name == "time_first" else bonus),
            builder.vector("ln_x.weight", width),
            builder.vector("ln_x.bias", width),
        )

    def _by_channel(self, builder: Builder, name: str, width: int) -> NDArray[np.float32]:
        size = self.heads if builder.array(name).size == self.heads else width
        return builder.flat(name, size).astype(np.float32).repeat(width // size)

    def new_state(self) -> NDArray[np.float32]:
        return matrix_state(self.heads, self.decay.size)

    def inputs(
        self, x: mx.array, ln: LayerNorm, shift: mx.array, layers: list[Linear]
    ) -> tuple[list[mx.array], mx.array, mx.array]:
        """r, k, v and any gate, from their layers; the decay; and the next shift."""
        outputs, shift = self.project(x, ln, shift, list(enumerate(layers)))
        return outputs, self.decay, shift

    def __call__(
        self, x: mx.array, ln: LayerNorm, shift: mx.array, state: mx.array, carry: None
    ) -> tuple[mx.array, mx.array, mx.array, None]:
        layers = [self.receptance, self.key, self.value] + ([self.gate] if self.gate else [])
        (r, k, v, *gate), w, shift = self.inputs(x, ln, shift, layers)
        y, state = self.backend.wkv6(Wkv6Inputs(r, w, k, v, *gate), self.weights, state)
        return self.output(y, residual=x), shift, state, None
