"""Whisper's encoder and decoder.

Tensors have OpenAI's names, except `mlp1` and `mlp2`; convolutions are (outputs, taps, inputs).
Every size comes from their shapes.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, cast

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends.step import Step, runs
from runner.backends.types import KeysValues, KvCache
from runner.models.builder import Builder
from runner.models.layers import Conv1d, Layer, LayerNorm, grouped_linear
from runner.weights.whisper import HEAD_SIZE

AUDIO_POSITIONS = 1500  # 30 s, one every 20 ms


class Placement(NamedTuple):
    """Where each row of a batch finds its keys and values. All are int32, NumPy's or MLX's."""

    slots: Any  # (rows, context): in the self-attention cache, for each position
    items: Any  # (rows,): its window in the pool of cross-attention keys and values
    spans: Any | None  # (rows, 2): the audio positions that it sees; None for all


class Attention(Layer):
    def __init__(self, builder: Builder, width: int) -> None:
        super().__init__(builder.backend)
        self.heads = width // HEAD_SIZE
        self.query = builder.linear("query", width, width)
        self.key = builder.linear("key", width, width)
        self.value = builder.linear("value", width, width)
        self.out = builder.linear("out", width, width)

    def project(self, x: mx.array, ln: LayerNorm) -> list[mx.array]:
        return ln.then(x, self.query, self.key, self.value)


class Block(Layer):
    """Self-attention and a feed-forward layer: what encoder and decoder blocks share."""

    def __init__(self, builder: Builder, width: int) -> None:
        super().__init__(builder.backend)
        self.attn_ln = builder.layer_norm("attn_ln", width)
        self.attn = Attention(builder / "attn", width)
        self.mlp_ln = builder.layer_norm("mlp_ln", width)
        self.mlp1 = builder.linear("mlp1", None, width, "gelu")
        self.mlp2 = builder.linear("mlp2", width, self.mlp1.projection.matrix.outputs)

    def feed_forward(self, x: mx.array) -> mx.array:
        up, down = self.mlp1.projection, self.mlp2.projection
        return self.backend.feed_forward(x, self.mlp_ln.norm, up, down)


class EncoderBlock(Block):
    def __call__(self, x: mx.array) -> mx.array:
        attn = self.attn
        queries, keys, values = attn.project(x, self.attn_ln)
        attended = attn.backend.attention(
            queries, attn.backend.keys_values(keys, values, attn.heads)
        )
        return self.feed_forward(attn.out(attended, residual=x))


class Encoder(Layer):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder.backend)
        self.width, _, self.mel_bins = builder.array("conv1.weight", None, 3, None).shape
        if self.width % HEAD_SIZE:
            raise builder.misshapen("conv1.weight", f"a multiple of {HEAD_SIZE}, 3, mel bins")
        self.conv1 = self._conv(builder / "conv1", self.mel_bins, stride=1)
        self.conv2 = self._conv(builder / "conv2", self.width, stride=2)
        self.positions = self.backend.constant(
            builder.array("positional_embedding", AUDIO_POSITIONS, self.width)
            if "positional_embedding" in builder
            else sinusoids(AUDIO_POSITIONS, self.width)
        )
        self.blocks = [EncoderBlock(part, self.width) for part in builder.numbered("blocks")]
        self.ln_post = builder.layer_norm("ln_post", self.width)

    def _conv(self, builder: Builder, inputs: int, stride: int) -> Conv1d:
        weight = builder.array("weight", self.width, 3, inputs)
        return Conv1d(self.backend, weight, builder.flat("bias", self.width), "gelu", stride)

    def __call__(self, mels: Iterable[NDArray[np.floating]]) -> mx.array:
        """Each window's (3000, mel bins) to features: (windows, 1500, width)."""
        with self.backend.active():
            # They are one row of the step. To stack them here would keep a GPU waiting.
            features, _ = self._step([np.asarray(mel, np.float32)[None] for mel in mels])
            return cast(mx.array, features[:]).squeeze(0)  # to MLX, `[0]` is a gather

    @cached_property
    def _step(self) -> Step:
        return self.backend.compile_step(self._encode)

    def _encode(self, mels: Sequence[Any], shared: None) -> tuple[mx.array, None]:
        return self._compiled(mx.concatenate([*map(mx.array, mels)]))[None], shared

    @cached_property
    def _compiled(self) -> Callable[[mx.array], mx.array]:
        return self.backend.compile(self._run)

    def _run(self, mel: mx.array) -> mx.array:
        x = self.conv2(self.conv1(mel), residual=self.positions)
        for block in self.blocks:
            x = block(x)
        return self.ln_post(x)


class DecoderBlock(Block):
    def __init__(self, builder: Builder, width: int) -> None:
        super().__init__(builder, width)
        self.cross_attn_ln = builder.layer_norm("cross_attn_ln", width)
        self.cross_attn = Attention(builder / "cross_attn", width)

    def __call__(
        self,
        x: mx.array,
        start: mx.array,
        placement: Placement,
        cache: KvCache,
        audio: KeysValues,
    ) -> tuple[mx.array, KvCache, mx.array]:
        """The new residual stream and cache, and the cross-attention's queries."""
        attn, cross = self.attn, self.cross_attn
        queries, keys, values = attn.project(x, self.attn_ln)
        attended, cache = attn.backend.cached_attention(
            queries, keys, values, attn.heads, cache, placement.slots, start
        )
        x = attn.out(attended, residual=x)
        [queries] = self.cross_attn_ln.then(x, cross.query)
        attended = cross.backend.attention(queries, audio, placement.items, placement.spans)
        x = cross.out(attended, residual=x)
        return self.feed_forward(x), cache, queries


class Decoder(Layer):
    """Its caches are the caller's, with an entry for each block. One passed in is used up."""

    def __init__(self, builder: Builder, width: int) -> None:
        super().__init__(builder.backend)
        self.width = width
        self.vocabulary = builder.tensor("token_embedding.weight", None, width).shape[0]
        # The head is the embedding, unless a converted model stores a quantised copy.
        head = "head" if "head.weight" in builder else "token_embedding"
        self.head = builder.linear(head, self.vocabulary, width)
        self.token_embedding = builder.embedding("token_embedding")
        self.positions = self.backend.constant(builder.array("positional_embedding", None, width))
        self.n_text_ctx = len(self.positions)  # the most tokens in a sequence
        self.blocks = [DecoderBlock(part, width) for part in builder.numbered("blocks")]
        self.ln = builder.layer_norm("ln", width)

    def new_cache(self, rows: int) -> list[KvCache]:
        """For self-attention. Slot 0 is no row's, since a step's spare rows write there."""
        return [self.backend.new_cache(1 + rows * self.n_text_ctx, self.width) for _ in self.blocks]

    def new_audio(self, windows: int) -> list[KeysValues]:
        """Room for the cross-attention keys and values of this many windows."""
        shape = windows, AUDIO_POSITIONS, self.width, self.width // HEAD_SIZE
        return [self.backend.new_keys_values(*shape) for _ in self.blocks]

    def store_audio(
        self, audio: list[KeysValues], items: Sequence[int], features: mx.array
    ) -> list[KeysValues]:
        """Put the keys and values of (windows, 1500, width) features at these items."""
        for index, block in enumerate(self.blocks):
            cross = block.cross_attn
            keys, values = grouped_linear([cross.key, cross.value], [features, features])
            row = 0
            for run in runs(items):
                rows = slice(row, row := row + run.stop - run.start)
                own = (keys, values) if rows == slice(0, len(items)) else (keys[rows], values[rows])
                audio[index] = self.backend.store_keys_values(audio[index], run.start, *own)
            mx.eval(*audio[index])  # frees this block's projections before the next are made
        return audio

    def __call__(
        self,
        ids: Any,
        start: Any,
        placement: Placement,
        cache: list[KvCache],
        audio: list[KeysValues],
        sampled: bool = False,
    ) -> tuple[mx.array, list[KvCache], list[mx.array]]:
        """Take (rows, time) ids, each row's from its position in (rows,) `start`.

        Gives (rows, time, width) features, the new cache, and each block's cross-attention queries.
        """
        with self.backend.active():
            send = self.backend.to_device
            firsts = set() if sampled else set(np.asarray(start).tolist())
            start, time = send(start), ids.shape[1]
            placement = Placement(*(part if part is None else send(part) for part in placement))
            if len(firsts) == 1:  # as in any prefill. A GPU takes seconds to compile a gather.
                positions = self.positions[firsts.pop() :][:time]
            else:
                positions = self.positions[start[:, None] + mx.arange(time)]
            x = self.token_embedding(ids, sampled) + positions
            return self._compiled(x, start, placement, cache, audio)

    def step(
        self, rows: tuple[Any, Any, Placement], shared: tuple[list[KvCache], list[KeysValues]]
    ) -> tuple[Any, tuple[list[KvCache], list[KeysValues]]]:
        """For `compile_step`: (rows,) ids, their positions and placement, to `xp` logits."""
        (ids, start, placement), (cache, audio) = rows, shared
        x, cache, _ = self(ids[:, None], start, placement, cache, audio, sampled=True)
        return self.backend.for_sampling(self.logits(x))[:, 0], (cache, audio)

    def logits(self, x: mx.array) -> mx.array:
        """float32 (rows, time, vocabulary)."""
        with self.backend.active():
            return self.head(self.ln(x)).astype(mx.float32)

    @cached_property
    def _compiled(self) -> Callable[..., tuple[mx.array, list[KvCache], list[mx.array]]]:
        return self.backend.compile(self._run)

    def _run(
        self,
        x: mx.array,
        start: mx.array,
        placement: Placement,
        cache: list[KvCache],
        audio: list[KeysValues],
    ) -> tuple[mx.array, list[KvCache], list[mx.array]]:
        caches, queries = [], []
        for block, own, attended in zip(self.blocks, cache, audio, strict=True):
            x, own, asked = block(x, start, placement, own, attended)
            caches.append(own)
            queries.append(asked)
        return x, caches, queries


class WhisperNetwork(Layer):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder.backend)
        with self.backend.active():
            self.encoder = Encoder(builder / "encoder")
            self.decoder = Decoder(builder / "decoder", self.encoder.width)


def sinusoids(length: int, width: int) -> NDArray[np.float64]:
    """The encoder's fixed positions, which some checkpoints leave out."""
    angles = np.arange(length)[:, None] * np.geomspace(1, 1e-4, width // 2)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)
