"""Recordings to transcribe, and a Whisper whose network is a script."""

import math
import re
from itertools import pairwise
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import soundfile

import runner
from runner.backends.cpu import Cpu
from runner.models.whisper.network import Decoder
from runner.speech.model import WhisperModel
from runner.speech.options import SpeechOptions
from runner.speech.scheduler import Scheduler
from runner.speech.words import Alignment, with_words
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


def melody(seconds):
    """Plucked chords, three a second."""
    time = np.arange(round(seconds * RATE)) / RATE
    pitches = 220 * 2 ** (np.random.default_rng(0).integers(24, size=int(3 * seconds) + 1) / 12)
    phase = 2 * np.pi * pitches[(3 * time).astype(int)] * time
    notes = sum(np.sin(overtone * phase) / overtone for overtone in (1, 1.5, 2, 3, 4))
    return (0.1 * notes * np.exp(-3 * (3 * time % 1))).astype(np.float32)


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
            assert all(word.start < word.end for word in segment.words)
            assert all(0 <= word.probability <= 1 for word in segment.words)


def whisper_of(checkpoint, backend):
    return runner.Whisper(WhisperModel(checkpoint, backend))


def blocks_of(parts):
    """Consecutive (start, samples) blocks."""
    start = 0
    for samples in parts:
        yield start, samples
        start += len(samples)


class RunsAhead(Cpu):
    """Takes a GPU's path through the rules and the decoding loop."""

    xp = mx
    runs_ahead = True

    def for_sampling(self, logits):
        return logits


class Scripted:
    """`script(call)` gives each next token: an id, or (vocabulary,) logits.

    A call has the window's `mel`, the `prompt`, the `tokens` so far, and any `span`. `prompts`
    records every decoding, and `windows` counts the encoder's passes.
    """

    def __init__(self, folder, backend=None):
        self.model = WhisperModel(open_whisper(str(folder)), backend or Cpu())
        self.tokenizer = self.model.tokenizer
        self.script, self.prompts, self.windows = None, [], 0
        self.batches = []  # the number of rows in each decoding step
        real = self.model.network

        def encoder(mel):
            self.windows += len(mel)
            return mel

        encoder.mel_bins, encoder.blocks = real.encoder.mel_bins, real.encoder.blocks
        decoder = _Decoder(self, real.decoder)
        self.model.network = SimpleNamespace(encoder=encoder, decoder=decoder, backend=real.backend)

    def transcribe(self, samples, **options):
        return runner.Whisper(self.model).transcribe(samples, **{"language": "en", **options})

    def updates(self, samples, resume=None, **options):
        """Each step's segments, and the `resume` that goes on from there."""
        chosen = SpeechOptions(**{"language": "en", **options})
        scheduler = Scheduler.suited_to(self.model, chosen, alone=True)
        transcriber = scheduler.add(samples, chosen, resume)
        while not transcriber.done:
            scheduler.step()
            while transcriber.updates:
                update = transcriber.updates.popleft()
                yield update.segments, update.resume
        if transcriber.error:
            raise transcriber.error

    def tokens(self, *parts):
        """Seconds become timestamps, and text becomes a token a byte."""
        ids = []
        for part in parts:
            is_text = isinstance(part, str)
            ids += self.tokenizer.encode(part) if is_text else [self.time(part)]
        return ids

    def time(self, seconds):
        return self.tokenizer.timestamp_begin + round(seconds * 50)

    def follow(self, tokens, call):
        """The next of `tokens`, then the end."""
        return [*tokens[len(call.tokens) :], self.tokenizer.eot][0]

    def say(self, *parts):
        """Decode every window as these `tokens`."""
        tokens = self.tokens(*parts)
        self.script = lambda call: self.follow(tokens, call)

    def logits(self, mel, prompt, tokens, span=None):
        chosen = self.script(SimpleNamespace(mel=mel, prompt=prompt, tokens=tokens, span=span))
        if isinstance(chosen, np.ndarray):
            return chosen.astype(np.float32)
        return np.float32(40) * (np.arange(self.tokenizer.size) == chosen)


async def align_evenly(context, audio, drafts, language, duration):
    """In the place of DTW, for a script: each draft's tokens share its time."""
    eot, timed = context.model.tokenizer.eot, []
    for draft in drafts:
        count = sum(token < eot for token in draft.tokens)
        own = np.linspace(draft.start, min(draft.end, duration), count + 1).tolist()
        timed += with_words([draft], Alignment(own, [math.exp(draft.logprob)] * count), eot, True)
    return timed


class _Decoder:
    """Its cache holds tokens and its pool holds spectrograms, where the engine puts them."""

    def __init__(self, scripted, real):
        self.scripted, self.calls = scripted, []
        self.backend = real.backend
        self.blocks, self.n_text_ctx, self.width = real.blocks, real.n_text_ctx, real.width

    def new_cache(self, rows):
        return np.full(1 + rows * self.n_text_ctx, -1)

    def new_audio(self, windows):
        return [None] * windows

    def store_audio(self, audio, items, features):
        for item, mel in zip(items, features, strict=True):
            audio[item] = mel
        return audio

    def __call__(self, ids, start, placement, cache, audio, sampled=False):
        """A feature is the index of the call to the script that `logits` would make of it."""
        ids, self.calls = np.array(ids), []
        self.scripted.batches += [len(ids)] * sampled
        tables = np.array(placement.slots), placement.items.tolist(), start.tolist()
        spans = [None] * len(ids) if placement.spans is None else placement.spans.tolist()
        for row, span, slots, item, first in zip(ids, spans, *tables, strict=True):
            cache[slots[first : first + len(row)]] = row
            for end in range(first + 1, first + len(row) + 1):
                self.calls.append(
                    (audio[item], cache[slots[:end]].tolist(), sampled, len(row), span)
                )
        return mx.arange(ids.size).reshape(*ids.shape, 1), cache, []

    step = Decoder.step

    def logits(self, features):
        found = [self._logits(*self.calls[at]) for at in np.array(features).ravel()]
        return mx.array(np.reshape(found, (*features.shape[:2], -1)))

    def _logits(self, mel, sequence, decoding, fed, span):
        tokenizer = self.scripted.tokenizer
        if not decoding and fed > 1:  # at sot, where the probability of no speech is read
            return np.zeros(tokenizer.size, np.float32)
        length = sequence.index(tokenizer.sot) + 3 + (tokenizer.no_timestamps in sequence)
        if decoding and len(sequence) == length:
            self.scripted.prompts.append(sequence)
        return self.scripted.logits(mel, sequence[:length], sequence[length:], span)
