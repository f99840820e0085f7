"""Stand-ins for the speaker models, to which each pitch is a person."""

import numpy as np

from runner.speech import speaker_models
from runner.speech.speaker_models import FRAME_CENTRE, FRAME_HOP, FRAMES

PITCHES = {"A": 400, "B": 1200, "C": 3000}  # Hz


def talk(people):
    """Half a second for each letter, or of silence for a space. Second N is heard as Level N+1."""
    time = np.arange(8000) / 16000
    waves = [np.cos(2 * np.pi * PITCHES[who] * time) if who != " " else 0 * time for who in people]
    return np.concatenate([wave * (at // 2 + 1) / 100 for at, wave in enumerate(waves)])


class Pitches:
    threads = 1

    def __init__(self):
        self.windows = 0
        self.fault_at = None  # the window at which to be interrupted

    def install(self, monkeypatch):
        monkeypatch.setattr(speaker_models, "_loaded", lambda *_: self)
        return self

    def segment(self, samples):
        self.windows += 1
        if self.windows == self.fault_at:
            raise KeyboardInterrupt
        frames = samples[(np.arange(FRAMES) * FRAME_HOP + FRAME_CENTRE)[:, None] + np.arange(80)]
        active = abs(np.fft.rfft(frames))[:, [pitch // 200 for pitch in PITCHES.values()]] > 0.2
        voices = np.stack([active.any(axis=1), active.sum(axis=1) > 1], axis=1)
        return np.roll(active, self.windows, axis=1), voices  # local numbers mean nothing

    def embed(self, features):
        return np.eye(80, dtype=np.float32)[features.mean(axis=0).argmax()]
