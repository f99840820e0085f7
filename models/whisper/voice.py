"""Which chunks of a recording are speech, however quiet."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from runner.models.whisper.silero import CHUNK, Silero
from runner.models.whisper.tape import Floats, Tape

SPEECH_STARTS = 0.5  # at this probability
SPEECH_ENDS = 0.25  # below this one

# Silero misses speech 40 dB down, so it hears the recording through an automatic gain.
_TARGET_PEAK = 0.25
MAX_GAIN = 300.0  # 50 dB
_GAIN_MEMORY = 31  # chunks for which a peak holds the gain down: 1 s


class Chunk(NamedTuple):
    start: int  # sample
    samples: Floats  # CHUNK of them, or fewer at the end
    probability: float
    speech: bool


def listen_for_speech(tape: Tape, stride: int) -> Iterator[Chunk]:
    """Every chunk, in order. They are judged `stride` at a time, and so wait for that many."""
    detector, speech = Silero(), False
    peaks = np.zeros(_GAIN_MEMORY, np.float32)
    for first in count(0, stride * CHUNK):
        samples = tape.read(first, first + stride * CHUNK).copy()  # or it would pin a whole block
        if not len(samples):
            return
        chunks = np.pad(samples, (0, -len(samples) % CHUNK)).reshape(-1, CHUNK)
        peaks = np.concatenate([peaks[-_GAIN_MEMORY:], np.abs(chunks).max(axis=1)])
        held = sliding_window_view(peaks, _GAIN_MEMORY + 1).max(axis=1, keepdims=True)
        gains = _TARGET_PEAK / np.maximum(held, _TARGET_PEAK / MAX_GAIN)
        for at, probability in zip(count(0, CHUNK), detector(chunks * gains).tolist()):
            speech = probability >= (SPEECH_ENDS if speech else SPEECH_STARTS)
            yield Chunk(first + at, samples[at : at + CHUNK], probability, speech)
