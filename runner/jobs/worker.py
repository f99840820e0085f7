"""The half of a job that needs the model, and may run on another machine."""

import sys
from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import runner
from runner.errors import InputError
from runner.jobs.plan import STDIN
from runner.models.whisper.segments import Segment
from runner.transcripts import Summary, summarise

if TYPE_CHECKING:
    from runner.whisper import Whisper


@dataclass(frozen=True)
class Window:
    """A step of a transcription, after which it can be taken up again."""

    segments: list[Segment]
    resume: dict[str, Any]
    share: float | None  # of the recording that is now done, if its length is known


Step = Window | Summary  # the summary comes last


class Worker:
    """Takes the arguments of `load_whisper` and of `Whisper.transcribe`; loads on first use."""

    def __init__(self, loading: dict[str, Any], decoding: dict[str, Any]) -> None:
        self._loading = loading
        self._decoding = decoding
        self._whisper: Whisper | None = None

    def load(self) -> "Whisper":
        if self._whisper is None:
            self._whisper = runner.load_whisper(**self._loading)
        return self._whisper

    def steps(self, source: str, resume: dict[str, Any] | None) -> Generator[Step, None, None]:
        if source == STDIN and (sys.stdin is None or sys.stdin.isatty()):
            raise InputError("nothing is piped to standard input")
        audio = sys.stdin.buffer if source == STDIN else source
        whisper = self.load()
        transcription = whisper.transcribe(audio, **self._decoding)
        for segments, state in transcription._windows(resume):
            duration = transcription.duration
            share = min(transcription.position / duration, 1.0) if duration else None
            yield Window(segments, state, share)
        yield summarise(whisper, transcription)
