"""What a person sees of a `runner whisper` run: text, errors, a progress bar and the speed."""

import sys
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from runner.cli import terminal
from runner.cli.whisper_live import signals_end_stdin
from runner.errors import OutputError, RunnerError
from runner.jobs.plan import STDIN, Job
from runner.speech.options import SpeechOptions
from runner.transcripts import Summary
from runner.transcripts.wrapping import one_line

if TYPE_CHECKING:
    from rich.progress import Progress


class Display:
    """The observer of a batch. Progress is counted in bytes, which are known without decoding."""

    def __init__(self, jobs: list[Job], quiet: bool, options: SpeechOptions) -> None:
        self._quiet = quiet
        self._live = options.live
        self._start_s = options.start_s
        self._listening = ExitStack()
        self._wants_bar = terminal.shows_progress(quiet) and not options.live
        self._sizes = {job: _size(job) for job in jobs} if self._wants_bar else {}
        self._jobs = len(jobs)
        self._bar: Progress | None = None
        self._shares: dict[Job, float] = {}  # of the jobs under way
        self._total = sum(self._sizes.values())
        self._done = 0.0  # bytes
        self._earned = 0.0  # those of them that this run worked for
        self._ended = self._skipped = self._failed = 0
        self._audio_s = 0.0
        self._ran_on: list[str] = []  # the model, the backend and the precision
        self._began = time.monotonic()

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._bar:
            self._bar.stop()
        self._listening.close()
        if error_type is not None:
            return
        if self._skipped:
            terminal.note(f"{self._skipped} of {self._jobs} already done", self._quiet)
        if self._ran_on and not self._live:
            spent = time.monotonic() - self._began
            speed = f"{_clock(self._audio_s)} of audio in {spent:.1f} s"
            speed += f", {self._audio_s / spent:.1f}x real time ({', '.join(self._ran_on)})"
            terminal.note(speed, self._quiet)
            terminal.suggest_int8(self._ran_on[1], self._ran_on[2], spent, self._quiet)
        if self._failed and self._jobs > 1:
            terminal.report(RunnerError(f"{self._failed} of {self._jobs} recordings failed"))

    def emit(self, text: str) -> None:
        if self._bar and sys.stdout.isatty():
            self._bar.stop()  # the next update draws it again, below the text
        terminal.emit(text)

    def started(self, job: Job, share: float) -> None:
        self._move(job, share, earned=False)

    def loaded(self) -> None:
        """The bar starts only now, since a download draws its own."""
        if self._live:
            if any(job.source == STDIN for job in self._shares):
                self._listening.enter_context(signals_end_stdin())
            terminal.note("Listening. Ctrl-C ends.", self._quiet)
        elif self._wants_bar:
            self._bar, self._began = _new_bar(), time.monotonic()
            self._draw(next(iter(self._shares)), known=True)

    def advanced(self, job: Job, share: float | None) -> None:
        self._move(job, share or 0.0, earned=True)
        self._draw(job, known=share is not None or self._jobs > 1)

    def finished(self, job: Job, summary: Summary | None) -> None:
        if summary is None:
            self._skipped += 1
        else:
            self._audio_s += summary["duration"] - self._start_s
            self._ran_on = [summary["model"], summary["backend"], summary["precision"]]
        self._end(job, earned=summary is not None)

    def failed(self, job: Job, error: Exception) -> None:
        named = job.source == STDIN or job.source in str(error) or isinstance(error, OutputError)
        terminal.report(error, None if named else job.source)
        self._failed += 1
        self._end(job, earned=False)

    def _move(self, job: Job, share: float, earned: bool) -> None:
        gain = (share - self._shares.get(job, 0.0)) * self._sizes.get(job, 0)
        self._shares[job] = share
        self._done += gain
        self._earned += gain * earned

    def _end(self, job: Job, earned: bool) -> None:
        self._move(job, 1.0, earned)
        del self._shares[job]
        self._ended += 1
        self._draw(job, known=True)

    def _draw(self, job: Job, known: bool) -> None:
        if self._bar is None:
            return
        spent = time.monotonic() - self._began
        left = max(self._total - self._done, 0) * spent / self._earned if self._earned > 0 else None
        count = f"{self._ended}/{self._jobs} " if self._jobs > 1 else ""
        self._bar.tasks[0].total = self._total if known else None  # `update` cannot unset it
        self._bar.update(
            self._bar.task_ids[0],
            description=count + one_line(Path(job.source).name)[:30],
            completed=self._done,
            left="" if left is None else f"{_clock(left)} left",
        )
        self._bar.start()


def _new_bar() -> "Progress":
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[left]}"),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,  # drawing takes time from the model
    )
    bar.add_task("", left="")
    return bar


def _size(job: Job) -> int:
    try:
        return max(Path(job.source).stat().st_size, 1)
    except OSError:
        return 1


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
