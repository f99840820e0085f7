"""RWKV-4: a decaying weighted average in each channel."""

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends.types import Wkv4Weights
from runner.models.builder import Builder
from runner.models.layers import LayerNorm
from runner.models.rwkv.blocks import TimeMix


class TimeMix4(TimeMix):
    version = 4
    marker = "time_first"

    def __init__(self, builder: Builder, width: int) -> None:
        super().__init__(builder, width)
        self.mixes = [self.mix(builder, letter, width) for letter in "rkv"]
        self.receptance = builder.linear("receptance", width, width, "sigmoid")
        self.weights = Wkv4Weights(
            builder.vector("time_decay", width), builder.vector("time_first", width)
        )

    def new_state(self) -> NDArray[np.float32]:
        state = np.zeros((3, self.weights.decay.size), np.float32)
        state[2] = -1e30  # the exponent of an empty sum
        return state

    def __call__(
        self, x: mx.array, ln: LayerNorm, shift: mx.array, state: mx.array, carry: None
    ) -> tuple[mx.array, mx.array, mx.array, None]:
        layers = [self.receptance, self.key, self.value]
        (r, k, v), shift = self.project(x, ln, shift, list(enumerate(layers)))
        y, state = self.backend.wkv4(r, k, v, self.weights, state)
        return self.output(y, residual=x), shift, state, None
