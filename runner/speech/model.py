"""A loaded Whisper model, and whether it can honour some options."""

import os
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import product

from runner.backends.base import Backend
from runner.backends.host import memory_cap, usable_cores
from runner.engine.timestamps import TextOnlyRules, TimestampRules
from runner.errors import RunnerWarning, UsageError
from runner.loading import prepare
from runner.models.builder import Builder
from runner.models.whisper.languages import LANGUAGES
from runner.models.whisper.network import AUDIO_POSITIONS, WhisperNetwork
from runner.models.whisper.tokenizer import Tokenizer
from runner.speech.options import SpeechOptions, Unstated
from runner.weights.checkpoint import Checkpoint
from runner.weights.whisper import HEAD_SIZE, open_whisper

DEFAULT_BATCH_SIZE = Backend.batch_rows  # a CPU's, which `compare` gives every backend


class WhisperModel:
    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self.name, self.backend, self.load_s = checkpoint.name, backend, 0.0
        self.offline = False  # whether the speaker models must be in the cache too
        self.network = WhisperNetwork(Builder(checkpoint.tensors, backend))
        self.tokenizer = Tokenizer(checkpoint.tokenizer, self.network.decoder.vocabulary)
        self.timestamp_rules = TimestampRules(backend, self.tokenizer)
        self.text_only_rules = TextOnlyRules(backend.xp, self.tokenizer)
        self.prompt_room = self.network.decoder.n_text_ctx // 2 - 1  # tokens
        self._settings = checkpoint.settings
        self._encode = lru_cache(16)(self.tokenizer.encode)

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str],
        backend: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        revision: str | None = None,
        offline: bool = False,
    ) -> "WhisperModel":
        began = time.perf_counter()
        find = partial(open_whisper, os.fspath(model), revision, offline)
        loaded = cls(*prepare(find, backend, precision, threads))
        loaded.load_s = time.perf_counter() - began
        loaded.offline = offline
        return loaded

    @cached_property
    def alignment_heads(self) -> dict[int, list[int]]:
        """By block: the checkpoint's list, or else every head of the later half of the blocks."""
        decoder = self.network.decoder
        blocks, heads = len(decoder.blocks), decoder.width // HEAD_SIZE
        every = product(range(blocks // 2, blocks), range(heads))
        found: dict[int, list[int]] = {}
        for block, head in self._settings.get("alignment_heads") or every:
            found.setdefault(block, []).append(head)
        return found

    @property
    def reads_ahead(self) -> bool:
        """Whether audio is read beside the model. Read in between, it would leave cores idle.

        That gains nothing if the model keeps both of two cores busy. Under a cap on memory it is
        not done either, since each thread takes a stack and a BLAS buffer.
        """
        busy = 1 if self.backend.runs_ahead else self.backend.threads
        return usable_cores() > min(busy, 2) and not memory_cap()

    @property
    def default_batch_size(self) -> int:
        decoder = self.network.decoder
        window = 2 * len(decoder.blocks) * AUDIO_POSITIONS * decoder.width * 4  # keys and values
        return max(1, min(self.backend.batch_rows, self.backend.memory() // 8 // window))

    def prompt(
        self, options: SpeechOptions, language: str, previous: Sequence[int] = ()
    ) -> list[int]:
        """The initial prompt, as many `previous` tokens as then fit, and the task."""
        initial = self._initial_prompt(options)[-self.prompt_room :]
        room = self.prompt_room - len(initial)
        before = [*initial, *(previous[-room:] if room else ())]
        task = self.tokenizer.sot_sequence(language, options.task)
        task += [] if options.timestamps else [self.tokenizer.no_timestamps]
        return [self.tokenizer.sot_prev, *before, *task] if before else task

    def resolved(self, options: SpeechOptions) -> SpeechOptions:
        """With a fine-tune's own language and task where none was given, and checked."""
        language, task = options.language, options.task
        if language is None and isinstance(own := self._settings.get("language"), str):
            language = own.strip("<|>")
        if isinstance(task, Unstated) and isinstance(own := self._settings.get("task"), str):
            task = own.strip("<|>")
        options = replace(options, language=language, task=str(task))
        self._check(options)
        if (count := len(self._initial_prompt(options))) > self.prompt_room:
            text = f"the initial prompt is {count} tokens long; keeping its last {self.prompt_room}"
            warnings.warn(text, RunnerWarning, stacklevel=1)
        return options if self.tokenizer.multilingual else replace(options, language="en")

    def _initial_prompt(self, options: SpeechOptions) -> list[int]:
        text = (options.initial_prompt or "").strip()
        return self._encode(" " + text) if text else []

    def _check(self, options: SpeechOptions) -> None:
        tokenizer = self.tokenizer
        for language in options.languages:
            if language not in ("en", *tokenizer.languages):
                knows = "has no token for" if tokenizer.multilingual else "knows only English, not"
                raise UsageError(f"this model {knows} {LANGUAGES[language]}; try the model turbo")
        if options.task != "translate":
            return
        # The models with a shortened decoder were trained again, on transcripts alone.
        shortened = len(self.network.decoder.blocks) < len(self.network.encoder.blocks)
        if shortened or not tokenizer.multilingual:
            kind = "turbo and distilled" if tokenizer.multilingual else "English-only"
            raise UsageError(f"{kind} models cannot translate; try small, medium or large-v3")
