"""A few random signed sums that stand for an array of any size.

Every value is in every sum, and sums are linear, so the distance between two sketches estimates
the distance between the arrays, to about a quarter. Baselines depend on these very signs.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

SUMS = 32
# An error is relative to the values' root mean square, or to this if that is less. Outputs so
# near zero have no bearing on the result, and 16 bits cannot hold them to their own scale.
LEAST_SCALE = 0.01

Floats = NDArray[np.float32]


def _signs(bits: np.random.PCG64, rows: int) -> Floats:
    """(rows, SUMS) of 1 and -1, from raw bits: the one stream that NumPy promises to keep."""
    words = np.asarray(bits.random_raw(rows)).astype("<u4")
    return np.unpackbits(words.view(np.uint8)).reshape(rows, SUMS).astype(np.float32) * 2 - 1


@cache
def channel_signs(width: int) -> Floats:
    return _signs(np.random.PCG64(width), width)


def relative_error(sums: NDArray[Any], expected: NDArray[Any], scale: Any) -> NDArray[np.float64]:
    """Between sketches along the last axis; infinite where one is not finite."""
    with np.errstate(all="ignore"):
        distance = np.sqrt(np.square(sums.astype(np.float64) - expected).mean(axis=-1))
        error = distance / np.maximum(scale, LEAST_SCALE)
    return np.where(np.isfinite(error), error, np.inf)


def least_own_scale(whole: float) -> float:
    """A smaller part of an output is lost in the rounding of the whole."""
    return max(0.01 * whole, LEAST_SCALE)


@dataclass(frozen=True, eq=False)
class Sketch:
    sums: Floats  # (SUMS,), over the root of the number of values
    scale: float  # the values' root mean square
    own_scale: float | None = None  # the same without a residual or a bias; not in version 1

    def rescaling(self, expected: "Sketch") -> float:
        """How many times as large as it should be is what the module itself gives."""
        ours, theirs = self.own_scale, expected.own_scale
        if ours is None or theirs is None:
            ours, theirs = self.scale, expected.scale
        least = least_own_scale(expected.scale)
        return ours / theirs if theirs > least else max(ours / least, 1)

    def error(self, expected: "Sketch") -> float:
        return float(relative_error(self.sums, expected.sums, expected.scale))


class Sketcher:
    """Takes (..., width) arrays in turn. How the rows are cut into arrays makes no difference."""

    def __init__(self) -> None:
        self._bits = np.random.PCG64(0)
        self._sums = np.zeros(SUMS)
        self._squares = self._own_squares = 0.0
        self._count = 0

    def add(self, values: Floats, own: Floats) -> None:
        values = values.reshape(-1, values.shape[-1])
        with np.errstate(all="ignore"):
            signed = values @ channel_signs(values.shape[1]) * _signs(self._bits, len(values))
            self._sums += signed.sum(axis=0, dtype=np.float64)
            self._squares += float(np.vdot(values, values))
            self._own_squares += float(np.vdot(own, own))
        self._count += values.size

    def sketch(self) -> Sketch:
        sums = (self._sums / self._count**0.5).astype(np.float32)
        return Sketch(
            sums, *((each / self._count) ** 0.5 for each in (self._squares, self._own_squares))
        )
