"""Sound that the voice detector (VAD) rejects, but that may be singing or speech under music."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from runner.speech import thresholds
from runner.speech.buffer import Floats
from runner.speech.silero import CHUNK, CHUNK_SECONDS, spectra

_BANDS = np.array([8, 14, 22, 34, 50, 72, 100, 128])  # FFT bins: from 250 Hz to 4 kHz
_HANN = np.hanning(CHUNK).astype(np.float32)
_SMOOTHING = 4  # chunks, which steadies the spectrum of noise
_MEMORY = 48  # chunks over which a change is looked for: 1.5 s
_SPEECH_MEMORY = 300  # chunks of speech that its level follows: 10 s


class Measured(NamedTuple):
    decibels: Floats  # (chunks,), against full scale
    power: Floats  # (chunks, bands)


def measure(chunks: Floats) -> Measured:
    """Of (chunks, CHUNK) samples."""
    bins = spectra(chunks, _HANN)[:, : _BANDS[-1]]
    power = np.add.reduceat(bins.real**2 + bins.imag**2, _BANDS[:-1], axis=1)
    return Measured(10 * np.log10(chunks.var(axis=1) + 1e-12), power)


class SoundDetector:
    """Follows one recording. Such sound is loud, keeps changing, and has gone on for a while.

    Hum, hiss and tones are steady; clicks, coughs and breaths are short.
    """

    def __init__(self) -> None:
        self._bands = np.zeros((0, len(_BANDS) - 1), np.float32)  # the last chunks' power
        self._speech_db: float | None = None
        self._run = 0  # chunks of it, less those since without

    def __call__(self, measured: Measured, speech: Sequence[bool]) -> list[bool]:
        """For the next chunks, and which of them are speech."""
        levels, power = measured
        changing = self._change_db(power) > thresholds.STEADY_DB
        least = round(thresholds.LEAST_SOUND_S / CHUNK_SECONDS)
        found = []
        for level, changes, spoken in zip(levels.tolist(), changing.tolist(), speech, strict=True):
            usual = self._speech_db
            if spoken:
                self._speech_db = (
                    level if usual is None else usual + (level - usual) / _SPEECH_MEMORY
                )
            floor = thresholds.FAINTEST_SOUND_DB
            floor = floor if usual is None else max(floor, usual - thresholds.SOUND_BELOW_SPEECH_DB)
            if spoken:  # a word under music does not start the wait afresh, but talk does
                self._run = max(self._run - 1, 0)
            else:
                step = 1 if changes and level > floor else -2
                self._run = min(max(self._run + step, 0), 2 * least)
            found.append(not spoken and self._run >= least)
        return found

    def _change_db(self, power: Floats) -> Floats:
        """How much the bands' levels have lately varied: their mean standard deviation."""
        held = _SMOOTHING + _MEMORY - 2
        before = self._bands if len(self._bands) else np.repeat(power[:1], held, axis=0)
        power = np.concatenate([before, power])
        self._bands = power[-held:]
        smooth = sliding_window_view(power, _SMOOTHING, axis=0).mean(axis=-1)
        # Bands far below the strongest hold only its leakage, which flutters.
        decibels = 10 * np.log10(smooth + smooth.max(axis=1, keepdims=True) * 1e-4 + 1e-12)
        # (memory, chunks, bands): NumPy is quick only when its inner loop is long.
        recent = sliding_window_view(decibels, len(decibels) - _MEMORY + 1, axis=0).swapaxes(1, 2)
        return np.asarray(recent.std(axis=0).mean(axis=1), np.float32)
