"""One transcription's options, checked against the model, and the steps that both modes take."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from runner.errors import UsageError
from runner.models.whisper.alignment import align, alignment_heads
from runner.models.whisper.cues import Cue
from runner.models.whisper.hearing import MAX_NO_SPEECH_PROB, Hearing, Reading, Request
from runner.models.whisper.languages import LANGUAGES, UNSPACED
from runner.models.whisper.network import WhisperNetwork
from runner.models.whisper.options import Options
from runner.models.whisper.progress import Progress
from runner.models.whisper.tape import Floats
from runner.models.whisper.vocabulary import Vocabulary
from runner.models.whisper.words import add_words


class Language(NamedTuple):
    code: str
    settled: bool  # whether later windows keep it


class Transcriber:
    def __init__(
        self, network: WhisperNetwork, vocabulary: Vocabulary, options: Options, heads: Any = None
    ) -> None:
        """`heads` is the checkpoint's list of alignment heads, if it has one."""
        self.network, self.vocabulary, self.options = network, vocabulary, options
        self._check_model()
        language = options.language if vocabulary.multilingual else "en"
        self.progress = Progress(language=language, settled=language is not None)
        self.timings = {"encode_s": 0.0, "decode_s": 0.0}
        self._heads = alignment_heads(heads, network.decoder)
        self.prompt_room = len(network.decoder.positions) // 2 - 1  # tokens
        prompt = (options.initial_prompt or "").strip()
        self._initial = vocabulary.encode(" " + prompt) if prompt else []
        if len(self._initial) > self.prompt_room:
            raise UsageError(
                f"the initial prompt is {len(self._initial)} tokens long, "
                f"and Whisper has room for {self.prompt_room}; shorten it"
            )

    def _check_model(self) -> None:
        language, vocabulary = self.options.language, self.vocabulary
        if language and language not in ("en", *vocabulary.languages):
            knows = "has no token for" if vocabulary.multilingual else "knows only English, not"
            raise UsageError(f"this model {knows} {LANGUAGES[language]}; try the model turbo")
        if self.options.task != "translate":
            return
        # The models with a shortened decoder were trained again, on transcripts alone.
        shortened = len(self.network.decoder.blocks) < len(self.network.encoder.blocks)
        if shortened or not vocabulary.multilingual:
            kind = "turbo and distilled" if vocabulary.multilingual else "English-only"
            raise UsageError(f"{kind} models cannot translate; try small, medium or large-v3")

    def hear(self, mels: Sequence[Floats]) -> Hearing:
        with self._timed("encode_s"):
            return Hearing(self.network, self.vocabulary, np.stack(mels))

    def languages(self, hearing: Hearing, windows: int, confidence: float) -> list[Language]:
        """Each window's own language, until one with speech is more probable than `confidence`."""
        progress = self.progress
        language = Language(progress.language or "", progress.settled)
        found = []
        for window in range(windows):
            if not language.settled:
                with self._timed("decode_s"):
                    guess = hearing.guess_language(window)
                spoken = guess.no_speech_prob <= MAX_NO_SPEECH_PROB
                language = Language(guess.language, spoken and guess.probability > confidence)
            found.append(language)
        return found

    def prompt(self, language: Language) -> list[int]:
        """The initial prompt, as much earlier text as then fits, and the task."""
        room = self.prompt_room - len(self._initial)
        before = self._initial + (self.progress.context[-room:] if room else [])
        opening = self.vocabulary.opening(language.code, self.options.task)
        return [self.vocabulary.previous, *before, *opening] if before else opening

    def read(self, hearing: Hearing, requests: Sequence[Request]) -> list[Reading]:
        with self._timed("decode_s"):
            return hearing.read(requests, self.options)

    def time_words(
        self, hearing: Hearing, window: int, cues: Sequence[Cue], code: str, duration: float
    ) -> None:
        """Fill in the words of a window's cues, each of which has some text."""
        vocabulary, task = self.vocabulary, self.options.task
        text = [token for cue in cues for token in cue.tokens if token < vocabulary.end]
        if not text:
            return
        with self._timed("decode_s"):
            opening = vocabulary.opening(code, task)
            alignment = align(hearing, window, self._heads, opening, text, duration)
        add_words(cues, alignment, vocabulary.end, task == "translate" or code not in UNSPACED)

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.timings[stage] += time.perf_counter() - began
