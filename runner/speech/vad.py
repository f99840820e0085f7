"""Voice activity detection (VAD): which chunks of a recording are speech, however quiet."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from runner.audio import SAMPLE_RATE
from runner.speech.ahead import mapped
from runner.speech.buffer import Floats, SampleBuffer
from runner.speech.options import DEFAULT_VAD_THRESHOLD
from runner.speech.silero import CHUNK, Silero
from runner.speech.sound import Measured, SoundDetector, measure

# Silero misses speech 40 dB down, so it is given the recording through an automatic gain.
_TARGET_PEAK = 0.25
MAX_GAIN = 300.0  # 50 dB
_GAIN_MEMORY = 31  # chunks for which a peak holds the gain down: 1 s
_GAP_EDGE = 2 * SAMPLE_RATE  # samples of silence kept at each end of a gap in the recording


class Chunk(NamedTuple):
    start: int  # sample
    samples: Floats  # CHUNK of them, or fewer at the end
    probability: float
    speech: bool
    sound: bool = False  # no speech to the detector, but it might be to Whisper

    @property
    def wanted(self) -> bool:
        return self.speech or self.sound


class _Stride(NamedTuple):
    start: int
    samples: Floats
    chunks: Floats  # (chunks, CHUNK)
    padded: Floats  # the same through the automatic gain, as Silero takes them


def detect_speech(
    buffer: SampleBuffer, stride: int, threshold: float = DEFAULT_VAD_THRESHOLD, threads: int = 0
) -> Iterator[Chunk]:
    """The chunks in order, but for the middle of a gap. `stride` of them are judged at a time.

    Speech starts at a probability of `threshold`, and ends below half of that.
    """
    detector, sounds, speech = Silero(), SoundDetector(), False

    def analyse(own: _Stride) -> tuple[_Stride, Floats, Measured]:
        return own, detector.features(own.padded), measure(own.chunks)

    for own, features, measured in mapped(analyse, _strides(buffer, stride, detector), threads):
        probabilities, flags = detector.score(features).tolist(), []
        for probability in probabilities:
            speech = probability >= (threshold / 2 if speech else threshold)
            flags.append(speech)
        for at, *judged in zip(count(0, CHUNK), probabilities, flags, sounds(measured, flags)):
            yield Chunk(own.start + at, own.samples[at : at + CHUNK], *judged)


def _strides(buffer: SampleBuffer, stride: int, detector: Silero) -> Iterator[_Stride]:
    peaks, first = np.zeros(_GAIN_MEMORY, np.float32), buffer.origin
    while True:
        if first >= (gap := buffer.gap_at(first)).start + _GAP_EDGE:
            first += max(gap.stop - _GAP_EDGE - first, 0) // CHUNK * CHUNK
        samples = buffer.read(first, first + stride * CHUNK)
        if not len(samples):
            return
        chunks = np.pad(samples, (0, -len(samples) % CHUNK)).reshape(-1, CHUNK)
        peaks = np.concatenate([peaks[-_GAIN_MEMORY:], np.abs(chunks).max(axis=1)])
        held = sliding_window_view(peaks, _GAIN_MEMORY + 1).max(axis=1, keepdims=True)
        gains = _TARGET_PEAK / np.maximum(held, _TARGET_PEAK / MAX_GAIN)
        yield _Stride(first, samples, chunks, detector.padded(chunks * gains))
        first += stride * CHUNK
