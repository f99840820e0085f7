"""Speech to text: load Whisper onto a backend, then iterate over a recording's segments."""

import os
import time
from collections.abc import Generator, Iterator
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

from runner.audio import AudioOptions, open_audio
from runner.backends.base import Backend
from runner.loading import prepare
from runner.models.builder import Builder
from runner.models.whisper.batched import transcribe_speech
from runner.models.whisper.network import WhisperNetwork
from runner.models.whisper.options import Options
from runner.models.whisper.progress import Progress
from runner.models.whisper.segments import Segment
from runner.models.whisper.sequential import transcribe_in_order
from runner.models.whisper.tape import SAMPLE_RATE, Tape
from runner.models.whisper.transcriber import Transcriber
from runner.models.whisper.vocabulary import Vocabulary
from runner.weights.checkpoint import Checkpoint
from runner.weights.whisper import open_whisper

if TYPE_CHECKING:
    from runner.audio import Source


def load_whisper(
    model: str | os.PathLike[str] = "base",
    *,
    backend: str = "auto",
    precision: str = "auto",
    threads: int | None = None,
    revision: str | None = None,
    offline: bool = False,
) -> "Whisper":
    """Load a short name such as `tiny` or `turbo`, a Hub id, `REPO:FILE`, or a local path."""
    began = time.perf_counter()
    find = partial(open_whisper, os.fspath(model), revision, offline)
    whisper = Whisper(*prepare(find, backend, precision, threads))
    whisper._load_s = time.perf_counter() - began
    return whisper


class Whisper:
    """A loaded model, from `load_whisper`. `model`, `backend` and `precision` say what runs."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self.model = checkpoint.name
        self.backend = backend.name
        self.precision = backend.precision
        self._network = WhisperNetwork(Builder(checkpoint.tensors, backend))
        self._vocabulary = Vocabulary(checkpoint.tokenizer, self._network.decoder.vocabulary)
        self._alignment_heads = checkpoint.settings.get("alignment_heads")
        self._load_s = 0.0

    def transcribe(
        self,
        source: "Source",
        *,
        language: str | None = None,
        task: str = "transcribe",
        initial_prompt: str | None = None,
        vad: bool = True,
        batch_size: int | None = None,
        beam_size: int | None = None,
        fallback: bool = True,
        word_timestamps: bool = False,
        live: bool = False,
        raw_rate: int | None = None,
        seed: int = 0,
    ) -> "Transcription":
        """Check the options at once; the audio is read as the result is iterated.

        source: a path, a binary file, or an array of 16 kHz samples.
        language: a code or an English name; detected if None.
        task: `transcribe`, or `translate` into English.
        initial_prompt: names and jargon, shown to the model before every window.
        vad: skip silence and decode in batches. False is OpenAI's sequential algorithm.
        batch_size: windows decoded together; 8 if None, or fewer where memory is short.
        beam_size: search with this many beams instead of greedily.
        fallback: sample a repetitive or improbable window again, at rising temperatures.
        word_timestamps: fill in each segment's `words`.
        live: decode each phrase as soon as a pause ends it.
        raw_rate: the source is headerless 16-bit mono PCM at this rate.
        seed: for the fallback's draws.
        """
        AudioOptions(raw_rate=raw_rate)
        options = Options(
            language=language,
            task=task,
            initial_prompt=initial_prompt,
            vad=vad,
            batch_size=batch_size,
            beam_size=beam_size,
            fallback=fallback,
            word_timestamps=word_timestamps,
            live=live,
            seed=seed,
        )
        transcriber = Transcriber(self._network, self._vocabulary, options, self._alignment_heads)
        return Transcription(transcriber, source, raw_rate, self._load_s)


class Transcription(Iterator[Segment]):
    """One pass over a recording: an iterator of its segments, of which it keeps none."""

    def __init__(
        self, transcriber: Transcriber, source: "Source", raw_rate: int | None, load_s: float
    ) -> None:
        self._transcriber = transcriber
        self._source = source
        self._raw_rate = raw_rate
        self._load_s = load_s
        self._busy_s = 0.0
        self._duration: float | None = None
        self._segments: Generator[Segment, None, None] | None = None
        self._closed = False

    @property
    def language(self) -> str | None:
        """The code asked for or detected; None until some speech has been heard."""
        return self._transcriber.progress.language

    @property
    def duration(self) -> float | None:
        """Seconds of audio: the file's own estimate, if it has one, until the end is reached."""
        return self._duration

    @property
    def position(self) -> float:
        """Seconds of audio done."""
        return self._transcriber.progress.position / SAMPLE_RATE

    @property
    def timings(self) -> dict[str, float]:
        """Seconds spent: `load_s`, and `transcribe_s`, which includes `encode_s` and `decode_s`."""
        return {"load_s": self._load_s, "transcribe_s": self._busy_s, **self._transcriber.timings}

    def __next__(self) -> Segment:
        if self._closed:
            raise StopIteration
        if self._segments is None:
            self._segments = (segment for segments, _ in self._windows() for segment in segments)
        return next(self._segments)

    def close(self) -> None:
        """Let go of the source before its end."""
        self._closed = True
        if self._segments is not None:
            self._segments.close()

    def _windows(
        self, resume: dict[str, Any] | None = None
    ) -> Iterator[tuple[list[Segment], dict[str, Any]]]:
        """Each finished window's segments, and the `resume` that goes on from there."""
        transcriber = self._transcriber
        if resume is not None:
            transcriber.progress = Progress.restore(resume)
        began = time.perf_counter()
        with open_audio(self._source, AudioOptions(raw_rate=self._raw_rate)) as audio:
            self._duration = audio.duration
            tape = Tape(audio)
            if transcriber.options.vad:
                windows = transcribe_speech(transcriber, tape)
            else:
                preview = Tape(audio) if audio.rereadable else None
                windows = transcribe_in_order(transcriber, tape, preview)
            for segments in windows:
                self._busy_s += time.perf_counter() - began
                yield segments, asdict(transcriber.progress)
                began = time.perf_counter()
        self._busy_s += time.perf_counter() - began
        transcriber.progress.position = tape.length
        self._duration = self.position
