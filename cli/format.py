"""`runner format`."""

import sys
from contextlib import closing
from typing import Any

import click

from runner.cli import terminal
from runner.cli.whisper_outputs import output_options, take_wanted
from runner.errors import InputError, RunnerError


@click.command("format")
@click.argument(
    "paths", nargs=-1, required=True, type=click.Path(readable=False), metavar="TRANSCRIPT.json..."
)
@output_options
@click.pass_context
def command(context: click.Context, /, paths: tuple[str, ...], **values: Any) -> None:
    """Write a JSON transcript in other formats, with no model.

    \b
      runner format talk.json --output talk.srt --broadcast
      runner format transcripts/ --output-dir published/ --format vtt,md
    """
    from runner.jobs.outputs import Output, Settings
    from runner.jobs.plan import STDIN, find_transcripts
    from runner.transcripts.segments import Update
    from runner.transcripts.transcript import load_transcript

    wanted = take_wanted(values)
    sources, problems = find_transcripts(paths)
    several = len(paths) > 1 or any(source != paths[0] for source, _ in sources)
    settings = Settings({}, {}, wanted.rules, labelled=several and wanted.to_stdout)
    jobs, failed = wanted.jobs(sources), bool(problems)
    for problem in problems:
        terminal.report(problem)
    for job in jobs:
        try:
            if job.source == STDIN and (sys.stdin is None or sys.stdin.isatty()):
                raise InputError("nothing is piped to standard input")
            transcript = load_transcript(sys.stdin.buffer if job.source == STDIN else job.source)
            with closing(Output(job, settings, terminal.emit, journalled=False)) as output:
                output.add(Update(transcript.segments, {}, 1.0))
                output.finish(transcript.summary)
        except BrokenPipeError:  # --output was a pipe
            raise terminal.ClosedPipe from None
        except RunnerError as error:
            if not several:
                raise
            terminal.report(error, None if job.source in str(error) else job.source)
            failed = True
    context.exit(int(failed))
