"""From several channels to one, without losing a voice.

The result does not depend on how the input is cut into chunks, so a pipe gives a file's samples.
einsum does the products, since a BLAS call would wake its threads.
"""

import numpy as np
from numpy.typing import NDArray

from runner.audio.decoded import Samples

_STEPS_PER_SECOND = 10  # how often the mix is reconsidered; a live stream waits for one step
_MEMORY = 0.95  # of the channels' covariance, per step: about 2 s
# Channels are compared by differences over half a millisecond, which keep the band of speech and
# lose an offset, hum and rumble. 4,000 of them a second are enough.
_LAGS_PER_SECOND, _PROBES_PER_SECOND = 2000, 4000
_OPPOSED = -0.25  # a channel that correlates with the rest below this is inverted
_SILENT = 1e-4  # a channel with under this share of the loudest one's energy so far is unused
_IDLE_CENTRE = 0.01  # a centre with under this share of the loudest channel's energy is no voice
_SURROUND_GAIN = 0.2  # of all the other channels together, beside a centre that speaks

# Separate voices: each channel leads at times, and one is at times alone, as in no stereo image.
_LEADS, _ALONE = 4.0, 30.0  # times any other channel's energy: 6 and 15 dB
_AUDIBLE = 1e-6  # mean square: 60 dB below full scale
_MIN_STEPS, _MIN_SHARE = 3, 0.05  # the share is of the audible steps
_MIN_BALANCE = 0.003  # of the two channels' energies; a fainter one is hiss
_UNRELATED = 0.3  # correlation

Float64 = NDArray[np.float64]


class Downmix:
    """The mean, but unused channels do not count, inverted ones are turned, and a centre leads."""

    def __init__(self, rate: int, channels: int, centre: int | None) -> None:
        self._step = rate // _STEPS_PER_SECOND
        self._lag = max(rate // _LAGS_PER_SECOND, 1)
        self._stride = max(rate // _PROBES_PER_SECOND, 1)
        self._centre = centre
        self._pending = np.empty((channels, 0), np.float32)
        self._recent = np.zeros((channels, channels))  # covariance
        self._total = np.zeros((channels, channels))
        self._energy = np.zeros(channels)  # so far, in all bands
        self._signs = np.ones(channels)
        self._weights: Samples | None = None
        self._audible_steps = 0
        self._steps_alone = 0
        self._steps_led = np.zeros(channels, int)

    def mix(self, planes: Samples) -> Samples:
        """planes: (channels, time). What does not fill a step waits for the next call."""
        planes = np.concatenate([self._pending, planes], axis=1)
        whole = planes.shape[1] // self._step * self._step
        self._pending = planes[:, whole:]
        return self._mix(planes[:, :whole].reshape(len(planes), whole // self._step, self._step))

    def flush(self) -> Samples:
        planes, self._pending = self._pending, self._pending[:, :0]
        return self._mix(planes[:, None])

    def has_separate_voices(self) -> bool:
        """Whether two unrelated channels each have had their turns, as in a recorded call."""
        one, other = np.argsort(self._steps_led)[-2:]
        fainter, louder = sorted(self._total.diagonal()[[one, other]])
        least = max(_MIN_STEPS, _MIN_SHARE * self._audible_steps)
        return bool(
            self._centre is None
            and min(self._steps_led[one], self._steps_alone) >= least
            and fainter > _MIN_BALANCE * louder
            and self._total[one, other] ** 2 < _UNRELATED**2 * fainter * louder
        )

    def _mix(self, steps: Samples) -> Samples:
        """steps: (channels, steps, time)."""
        if not steps.size:
            return np.empty(0, np.float32)
        weights = self._weigh(steps)
        mixed: Samples = np.einsum("si,ist->st", weights, steps)
        before = np.vstack([weights[0] if self._weights is None else self._weights, weights[:-1]])
        self._weights = weights[-1]
        for step in np.flatnonzero((before != weights).any(axis=1)):  # fade, not to click
            fade = np.linspace(1, 0, steps.shape[2] // 20, dtype=np.float32)
            change = (before[step] - weights[step])[:, None] * steps[:, step, : len(fade)]
            mixed[step, : len(fade)] += fade * change.sum(axis=0)
        return mixed.reshape(-1)

    def _weigh(self, steps: Samples) -> Samples:
        """Each step's weights: (steps, channels)."""
        probes = steps[..., self._lag :: self._stride] - steps[..., : -self._lag : self._stride]
        products = np.einsum("ist,jst->sij", probes, probes).astype(np.float64)
        self._count_turns(np.einsum("sii->si", products) / max(probes.shape[2], 1))
        recent = np.empty_like(products)
        for step, product in enumerate(products):
            recent[step] = self._recent = _MEMORY * self._recent + product
        self._total += products.sum(axis=0)

        centred = steps[..., :: self._stride].copy()
        centred -= centred.mean(axis=2, keepdims=True)
        variances = np.einsum("ist,ist->si", centred, centred)
        energy = np.vstack([self._energy, variances]).cumsum(axis=0)[1:]
        self._energy = energy[-1]
        used = energy >= _SILENT * energy.max(axis=1, keepdims=True)
        gains = np.ones_like(energy)
        if self._centre is not None:
            levels = np.einsum("sii->si", recent)
            speaks = levels[:, self._centre] > _IDLE_CENTRE * levels.max(axis=1)
            others = np.maximum(used.sum(axis=1) - 1, 1)
            gains[speaks] = _SURROUND_GAIN / others[speaks, None]
            gains[:, self._centre] = 1
            used[:, self._centre] |= speaks
        weights: Float64 = self._turned(recent) * gains / (gains * used).sum(axis=1, keepdims=True)
        return weights.astype(np.float32)

    def _turned(self, covariances: Float64) -> Float64:
        """Each step's signs, with which no channel cancels the sum of the others."""
        signs, step = np.tile(self._signs, (len(covariances), 1)), 0
        while True:  # ends, as each turn makes the sum louder
            signed = covariances[step:] * self._signs * self._signs[:, None]
            if signed.min() >= 0:
                return signs
            own = np.einsum("sii->si", signed)
            shared = signed.sum(axis=2) - own
            others = np.maximum((shared + own).sum(axis=1, keepdims=True) - own - 2 * shared, 0)
            rounding = 1e-6 * own.max(axis=1, keepdims=True) + 1e-30
            later, channels = np.nonzero(shared < _OPPOSED * np.sqrt(own * others) - rounding)
            if not len(later):
                return signs
            step += later[0]
            self._signs[channels[later == later[0]][-1]] *= -1
            signs[step:] = self._signs

    def _count_turns(self, levels: Float64) -> None:
        """levels: (steps, channels), mean squares."""
        second, loudest = np.sort(levels, axis=1)[:, -2:].T
        audible = loudest > _AUDIBLE
        self._audible_steps += int(audible.sum())
        self._steps_alone += int((audible & (loudest > _ALONE * second)).sum())
        leaders = levels.argmax(axis=1)[audible & (loudest > _LEADS * second)]
        self._steps_led += np.bincount(leaders, minlength=levels.shape[1])
