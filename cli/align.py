"""`runner align`."""

from pathlib import Path
from typing import Any

import click

from runner.cli import options
from runner.cli.whisper import Sectioned, resume_option, transcribe
from runner.cli.whisper_outputs import output_options, take_wanted
from runner.errors import UsageError
from runner.files import rereadable
from runner.speech.options import SpeechOptions


@click.command("align", cls=Sectioned)
@click.argument("recording", type=options.PATH)
@click.argument("script_path", type=options.PATH, metavar="SCRIPT")
@options.model("base")
@options.of(SpeechOptions, without=["live", "task", "word_timestamps"])
@output_options
@resume_option
@options.backend
@options.precision
@options.threads
@options.quiet
@click.pass_context
def command(context: click.Context, /, recording: str, script_path: str, **values: Any) -> None:
    """Align your own script with a recording, as subtitles by default.

    \b
      runner align talk.mp4 talk.txt --output talk.srt --broadcast
      runner align chapter.mp3 chapter.txt --format json
    """
    from runner.cli.prompts import read_text
    from runner.jobs.plan import STDIN, is_stream
    from runner.speech.script import read_script

    wanted = take_wanted(values, default="srt")
    if recording == script_path == STDIN:
        raise UsageError("standard input can be read only once")
    if Path(recording).is_dir():
        raise UsageError(f"a script goes with one recording, and {recording} is a folder")
    if values["resume"] and is_stream(recording):
        raise UsageError("--resume works on files, not on pipes or devices")
    name = "stdin" if recording == STDIN else Path(recording).name
    for path in wanted.jobs([(recording, name)])[0].paths:
        if Path(path).is_file():
            options.check_target(path, script_path)
    read_script(script := read_text(script_path))  # checked before a model is fetched
    if is_stream(recording):
        pipe = context.with_resource(click.open_file(recording, "rb"))
        recording = context.with_resource(rereadable(pipe, name))
    values |= {"word_timestamps": True, "live": None, "ray": None, "ray_workers": None}
    context.exit(transcribe([recording], wanted, values, script))
