"""Gain for quiet phrases. Beside loud speech, Whisper skips them as background."""

import numpy as np

from runner.speech.buffer import Floats
from runner.speech.silero import CHUNK
from runner.speech.vad import MAX_GAIN, Chunks

MAX_CONTRAST = 4.0  # a phrase further below the window's loudest is raised to here: 12 dB
LEAST_LOUDEST = 0.1  # if all are quieter than this, they are measured against it instead
PHRASE_GAP = 4  # chunks with no speech that end a phrase


def with_gain(chunks: Chunks) -> Floats:
    """The chunks' samples, with a steady gain for each phrase. Even speech is left as it is."""
    samples = chunks.samples
    peaks = np.maximum.reduceat(np.abs(samples), range(0, len(samples), CHUNK))
    speech = np.flatnonzero(chunks.speech)
    if not len(speech):
        return samples
    phrases = np.split(speech, np.flatnonzero(np.diff(speech) > PHRASE_GAP) + 1)
    # Not the very highest peak, which may be a click.
    levels = np.array([np.sort(peaks[phrase])[len(phrase) * 9 // 10] for phrase in phrases])
    loudest = max(levels.max(), LEAST_LOUDEST)
    gains = loudest / MAX_CONTRAST / np.maximum(levels, 1e-9)
    if gains.max() <= 1:
        return samples
    # A pause takes the higher gain of the two beside it, as a faint first word may lie in it.
    curve = np.ones(len(chunks))
    ends = [0, *(phrase[-1] + 1 for phrase in phrases)]
    starts = [*(phrase[0] for phrase in phrases), len(chunks)]
    for gain, first, stop in zip(gains.clip(1, MAX_GAIN), ends, starts[1:], strict=False):
        curve[first:stop] = np.maximum(curve[first:stop], gain)
    # No louder sound there is raised above the speech.
    near = np.max([np.pad(peaks, (shift, 2 - shift)) for shift in range(3)], axis=0)[1:-1]
    curve = np.minimum(curve, loudest / MAX_CONTRAST / np.maximum(near, 1e-9)).clip(1)
    # From each chunk's centre it moves in a line to the next one's.
    slopes = np.diff(np.pad(curve, 1, "edge"))[:, None] / CHUNK
    ramps = slopes * np.arange(CHUNK) + np.r_[curve[0], curve][:, None]
    return np.asarray(samples * ramps.ravel()[CHUNK // 2 :][: len(samples)], np.float32)
