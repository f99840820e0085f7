"""`runner whisper`."""

from pathlib import Path
from typing import Any

import click

from runner.cli import options, terminal
from runner.errors import UsageError
from runner.speech.options import SpeechOptions
from runner.transcripts import FORMATS, LineLimits

input_options = options.combined(
    click.argument("paths", nargs=-1, type=click.Path(readable=False), metavar="[INPUT]..."),
    click.option(
        "-i",
        "--input",
        "inputs",
        multiple=True,
        type=click.Path(readable=False),
        help="A file, a folder, or - for stdin. Repeatable.",
    ),
)


def take_inputs(values: dict[str, Any]) -> list[str]:
    """Move the paths that `input_options` gathered out of a command's keyword arguments."""
    return [*values.pop("inputs"), *values.pop("paths")]


@click.command("whisper")
@input_options
@options.model("base")
@options.of(SpeechOptions)
@click.option(
    "-f",
    "--format",
    "output_format",
    type=click.Choice(list(FORMATS)),
    help="Default: as --output ends, or text.",
)
@click.option("--max-line-width", type=int, metavar="N", help="Columns in a subtitle line.")
@click.option("--max-line-count", type=int, metavar="N", help="Lines in a subtitle. Default: 2.")
@click.option("-o", "--output", type=click.Path(readable=False), help="Write here, not to stdout.")
@click.option(
    "--output-dir",
    type=options.PATH,
    metavar="DIR",
    help="Write a.wav to DIR/a.txt, and so on.",
)
@click.option("--resume", is_flag=True, help="Skip finished files; go on with a half-done one.")
@click.option("--ray", metavar="ADDRESS", help="Spread the files over Ray: local, auto, HOST:PORT.")
@click.option(
    "--ray-workers", type=click.IntRange(min=1), metavar="N", help="Default: as many as fit."
)
@options.backend
@options.precision
@options.threads
@options.quiet
@click.pass_context
def command(context: click.Context, /, **values: Any) -> None:
    """Transcribe or translate audio and video.

    \b
      runner whisper talk.mp4 --output talk.srt --max-line-width 42
      runner whisper interviews/ --output-dir text/ --resume
      arecord -q -f S16_LE -r 16000 | runner whisper --live
    """
    from runner.cli.whisper_display import Display
    from runner.jobs.batch import Batch, run_here
    from runner.jobs.outputs import Settings
    from runner.jobs.plan import STDIN, find_recordings, is_stream, plan

    inputs = take_inputs(values) or [STDIN] * bool(values["live"])
    if not inputs:
        raise UsageError("give a recording, a folder, or - for standard input")
    if values["output"] == STDIN:
        values["output"] = None
    output_format = values["output_format"] = values["output_format"] or _format_of(
        values["output"]
    )
    limits = _line_limits(values)
    recordings, problems = find_recordings(inputs, raw=values["raw_rate"] is not None)
    several = len(inputs) > 1 or any(source != inputs[0] for source, _ in recordings)
    jobs = plan(recordings, values["output"], values["output_dir"], FORMATS[output_format].suffix)
    paths = (path for job in jobs for path in (job.source, job.output or STDIN))
    _refuse_conflicts(values, several, len(jobs), files_only=not any(map(is_stream, paths)))

    given = options.take_given(values, SpeechOptions)
    if limits is not None:
        given["word_timestamps"] = True  # to time the cuts inside a segment
    decoding = SpeechOptions(**given)  # checked before a model is fetched
    settings = Settings(
        options.take(values, *options.LOADING),
        given,
        output_format,
        limits,
        values["resume"],
        labelled=several and values["output"] is None and values["output_dir"] is None,
    )
    for problem in problems:
        terminal.report(problem)
    try:
        with (
            Display(jobs, values["quiet"], decoding) as display,
            Batch(jobs, settings, display) as batch,
        ):
            if values["ray"] is None:
                run_here(batch)
            else:
                from runner.jobs.cluster import run_on_ray

                run_on_ray(batch, values["ray"], values["ray_workers"])
    except BrokenPipeError:  # --output was a pipe
        raise terminal.ClosedPipe from None
    context.exit(1 if problems or batch.failures else 0)


def _format_of(output: str | None) -> str:
    suffix = Path(output or "").suffix.lower()
    return next((name for name, writer in FORMATS.items() if writer.suffix == suffix), "text")


def _line_limits(values: dict[str, Any]) -> LineLimits | None:
    width, count = values["max_line_width"], values["max_line_count"]
    if width is None and count is None:
        return None
    if values["output_format"] not in ("srt", "vtt"):
        raise UsageError("line limits are for subtitles; add --format srt or --format vtt")
    if width is None:
        raise UsageError("--max-line-count needs --max-line-width, such as 42")
    return LineLimits(width) if count is None else LineLimits(width, count)


def _refuse_conflicts(values: dict[str, Any], several: bool, jobs: int, files_only: bool) -> None:
    output_format, live, ray = values["output_format"], values["live"], values["ray"] is not None
    to_stdout = values["output"] is None and values["output_dir"] is None
    conflicts = {
        "give --output or --output-dir, not both": (
            values["output"] is not None and values["output_dir"] is not None
        ),
        f"several {output_format} transcripts cannot share standard output; add --output-dir": (
            to_stdout and jobs > 1 and output_format in ("srt", "vtt", "tsv")
        ),
        "plain text shows no times; use --word-timestamps with --format json, jsonl, srt or vtt": (
            values["word_timestamps"] and output_format == "text"
        ),
        "--live takes one stream": live and several,
        "--live cannot wait for a whole JSON object; use --format jsonl": (
            live and output_format == "json"
        ),
        "--live goes with neither --resume nor --ray": live and (values["resume"] or ray),
        "--resume needs --output or --output-dir": values["resume"] and to_stdout,
        "--ray needs --output-dir": ray and to_stdout,
        "--resume and --ray work on files, not on pipes or devices": (
            (values["resume"] or ray) and not files_only
        ),
        "--ray-workers needs --ray": values["ray_workers"] and not ray,
    }
    for message, found in conflicts.items():
        if found:
            raise UsageError(message)
