"""Results go to stdout as they are made; everything else goes to stderr."""

import json
import os
import re
import sys
import traceback
from typing import TextIO

from runner.cli import memory, signals
from runner.errors import OutputError, RunnerError

_KEYWORD = re.compile(r"`([a-z_]+)='?([\w.-]*)'?`")
_LONG_RUN_S = 10


class ClosedPipe(BaseException):
    """The reader has gone, as `head` does. Not a failure, so `except Exception` lets it by."""


def replace_closed_streams() -> None:
    """After `>&-` or `2>&-`, Python has None for the stream, and the next file takes its number."""
    for name, number, access in (("stdout", 1, os.O_RDONLY), ("stderr", 2, os.O_WRONLY)):
        if getattr(sys, name) is None:  # results then fail to be written, and messages vanish
            if (null := os.open(os.devnull, access)) != number:
                os.dup2(null, number)
                os.close(null)
            setattr(sys, name, os.fdopen(number, "w", errors="backslashreplace"))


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


def suggest_int8(backend: str, precision: str, seconds: float, quiet: bool) -> None:
    if (backend, precision) == ("accelerate", "float32") and seconds > _LONG_RUN_S:
        note("--precision int8 is about twice as fast, and nearly as accurate", quiet)


def as_flags(message: str) -> str:
    """A message of the library, with each keyword that it names spelled as a flag."""

    def flag(keyword: re.Match[str]) -> str:
        name, value = keyword[1].replace("_", "-"), keyword[2]
        spellings = {"": f"--{name}", "True": f"--{name}", "False": f"--no-{name}"}
        return spellings.get(value, f"--{name} {value}")

    return _KEYWORD.sub(flag, message)


def warn(text: str) -> None:
    _tell(f"warning: {as_flags(text)}")


def report(error: Exception, subject: str | None = None) -> None:
    if os.environ.get("RUNNER_DEBUG") == "1":
        _tell("".join(traceback.format_exception(error)).rstrip())
    if signals.is_pending():
        return  # it is the interrupt, which some library took for a failure
    if memory.ran_out(error):
        text = "out of memory; try a smaller model, batch or --precision"
    elif isinstance(error, RunnerError):
        text = as_flags(str(error))
    else:
        text = f"{type(error).__name__}: {error}\nRUNNER_DEBUG=1 shows where."
    _tell(f"error: {subject}: {text}" if subject else f"error: {text}")
