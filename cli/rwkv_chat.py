"""A conversation on a terminal."""

import os
import re
import select
import sys
import termios
from contextlib import redirect_stdout, suppress
from typing import TYPE_CHECKING, Any

from runner.cli import signals, terminal
from runner.cli.rwkv_output import Printer, is_shaped, warn_if_cut
from runner.errors import InputError, UsageError

if TYPE_CHECKING:
    from runner import Rwkv

_HELP = """\
Ctrl-C stops a reply. End a line with \\ to go on; pasted lines are one message.
/reset starts again, /help shows this, and /exit or Ctrl-D leaves."""
_PASTE_S = 0.05  # lines that come this soon after one another were pasted


def converse(model: "Rwkv", output: Printer, settings: dict[str, Any], save: str | None) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and history)

    terminal.note(_HELP, output.quiet)
    turn = settings
    while (message := _ask()) not in (None, "/exit", "/quit"):
        if message == "/reset":
            turn = settings
        elif message and re.fullmatch(r"/[a-z?]+", message):
            print(_HELP, file=sys.stderr)
        elif message:
            try:
                reply = model.chat(message, **turn)
            except InputError as error:
                terminal.report(error)
                continue
            try:
                output.stream(reply)
            except KeyboardInterrupt:
                signals.dismiss_ctrl_c()
            if is_shaped(turn):
                warn_if_cut(reply)
            with suppress(UsageError):  # stopped while reading the message, which is forgotten
                turn = turn | {"state": reply.state, "system": None}
            if save is not None and turn["state"] is not None and turn["state"].position:
                turn["state"].save(save)


def _ask() -> str | None:
    """The next message: empty after Ctrl-C, None after Ctrl-D."""
    lines: list[str] = []
    try:
        # `input` prompts on stdout, where only replies belong unless it is the terminal.
        with redirect_stdout(sys.stdout if sys.stdout.isatty() else sys.stderr):
            while (line := _pasted_with(input("... " if lines else "> "))).endswith("\\"):
                lines.append(line[:-1])
    except (EOFError, KeyboardInterrupt) as key:
        signals.dismiss_ctrl_c()
        print(file=sys.stderr)
        return None if isinstance(key, EOFError) else ""
    return "\n".join([*lines, line]).strip()


def _pasted_with(line: str) -> str:
    """The line, and all that came with it. A paste's last line may have no line end."""
    descriptor, rest = sys.stdin.fileno(), b""
    settings = termios.tcgetattr(descriptor)
    by_character = [*settings[:3], settings[3] & ~termios.ICANON, *settings[4:6], list(settings[6])]
    by_character[6][termios.VMIN], by_character[6][termios.VTIME] = 1, 0
    termios.tcsetattr(descriptor, termios.TCSANOW, by_character)
    try:
        while select.select([descriptor], [], [], _PASTE_S)[0] and (
            more := os.read(descriptor, 4096)
        ):
            rest += more
    finally:
        termios.tcsetattr(descriptor, termios.TCSANOW, settings)
    pasted = re.sub(r"\r\n?", "\n", rest.decode(errors="replace").replace("\0", ""))
    return f"{line}\n{pasted}".removesuffix("\n").replace("\\\n", "\n") if pasted else line
