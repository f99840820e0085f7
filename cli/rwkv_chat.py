"""A conversation on a terminal."""

import sys
from contextlib import redirect_stdout, suppress
from typing import TYPE_CHECKING, Any

from runner.cli import terminal
from runner.cli.rwkv_output import Output
from runner.errors import InputError, UsageError

if TYPE_CHECKING:
    from runner import Rwkv

_HELP = "Ctrl-C stops a reply, /reset starts again, Ctrl-D leaves. End a line with \\ to go on."


def converse(model: "Rwkv", output: Output, settings: dict[str, Any], save: str | None) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)

    terminal.note(_HELP, output.quiet)
    turn = settings
    while (message := _ask()) not in (None, "/exit", "/quit"):
        if message == "/reset":
            turn = settings
        elif message:
            try:
                reply = model.chat(message, **turn)
            except InputError as error:
                terminal.report(error)
                continue
            with suppress(KeyboardInterrupt):
                output.stream(reply)
            with suppress(UsageError):  # stopped while reading the message, which is forgotten
                turn = turn | {"state": reply.state, "system": None}
            if save is not None and turn["state"] is not None:
                turn["state"].save(save)


def _ask() -> str | None:
    """The next message: empty after Ctrl-C, None after Ctrl-D."""
    lines: list[str] = []
    try:
        # `input` prompts on stdout, where only replies belong unless it is the terminal.
        with redirect_stdout(sys.stdout if sys.stdout.isatty() else sys.stderr):
            while (line := input("... " if lines else "> ")).endswith("\\"):
                lines.append(line[:-1])
    except (EOFError, KeyboardInterrupt) as key:
        print(file=sys.stderr)
        return None if isinstance(key, EOFError) else ""
    return "\n".join([*lines, line]).strip()
