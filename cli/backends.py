"""`runner backends`."""

from dataclasses import asdict

import click

import runner
from runner.cli import options, terminal


@click.command("backends")
@options.output_format("text", "json")
def command(output_format: str) -> None:
    """List the backends, and why any is missing."""
    statuses = runner.list_backends()
    if output_format == "json":
        terminal.emit_json([asdict(row) | {"available": row.available} for row in statuses])
        return
    for row in statuses:
        terminal.emit(f"{row.name:<12}{row.device or f'missing: {row.reason}'}\n")
