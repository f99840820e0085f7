"""The options that say what to write and where, which `whisper`, `align` and `format` share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from runner.cli import options, terminal
from runner.errors import UsageError
from runner.jobs.plan import STDIN, Job, Target, is_stream, plan
from runner.transcripts import FORMATS, SubtitleRules
from runner.transcripts.formats import format_named, format_of, is_subtitles


class _Formats(click.Choice[str]):
    """One format, or several with commas between."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return [format_named(name.strip()) for name in value.split(",")]
        except UsageError as error:
            self.fail(str(error), param, ctx)


output_options = options.combined(
    click.option(
        "-f",
        "--format",
        "formats",
        type=_Formats(list(FORMATS)),
        multiple=True,
        help="Or several, such as srt,json. Default: as --output ends.",
    ),
    click.option(
        "-o",
        "--output",
        "outputs",
        type=click.Path(readable=False),
        multiple=True,
        help="Write here, not to stdout. Repeatable.",
    ),
    click.option(
        "--output-dir",
        type=options.PATH,
        metavar="DIR",
        help="Write a.wav to DIR/a.txt, and so on.",
    ),
    options.of(SubtitleRules),
)


@dataclass(frozen=True)
class Wanted:
    targets: list[Target]  # with no paths if there is a `folder`
    folder: str | None
    rules: SubtitleRules

    @property
    def formats(self) -> set[str]:
        return {target.format for target in self.targets}

    @property
    def to_stdout(self) -> bool:
        return self.folder is None and any(target.path is None for target in self.targets)

    def jobs(self, sources: list[tuple[str, str]]) -> list[Job]:
        jobs = plan(sources, self.targets, self.folder)
        name = self.targets[0].format
        if self.to_stdout and len(jobs) > 1 and not FORMATS[name].shares_stream:
            raise UsageError(
                f"several {name} transcripts cannot share standard output; add --output-dir"
            )
        return jobs


def take_wanted(values: dict[str, Any], default: str = "text") -> Wanted:
    """Move what `output_options` gathered out of a command's keyword arguments."""
    lists, folder = values.pop("formats"), values.pop("output_dir")
    paths = [None if path == STDIN else path for path in values.pop("outputs")]
    formats = [name for names in lists for name in names]
    if folder is None:
        targets = _paired(lists, paths or [None], default)
    elif any(path is not None for path in paths):
        raise UsageError("give --output or --output-dir, not both")
    else:
        targets = [Target(name, None) for name in formats or [default]]
    rules = SubtitleRules(**options.take_given(values, SubtitleRules))
    wanted = Wanted(list(dict.fromkeys(targets)), folder, rules)
    if rules and not any(map(is_subtitles, wanted.formats)):
        raise UsageError("line limits and timing rules are for subtitles; add --format srt")
    return wanted


def _paired(lists: list[list[str]], paths: list[str | None], default: str) -> list[Target]:
    formats = [name for names in lists for name in names]
    if not formats:
        return [Target(_format_for(path, default), path) for path in paths]
    if len(paths) == 1 and len(lists[-1]) == 1:  # as when a script overrides an alias's format
        if len(set(formats)) > 1:
            terminal.warn(f"writing only {formats[-1]}; for several formats, use --output-dir")
        formats = formats[-1:]
    if len(formats) not in (1, len(paths)):
        raise UsageError("several formats need --output-dir, or an --output for each")
    return list(map(Target, formats * (len(paths) // len(formats)), paths))


def _format_for(path: str | None, default: str) -> str:
    if path is None:
        return default
    if not (found := format_of(path)) and Path(path).suffix and not is_stream(path):
        terminal.warn(
            f"{Path(path).suffix} names no format, so {path} gets {default}; see --format"
        )
    return found or default
