"""Whisper's encoder and decoder.

Tensors have OpenAI's names, except `mlp1` and `mlp2`; convolutions are (outputs, taps, inputs).
Every size comes from their shapes.
"""

from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends.types import KeysValues, KvCache
from runner.models.builder import Builder
from runner.models.layers import Conv1d, Layer, grouped_linear
from runner.weights.whisper import HEAD_SIZE

AUDIO_POSITIONS = 1500  # 30 s, one every 20 ms


class Attention(Layer):
    def __init__(self, builder: Builder, width: int) -> None:
        super().__init__(builder.backend)
        self.heads = width // HEAD_SIZE
        self.query = builder.linear("query", width, width)
        self.key = builder.linear("key", width, width)
        self.value = builder.linear("value", width, width)
        self.out = builder.linear("out", width, width)

    def project(self, x: mx.array) -> list[mx.array]:
        return grouped_linear([self.query, self.key, self.value], [x, x, x])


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
        return self.mlp2(self.mlp1(self.mlp_ln(x)), residual=x)


class EncoderBlock(Block):
    def __call__(self, x: mx.array) -> mx.array:
        attn = self.attn
        queries, keys, values = attn.project(self.attn_ln(x))
        heard = attn.backend.attention(queries, attn.backend.keys_values(keys, values, attn.heads))
        return self.feed_forward(attn.out(heard, residual=x))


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
        self.run = self.backend.compile(self._run)

    def _conv(self, builder: Builder, inputs: int, stride: int) -> Conv1d:
        weight = builder.array("weight", self.width, 3, inputs)
        return Conv1d(self.backend, weight, builder.flat("bias", self.width), "gelu", stride)

    def __call__(self, mel: NDArray[np.floating]) -> mx.array:
        """(windows, 3000, mel bins) to features: (windows, 1500, width)."""
        with self.backend.active():
            return self.backend.map_batch(self.run, self.backend.constant(mel))

    def _run(self, mel: mx.array) -> list[mx.array]:
        x = self.conv2(self.conv1(mel), residual=self.positions)
        for block in self.blocks:
            x = block(x)
        return [self.ln_post(x)]


class DecoderBlock(Block):
    def __init__(self, builder: Builder, width: int) -> None:
        super().__init__(builder, width)
        self.cross_attn_ln = builder.layer_norm("cross_attn_ln", width)
        self.cross_attn = Attention(builder / "cross_attn", width)

    def listen(self, features: mx.array) -> KeysValues:
        cross = self.cross_attn
        keys, values = grouped_linear([cross.key, cross.value], [features, features])
        return cross.backend.keys_values(keys, values, cross.heads)

    def __call__(
        self,
        x: mx.array,
        cache: KvCache,
        slots: mx.array,
        start: mx.array,
        audio: KeysValues,
        windows: mx.array,
    ) -> tuple[mx.array, KvCache, mx.array]:
        """The new stream and cache, and the queries put to the audio."""
        attn, cross = self.attn, self.cross_attn
        queries, keys, values = attn.project(self.attn_ln(x))
        read, cache = attn.backend.cached_attention(
            queries, keys, values, attn.heads, cache, slots, start
        )
        x = attn.out(read, residual=x)
        queries = cross.query(self.cross_attn_ln(x))
        x = cross.out(cross.backend.attention(queries, audio, windows), residual=x)
        return self.feed_forward(x), cache, queries


class Decoder(Layer):
    """Run through `DecoderRows`, which owns the cache."""

    def __init__(self, builder: Builder, width: int) -> None:
        super().__init__(builder.backend)
        self.width = width
        self.vocabulary = builder.tensor("token_embedding.weight", None, width).shape[0]
        # The head is the embedding, unless a converted model stores a quantised copy.
        head = "head" if "head.weight" in builder else "token_embedding"
        self.head = builder.linear(head, self.vocabulary, width)
        self.token_embedding = builder.embedding("token_embedding")
        self.positions = self.backend.constant(builder.array("positional_embedding", None, width))
        self.blocks = [DecoderBlock(part, width) for part in builder.numbered("blocks")]
        self.ln = builder.layer_norm("ln", width)
        self.run = self.backend.compile(self._run)

    def listen(self, features: mx.array) -> list[KeysValues]:
        """What each block's cross-attention reads of (windows, 1500, width) features."""
        audio = []
        with self.backend.active():
            for block in self.blocks:
                audio.append(block.listen(features))
                mx.eval(*audio[-1])  # frees this block's projections before the next are made
        return audio

    def logits(self, x: mx.array) -> mx.array:
        """float32 (rows, time, vocabulary)."""
        with self.backend.active():
            return self.head(self.ln(x)).astype(mx.float32)

    def _run(
        self, x: mx.array, slots: mx.array, start: mx.array, windows: mx.array, *parts: mx.array
    ) -> list[mx.array]:
        """`parts` is each block's cache, then each block's audio.

        Returns the stream, each block's cross-attention queries, then each block's cache.
        """
        pairs = paired(parts)
        queries: list[mx.array] = []
        caches: list[mx.array] = []
        for index, block in enumerate(self.blocks):
            audio = pairs[len(self.blocks) + index]
            x, cache, asked = block(x, KvCache(*pairs[index]), slots, start, audio, windows)
            queries.append(asked)
            caches += cache
        return [x, *queries, *caches]


class WhisperNetwork(Layer):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder.backend)
        with self.backend.active():
            self.encoder = Encoder(builder / "encoder")
            self.decoder = Decoder(builder / "decoder", self.encoder.width)


def paired(arrays: Sequence[mx.array]) -> list[KeysValues]:
    return [KeysValues(*arrays[index : index + 2]) for index in range(0, len(arrays), 2)]


def sinusoids(length: int, width: int) -> NDArray[np.float64]:
    """The encoder's fixed positions, which some checkpoints leave out."""
    angles = np.arange(length)[:, None] * np.geomspace(1, 1e-4, width // 2)
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1)
