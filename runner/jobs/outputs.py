"""The half of a job that writes: the same whether the windows come from here or from Ray."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

from runner.errors import InputError, OutputError
from runner.files import atomic_write
from runner.jobs.journal import Journal, fingerprint, forget
from runner.jobs.plan import Job, is_stream
from runner.transcripts import FORMATS, LineLimits, Summary, render
from runner.transcripts.segments import Update


@dataclass(frozen=True)
class Settings:
    loading: dict[str, Any]  # for load_whisper
    decoding: dict[str, Any]  # the fields of SpeechOptions
    format: str = "text"
    limits: LineLimits | None = None
    resume: bool = False
    labelled: bool = False  # several transcripts share standard output

    def basis(self) -> dict[str, Any]:
        """All that a transcript depends on, but its input and runner's version."""
        chosen = self.loading | self.decoding | {"format": self.format}
        for harmless in ("offline", "threads", "batch_size"):
            chosen.pop(harmless, None)
        chosen["limits"] = asdict(self.limits) if self.limits else None
        with suppress(OSError):  # a local model may be trained further under the same name
            model = Path(chosen["model"])
            files = sorted(model.iterdir()) if model.is_dir() else [model]
            chosen["model_files"] = [
                (path.stat().st_size, path.stat().st_mtime_ns) for path in files
            ]
        return dict(sorted(chosen.items()))


class Output:
    """One job's transcript, open until `close`. If `finish` is not reached, no file is replaced.

    From a file to a file, windows go to a journal and the transcript is made from that at the end.
    Otherwise each window's text is written at once.
    """

    def __init__(self, job: Job, settings: Settings, emit: Callable[[str], None]) -> None:
        self.job = job
        self._emit = emit
        label = job.source if settings.labelled else None
        self._writer = FORMATS[settings.format](settings.limits, label)
        self._journal: Journal | None = None
        self._file: BinaryIO | None = None
        self._holds_old_text = False  # which stays until there is new
        stamp = _stamp(job.source)
        with self._explained(), ExitStack() as stack:
            if job.output is None:
                pass
            elif os.path.isdir(job.output):  # noqa: PTH112 - Path would raise
                raise OutputError(f"cannot write {job.output}: it is a folder")
            elif is_stream(job.output):
                self._file = stack.enter_context(Path(job.output).open("ab"))
            elif (live := settings.decoding.get("live")) or stamp is None:
                target = Path(job.output)
                target.parent.mkdir(parents=True, exist_ok=True)
                forget(job.output)
                # Ctrl-C is how a live transcript ends, so it cannot wait to be whole.
                self._file = stack.enter_context(
                    target.open("ab") if live else atomic_write(target)
                )
                self._holds_old_text = bool(live)
            else:
                journal = Journal(job.output, settings.basis(), stamp)
                self._journal = stack.enter_context(closing(journal))
                if settings.resume:
                    journal.recover()
            self._stack = stack.pop_all()

    @property
    def done(self) -> bool:
        """Whether the transcript is already in place."""
        return self._journal is not None and self._journal.done

    @property
    def last(self) -> Update | None:
        """The latest update in the journal."""
        return self._journal.last if self._journal else None

    def add(self, update: Update) -> None:
        with self._explained():
            if self._journal:
                self._journal.add(update)
            elif update.segments:
                self._write("".join(map(self._writer.add, update.segments)))

    def finish(self, summary: Summary) -> None:
        with self._explained(), self._stack:
            if self._journal and self.job.output:
                with atomic_write(self.job.output) as self._file:
                    for text in render(self._writer, self._journal.segments(), summary):
                        self._write(text)
                self._journal.finish()
            else:
                self._write(self._writer.end(summary))

    def close(self) -> None:
        """Give up an unfinished transcript, keeping its journal."""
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
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise OutputError(f"cannot write {self.job.output}: {error.strerror}") from error


def _stamp(source: str) -> dict[str, Any] | None:
    """A file's fingerprint, or None for a pipe. Finds a missing input before any model loads."""
    if is_stream(source):
        return None
    try:
        return fingerprint(source)
    except OSError as error:
        hint = "; URLs are not fetched, so pipe it in" if "://" in source else ""
        raise InputError(f"cannot read {source}: {error.strerror}{hint}") from error
