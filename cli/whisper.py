"""`runner whisper`."""

from typing import Any

import click

from runner.cli import options, terminal
from runner.cli.whisper_outputs import Wanted, output_options, take_wanted
from runner.errors import UsageError
from runner.jobs.plan import STDIN, find_recordings, is_stream
from runner.speech.options import SpeechOptions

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
resume_option = click.option(
    "--resume", is_flag=True, help="Skip finished files; go on with a half-done one."
)
Sectioned = options.grouped(
    ("model", "Model"),
    ("raw_rate", "Input"),
    ("language", "Decoding"),
    ("diarize", "Speakers"),
    ("formats", "Output"),
    ("max_line_width", "Subtitles"),
    ("resume", "Running"),
)


def take_inputs(values: dict[str, Any]) -> list[str]:
    """Move the paths that `input_options` gathered out of a command's keyword arguments."""
    return [*values.pop("inputs"), *values.pop("paths")]


@click.command("whisper", cls=Sectioned)
@input_options
@options.model("base")
@options.of(SpeechOptions)
@output_options
@resume_option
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
      runner whisper talk.mp4 --output talk.srt --output talk.json --broadcast
      runner whisper interviews/ --output-dir text/ --format md --diarize --resume
      arecord -q -f S16_LE -r 16000 | runner whisper --live
    """
    inputs = take_inputs(values) or [STDIN] * bool(values["live"])
    if not inputs:
        raise UsageError("give a recording, a folder, or - for standard input")
    wanted = take_wanted(values)
    if values["word_timestamps"] and wanted.formats == {"text"}:
        raise UsageError(
            "plain text shows no times; use --word-timestamps with --format json, jsonl, srt or vtt"
        )
    context.exit(transcribe(inputs, wanted, values))


def transcribe(
    inputs: list[str], wanted: Wanted, values: dict[str, Any], script: str | None = None
) -> int:
    """The run that `values`, the command's options, ask for. Returns its exit code."""
    from runner.cli.whisper_display import Display
    from runner.jobs.batch import Batch, run_here
    from runner.jobs.outputs import Settings

    recordings, problems = find_recordings(inputs, raw=values["raw_rate"] is not None)
    several = len(inputs) > 1 or any(source != inputs[0] for source, _ in recordings)
    jobs = wanted.jobs(recordings)
    paths = (path for job in jobs for path in (job.source, *job.paths))
    _refuse_conflicts(values, wanted, several, files_only=not any(map(is_stream, paths)))

    given = options.take_given(values, SpeechOptions)
    if wanted.rules:
        given["word_timestamps"] = True  # to time the cuts inside a segment
    decoding = SpeechOptions(**given)  # checked before a model is fetched
    loading = options.take(values, *options.LOADING)
    labelled = several and wanted.to_stdout
    settings = Settings(loading, given, wanted.rules, values["resume"], labelled, script)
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
    return 1 if problems or batch.failures else 0


def _refuse_conflicts(
    values: dict[str, Any], wanted: Wanted, several: bool, files_only: bool
) -> None:
    live, ray, to_stdout = values["live"], values["ray"] is not None, wanted.to_stdout
    diarized = any(values[name] for name in ("diarize", "speakers", "speaker_model"))
    conflicts = {
        "rttm lists speakers; add --diarize, or --channel each": (
            "rttm" in wanted.formats and values["channel"] != "each" and not diarized
        ),
        "--live takes one stream": live and several,
        "--live cannot wait for the whole of json or rttm; use --format jsonl": (
            live and wanted.formats & {"json", "rttm"}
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
