"""The half of a job that needs the model, and may run on another machine."""

import sys
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

from runner.errors import InputError
from runner.jobs.plan import STDIN
from runner.speech.options import SpeechOptions
from runner.transcripts.segments import Summary, Update

if TYPE_CHECKING:
    from runner.speech.scheduler import Scheduler
    from runner.speech.transcriber import Transcriber

Report = Update | Summary  # the summary comes last


def load_scheduler(loading: dict[str, Any], options: SpeechOptions, recordings: int) -> "Scheduler":
    from runner.backends import choose_backend
    from runner.speech.model import WhisperModel
    from runner.speech.readers import start_readers
    from runner.speech.scheduler import Scheduler
    from runner.speech.speaker_models import speaker_models

    backend = choose_backend(loading.get("backend", "auto"))
    readers = start_readers(min(backend.reader_processes, recordings), options)
    loading = loading | {"backend": backend.name}
    model = WhisperModel.load(**loading)
    if options.diarize:
        speaker_models(model, options)  # without them no recording can be done
    return Scheduler.suited_to(model, options, recordings == 1, readers)


class Worker:
    """Takes the arguments of `load_whisper` and the options of `transcribe`; loads on first use.

    It is given up to `recordings` at a time.
    """

    def __init__(self, loading: dict[str, Any], decoding: dict[str, Any], recordings: int) -> None:
        self._loading, self._options = loading, SpeechOptions(**decoding)
        self._recordings = recordings
        self._scheduler: Scheduler | None = None

    def load(self) -> "Scheduler":
        if self._scheduler is None:
            self._scheduler = load_scheduler(self._loading, self._options, self._recordings)
        return self._scheduler

    def start(self, source: str, resume: dict[str, Any] | None) -> "Transcriber":
        if source == STDIN and (sys.stdin is None or sys.stdin.isatty()):
            raise InputError("nothing is piped to standard input")
        audio = getattr(sys.stdin.buffer, "raw", sys.stdin.buffer) if source == STDIN else source
        return self.load().add(audio, self._options, resume)

    def steps(self, source: str, resume: dict[str, Any] | None) -> Generator[Report, None, None]:
        """All of one recording's."""
        with closing(self.start(source, resume)) as transcriber:
            while not transcriber.done:
                self.load().step()
                yield from steps_so_far(transcriber)


def steps_so_far(transcriber: "Transcriber") -> Iterator[Report]:
    """Take its updates; then, if it is done, give its summary or raise its error."""
    while transcriber.updates:
        yield transcriber.updates.popleft()
    if transcriber.error:
        raise transcriber.error
    if transcriber.done:
        yield transcriber.summary()
