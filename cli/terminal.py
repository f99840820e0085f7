"""Results go to stdout as they are made; everything else goes to stderr."""

import json
import os
import sys
import traceback
from typing import TextIO

from runner.errors import OutputError, RunnerError


class ClosedPipe(BaseException):
    """The reader has gone, as `head` does. Not a failure, so `except Exception` lets it by."""


def emit(text: str) -> None:
    """Write a result as UTF-8, whatever the locale, and flush it."""
    try:
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
        sys.stdout.buffer.flush()
    except OSError as error:
        _discard(sys.stdout)
        if isinstance(error, BrokenPipeError):
            raise ClosedPipe from None
        raise OutputError(f"cannot write to standard output: {error.strerror}") from error


def _discard(stream: TextIO) -> None:
    """Python flushes again at exit; give it somewhere to put what is left."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _tell(text: str) -> None:
    """The work goes on even if nobody can be told."""
    try:
        print(text, file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


def emit_json(value: object) -> None:
    emit(json.dumps(value, ensure_ascii=False, allow_nan=False) + "\n")


def shows_progress(quiet: bool) -> bool:
    return not quiet and sys.stderr.isatty()


def note(text: str, quiet: bool) -> None:
    """Progress or speed, for a person watching."""
    if shows_progress(quiet):
        _tell(text)


def warn(text: str) -> None:
    _tell(f"warning: {text}")


def report(error: Exception, subject: str | None = None) -> None:
    if os.environ.get("RUNNER_DEBUG") == "1":
        _tell("".join(traceback.format_exception(error)).rstrip())
    if isinstance(error, RunnerError):
        text = str(error)
    elif isinstance(error, MemoryError):
        text = "out of memory; try a smaller model, batch or --precision"
    else:
        text = f"{type(error).__name__}: {error}\nRUNNER_DEBUG=1 shows where."
    _tell(f"error: {subject}: {text}" if subject else f"error: {text}")
