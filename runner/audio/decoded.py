"""What every decoder gives, and the limits on it."""

from collections.abc import Generator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from runner.audio.notes import Notes
from runner.audio.options import MAX_CHANNELS, MAX_RATE, MIN_RATE

BLOCK_SAMPLES = 1 << 17  # read at a time, over all channels

Samples = NDArray[np.float32]


class DecodedAudio(NamedTuple):
    """Decoded sound at its own rate."""

    start: int  # in samples at `rate`
    rate: int
    planes: Samples  # (channels, time), full scale at 1
    centre: int | None = None  # the channel that holds a surround track's dialogue


Decoding = Generator[
    DecodedAudio, None, float
]  # returns the time at which the file ends, in seconds


class Decoder(Protocol):
    """One pass over one file, whose header has been read."""

    duration: float | None  # seconds, as far as the header tells
    channels: int
    tracks: Sequence[str]  # a label for each audio track; may be empty if there is only one
    track: int  # the one that is read, from 1

    def chunks(self, start: float, notes: Notes) -> Decoding:
        """All the sound from `start` seconds on, and perhaps some before."""

    def close(self) -> None: ...


class Undecodable(Exception):
    """Its text says why, and follows "cannot read NAME: "."""


def check_layout(rate: int, channels: int) -> None:
    if not MIN_RATE <= rate <= MAX_RATE:
        raise Undecodable(f"its sample rate is {rate} Hz; the range is {MIN_RATE} to {MAX_RATE}")
    if not 1 <= channels <= MAX_CHANNELS:
        raise Undecodable(f"it has {channels} channels; the range is 1 to {MAX_CHANNELS}")


def centre_of(channels: int, names: Sequence[str] = ()) -> int | None:
    """A surround layout's centre, by FFmpeg's names. Unnamed, 6 and 8 channels are 5.1 and 7.1."""
    if "FC" in names:
        return names.index("FC") if channels >= 5 else None
    return 2 if channels in (6, 8) and "FL" not in names else None


def full_scale(samples: NDArray[np.generic]) -> Samples:
    """Samples of any numeric type as float32, with an integer type's range mapped onto -1 to 1."""
    with np.errstate(over="ignore", invalid="ignore"):  # the reader mends what is not finite
        scaled = samples.astype(np.float32, order="C")
    if samples.dtype.kind != "f":
        scaled *= 2.0 ** (1 - 8 * samples.itemsize)
    if samples.dtype.kind == "u":
        scaled -= 1
    return scaled
