"""Recordings to transcribe, and a Whisper whose network is a script."""

import re
from itertools import pairwise
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import soundfile

import runner
from runner.backends.cpu import Cpu
from runner.models.whisper import hearing
from runner.weights.whisper import open_whisper
from support import ROOT

RATE = 16_000
HELLO = ROOT / "samples" / "hello.wav"
HELLO_WORDS = "hello and welcome this short recording was made by a computer"


def read(path=HELLO):
    return soundfile.read(path, dtype="float32")[0]


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


def hiss(seconds, level):
    return level * np.random.default_rng(0).standard_normal(round(seconds * RATE), np.float32)


def tone(seconds):
    return 0.3 * np.sin(2 * np.pi * 440 * np.arange(seconds * RATE) / RATE).astype(np.float32)


def spoken(segments):
    """The words alone, in lower case."""
    return " ".join(re.findall(r"\w+", "".join(segment.text for segment in segments).lower()))


def assert_well_formed(segments, duration):
    assert [segment.id for segment in segments] == list(range(len(segments)))
    assert all(a.end <= b.start for a, b in pairwise(segments))
    for segment in segments:
        assert 0 <= segment.start < segment.end <= duration
        assert segment.text.strip()
        if segment.words is not None:
            assert "".join(word.word for word in segment.words) == segment.text
            edges = [time for word in segment.words for time in (word.start, word.end)]
            times = [segment.start, *edges, segment.end]
            assert times == sorted(times)
            assert all(0 <= word.probability <= 1 for word in segment.words)


class RunsAhead(Cpu):
    """Takes a GPU's path through the rules and the decoding loop."""

    xp = mx
    runs_ahead = True

    def for_sampling(self, logits):
        return logits


class Scripted:
    """`script(call)` gives each next token: an id, or (vocabulary,) logits.

    A call has the window's `mel`, the `prompt`, and the `tokens` chosen so far. `prompts` records
    every decoding, and `windows` counts the encoder's passes.
    """

    def __init__(self, folder, monkeypatch, backend=None):
        self.whisper = runner.Whisper(open_whisper(str(folder)), backend or Cpu())
        self.vocabulary = self.whisper._vocabulary
        self.script, self.prompts, self.windows = None, [], 0
        real = self.whisper._network

        def encoder(mel):
            self.windows += len(mel)
            return mel

        encoder.mel_bins, encoder.blocks = real.encoder.mel_bins, real.encoder.blocks
        shared = ("backend", "blocks", "positions", "width")
        decoder = SimpleNamespace(**{name: getattr(real.decoder, name) for name in shared})
        decoder.listen = decoder.logits = lambda x: x
        self.whisper._network = SimpleNamespace(encoder=encoder, decoder=decoder)
        monkeypatch.setattr(hearing, "DecoderRows", lambda *given: _Rows(self, *given))

    def transcribe(self, samples, **options):
        return self.whisper.transcribe(samples, **{"language": "en", **options})

    def tokens(self, *parts):
        """Seconds become timestamps, and text becomes a token a byte."""
        ids = []
        for part in parts:
            is_text = isinstance(part, str)
            ids += self.vocabulary.encode(part) if is_text else [self.time(part)]
        return ids

    def time(self, seconds):
        return self.vocabulary.time_zero + round(seconds * 50)

    def follow(self, tokens, call):
        """The next of `tokens`, then the end."""
        return [*tokens[len(call.tokens) :], self.vocabulary.end][0]

    def say(self, *parts):
        """Decode every window as these `tokens`."""
        tokens = self.tokens(*parts)
        self.script = lambda call: self.follow(tokens, call)

    def logits(self, mel, prompt, tokens):
        chosen = self.script(SimpleNamespace(mel=mel, prompt=prompt, tokens=tokens))
        if isinstance(chosen, np.ndarray):
            return chosen.astype(np.float32)
        return np.float32(40) * (np.arange(self.vocabulary.size) == chosen)


class _Rows:
    def __init__(self, model, decoder, mels, windows, capacity):
        self.model, self.decoder, self.length = model, decoder, 0
        self.rows = [(mels[window], None, []) for window in windows]

    def feed(self, ids, sampled=False):
        ids = np.array(ids).tolist()
        if self.length:
            pairs = zip(self.rows, ids, strict=True)
            self.rows = [(mel, prompt, tokens + more) for (mel, prompt, tokens), more in pairs]
        else:
            self.model.prompts += ids
            self.rows = [(row[0], prompt, []) for row, prompt in zip(self.rows, ids, strict=True)]
        self.length += len(ids[0])
        logits = np.stack([self.model.logits(*row) for row in self.rows])
        return mx.array(np.repeat(logits[:, None], len(ids[0]), axis=1))

    def select(self, rows):
        self.rows = [self.rows[row] for row in rows]
