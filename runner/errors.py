"""What runner raises. A message is a line or two that names the cause and the way out.

It names an option as a keyword in backquotes: `track=N`, `channel='each'` or `offline=True`.
The command shows that as its flag.
"""


class RunnerError(Exception):
    """The base of every error that runner raises on purpose."""


class UsageError(RunnerError, ValueError):
    """An option is out of range, or cannot be honoured together with the others."""


class InputError(RunnerError):
    """A recording, prompt or stored file cannot be read."""


class OutputError(RunnerError):
    """A result cannot be written."""


class ModelError(RunnerError):
    """A model cannot be found, fetched or understood."""


class BackendError(RunnerError):
    """A backend is missing, out of memory, or gave numbers that are not finite."""


class RunnerWarning(UserWarning):
    """The work went on, but not quite as asked."""
