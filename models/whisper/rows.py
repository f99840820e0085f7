"""Token sequences that move through Whisper's decoder in step, and their cache."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from runner.backends.types import KeysValues
from runner.errors import UsageError
from runner.models.whisper.network import Decoder


class DecoderRows:
    """Each row is a sequence that listens to one window of `audio` (from `Decoder.listen`).

    `capacity` is the most rows there will be at once, if beams are to make more than at first.
    """

    def __init__(
        self,
        decoder: Decoder,
        audio: Sequence[KeysValues],
        windows: Sequence[int],
        capacity: int = 0,
    ) -> None:
        self.decoder = decoder
        self.length = 0  # tokens read so far
        # Each block's cross-attention queries for the tokens last fed: (rows, time, width).
        self.queries: Sequence[mx.array] = []
        self._capacity = max(capacity, len(windows))
        self._windows = np.array(windows, np.int32)
        self._slots = np.zeros((len(windows), len(decoder.positions)), np.int32)
        self._place()
        self._audio = [part for pair in audio for part in pair]
        size = self._capacity * len(decoder.positions)
        with decoder.backend.active():
            caches = [decoder.backend.new_cache(size, decoder.width) for _ in decoder.blocks]
        self._cache: Sequence[mx.array] = [part for pair in caches for part in pair]

    def feed(self, ids: Any, sampled: bool = False) -> mx.array:
        """Read (rows, time) more ids. Pass the result, or a slice of it, to `Decoder.logits`."""
        decoder = self.decoder
        start, end = self.length, self.length + np.shape(ids)[1]
        if end > len(decoder.positions):
            raise UsageError(f"Whisper's decoder holds at most {len(decoder.positions)} tokens")
        with decoder.backend.active():
            x = decoder.token_embedding(ids, sampled) + decoder.positions[start:end]
            slots, windows = self._placed
            starts = mx.array([start] * len(windows))
            x, *rest = decoder.run(x, slots, starts, windows, *self._cache, *self._audio)
        self.queries, self._cache = rest[: len(decoder.blocks)], rest[len(decoder.blocks) :]
        self.length = end
        return x

    def select(self, rows: Sequence[int]) -> None:
        """Go on with these rows, in this order. One may be named twice, as beams do."""
        if len(rows) > self._capacity:
            raise ValueError(f"{len(rows)} rows in a cache made for {self._capacity}")
        self._windows, self._slots = self._windows[list(rows)], self._slots[list(rows)]
        self._place()

    def _place(self) -> None:
        """Give each row its slots for every token to come, so that a step uploads no table."""
        rows, room = self._slots.shape
        # Each position has its own run of slots, so a write never lands on any row's past.
        ahead = np.arange(self.length, room) * self._capacity + np.c_[:rows]
        self._slots[:, self.length :] = ahead
        self._placed = mx.array(self._slots), mx.array(self._windows)
