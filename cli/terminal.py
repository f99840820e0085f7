"""Results go to stdout as they are made; everything else goes to stderr."""

import json
import os
import sys
import traceback

from runner.errors import OutputError, RunnerError


class ClosedPipe(BaseException):
    """The reader has gone, as `head` does. Not a failure, so `except Exception` lets it by."""


def emit(text: str) -> None:
    """Write a result as UTF-8, whatever the locale, and flush it."""
    try:
        sys.stdout.buffer.write(text.encode(errors="backslashreplace"))
        sys.stdout.buffer.flush()
    except OSError as error:
        # Python flushes again at exit; give it somewhere to put what is left.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise ClosedPipe from None
        raise OutputError(f"cannot write to standard output: {error.strerror}") from error


def emit_json(value: object) -> None:
    emit(json.dumps(value, ensure_ascii=False, allow_nan=False) + "\n")


def shows_progress(quiet: bool) -> bool:
    return not quiet and sys.stderr.isatty()


def note(text: str, quiet: bool) -> None:
    """Progress or speed, for a person watching."""
    if shows_progress(quiet):
        print(text, file=sys.stderr)


def warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def report(error: Exception) -> None:
    if os.environ.get("RUNNER_DEBUG") == "1":
        traceback.print_exception(error)
    if isinstance(error, RunnerError):
        text = str(error)
    elif isinstance(error, MemoryError):
        text = "out of memory; try a smaller model, batch or --precision"
    else:
        text = f"{type(error).__name__}: {error}\nRUNNER_DEBUG=1 shows where."
    print(f"error: {text}", file=sys.stderr)
