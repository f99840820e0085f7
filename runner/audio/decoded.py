"""What every decoder gives, and the limits on it."""

from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.audio.options import MAX_CHANNELS, MAX_RATE, MIN_RATE

BLOCK_SAMPLES = 1 << 17  # read at a time, over all channels

CUT_SHORT = "is cut short; using the audio that is there"
DAMAGED = "is damaged; using the audio that can be decoded"

Samples = NDArray[np.float32]
Warn = Callable[[str], None]  # takes the words that follow the recording's name


class Chunk(NamedTuple):
    rate: int
    frames: Samples  # (time, channels), full scale at 1


class Decoded(NamedTuple):
    duration: float | None  # seconds, as far as the header tells
    blocks: Generator[Chunk, None, None]


class Undecodable(Exception):
    """Its text says why, and follows "cannot read NAME: "."""


def check_layout(rate: int, channels: int) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise Undecodable(f"its sample rate is {rate} Hz; the range is {MIN_RATE} to {MAX_RATE}")
    if not 1 <= channels <= MAX_CHANNELS:
        raise Undecodable(f"it has {channels} channels; the range is 1 to {MAX_CHANNELS}")


def full_scale(samples: NDArray[np.generic]) -> Samples:
    """Samples of any numeric type as float32, with an integer type's range mapped onto -1 to 1."""
    with np.errstate(over="ignore", invalid="ignore"):  # the reader mends what is not finite
        scaled = samples.astype(np.float32)
    if samples.dtype.kind != "f":
        scaled *= 2.0 ** (1 - 8 * samples.itemsize)
    if samples.dtype.kind == "u":
        scaled -= 1
    return scaled
