"""The subcommands, and the exit code for each way in which one can end."""

import importlib
import warnings

import click

import runner
from runner.backends import BACKENDS
from runner.cli import terminal

COMMANDS = (
    "whisper",
    "align",
    "format",
    "rwkv",
    "compare",
    "bench",
    "backends",
    "models",
    "convert",
    "serve",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"runner.cli.{cmd_name}").command
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not (args[0].startswith("-") or ctx.resilient_parsing):
            ctx.fail(f"No such command {args[0]!r}. Choose from {', '.join(COMMANDS)}.")
        return super().resolve_command(ctx, args)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--backend",
    type=click.Choice(["auto", *BACKENDS]),
    help="Where to run; may also follow the command's name.",
)
@click.version_option(runner.__version__, prog_name="runner")
@click.pass_context
def group(context: click.Context, backend: str | None) -> None:
    """Run RWKV and Whisper locally, from Hugging Face checkpoints as published."""
    context.meta["runner.backend"] = backend


def run(arguments: list[str]) -> int:
    """Run a command line, and turn every way it can end into an exit code."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", runner.RunnerWarning)
        warnings.showwarning = lambda message, *_, **__: terminal.warn(str(message))
        try:
            return _invoke(arguments)
        except click.ClickException as error:
            error.show()
            return error.exit_code
        except (click.Abort, KeyboardInterrupt):
            return 130
        except terminal.ClosedPipe:
            return 0
        except Exception as error:
            terminal.report(error)
            return 2 if isinstance(error, runner.UsageError) else 1


def _invoke(arguments: list[str]) -> int:
    try:
        return group.main(arguments, "runner", standalone_mode=False) or 0
    except OSError:
        terminal.emit("")  # says so if it was Click, writing help, that could not use stdout
        raise
