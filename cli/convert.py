"""`runner convert`."""

from pathlib import Path
from typing import Any

import click

import runner
from runner.cli import options, terminal


@click.command("convert")
@options.model(None)
@options.precision
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="The folder to make; it must be new or empty.",
)
@options.backend
@options.threads
@options.quiet
def command(output: Path, quiet: bool, **loading: Any) -> None:
    """Store a model, quantised or not, to start at once.

    The folder holds an RWKV or Whisper model with its tokenizer. Pass it as --model: it gives the
    same results as the original with this --precision.
    """
    folder = runner.convert(output=output, **loading)
    size = sum(file.stat().st_size for file in folder.iterdir())
    terminal.note(f"wrote {folder} ({size / 1e6:,.1f} MB)", quiet)
