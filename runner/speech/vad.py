"""Voice activity detection (VAD): which chunks of a recording are speech, however quiet."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, groupby, starmap
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from runner.audio import SAMPLE_RATE, Block
from runner.speech.ahead import ahead, mapped
from runner.speech.buffer import Floats, SampleBuffer
from runner.speech.options import DEFAULT_VAD_THRESHOLD
from runner.speech.silero import CHUNK, Silero
from runner.speech.sound import Measured, SoundDetector, measure

# Silero misses speech 40 dB down, so it is given the recording through an automatic gain.
_TARGET_PEAK = 0.25
MAX_GAIN = 300.0  # 50 dB
_GAIN_MEMORY = 31  # chunks for which a peak holds the gain down: 1 s
# The quietest of those chunks is raised no higher than this peak. After hiss that has been made as
# loud as speech, Silero misses the first word.
_NOISE_PEAK = 0.02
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


@dataclass(frozen=True, eq=False)
class Chunks:
    """Chunks in order, with an array for each of their fields."""

    starts: NDArray[np.int64]
    samples: Floats  # end to end
    probabilities: NDArray[np.float64]
    speech: NDArray[np.bool_]
    wanted: NDArray[np.bool_]

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> "Chunks":
        starts, samples, probabilities, speech, sound = zip(*chunks, strict=True)
        # `concatenate` would give up the GIL, and wait for it, once for each chunk.
        joined = np.frombuffer(bytearray().join(samples), np.float32)
        columns = np.array(starts), joined, np.array(probabilities)
        return cls(*columns, np.array(speech), np.logical_or(speech, sound))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, run: slice) -> "Chunks":
        first, stop, _ = run.indices(len(self))
        samples = self.samples[first * CHUNK : stop * CHUNK]
        flags = self.speech[run], self.wanted[run]
        return Chunks(self.starts[run], samples, self.probabilities[run], *flags)

    def end_of(self, index: int) -> int:
        """The sample, on the recording's clock, after that chunk."""
        return int(self.starts[index]) + len(self.samples[index * CHUNK :][:CHUNK])


class _Stride(NamedTuple):
    start: int
    samples: Floats
    chunks: Floats  # (chunks, CHUNK)
    padded: Floats  # the same through the automatic gain, as Silero takes them


_Scored = tuple[_Stride, list[float], Measured]  # with each chunk's probability


def detect_speech(
    buffer: SampleBuffer,
    stride: int,
    threshold: float = DEFAULT_VAD_THRESHOLD,
    threads: int = 0,
    noise_peak: float | None = _NOISE_PEAK,
    together: int = 1,
) -> Iterator[Chunk]:
    """The chunks in order, but for the middle of a gap. `stride` of them are judged at a time.

    Speech starts at a probability of `threshold`, and ends below half of that. The automatic gain
    of release 0.1, whose baselines depend on it, had no `noise_peak`. To take several strides
    `together` changes no result: it costs memory, and spares threads many waits for the GIL.
    """
    detector, sounds, speech = Silero(), SoundDetector(), False

    def analyse(own: _Stride) -> tuple[_Stride, Floats, Measured]:
        strides = own.padded.reshape(-(-len(own.padded) // stride), -1, own.padded.shape[1])
        return own, detector.features(strides), measure(own.chunks)

    def score(own: _Stride, features: Floats, measured: Measured) -> _Scored:
        return own, detector.score(features).tolist(), measured

    reads = _reads(buffer, stride)
    if together > 1:  # joining reads one stride ahead, which a live recording would wait for
        reads = _joined(reads, together)
    analysed = mapped(analyse, ahead(_strides(reads, detector, noise_peak), threads), threads)
    for own, probabilities, measured in ahead(starmap(score, analysed), threads):
        flags = []
        for probability in probabilities:
            speech = probability >= (threshold / 2 if speech else threshold)
            flags.append(speech)
        columns = zip(probabilities, flags, sounds(measured, flags), strict=True)
        for at, judged in zip(count(0, CHUNK), columns):
            yield Chunk(own.start + at, own.samples[at : at + CHUNK], *judged)


def _reads(buffer: SampleBuffer, stride: int) -> Iterator[Block]:
    first = buffer.origin
    while True:
        if first >= (gap := buffer.gap_at(first)).start + _GAP_EDGE:
            first += max(gap.stop - _GAP_EDGE - first, 0) // CHUNK * CHUNK
        if not len(samples := buffer.read(first, first + stride * CHUNK)):
            return
        yield Block(first, samples)
        first += stride * CHUNK


def _joined(reads: Iterable[Block], most: int) -> Iterator[Block]:
    """Runs of whole strides that have no gap between them."""

    def run_of(numbered: tuple[int, Block]) -> object:
        index, (first, samples) = numbered
        return index // most, len(samples), first - index * len(samples)

    for _, run in groupby(enumerate(reads), run_of):
        firsts, parts = zip(*(read for _, read in run), strict=True)
        yield Block(firsts[0], np.concatenate(parts))


def _strides(
    reads: Iterable[Block], detector: Silero, noise_peak: float | None
) -> Iterator[_Stride]:
    peaks = np.zeros(_GAIN_MEMORY, np.float32)
    for first, samples in reads:
        chunks = np.pad(samples, (0, -len(samples) % CHUNK)).reshape(-1, CHUNK)
        peaks = np.concatenate([peaks[-_GAIN_MEMORY:], np.abs(chunks).max(axis=1)])
        recent = sliding_window_view(peaks, _GAIN_MEMORY + 1)
        gains = _TARGET_PEAK / np.maximum(recent.max(axis=1), _TARGET_PEAK / MAX_GAIN)
        if noise_peak:
            floor = recent.min(axis=1).clip(noise_peak / MAX_GAIN, noise_peak)
            gains = np.minimum(gains, noise_peak / floor)
        yield _Stride(first, samples, chunks, detector.padded(chunks * gains[:, None]))
