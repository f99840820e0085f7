"""The half of a job that writes: the same whether the windows come from here or from Ray."""

import hashlib
import stat
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from runner.errors import InputError, OutputError, RunnerWarning
from runner.files import atomic_write, mode_of
from runner.jobs.journal import Journal, fingerprint, forget
from runner.jobs.plan import Job, Target, is_stream
from runner.speech.options import SpeechOptions
from runner.transcripts import FORMATS, SubtitleRules, Summary, render
from runner.transcripts.formats import is_subtitles
from runner.transcripts.segments import Segment, Update
from runner.transcripts.transcript import Transcript


@dataclass(frozen=True)
class Settings:
    loading: dict[str, Any]  # for load_whisper
    decoding: dict[str, Any]  # the fields of SpeechOptions
    rules: SubtitleRules = field(default_factory=SubtitleRules)
    resume: bool = False
    labelled: bool = False  # several transcripts share standard output
    script: str | None = None  # whose words take the place of the model's

    def basis(self, format: str) -> dict[str, Any]:
        """All that a transcript depends on, but its input and runner's version."""
        chosen = self.loading | self.decoding | {"format": format, "limits": None}
        for harmless in ("offline", "threads", "batch_size"):
            chosen.pop(harmless, None)
        if self.script is not None:
            chosen["script"] = hashlib.sha256(self.script.encode(errors="replace")).hexdigest()
        if self.rules and is_subtitles(format):
            rules = asdict(self.rules) | {"max_line_count": self.rules.line_count}
            del rules["broadcast"]
            chosen["limits"] = {name.removeprefix("max_line_"): rules[name] for name in rules}
        for name in filter(chosen.get, ("model", "speaker_model")):
            with suppress(OSError):  # a local model may be trained further under the same name
                model = Path(str(chosen[name]))
                files = sorted(model.iterdir()) if model.is_dir() else [model]
                chosen[f"{name}_files"] = [
                    (path.stat().st_size, path.stat().st_mtime_ns) for path in files
                ]
        return dict(sorted(chosen.items()))


class Output:
    """One job's transcript, open until `close`. If `finish` is not reached, no file is replaced.

    From a file to files, windows go to a journal and the transcripts are made from that at the
    end. Otherwise each window's text is written at once. Every file has a journal of its own, to
    lock it and to mark it as finished, but only one of them holds the windows.
    """

    def __init__(
        self, job: Job, settings: Settings, emit: Callable[[str], None], journalled: bool = True
    ) -> None:
        self.job = job
        self._settings = settings
        self._sinks: list[_Sink] = []
        self._heard: list[Segment] = []  # for a script, if there is no journal to hold them
        stamp = _stamp(job.source) if journalled else None
        with ExitStack() as stack:
            for target in job.targets:
                sink = _Sink(target, settings, job.source, emit)
                stack.callback(sink.close)
                sink.open(stamp)
                if not (sink.journal and sink.journal.done):
                    self._sinks.append(sink)
            self._stack = stack.pop_all()
        # The journal that has got furthest is the one to go on with, and the last to be finished.
        self._sinks.sort(key=lambda sink: sink.journal.windows if sink.journal else -1)
        self._journal = self._sinks[-1].journal if self._sinks else None

    @property
    def done(self) -> bool:
        """Whether every transcript is already in place."""
        return not self._sinks

    @property
    def last(self) -> Update | None:
        """The latest update in the journal."""
        return self._journal.last if self._journal else None

    def add(self, update: Update) -> None:
        if self._journal:
            with _explained(self._sinks[-1].target):
                self._journal.add(update)
        elif self._settings.script is not None:
            self._heard += update.segments
        for sink in self._sinks:
            if not sink.journal and self._settings.script is None:
                sink.add(update.segments)

    def finish(self, summary: Summary) -> None:
        shortfalls: dict[str, list[str]] = {}
        with self._stack:
            aligned = self._aligned(summary)
            for sink in self._sinks:
                if aligned:
                    sink.finish(aligned.segments, aligned.summary)
                else:
                    sink.finish(self._recorded() if sink.journal else (), summary)
                for text in sink.writer.shortfalls():
                    shortfalls.setdefault(text, []).append(sink.target.path or "the subtitles")
        if shortfalls:
            texts = (f"{' and '.join(paths)}: {text}" for text, paths in shortfalls.items())
            warnings.warn("; ".join(texts), RunnerWarning, stacklevel=1)

    def close(self) -> None:
        """Give up what is unfinished, keeping its journal."""
        self._stack.close()

    def _recorded(self) -> Iterable[Segment]:
        return self._journal.segments() if self._journal else self._heard

    def _aligned(self, summary: Summary) -> Transcript | None:
        if self._settings.script is None:
            return None
        from runner.speech.script import align_script, read_script

        script, options = (
            read_script(self._settings.script),
            SpeechOptions(**self._settings.decoding),
        )
        return align_script(
            script, Transcript(list(self._recorded()), summary), self.job.source, options
        )


class _Sink:
    """One format, on its way to one file or to standard output."""

    def __init__(
        self, target: Target, settings: Settings, source: str, emit: Callable[[str], None]
    ) -> None:
        self.target = target
        self.writer = FORMATS[target.format](settings.rules, source if settings.labelled else None)
        self.journal: Journal | None = None
        self._settings, self._emit = settings, emit
        self._stack = ExitStack()
        self._file: BinaryIO | None = None
        self._holds_old_text = False  # which stays until there is new

    def open(self, stamp: dict[str, Any] | None) -> None:
        path, settings, enter = self.target.path, self._settings, self._stack.enter_context
        if path is None:
            return
        with _explained(self.target):
            if stat.S_ISDIR(mode_of(path)):
                raise OutputError(f"cannot write {path}: it is a folder")
            if is_stream(path):
                self._file = enter(Path(path).open("ab"))  # noqa: SIM115
            elif (live := settings.decoding.get("live")) or stamp is None:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                forget(path)
                # Ctrl-C is how a live transcript ends, so it cannot wait to be whole.
                self._file = enter(Path(path).open("ab") if live else atomic_write(path))  # noqa: SIM115
                self._holds_old_text = bool(live)
            else:
                journal = Journal(path, settings.basis(self.target.format), stamp)
                self.journal = enter(closing(journal))
                if settings.resume:
                    journal.recover()

    def add(self, segments: list[Segment]) -> None:
        if segments:
            with _explained(self.target):
                self._write("".join(map(self.writer.add, segments)))

    def finish(self, rest: Iterable[Segment], summary: Summary) -> None:
        with _explained(self.target), self._stack:
            with ExitStack() as stack:
                if self.journal and self.target.path:
                    self._file = stack.enter_context(atomic_write(self.target.path))
                for text in render(self.writer, rest, summary):
                    self._write(text)
            if self.journal:
                self.journal.finish()

    def close(self) -> None:
        with suppress(OSError, OutputError):
            self._stack.__exit__(GeneratorExit, GeneratorExit(), None)

    def _write(self, text: str) -> None:
        if self._file:
            if self._holds_old_text:
                self._file.truncate(0)
                self._holds_old_text = False
            self._file.write(text.encode(errors="backslashreplace"))
            self._file.flush()
        elif text:
            self._emit(text)


@contextmanager
def _explained(target: Target) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OutputError(f"cannot write {target.path}: {error.strerror}") from error


def _stamp(source: str) -> dict[str, Any] | None:
    """A file's fingerprint, or None for a pipe. Finds a missing input before any model loads."""
    if is_stream(source):
        return None
    try:
        return fingerprint(source)
    except OSError as error:
        hint = "; URLs are not fetched, so pipe it in" if "://" in source else ""
        raise InputError(f"cannot read {source}: {error.strerror}{hint}") from error
