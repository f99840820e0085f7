"""Reading a stream of samples by position, in bounded memory."""

from collections import deque
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


class SampleBuffer:
    """Blocks of (start, samples), read in stretches that may overlap but never start further back.

    `origin` is the sample at which the wanted part of the recording begins.
    """

    def __init__(self, blocks: Iterable[tuple[int, Floats]], origin: int = 0) -> None:
        self.origin = origin
        self.length = origin  # where the last block received ends
        self._blocks = iter(blocks)
        self._held: deque[tuple[int, Floats]] = deque()
        self._dropped = origin  # where the block before those ended

    def read(self, start: int, end: int) -> Floats:
        """A copy of samples `start` to `end`, or of as many as the stream has. Gaps are silent."""
        self._fill(start, end)
        samples = np.zeros(max(min(end, self.length) - start, 0), np.float32)
        for at, block in self._held:
            part = block[max(start - at, 0) : max(end - at, 0)]
            samples[max(at - start, 0) :][: len(part)] = part
        return samples

    def gap_at(self, position: int) -> range:
        """The gap between blocks that `position` lies in; empty if there is none."""
        self._fill(position, position + 1)
        if self._held and position < self._held[0][0]:
            return range(self._dropped, self._held[0][0])
        return range(position, position)

    def _fill(self, start: int, end: int) -> None:
        while True:
            while self._held and (stop := self._held[0][0] + len(self._held[0][1])) <= start:
                self._dropped = stop
                self._held.popleft()
            if self.length >= end or (block := next(self._blocks, None)) is None:
                return
            self._held.append(block)
            self.length = block[0] + len(block[1])
