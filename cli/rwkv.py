"""`runner rwkv`."""

import sys
from contextlib import suppress
from typing import Any

import click

import runner
from runner.cli import options, prompts, rwkv_output, terminal
from runner.errors import UsageError
from runner.text.options import TextOptions
from runner.weights.names import DEFAULT_RWKV

LOADING = (*options.LOADING, "tokenizer")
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
        "--prompt-file", type=options.PATH, metavar="FILE", help="Read the prompt from a file."
    ),
)
# Each is passed under the name that `Rwkv.generate` takes, and is None unless given.
decoding_options = options.of(TextOptions)
mode_options = options.combined(
    click.option("--chat", is_flag=True, help="Reply to the prompt, or converse on a terminal."),
    click.option("--system", metavar="TEXT", help="The chat's system message."),
    click.option("--think", is_flag=True, help="Reason before replying (RWKV-7 G1)."),
    click.option(
        "--load-state", type=options.PATH, metavar="FILE", help="Go on from a saved place."
    ),
    click.option(
        "--batch",
        type=options.PATH,
        metavar="FILE.jsonl",
        help='Run many prompts: {"prompt": ...} a line.',
    ),
    click.option(
        "--batch-size", type=click.IntRange(1, 1024), metavar="N", help="Rows at once. Default: 16."
    ),
    click.option("--score", is_flag=True, help="Print the prompt's log-likelihood and perplexity."),
)

# Option: those that it cannot be combined with.
_CONFLICTS = {
    "batch": ("prompt", "prompt_file", "save_state"),
    "score": ("chat", "save_state"),
}
_NEEDS = {"system": "chat", "think": "chat", "batch_size": "batch"}


def read_prompt(prompt: str | None, prompt_file: str | None) -> str | None:
    """The prompt from its option, its file or a pipe; None if there is only a terminal."""
    if prompt is not None and prompt_file is not None:
        raise UsageError("give --prompt or --prompt-file, not both")
    if prompt is not None:
        return prompt
    if prompt_file is None and sys.stdin and sys.stdin.isatty():
        return None
    return prompts.trimmed(prompts.read_text("-" if prompt_file is None else prompt_file))


@click.command("rwkv")
@model_options
@input_options
@decoding_options
@mode_options
@click.option(
    "--save-state",
    type=options.PATH,
    metavar="FILE",
    help="Save the place after the prompt and the text.",
)
@options.backend
@options.precision
@options.threads
@options.output_format("text", "json", "jsonl")
@options.quiet
@click.pass_context
def command(context: click.Context, /, output_format: str, quiet: bool, **values: Any) -> None:
    """Generate or score text with RWKV 4 to 7."""
    from runner.cli import rwkv_batch, rwkv_chat

    check_combination(values)
    loading = options.take(values, *LOADING)
    batch, size, score = values.pop("batch"), values.pop("batch_size"), values.pop("score")
    chat, save, load = values.pop("chat"), values.pop("save_state"), values.pop("load_state")
    source = options.take(values, "prompt", "prompt_file")
    turn = options.take(values, "system", "think")

    # Whatever can be refused without the model is refused before it is downloaded.
    TextOptions().updated(values)
    options.check_target(save, loading["model"], loading["tokenizer"], source["prompt_file"])
    text = prompts.read_batch(batch) if batch else read_prompt(**source)
    if text is None and not chat and load is None:
        raise UsageError("there is no prompt; use --prompt, --prompt-file, a pipe or --chat")

    model = runner.load_rwkv(**loading)
    values["state"] = None if load is None else model.load_state(load)
    if chat:
        values |= turn
    output = rwkv_output.Output(model, output_format, quiet)
    if batch:
        job = rwkv_batch.Batch(model, output, prompts.source_name(batch), values)
        context.exit(
            job.score(text or "") if score else job.run(text or "", chat, size or BATCH_SIZE)
        )
    elif score:
        output.score(model.score(text or "", state=values["state"]))
    elif text is None and chat:
        rwkv_chat.converse(model, output, values, save)
    else:
        generation = (model.chat if chat else model.generate)(text or "", **values)
        with suppress(terminal.ClosedPipe):
            output.stream(generation)
        if save is not None:
            generation.read()  # whatever a closed pipe left unwritten
            generation.state.save(save)


def check_combination(values: dict[str, Any]) -> None:
    given = {name for name, value in values.items() if value is not None and value is not False}
    for name in given:
        if other := next((other for other in _CONFLICTS.get(name, ()) if other in given), None):
            raise UsageError(f"{_flag(name)} cannot be combined with {_flag(other)}")
        if _NEEDS.get(name, name) not in given:
            raise UsageError(f"{_flag(name)} needs {_flag(_NEEDS[name])}")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
