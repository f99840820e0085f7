"""RWKV-6: RWKV-5, with a token shift and a decay that depend on the input."""

import mlx.core as mx
import numpy as np

from runner.models.builder import Builder
from runner.models.layers import LayerNorm, Linear, grouped_linear
from runner.models.rwkv.blocks import low_rank
from runner.models.rwkv.v5 import TimeMix5

_ORDER = "wkvrg"  # of the five low-rank mixes that a checkpoint stacks


class TimeMix6(TimeMix5):
    version = 6
    marker = "time_maa_x"

    def __init__(self, builder: Builder, width: int) -> None:
        builder.tensor("gate.weight")  # optional in RWKV-5 alone
        super().__init__(builder, width)
        self.mixes = [self.mix(builder, "x", width)]
        up = builder.array("time_maa_w2", len(_ORDER), None, width)
        down = builder.array("time_maa_w1", width, len(_ORDER) * up.shape[1])
        self.mix_down = [
            Linear(self.backend, part.T, None, "tanh", exact=True)
            for part in np.split(down, len(_ORDER), axis=1)
        ]
        self.mix_up = [
            Linear(self.backend, part.T, builder.flat(f"time_maa_{letter}", width), exact=True)
            for part, letter in zip(up, _ORDER, strict=True)
        ]
        self.decay_down, self.decay_up = low_rank(
            builder, "time_decay_w", width, "tanh", bias=builder.flat("time_decay", width)
        )

    @staticmethod
    def mix(builder: Builder, letter: str, width: int) -> mx.array:
        return builder.vector(f"time_maa_{letter}", width)

    def inputs(
        self, x: mx.array, ln: LayerNorm, shift: mx.array, layers: list[Linear]
    ) -> tuple[list[mx.array], mx.array, mx.array]:
        x = ln(x)
        probe, _ = self.backend.token_shift(x, shift, self.mixes)
        mixes = grouped_linear(self.mix_up, grouped_linear(self.mix_down, probe * len(_ORDER)))
        (w, k, v, r, g), shift = self.backend.token_shift(x, shift, mixes)
        decay = self.decay_up(self.decay_down(w))
        return grouped_linear(layers, [r, k, v, g]), decay, shift
