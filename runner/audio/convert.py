"""From decoded chunks to the wanted channels at 16 kHz, with every sample at its time."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from runner.audio.decoded import BLOCK_SAMPLES, DecodedAudio, Samples
from runner.audio.downmix import Downmix
from runner.audio.notes import Fault, Notes
from runner.audio.options import SAMPLE_RATE

SETTLING = 0.25  # seconds of sound before the start that the resampler needs to give exact samples
_MAX_FILLED = 1.0  # seconds; a longer gap is a jump in time
_HINT_AFTER = 120.0  # seconds, or at the end: enough to tell a call from stereo
_TOO_LOUD = 100.0  # times full scale: such floats hold an integer type's range
_LOUDEST = 32768.0  # times full scale; keeps every later square and sum finite

Converted = tuple[int, list[Samples]]  # a start at 16 kHz, and as many samples for each stream


class Converter:
    """Gives the `channels` (from 0) apart, or else a mix of all. With `each`, none is spare."""

    def __init__(self, channels: list[int] | None, each: bool, notes: Notes) -> None:
        self._channels, self._each, self._notes = channels, each, notes
        self._layout: tuple[int, int, int | None] | None = None  # rate, channels, centre
        self._downmix: Downmix | None = None
        self._resamplers: list[_Resampler] = []  # none between runs of unbroken sound
        self._taken = 0  # where the run's input ends, at its own rate
        self._given = 0  # where its output ends, at 16 kHz

    def convert(self, chunks: Iterable[DecodedAudio], start: float) -> Iterator[Converted]:
        """The sound from `start` seconds on, after a little that is not to be used."""
        reached, hinted = max(start - SETTLING, 0), False
        for chunk in chunks:
            rate, due = chunk.rate, round(reached * chunk.rate)
            if chunk.start + chunk.planes.shape[1] <= due:
                continue
            stale = max(due - chunk.start, 0)
            chunk = chunk._replace(start=chunk.start + stale, planes=chunk.planes[:, stale:])
            is_jump = chunk.start - due > _MAX_FILLED * rate
            if is_jump or self._layout != (rate, len(chunk.planes), chunk.centre):
                yield from self._end_run()
                self._start_run(chunk, chunk.start if is_jump else due)
            step = BLOCK_SAMPLES // len(chunk.planes)
            while gap := min(chunk.start - self._taken, step):
                yield self._push(np.zeros((len(chunk.planes), gap), np.float32))
            yield self._push(self._mended(chunk))
            reached = self._taken / rate
            if not hinted and reached > start + _HINT_AFTER:
                hinted = self.hint()
        yield from self._end_run()

    def hint(self) -> bool:
        """Say so, if the mix holds voices that would be better heard apart."""
        if found := bool(self._downmix and self._downmix.has_separate_voices()):
            self._notes.say(
                "seems to have a voice on each channel; `channel='each'` transcribes them apart"
            )
        return found

    def _start_run(self, chunk: DecodedAudio, start: int) -> None:
        layout = rate, channels, centre = chunk.rate, len(chunk.planes), chunk.centre
        if layout != self._layout:
            self.hint()
            mixes = self._channels is None and channels > 1
            self._downmix = Downmix(rate, channels, centre) if mixes else None
            wanted = max(self._channels or [0]) + 1
            if channels < wanted or (self._each and channels > wanted):
                self._notes.note(Fault.CHANNELS, chunk.start / rate - self._notes.offset)
        self._layout = layout
        # From an instant that both rates share, so that a sample is the same wherever a read began.
        self._taken = start - start % (rate // math.gcd(rate, SAMPLE_RATE))
        self._given = self._taken * SAMPLE_RATE // rate
        self._resamplers = [_Resampler(rate) for _ in self._channels or [0]]

    def _end_run(self) -> Iterator[Converted]:
        if self._resamplers:
            rest = self._downmix.flush() if self._downmix else np.empty(0, np.float32)
            yield self._resampled([rest] * len(self._resamplers), last=True)
            self._resamplers = []

    def _push(self, planes: Samples) -> Converted:
        self._taken += planes.shape[1]
        if self._downmix:
            return self._resampled([self._downmix.mix(planes)])
        return self._resampled(
            [
                planes[channel] if channel < len(planes) else np.zeros_like(planes[0])
                for channel in self._channels or [0]
            ]
        )

    def _resampled(self, streams: list[Samples], last: bool = False) -> Converted:
        pairs = zip(self._resamplers, streams, strict=True)
        start, streams = self._given, [resample(samples, last) for resample, samples in pairs]
        self._given += len(streams[0])
        return start, streams

    def _mended(self, chunk: DecodedAudio) -> Samples:
        planes = chunk.planes
        peak = np.maximum(-planes.min(), planes.max())
        if peak <= _LOUDEST:
            if peak > _TOO_LOUD:
                self._notes.say(
                    "is far above full scale, which garbles it; floats should be -1 to 1"
                )
            return planes
        valid = np.abs(planes) <= _LOUDEST
        times = (chunk.start + np.flatnonzero(~valid.all(axis=0))) / chunk.rate - self._notes.offset
        self._notes.note(Fault.NOT_FINITE, times[0], times[-1])
        return np.where(valid, planes, np.float32(0))


class _Resampler:
    def __init__(self, rate: int) -> None:
        self._stream = None
        if rate != SAMPLE_RATE:
            import soxr

            self._stream = soxr.ResampleStream(rate, SAMPLE_RATE, 1, dtype="float32")

    def __call__(self, samples: Samples, last: bool) -> Samples:
        if self._stream is None:
            return samples
        resampled: Samples = self._stream.resample_chunk(np.ascontiguousarray(samples), last)
        return resampled
