"""The options that every model command takes."""

import os
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import click

from runner.backends import BACKENDS, PRECISIONS, host
from runner.cli import terminal
from runner.errors import OutputError, UsageError
from runner.files import mode_of
from runner.options import Declared, declared
from runner.weights.names import SHORT_NAMES

Command = TypeVar("Command", bound=Callable[..., Any])

# What `load_rwkv` and `load_whisper` take.
LOADING = ("model", "revision", "offline", "backend", "precision", "threads")


def combined(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Several options as one decorator, listed in this order."""

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def of(
    declaring: Any, *names: str, without: Sequence[str] = (), defaults: dict[str, Any] | None = None
) -> Callable[[Command], Command]:
    """The flags of a dataclass's options: those named, or else all but some.

    `defaults` are those that the command puts in place of the class's.
    """
    chosen = [each for each in declared(declaring) if each.name in (names or [each.name])]
    for index, each in enumerate(chosen):
        if defaults and each.name in defaults:
            text = re.sub(r"Default: .*", f"Default: {defaults[each.name]:g}.", each.help)
            chosen[index] = each._replace(help=text)
    return combined(*(_flag(each) for each in chosen if each.name not in without))


def _flag(option: Declared) -> Callable[[Any], Any]:
    """It passes None unless it is given, which leaves the default to the class."""
    word = option.name.replace("_", "-")
    short = [flag for flag in option.flags if not flag.startswith("--")]
    flags = [*short, f"--{word}", *(flag for flag in option.flags if flag not in short)]
    if option.kind is bool:
        flags = [f"--{word}/--no-{word}"] if option.default else flags
        return click.option(*flags, option.name, is_flag=True, default=None, help=option.help)
    return click.option(
        *flags,
        option.name,
        type=click.Choice(option.choices) if option.choices else option.kind,
        metavar=option.metavar or ("N" if option.kind is int else None),
        multiple=option.repeatable,
        help=option.help,
    )


def take_given(values: dict[str, Any], declaring: Any) -> dict[str, Any]:
    """Move a dataclass's options out of a command's keyword arguments, and keep those given."""
    taken = take(values, *(each.name for each in declared(declaring)))
    return {name: value for name, value in taken.items() if value is not None}


def take(values: dict[str, Any], *names: str) -> dict[str, Any]:
    """Move the named values out of a command's keyword arguments."""
    return {name: values.pop(name) for name in names if name in values}


def left_out(context: click.Context) -> dict[str, click.Parameter]:
    """By name, the command's parameters that are not on the command line."""
    return {
        name: each
        for each in context.command.params
        if (name := each.name)
        and context.get_parameter_source(name) is not click.core.ParameterSource.COMMANDLINE
    }


class _Path(click.Path):
    """Left for the command to open. An empty one is more likely an unset variable than a wish."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value or self.fail("it is empty", param, ctx)


PATH = _Path()


def _seed(value: Any) -> Any:
    return value if value == "random" else click.IntRange(min=0).convert(value, None, None)


def random_seed(text: str, default: int | None = None) -> Callable[[Command], Command]:
    """--seed, which may also be "random"."""
    return click.option("--seed", type=_seed, default=default, metavar="N|random", help=text)


def check_target(target: str | None, *sources: str | None) -> None:
    """Refuse, before any work, a file to save that cannot be written or that the command reads."""
    if target is None:
        return
    path = Path(target)
    if target == "-" or path.is_dir() or not path.parent.is_dir():
        raise OutputError(f"cannot write {target}: name a file in a folder that exists")
    try:
        if not mode_of(path) or path.is_file():  # a device or a pipe is written in place
            tempfile.TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()
    except OSError as error:
        raise OutputError(f"cannot write {target}: {error.strerror}") from error
    for source in filter(None, sources):
        with suppress(OSError):  # one of them is not there
            is_weights = path.suffix in (".safetensors", ".pth", ".bin") and path.is_file()
            if path.samefile(source) or (is_weights and path.parent.samefile(source)):
                raise UsageError(f"saving to {target} would overwrite the input {source}")


def grouped(*titles: tuple[str, str]) -> type[click.Command]:
    """A command whose help starts a titled section at each of these (option's name, title)."""

    class Grouped(click.Command):
        def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
            sections: dict[str, list[tuple[str, str]]] = {}
            title = "Options"
            for parameter in self.get_params(ctx):
                title = dict(titles).get(parameter.name or "", title)
                if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                    sections.setdefault(title, []).append(row)
            for title, rows in sections.items():
                with formatter.section(title):
                    formatter.write_dl(rows)

    return Grouped


def _chosen_backend(context: click.Context, _: click.Parameter, after: str | None) -> str:
    before = context.meta.get("runner.backend")
    return after or before or os.environ.get("RUNNER_BACKEND") or "auto"


def _limit_threads(
    _context: click.Context, _option: click.Parameter, count: int | None
) -> int | None:
    host.limit_apple_blas(count)
    return count


def _hush_downloads(_: click.Context, __: click.Parameter, quiet: bool) -> bool:
    if not terminal.shows_progress(quiet):
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    return quiet


backend = click.option(
    "--backend",
    type=click.Choice(["auto", *BACKENDS]),
    callback=_chosen_backend,
    help="Default: $RUNNER_BACKEND, or the fastest one present.",
)
precision = click.option("--precision", type=click.Choice(PRECISIONS), default="auto")
threads = click.option(
    "--threads", type=int, metavar="N", callback=_limit_threads, help="Default: every usable core."
)
offline = click.option("--offline", is_flag=True, help="Use only what is already downloaded.")
seed = click.option(
    "--seed", type=click.IntRange(min=0), default=0, metavar="N", help="Default: 0."
)
quiet = click.option(
    "-q",
    "--quiet",
    is_flag=True,
    callback=_hush_downloads,
    help="Only warnings and errors on stderr.",
)


def model(default: str | None, *aliases: str) -> Callable[[Command], Command]:
    """--model, --revision and --offline. A variable may replace a family's default."""
    family = "WHISPER" if default in SHORT_NAMES["whisper"] else "RWKV"
    return combined(
        click.option(
            "-m",
            "--model",
            *aliases,
            "model",
            type=PATH,
            metavar="MODEL",
            envvar=default and f"RUNNER_{family}_MODEL",
            show_envvar=True,
            show_default=True,
            help="A short name, Hub repo id, REPO:FILE, or local file or folder.",
            **({"required": True} if default is None else {"default": default}),
        ),
        click.option("--revision", help="A branch, tag or commit of the Hub repo."),
        offline,
    )


def output_format(*formats: str) -> Callable[[Command], Command]:
    """--format, passed as `output_format`; the first is the default."""
    choice = click.Choice(formats)
    return click.option("-f", "--format", "output_format", type=choice, default=formats[0])
