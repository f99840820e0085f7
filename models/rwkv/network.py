"""The RWKV network of any version, from tensors under BlinkDL's names."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from runner.errors import ModelError
from runner.models.builder import Builder
from runner.models.layers import Layer
from runner.models.rwkv.blocks import ChannelMix, TimeMix
from runner.models.rwkv.v4 import TimeMix4
from runner.models.rwkv.v5 import TimeMix5
from runner.models.rwkv.v6 import TimeMix6
from runner.models.rwkv.v7 import TimeMix7

# Newest first, since a version also has the markers of some older ones.
VERSIONS: tuple[type[TimeMix], ...] = (TimeMix7, TimeMix6, TimeMix5, TimeMix4)

# Three float32 arrays a block, each with the batch first: the time mix's previous token, its
# recurrence's state, and the channel mix's previous token. Never changed in place.
State = Sequence[mx.array]


class Block(Layer):
    def __init__(self, builder: Builder, width: int, kind: type[TimeMix]) -> None:
        super().__init__(builder.backend)
        self.ln1 = builder.layer_norm("ln1", width)
        self.att = kind(builder / "att", width)
        self.ln2 = builder.layer_norm("ln2", width)
        self.ffn = ChannelMix(builder / "ffn", width, kind)
        self.initial = self.att.new_state()
        if "att.time_state" in builder:  # state-tuned, and stored as (heads, value, key)
            tuned = builder.array("att.time_state", *self.initial.shape)
            self.initial = np.ascontiguousarray(tuned.swapaxes(-1, -2), np.float32)

    def __call__(self, x: mx.array, state: State, carry: Any) -> tuple[mx.array, State, Any]:
        x, att_shift, wkv, carry = self.att(x, self.ln1, state[0], state[1], carry)
        x, ffn_shift = self.ffn(x, self.ln2, state[2])
        return x, [att_shift, wkv, ffn_shift], carry


class RwkvNetwork(Layer):
    """The version and every size come from the tensors' names and shapes."""

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder.backend)
        kind = next((kind for kind in VERSIONS if f"blocks.0.att.{kind.marker}" in builder), None)
        if kind is None:
            raise ModelError("the checkpoint is not RWKV 4, 5, 6 or 7")
        self.version = kind.version
        self.vocabulary, self.width = builder.tensor("emb.weight", None, None).shape
        with self.backend.active():
            # A tensor is held twice while it is packed, so the largest goes first.
            self.head = builder.linear("head", self.vocabulary, self.width)
            self.emb = builder.embedding("emb")
            self.ln0 = builder.layer_norm("blocks.0.ln0", self.width)
            self.blocks = [Block(part, self.width, kind) for part in builder.numbered("blocks")]
            self.ln_out = builder.layer_norm("ln_out", self.width)
        shift = np.zeros(self.width, np.float32)
        parts = [part for block in self.blocks for part in (shift, block.initial, shift)]
        self._blank = [mx.array(part[None]) for part in parts]  # made once: uploads are slow

    def new_state(self, batch: int = 1) -> State:
        with self.backend.active():
            return [mx.broadcast_to(part, (batch, *part.shape[1:])) for part in self._blank]

    def __call__(self, ids: Any, state: State, sampled: bool = False) -> tuple[mx.array, State]:
        """Read (batch, time) ids: the (batch, time, width) features, and the next state."""
        with self.backend.active():
            x, *state = self._compiled(self.emb(ids, sampled), *state)
        return x, state

    def step(self, rows: tuple[Any, State], shared: None) -> tuple[tuple[Any, State], None]:
        """For `compile_step`: (rows,) ids and a state, to `xp` logits and the next state."""
        ids, state = rows
        x, state = self(ids[:, None], state, sampled=True)
        return (self.backend.for_sampling(self.logits(x))[:, 0], state), shared

    def logits(self, x: mx.array) -> mx.array:
        """float32 (batch, time, vocabulary) from features."""
        with self.backend.active():
            return self.head(self.ln_out(x)).astype(mx.float32)

    @cached_property
    def _compiled(self) -> Callable[..., list[mx.array]]:
        return self.backend.compile(self._run_blocks)

    def _run_blocks(self, x: mx.array, *state: mx.array) -> list[mx.array]:
        x, carry = self.ln0(x), None
        after: list[mx.array] = []
        for index, block in enumerate(self.blocks):
            x, own, carry = block(x, state[3 * index : 3 * index + 3], carry)
            after += own
        return [x, *after]
