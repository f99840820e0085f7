"""Reading a stream of samples by position, in bounded memory."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 16_000

Floats = NDArray[np.float32]


class Tape:
    """Blocks of any sizes, read in stretches that may overlap but never start further back."""

    def __init__(self, blocks: Iterable[Floats]) -> None:
        self.length = 0  # samples received so far
        self._blocks = iter(blocks)
        self._held: Floats = np.zeros(0, np.float32)  # the last of them

    def read(self, start: int, end: int) -> Floats:
        """Samples `start` to `end`, or as many of them as the stream has."""
        parts = [self._held]
        while self.length < end and (block := next(self._blocks, None)) is not None:
            self.length += len(block)
            parts = [*parts, block] if self.length > start else []
        held = parts[0] if len(parts) == 1 else np.concatenate([self._held[:0], *parts])
        self._held = held[start - (self.length - len(held)) :]
        return self._held[: end - start]
