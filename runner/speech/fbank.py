"""Kaldi's log mel filter banks, which speaker embedders take."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from runner.audio import SAMPLE_RATE
from runner.backends.host import blas_threads
from runner.speech.buffer import Floats

BINS = 80
LENGTH, HOP = 400, 160  # samples: 25 ms every 10 ms
_FFT = 512
_LOWEST = 20  # Hz
_PREEMPHASIS = 0.97
_POVEY = (np.hanning(LENGTH) ** 0.85).astype(np.float32)


def fbank(samples: Floats) -> Floats:
    """(frames, BINS), without dither. Only whole frames count."""
    frames = sliding_window_view(samples, LENGTH)[::HOP]
    frames = frames - frames.mean(axis=1, keepdims=True)
    frames -= _PREEMPHASIS * np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
    spectrum = np.fft.rfft(frames * _POVEY, _FFT)
    with blas_threads(1):
        energies = (spectrum.real**2 + spectrum.imag**2) @ _filters()
    return np.asarray(np.log(np.maximum(energies, np.finfo(np.float32).eps)), np.float32)


@cache
def _filters() -> Floats:
    """(frequencies, BINS): triangles on the mel scale."""
    mels = np.log1p(np.fft.rfftfreq(_FFT, 1 / SAMPLE_RATE) / 700)
    edges, spacing = np.linspace(np.log1p(_LOWEST / 700), mels[-1], BINS + 2, retstep=True)
    return np.asarray(np.maximum(1 - abs(mels[:, None] - edges[1:-1]) / spacing, 0), np.float32)
