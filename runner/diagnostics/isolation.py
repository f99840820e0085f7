"""Calling a function in a fresh process, whose crash or memory is nobody else's."""

import os
import pickle
import signal
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import TypeVar, cast

from runner.errors import BackendError, RunnerError, RunnerWarning

Result = TypeVar("Result")

# Not `multiprocessing`: a fork is unsafe on a GPU, and a spawn runs the caller's script again.
_START = (
    "import sys; sys.path[:] = sys.argv[1:];"
    "import signal; signal.signal(signal.SIGINT, signal.SIG_DFL);"
    f"from {__name__} import _serve; _serve()"
)


def isolated(function: Callable[[], Result]) -> Result:
    """Its result, warnings and RunnerErrors are passed on. Any other end is a BackendError."""
    child = subprocess.run(
        [sys.executable, "-c", _START, *sys.path],
        input=pickle.dumps(function),
        stdout=subprocess.PIPE,
        check=False,
    )
    if child.returncode < 0:
        number = -child.returncode
        hint = ", perhaps for want of memory" if number == signal.SIGKILL else ""
        raise BackendError(
            f"its process died of signal {number} ({signal.strsignal(number)}){hint}"
        )
    if child.returncode or not child.stdout:
        raise BackendError(f"its process ended early, with exit code {child.returncode}")
    result, messages = pickle.loads(child.stdout)
    for message in messages:
        warnings.warn(message, RunnerWarning, stacklevel=2)
    if isinstance(result, RunnerError):
        raise result
    return cast(Result, result)


def describe(error: Exception) -> str:
    """One line about an error that is being survived."""
    if os.environ.get("RUNNER_DEBUG") == "1":
        traceback.print_exception(error)
    line = str(error).partition("\n")[0]
    return line if isinstance(error, RunnerError) else f"{type(error).__name__}: {line}"


def _serve() -> None:
    with os.fdopen(os.dup(1), "wb") as answer, warnings.catch_warnings(record=True) as caught:
        os.dup2(2, 1)  # what a driver prints must not land in the answer
        warnings.simplefilter("always", RunnerWarning)
        try:
            result = pickle.load(sys.stdin.buffer)()
        except RunnerError as error:
            result = error
        except Exception as error:
            result = BackendError(describe(error))
        pickle.dump((result, list(dict.fromkeys(str(each.message) for each in caught))), answer)
