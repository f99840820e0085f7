"""RWKV-7: each token erases a key's old value from the state as it writes the new one."""

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends.types import Wkv7Inputs, Wkv7Weights
from runner.models.builder import Builder
from runner.models.layers import LayerNorm
from runner.models.rwkv.blocks import TimeMix, count_heads, low_rank, matrix_state


class TimeMix7(TimeMix):
    version = 7
    marker = "r_k"

    def __init__(self, builder: Builder, width: int) -> None:
        super().__init__(builder, width)
        self.heads = count_heads(builder, "r_k", width)
        self.mixes = [self.mix(builder, letter, width) for letter in "rkvwag"]
        self.receptance = builder.linear("receptance", width, width)
        self.w1, self.w2 = low_rank(
            builder, "w", width, "tanh", "sigmoid", builder.flat("w0", width)
        )
        self.a1, self.a2 = low_rank(
            builder, "a", width, "none", "sigmoid", builder.flat("a0", width)
        )
        self.g1, self.g2 = low_rank(builder, "g", width, "sigmoid")
        # Later blocks mix in the first one's values. If it has these tensors, they are unused.
        if not builder.prefix.startswith("blocks.0."):
            self.v1, self.v2 = low_rank(
                builder, "v", width, "none", "sigmoid", builder.flat("v0", width)
            )
        names = ("k_k", "k_a", "r_k", "ln_x.weight", "ln_x.bias")
        self.weights = Wkv7Weights(*(builder.vector(name, width) for name in names))

    @staticmethod
    def mix(builder: Builder, letter: str, width: int) -> mx.array:
        return builder.vector(f"x_{letter}", width)

    def new_state(self) -> NDArray[np.float32]:
        return matrix_state(self.heads, self.weights.r_k.size)

    def __call__(
        self,
        x: mx.array,
        ln: LayerNorm,
        shift: mx.array,
        state: mx.array,
        carry: mx.array | None,
    ) -> tuple[mx.array, mx.array, mx.array, mx.array]:
        """What is carried is the first block's `v`."""
        layers = list(enumerate([self.receptance, self.key, self.value, self.w1, self.a1, self.g1]))
        expansions = [self.w2.projection, self.a2.projection, self.g2.projection]
        if carry is not None:
            layers.append((2, self.v1))  # it takes the value's mix
            expansions.append(self.v2.projection)
        (r, k, v, w, a, gate, *v_mix), shift = self.project(x, ln, shift, layers)
        inputs = Wkv7Inputs(r, w, k, v, a, gate, carry, *v_mix)
        y, state = self.backend.low_rank_wkv7(inputs, expansions, self.weights, state)
        return self.output(y, residual=x), shift, state, v if carry is None else carry
