"""Comparing Whisper: a real transcription, steered along the reference's windows.

Each window is decoded freely, but the transcription goes on from the reference's reading of it.
So every backend hears the same windows after the same text, however its own tokens fall.
"""

import copy
import time
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from runner.backends.base import Backend
from runner.compare.fingerprints import file_digest
from runner.compare.record import Passage, digest
from runner.compare.recorder import Forward, Recorder, Row
from runner.compare.sketch import Floats
from runner.models.whisper.batched import DEFAULT_BATCH_SIZE
from runner.models.whisper.hearing import Guess, Hearing, Reading, Request
from runner.models.whisper.options import Options
from runner.models.whisper.rules import Rules
from runner.models.whisper.tape import SAMPLE_RATE
from runner.models.whisper.transcriber import Transcriber
from runner.weights.checkpoint import Checkpoint
from runner.weights.whisper import open_whisper
from runner.whisper import Transcription, Whisper


@dataclass(frozen=True)
class WhisperWorkload:
    family: ClassVar[str] = "whisper"

    model: str
    recordings: Sequence[str]  # files, which every backend reads in turn
    options: dict[str, Any] = field(default_factory=dict)  # for `transcribe`
    raw_rate: int | None = None
    revision: str | None = None
    offline: bool = False

    def open(self) -> Checkpoint:
        return open_whisper(self.model, self.revision, self.offline)

    def identity(self) -> dict[str, Any]:
        """The files' bytes, since their samples vary a little with the machine's decoders."""
        usual = asdict(Options()) | {"raw_rate": None}
        chosen = asdict(Options(**self.options)) | {"raw_rate": self.raw_rate}
        changed = {name: value for name, value in chosen.items() if value != usual[name]}
        return {"audio": digest([file_digest(path) for path in self.recordings]), **changed}

    def run(self, checkpoint: Checkpoint, backend: Backend, recorder: Recorder) -> None:
        whisper = Whisper(checkpoint, backend)
        recorder.begin(whisper._network, whisper._vocabulary.size, whisper._vocabulary.decode)
        options = Options(**self.options)
        if options.vad and not options.batch_size:  # the default varies with the backend's memory
            options = replace(options, batch_size=DEFAULT_BATCH_SIZE)
        heard = busy = 0.0
        for path in self.recordings:
            steered = _Steered(whisper, options, recorder, Path(path).name)
            transcription = Transcription(steered, path, self.raw_rate, 0.0)
            for _ in transcription:
                pass
            heard += transcription.position
            busy += transcription.timings["transcribe_s"] - steered.aside_s
        if heard and not recorder.record.failure:
            recorder.record.speed = {"real_time_factor": busy / heard}


class _Steered(Transcriber):
    def __init__(self, whisper: Whisper, options: Options, recorder: Recorder, name: str) -> None:
        super().__init__(whisper._network, whisper._vocabulary, options, whisper._alignment_heads)
        self.recorder, self.name = recorder, name
        self.aside_s = 0.0  # spent on what a plain transcription would not do

    def hear(self, mels: Sequence[Floats]) -> Hearing:
        return _SteeredHearing(self, np.stack(mels))

    def time_words(self, *arguments: Any, **keywords: Any) -> None:
        self.recorder.attempt(partial(super().time_words, *arguments, **keywords))


class _SteeredHearing(Hearing):
    def __init__(self, steered: _Steered, mel: Floats) -> None:
        self._steered, self._recorder = steered, steered.recorder
        tracer = self._recorder.tracer
        hear = partial(super().__init__, steered.network, steered.vocabulary, mel)
        tracer.stage, began, spent_s = "prefill", time.perf_counter(), tracer.spent_s
        with tracer.tracing(steered.network):
            tracer.add("mel", "spectrogram", [mel])
            hear()
        self._traced = copy.copy(self)
        if tracer.compiles:
            steered.aside_s += time.perf_counter() - began
            hear()
        else:
            steered.aside_s += tracer.spent_s - spent_s

    def guess_language(self, window: int) -> Guess:
        languages, given = self.vocabulary.languages, digest(["language", window])
        guess = self._recorder.attempt(partial(super().guess_language, window))
        own = Passage(given, [languages[guess.language]], list(guess[1:])) if guess else None
        row = self._recorder.follow(f"the language of {self._steered.name}", given, own)
        row.rule = lambda _, logits: max(languages.values(), key=lambda token: logits[token])
        self._force([row], [window], [[self.vocabulary.start]])
        code = next(code for code, token in languages.items() if [token] == row.passage.tokens)
        return Guess(code, *row.passage.details)

    def read(self, requests: Sequence[Request], options: Options) -> list[Reading]:
        readings = self._recorder.attempt(partial(super().read, requests, options))
        rows, followed = [], []
        for window, request in enumerate(requests):
            given = digest([request.start, list(request.prompt)])
            own = readings[window] if readings else None
            label = f"{self._steered.name} from {request.start / SAMPLE_RATE:.1f} s"
            passage = self._passage(given, own) if own else None
            rows.append(self._recorder.follow(label, given, passage))
            followed.append(self._reading(rows[-1].passage))
            if own and (options.beam_size or 1) == 1 and _stepwise(own) and _stepwise(followed[-1]):
                rows[-1].rule = partial(self._pick, request)
        self._force(rows, range(len(rows)), [request.prompt for request in requests])
        return followed

    def _passage(self, given: str, reading: Reading) -> Passage:
        tokens = [*reading.tokens, *[self.vocabulary.end] * reading.ended]
        return Passage(given, tokens, [float(value) for value in astuple(reading)[1:]])

    def _reading(self, passage: Passage) -> Reading:
        ended, looped, *figures = passage.details
        tokens = passage.tokens[:-1] if ended else passage.tokens
        return Reading(tuple(tokens), bool(ended), bool(looped), *figures)

    def _pick(self, request: Request, before: Sequence[int], logits: Floats) -> int:
        rules = Rules(self.vocabulary, np)
        history = rules.begin([request.speech_until])
        for token in before:
            history = rules.advance(history, np.array([token]))
        with np.errstate(all="ignore"):
            return int(rules.apply(logits[None], history, first=not before).argmax())

    def _force(
        self, rows: Sequence[Row], windows: Sequence[int], prompts: Sequence[Sequence[int]]
    ) -> None:
        def forward(traced: bool) -> Forward:
            decoding = (self._traced if traced else self).rows(windows)
            tokens = [row.passage.tokens for row in rows]
            going, ids = list(range(len(rows))), np.array(prompts)
            for index in range(max(map(len, tokens))):
                kept = [at for at, row in enumerate(going) if index < len(tokens[row])]
                if len(kept) < len(going):
                    decoding.select(kept)
                    going, ids = [going[at] for at in kept], ids[kept]
                self._recorder.tracer.stage = "decode" if ids.shape[1] == 1 else "prefill"
                with self.decoder.backend.active():
                    logits = self.decoder.logits(decoding.feed(ids)[:, -1:])
                yield going, logits
                ids = np.array([[tokens[row][index]] for row in going])

        began = time.perf_counter()
        self._recorder.force(rows, forward)
        self._steered.aside_s += time.perf_counter() - began


def _stepwise(reading: Reading) -> bool:
    """Whether each token is its step's best: not drawn in a fallback, nor cut from a loop."""
    return not reading.temperature and not reading.looped
