"""`runner models`."""

import click

from runner.cli import options, terminal
from runner.weights.names import DEMO


@click.group("models", invoke_without_command=True)
@options.output_format("text", "json")
@click.pass_context
def command(context: click.Context, output_format: str) -> None:
    """List the short names and what is downloaded; fetch or remove a model."""
    if context.invoked_subcommand:
        return
    from runner.weights.cache import Listed, list_models

    models = [Listed(["demo"], "rwkv", "(in the package)", DEMO.stat().st_size), *list_models()]
    if output_format == "json":
        terminal.emit_json([model._asdict() for model in models])
        return
    rows = [("NAME", "KIND", "CACHED", "FROM")]
    for model in sorted(models, key=lambda model: model.family != "whisper"):
        size = "-" if model.size is None else _megabytes(model.size)
        rows.append((", ".join(model.names) or "-", model.family, size, model.model))
    width = max(len(row[0]) for row in rows)
    terminal.emit("".join(f"{a:{width}}  {b:7}  {c:>9}  {d}\n" for a, b, c, d in rows))


@command.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
@click.option("--revision", help="A branch, tag or commit of the Hub repo.")
@options.quiet
def pull(models: tuple[str, ...], revision: str | None, quiet: bool) -> None:
    """Download all that a model needs to run offline."""
    from runner import conversion

    for model in models:
        conversion.pull(model, revision)
        terminal.emit(f"{model} is ready to run offline\n")


@command.command()
@click.argument("models", metavar="MODEL...", nargs=-1, required=True)
def rm(models: tuple[str, ...]) -> None:
    """Remove a downloaded model from the cache, which other Hugging Face tools share."""
    from runner.weights.cache import remove

    for model in models:
        terminal.emit(f"removed {model}: {_megabytes(remove(model))}\n")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.0f} MB"
