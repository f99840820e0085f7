"""Speech to text with Whisper: a thin client of its engine."""

import functools
import inspect
import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Concatenate, ParamSpec, cast

from runner.errors import RunnerWarning
from runner.files import rereadable
from runner.jobs.plan import is_stream
from runner.speech.model import WhisperModel
from runner.speech.options import SpeechOptions
from runner.speech.scheduler import Scheduler
from runner.speech.script import align_script, read_script
from runner.transcripts.segments import Segment
from runner.transcripts.transcript import Transcript

if TYPE_CHECKING:
    from runner.audio import Source

Keywords = ParamSpec("Keywords")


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
    return Whisper(WhisperModel.load(model, backend, precision, threads, revision, offline))


def _with_keywords(
    options: Callable[Keywords, SpeechOptions],
    method: Callable[["Whisper", "Source", SpeechOptions], "Transcription"],
) -> Callable[Concatenate["Whisper", "Source", Keywords], "Transcription"]:
    """The method with a keyword for each option, as `help` and type checkers see it too."""

    @functools.wraps(method, assigned=("__module__", "__doc__"))
    def transcribe(self: "Whisper", source: "Source", **keywords: Any) -> "Transcription":
        return method(self, source, options(**keywords))  # type: ignore[call-arg]

    signature = inspect.signature(method)
    own = list(signature.parameters.values())[:2]
    keywords = inspect.signature(options).parameters.values()
    vars(transcribe)["__signature__"] = signature.replace(parameters=[*own, *keywords])
    return transcribe  # type: ignore[return-value]


class Whisper:
    """A loaded model, from `load_whisper`. `model`, `backend` and `precision` say what runs."""

    def __init__(self, model: WhisperModel) -> None:
        self.model: str = model.name
        self.backend: str = model.backend.name
        self.precision: str = model.backend.precision
        self._model = model

    def __repr__(self) -> str:
        return f"<Whisper {self.model} on {self.backend}, {self.precision}>"

    def _transcribe(self, source: "Source", options: SpeechOptions) -> "Transcription":
        """Check the options at once; the audio is read as the result is iterated.

        `source` is a path, a binary file, or an array of 16 kHz samples. The keywords mean what
        the options of `runner whisper` do.
        """
        return Transcription(self._model, source, options)

    transcribe = _with_keywords(SpeechOptions, _transcribe)

    def align(self, source: "Source", script: str, **options: Any) -> Transcript:
        """The script's own words with their times, as `runner align` gives them.

        `script` is the text itself. The keywords are those of `transcribe`.
        """
        options["word_timestamps"] = True
        words, chosen = read_script(script), SpeechOptions(**options)
        with ExitStack() as stack:
            if isinstance(source, str | os.PathLike) and is_stream(os.fspath(source)):
                source = stack.enter_context(Path(source).open("rb"))
            if hasattr(source, "read"):
                name = Path(str(getattr(source, "name", ""))).name or "audio"
                source = stack.enter_context(rereadable(cast(BinaryIO, source), name))
            heard = Transcription(self._model, source, chosen).read()
            return align_script(words, heard, source, chosen)


class Transcription(Iterator[Segment]):
    """One pass over a recording: an iterator of its segments, of which it keeps none."""

    def __init__(self, model: WhisperModel, source: "Source", options: SpeechOptions) -> None:
        self._scheduler: Scheduler | None = Scheduler.suited_to(model, options, alone=True)
        self._transcriber = self._scheduler.add(source, options)
        # Its threads would keep it open for good. At exit, another thread may still be reading it.
        weakref.finalize(self, self._transcriber.close).atexit = False
        self._ready: deque[Segment] = deque()
        self._given = False  # any segment

    def __repr__(self) -> str:
        whole = "" if self.duration is None else f" of {self.duration:.1f}"
        return f"<Transcription at {self.position:.1f}{whole} s, language {self.language}>"

    def __enter__(self) -> "Transcription":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def language(self) -> str | None:
        """The code asked for or detected; None until some speech has been found."""
        return self._transcriber.language

    @property
    def duration(self) -> float | None:
        """The second at which the audio ends: the file's own estimate, until that is reached."""
        return self._transcriber.duration

    @property
    def position(self) -> float:
        """The second before which all is done."""
        return self._transcriber.position

    @property
    def timings(self) -> dict[str, float]:
        """Seconds spent: `load_s`, and `transcribe_s`, which includes `encode_s` and `decode_s`."""
        return dict(self._transcriber.timings)

    def __next__(self) -> Segment:
        transcriber = self._transcriber
        try:
            while not self._ready:
                if self._scheduler and transcriber.updates:
                    self._ready += transcriber.updates.popleft().segments
                elif self._scheduler and not transcriber.done:
                    self._scheduler.step()
                else:
                    raise (self._scheduler and transcriber.error) or StopIteration
        except BaseException:
            self.close()
            raise
        self._given = True
        return self._ready.popleft()

    def read(self) -> Transcript:
        """The segments that are still to come, as a transcript that can be saved."""
        segments = list(self)
        if self._given and not segments:
            text = "read() is empty, since every segment was taken before it; call it first"
            warnings.warn(text, RunnerWarning, stacklevel=2)
        return Transcript(segments, self._transcriber.summary())

    def close(self) -> None:
        """Let go of the source before its end."""
        self._transcriber.close()
        self._scheduler = None
        self._ready.clear()
