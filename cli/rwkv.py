"""`runner rwkv`."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import click

import runner
from runner.cli import options, prompts, rwkv_output, terminal
from runner.errors import InputError, UsageError
from runner.text.options import (
    DEFAULT_CACHE_MB,
    MAX_BATCH_SIZE,
    MAX_GRAMMAR_LENGTH,
    TextOptions,
    resolved_seed,
)
from runner.weights.names import DEFAULT_RWKV

LOADING = (*options.LOADING, "tokenizer")
SHAPING = ("json_schema", "grammar", "logprobs")
BATCH_SIZE = 16

model_options = options.combined(
    options.model(DEFAULT_RWKV, "--model-id"),
    click.option(
        "--tokenizer", metavar="world|neox|bytes|PATH", help="Default: the checkpoint's own."
    ),
)
# Passed as `prompt` and `prompt_file`, for `read_prompt`.
input_options = options.combined(
    click.option("-p", "--prompt", help="The text to continue. Default: standard input."),
    click.option(
        "--prompt-file",
        type=options.PATH,
        metavar="FILE",
        multiple=True,
        help="Read the prompt from a file, or - for a pipe. Several are joined, before any text.",
    ),
)
cache_option = click.option(
    "--cache-mb",
    type=click.IntRange(min=0),
    default=DEFAULT_CACHE_MB,
    metavar="N",
    help=f"For states of what prompts share; 0 is none. Default: {DEFAULT_CACHE_MB}.",
)
mode_options = options.combined(
    click.option("--chat", is_flag=True, help="Reply to the prompt, or converse on a terminal."),
    click.option("--system", metavar="TEXT", help="The chat's system message."),
    click.option("--think", is_flag=True, help="Reason before replying (RWKV-7 G1)."),
    click.option(
        "--load-state", type=options.PATH, metavar="FILE", help="Go on from a saved or tuned state."
    ),
    click.option(
        "--batch",
        type=options.PATH,
        metavar="FILE.jsonl",
        help='Run many prompts: {"prompt": ...} a line.',
    ),
    click.option(
        "--batch-size",
        type=click.IntRange(1, MAX_BATCH_SIZE),
        metavar="N",
        help="Rows at once. Default: 16.",
    ),
    click.option("--score", is_flag=True, help="Print the prompt's log-likelihood and perplexity."),
)

# Option: those that it cannot be combined with.
_CONFLICTS = {
    "batch": ("prompt", "prompt_file", "save_state"),
    "score": ("chat", "save_state", "json_schema", "grammar"),
}
_NEEDS = {"system": "chat", "think": "chat", "batch_size": "batch"}


_EXAMPLES = """\b
Examples:
  runner rwkv --model demo "The ship sailed on, and"
  runner rwkv --chat
  cat report.txt | runner rwkv --chat "Summarise this."
  runner rwkv --chat --json-schema person.json "Invent a person."
  runner rwkv --score --logprobs 3 "The capital of France is Paris."
  runner rwkv --batch prompts.jsonl --format jsonl
"""
_Command = options.grouped(
    ("model", "Model"),
    ("prompt", "Input"),
    ("chat", "Modes and states"),
    ("max_tokens", "Sampling"),
    ("json_schema", "Output"),
    ("backend", "Running"),
)


def read_prompt(prompt: str | None, prompt_file: Sequence[str], piped: bool = False) -> str | None:
    """The files, then the prompt; None if there is only a terminal.

    A pipe is read if it is all there is, is named as "-", or with `piped`. Otherwise it is left for
    the `while read` loop that may own it.
    """
    files = list(prompt_file)
    alone = prompt is None and not files
    if alone and sys.stdin and sys.stdin.isatty():
        return None
    if alone or (piped and "-" not in files and prompts.is_piped()):
        files.append("-")
    return prompts.joined([*(prompts.trimmed(prompts.read_text(f)) for f in files), prompt or ""])


@click.command("rwkv", cls=_Command, epilog=_EXAMPLES)
@click.argument("words", metavar="[PROMPT]", nargs=-1)
@model_options
@input_options
@mode_options
@click.option(
    "--save-state",
    type=options.PATH,
    metavar="FILE",
    help="Save the place after the prompt and the text.",
)
@options.of(TextOptions, without=["seed", *SHAPING])
@options.random_seed("Default: 0.")
@options.of(TextOptions, *SHAPING)
@options.output_format("text", "json", "jsonl")
@options.quiet
@options.backend
@options.precision
@options.threads
@cache_option
@click.pass_context
def command(
    context: click.Context,
    /,
    words: tuple[str, ...],
    output_format: str,
    quiet: bool,
    **values: Any,
) -> None:
    """Generate or score text with RWKV 4 to 7.

    Piped input comes before PROMPT. --prompt leaves it unread.
    """
    from runner.cli import rwkv_batch, rwkv_chat

    if words and values["prompt"] is not None:
        raise UsageError("give the prompt as an argument or as --prompt, not both")
    if words == ("-",):
        values["prompt_file"] += words
    elif words:
        values["prompt"] = " ".join(words)
    check_combination(values)
    loading = options.take(values, *LOADING, "cache_mb")
    batch, size, score = values.pop("batch"), values.pop("batch_size"), values.pop("score")
    chat, save, load = values.pop("chat"), values.pop("save_state"), values.pop("load_state")
    prompt, files = values.pop("prompt"), values.pop("prompt_file")
    turn = options.take(values, "system", "think")

    # Whatever can be refused without the model is refused before it is downloaded.
    if batch and values["logprobs"] is not None and output_format == "text":
        raise UsageError("--logprobs with --batch needs --format jsonl or json")
    sources = [loading["model"], loading["tokenizer"], values["json_schema"], values["grammar"]]
    options.check_target(save, *sources, *files)
    _settle_options(values, quiet, bool(batch))
    text = prompts.read_batch(batch) if batch else read_prompt(prompt, files, piped=bool(words))
    if text is None and not chat and load is None:
        raise UsageError("there is no prompt; give one, or use --prompt-file, a pipe or --chat")
    if chat and not batch:
        _warn_of_message(text, pipe_unread=prompt is not None and not words and "-" not in files)
    elif text == "" and prompt is None and load is None and not score:
        terminal.warn("the prompt is empty, so the text continues nothing")
    if len(words) == 1 and "." in words[0] and os.path.isfile(words[0]):  # noqa: PTH113
        terminal.warn(f"{words[0]} is taken as the prompt; to read that file, use --prompt-file")

    model = runner.load_rwkv(**loading)
    values["state"] = None if load is None else model.load_state(load)
    if save and load and not values["state"].position:
        options.check_target(save, load)  # a saved state may replace itself; a tuned one is weights
    if chat:
        values |= turn
    output = rwkv_output.Printer(model, output_format, quiet)
    if batch:
        job = rwkv_batch.BatchFile(model, output, prompts.source_name(batch), values)
        context.exit(
            job.score(text or "") if score else job.run(text or "", chat, size or BATCH_SIZE)
        )
    elif score:
        output.score(model.score(text or "", state=values["state"], logprobs=values["logprobs"]))
    elif text is None and chat:
        rwkv_chat.converse(model, output, values, save)
    else:
        generation = (model.chat if chat else model.generate)(text or "", **values)
        with suppress(terminal.ClosedPipe):
            output.stream(generation)
        if rwkv_output.is_shaped(values):
            rwkv_output.warn_if_cut(generation)
        if save is not None:
            generation.read()  # whatever a closed pipe left unwritten
            generation.state.save(save)


def _settle_options(values: dict[str, Any], quiet: bool, batch: bool) -> None:
    """Read the files that they name, draw a random seed, and check them all."""
    schema, grammar = values["json_schema"], values["grammar"]
    if schema is not None and not schema.lstrip().startswith("{"):
        values["json_schema"] = _read_rules(schema)
    if grammar is not None:
        values["grammar"] = _read_rules(grammar)
    if values["seed"] == "random" and not batch:  # there, each line draws its own
        values["seed"] = resolved_seed("random")
        if not quiet:
            click.echo(f"[seed {values['seed']}]", err=True)
    chosen = TextOptions().updated(values)
    if rwkv_output.is_shaped(values):
        from runner.text.grammar import asked_for, unknown_keywords

        asked_for(chosen)
        if unknown := unknown_keywords(json.loads(chosen.json_schema or "{}")):
            listed = ", ".join(f"{name!r:.40}" for name in unknown[:5])
            terminal.warn(f"these are no keywords of JSON Schema, and constrain nothing: {listed}")
    if any("\\n" in stop for stop in chosen.stop):
        terminal.warn("--stop takes \\n as two characters; for a line end, write $'\\n'")


def _read_rules(path: str) -> str:
    if not (text := prompts.read_text(path, MAX_GRAMMAR_LENGTH)).strip():
        raise InputError(f"{prompts.source_name(path)} is empty")
    return text


def _warn_of_message(text: str | None, pipe_unread: bool) -> None:
    if text is not None and (not text or text.isspace()):
        terminal.warn("the message is empty, so the reply answers nothing")
    if pipe_unread and prompts.holds_input():
        terminal.warn(
            "--prompt leaves piped input unread; to send both, give the prompt without it"
        )


def check_combination(values: dict[str, Any]) -> None:
    given = {
        name for name, value in values.items() if value not in (None, ()) and value is not False
    }
    for name in given:
        if other := next((other for other in _CONFLICTS.get(name, ()) if other in given), None):
            raise UsageError(f"{_flag(name)} cannot be combined with {_flag(other)}")
        if _NEEDS.get(name, name) not in given:
            raise UsageError(f"{_flag(name)} needs {_flag(_NEEDS[name])}")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
