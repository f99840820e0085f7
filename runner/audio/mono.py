"""From any rate and channel count to mono at 16 kHz.

The result does not depend on how the input is cut into blocks, so a pipe gives a file's samples.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from runner.audio.decoded import Samples
from runner.audio.options import SAMPLE_RATE

_STEPS_PER_SECOND = 10  # how often the mix is reconsidered; a live stream waits for one step
_MEMORY = 0.95  # of the channels' covariance, per step: about 2 s
_OPPOSED = -0.5  # a channel that correlates with the rest below this is inverted
_SILENT = 1e-4  # a channel with under this share of the loudest one's energy so far is unused


def downmix(blocks: Iterable[Samples], rate: int, channels: int) -> Iterator[Samples]:
    """The mean of the channels, but unused ones do not count and inverted ones are turned back."""
    if channels == 1:
        yield from (block[:, 0] for block in blocks)
        return
    step = rate // _STEPS_PER_SECOND
    mixer = _Mixer(channels)
    pending = np.empty((channels, 0), np.float32)
    for block in blocks:
        pending = np.concatenate([pending, block.T], axis=1)
        if whole := pending.shape[1] // step * step:
            steps = [mixer.mix(pending[:, at : at + step]) for at in range(0, whole, step)]
            pending = pending[:, whole:]
            yield np.concatenate(steps)
    if pending.size:
        yield mixer.mix(pending)


class _Mixer:
    def __init__(self, channels: int) -> None:
        self._covariance = np.zeros((channels, channels))
        self._energy = np.zeros(channels)
        self._signs = np.ones(channels)
        self._weights: NDArray[np.float32] | None = None

    def mix(self, planes: Samples) -> Samples:
        """planes: (channels, time). einsum, since a BLAS call would wake its threads."""
        planes = np.ascontiguousarray(planes)
        products = np.einsum("it,jt->ij", planes, planes)
        self._covariance = _MEMORY * self._covariance + products
        self._energy += products.diagonal()
        while (channel := self._opposed()) is not None:  # ends, as each turn makes the sum louder
            self._signs[channel] *= -1
        used = np.count_nonzero(self._energy >= _SILENT * self._energy.max())
        before, self._weights = self._weights, (self._signs / used).astype(np.float32)
        mixed: Samples = np.einsum("i,it->t", self._weights, planes)
        if before is not None and (before != self._weights).any():  # fade over 5 ms, not to click
            fade = np.linspace(1, 0, planes.shape[1] // 20, dtype=np.float32)
            change = np.einsum("i,it->t", before - self._weights, planes[:, : len(fade)])
            mixed[: len(fade)] += fade * change
        return mixed

    def _opposed(self) -> int | None:
        """The last channel that cancels the sum of the others, if any does."""
        signed = self._covariance * self._signs * self._signs[:, None]
        if signed.min() >= 0:
            return None
        own = signed.diagonal()
        shared = signed.sum(axis=1) - own
        others = np.maximum(signed.sum() - own - 2 * shared, 0)
        rounding = 1e-6 * own.max() + 1e-30
        (found,) = np.nonzero(shared < _OPPOSED * np.sqrt(own * others) - rounding)
        return int(found[-1]) if len(found) else None


def resample(blocks: Iterable[Samples], rate: int) -> Iterator[Samples]:
    if rate == SAMPLE_RATE:
        yield from blocks
        return
    import soxr

    resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1, dtype="float32")
    for block in blocks:
        yield resampler.resample_chunk(np.ascontiguousarray(block))
    yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
