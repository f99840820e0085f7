"""The log-mel spectrogram that Whisper's encoder takes, a window at a time."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from runner.audio import SAMPLE_RATE
from runner.backends.host import blas_threads
from runner.speech.buffer import Floats, SampleBuffer

FFT_SIZE = 400  # samples: 25 ms
HOP = 160  # samples: 10 ms
WINDOW_FRAMES = 3000
WINDOW_SAMPLES = WINDOW_FRAMES * HOP  # 30 s
SILENCE = -10.0  # log10 of the least power that counts
DYNAMIC_RANGE = 8.0  # log10 units kept below the loudest value: 80 dB

_REACH = FFT_SIZE // 2  # samples on each side of a frame's centre
_HANN = np.hanning(FFT_SIZE + 1)[:-1].astype(np.float32)  # periodic
_FRAMES_AT_ONCE = 250  # so that the spectra stay in the processor's cache


@blas_threads(1)
def read_frames(buffer: SampleBuffer, first: int, bins: int) -> tuple[Floats, float]:
    """log10 power, (frames, bins), of up to a window from frame `first`; and its loudest value.

    As in OpenAI's, the recording is mirrored before its start and silent after its end, and the
    frames that straddle the end count towards the loudest value alone.
    """
    start = first * HOP - _REACH
    samples = buffer.read(max(start, 0), start + WINDOW_SAMPLES + FFT_SIZE)
    whole = min(WINDOW_FRAMES, max(buffer.length // HOP - first, 0))
    samples = np.pad(samples, (0, 2 * FFT_SIZE))
    samples = np.pad(samples, (max(-start, 0), 0), "reflect")
    frames = sliding_window_view(samples, FFT_SIZE)[::HOP][: min(whole + 3, WINDOW_FRAMES)]
    power = np.empty((len(frames), bins), np.float32)
    for at in range(0, len(frames), _FRAMES_AT_ONCE):
        spectra = np.fft.rfft(frames[at : at + _FRAMES_AT_ONCE] * _HANN)
        power[at : at + _FRAMES_AT_ONCE] = (spectra.real**2 + spectra.imag**2) @ filters(bins)
    levels = np.log10(np.maximum(power, 10**SILENCE, out=power), out=power)
    return levels[:whole], float(levels.max())


def loudest_values(channels: Sequence[SampleBuffer], bins: int) -> Iterator[list[float]]:
    """Of each channel so far, after each window. They are read in step, so that little is held."""
    loudest = [SILENCE] * len(channels)
    first = channels[0].origin // HOP
    while first * HOP - _REACH < channels[0].length:
        first = past_gap(channels[0], first)
        found = (read_frames(channel, first, bins)[1] for channel in channels)
        loudest = list(map(max, loudest, found))
        first += WINDOW_FRAMES
        yield loudest


def past_gap(buffer: SampleBuffer, frame: int) -> int:
    """The frame, or the next with sound in it if this one lies in a gap in the recording."""
    return max(frame, buffer.gap_at(max(frame * HOP - _REACH, 0)).stop // HOP)


def log_mel(samples: Floats, bins: int) -> Floats:
    """The encoder's input for up to 30 s of audio that stands alone."""
    return encoder_input(*read_frames(SampleBuffer([(0, samples)]), 0, bins))


def encoder_input(levels: Floats, loudest: float) -> Floats:
    """(WINDOW_FRAMES, bins): floored, scaled to about -1 to 1, then padded with zeros."""
    scaled = (np.maximum(levels, loudest - DYNAMIC_RANGE) + 4) / 4
    return np.pad(scaled, [(0, WINDOW_FRAMES - len(levels)), (0, 0)])


@cache
def filters(bins: int) -> Floats:
    """(frequencies, bins): triangles of equal area, evenly spaced on Slaney's mel scale."""
    # The scale is linear up to 1 kHz, which is mel 15, and then gains 27 for each factor of 6.4.
    top = 15 + 27 * np.log(SAMPLE_RATE / 2 / 1000) / np.log(6.4)
    mels = np.linspace(0, top, bins + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * 6.4 ** ((mels - 15) / 27))  # Hz
    low, centre, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.linspace(0, SAMPLE_RATE / 2, FFT_SIZE // 2 + 1)[:, None]
    slopes = np.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre))
    return np.asarray(np.maximum(slopes, 0) * 2 / (high - low), np.float32)
