"""A run over many jobs, in which one that fails does not stop the rest."""

import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Protocol

from runner.errors import OutputError, RunnerWarning, UsageError
from runner.jobs.journal import forget, journal_path
from runner.jobs.outputs import Output, Settings
from runner.jobs.plan import Job
from runner.jobs.worker import Report, Worker, steps_so_far
from runner.transcripts.segments import Summary, Update

if TYPE_CHECKING:
    from runner.speech.transcriber import Transcriber

_MOST_OPEN = 64  # jobs in hand, some of which wait for their turn on standard output


class Observer(Protocol):
    """Whoever shows the run."""

    def emit(self, text: str) -> None:
        """Part of a transcript that goes to standard output."""

    def started(self, job: Job, share: float) -> None:
        """`share` of it was done by an earlier run."""

    def loaded(self) -> None:
        """A model is ready, for the first time."""

    def advanced(self, job: Job, share: float | None) -> None: ...

    def finished(self, job: Job, summary: Summary | None) -> None:
        """None if it was done by an earlier run."""

    def failed(self, job: Job, error: Exception) -> None: ...


class Batch:
    """Hands out jobs and records their steps. Leaving it keeps the journals of unfinished work."""

    def __init__(self, jobs: Iterable[Job], settings: Settings, observer: Observer) -> None:
        self.settings = settings
        self.waiting = deque(jobs)
        self.failures = 0
        self._observer = observer
        self._outputs = [path for job in self.waiting for path in job.paths]
        self._open: set[Output] = set()
        self._loaded = False
        unrecorded = [path for path in self._outputs if settings.resume and _unrecorded(path)]
        if unrecorded:
            others = f" and {len(unrecorded) - 1} more" if len(unrecorded) > 1 else ""
            text = f"{unrecorded[0]}{others} will be made again, having no journal to resume from"
            warnings.warn(text, RunnerWarning, stacklevel=1)

    def __enter__(self) -> "Batch":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        for output in self._open:
            output.close()
        if not (error_type or self.failures or self.settings.resume):
            for path in self._outputs:  # nothing is left to resume, and nobody asked to
                forget(path)

    def take(self) -> Output | None:
        """The next job that needs the model."""
        while self.waiting:
            job = self.waiting.popleft()
            try:
                output = Output(job, self.settings, self._observer.emit)
            except Exception as error:
                self._fail(job, error)
                continue
            if not output.done:
                self._open.add(output)
                self._observer.started(job, (output.last.share or 0.0) if output.last else 0.0)
                return output
            output.close()
            self._observer.finished(job, None)
        return None

    def model_is_ready(self) -> None:
        if not self._loaded:
            self._loaded = True
            self._observer.loaded()

    def record(self, output: Output, step: Report) -> None:
        if isinstance(step, Update):
            output.add(step)
            self._observer.advanced(output.job, step.share)
        else:
            output.finish(step)
            self._open.remove(output)
            self._observer.finished(output.job, step)

    def is_open(self, output: Output) -> bool:
        return output in self._open

    @contextmanager
    def guard(self, output: Output) -> Iterator[None]:
        """An error inside ends this job alone."""
        try:
            yield
        except Exception as error:
            output.close()
            self._open.discard(output)
            self._fail(output.job, error)

    def _fail(self, job: Job, error: Exception) -> None:
        lost_stdout = job.to_stdout and isinstance(error, OutputError)
        if lost_stdout or isinstance(error, UsageError | BrokenPipeError):
            raise error  # every other job would meet it too
        self.failures += 1
        self._observer.failed(job, error)


def _unrecorded(output: str) -> bool:
    return os.path.isfile(output) and not os.path.isfile(journal_path(output))  # noqa: PTH113


def run_here(batch: Batch) -> None:
    """Jobs are begun in order, as many at once as fill the engine's batch."""
    settings = batch.settings
    worker = Worker(settings.loading, settings.decoding, recordings=len(batch.waiting))
    running: dict[Output, Transcriber] = {}
    try:
        while batch.waiting or running:
            while not running or (worker.load().has_room and len(running) < _MOST_OPEN):
                if (output := batch.take()) is None:
                    break
                worker.load()  # outside the guard: without a model no job can be done
                batch.model_is_ready()
                with batch.guard(output):
                    resume = output.last.resume if output.last else None
                    running[output] = worker.start(output.job.source, resume)
            if running:
                worker.load().step()
            for output, transcriber in list(running.items()):
                if output.job.to_stdout and output is not next(iter(running)):
                    continue  # standard output takes one transcript after another
                with batch.guard(output):
                    for step in steps_so_far(transcriber):
                        batch.record(output, step)
                if not batch.is_open(output):
                    running.pop(output).close()
    finally:
        for transcriber in running.values():
            transcriber.close()
