"""`runner compare`."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from runner.audio import AudioOptions
from runner.cli import options, prompts, rwkv, terminal, whisper
from runner.errors import InputError, UsageError
from runner.speech.options import SpeechOptions

if TYPE_CHECKING:
    from runner.diagnostics.compare.recorder import Workload

DIFFERENT = 3  # the exit code

_comparing = options.combined(
    click.option(
        "--backends",
        metavar="A,B:int8",
        help="The first is the reference. Default: all present, or cpu and --backend.",
    ),
    click.option(
        "--save", type=options.PATH, metavar="FILE", help="Write the reference's run as a baseline."
    ),
    click.option(
        "--against", type=options.PATH, metavar="FILE", help="Take a baseline as the reference."
    ),
    click.option("--tolerance", type=float, help="A relative error. Default: by precision."),
    options.backend,
    options.precision,
    options.threads,
    options.output_format("text", "json", "junit"),
    options.quiet,
    click.pass_context,
)


@click.group("compare")
def command() -> None:
    """Hold backends to a reference, and find the first layer that differs.

    \b
      runner compare rwkv --prompt "Once" --backends cpu,accelerate:int8
      runner compare whisper talk.wav --backends cpu --save talk.json
      runner compare whisper talk.wav --against talk.json

    Exits with 3 on a difference.
    """


@command.command("rwkv")
@rwkv.model_options
@rwkv.input_options
@rwkv.decoding_options
@rwkv.mode_options
@_comparing
def compare_rwkv(context: click.Context, /, **values: Any) -> None:
    """Compare a continuation. Here it is greedy and 64 tokens long, unless asked otherwise."""
    from runner.diagnostics.compare.rwkv import Prompt, RwkvWorkload

    settings = _take_settings(values)
    rwkv.check_combination(values)
    loading = options.take(values, *rwkv.LOADING, "chat", "score", "load_state")
    source = options.take(values, "prompt", "prompt_file")
    batch, size = values.pop("batch"), values.pop("batch_size")
    if batch:
        listed = [Prompt(*request) for request in _requests(batch, values, loading["chat"])]
    elif (text := rwkv.read_prompt(**source)) is not None or loading["load_state"]:
        listed = [Prompt("the text", text or "", values)]
    else:
        raise UsageError("there is no prompt; use --prompt, --prompt-file or a pipe")
    workload = RwkvWorkload(prompts=listed, batch_size=size or rwkv.BATCH_SIZE, **loading)
    context.exit(_compare(workload, **settings))


def _requests(path: str, usual: dict[str, Any], chat: bool) -> list[tuple[str, Any, Any]]:
    """Each line's label, prompt and options. Every line must be good, or there is no verdict."""
    text, name, requests = prompts.read_batch(path), prompts.source_name(path), []
    for request in prompts.batch_requests(text, name, usual.keys(), chat):
        if isinstance(request, InputError):
            raise request
        requests.append((f"line {request.label['line']}", request.prompt, usual | request.options))
    return requests


@command.command("whisper")
@whisper.input_options
@options.model("base")
@options.of(SpeechOptions, without=["live", "diarize", "speakers", "speaker_model"])
@_comparing
def compare_whisper(context: click.Context, /, **values: Any) -> None:
    """Compare the transcription of recordings."""
    from runner.diagnostics.compare.whisper import WhisperWorkload

    settings = _take_settings(values)
    inputs = whisper.take_inputs(values)
    if not inputs:
        raise UsageError("give a recording, a folder, or - for standard input")
    decoding = options.take_given(values, SpeechOptions)
    with recordings(inputs, SpeechOptions(**decoding)) as paths:
        options.check_target(settings["save"], *paths)
        code = _compare(WhisperWorkload(recordings=paths, options=decoding, **values), **settings)
    context.exit(code)


@contextmanager
def recordings(inputs: Sequence[str], reading: AudioOptions) -> Iterator[list[str]]:
    """Files that other processes can read again and again: a pipe is copied to one."""
    from runner.audio import open_audio
    from runner.jobs.plan import find_recordings, is_stream

    found, problems = find_recordings(inputs, raw=reading.raw_rate is not None)
    if problems:
        raise problems[0]
    with tempfile.TemporaryDirectory(prefix="runner-") as folder:
        paths = []
        for index, (path, name) in enumerate(found):
            if is_stream(path) or path.startswith("/dev/"):
                path = _copy(path, Path(folder, str(index), Path(name).name))
            open_audio(path, reading).close()  # refused before a model is fetched
            paths.append(path)
        yield paths


def _copy(stream: str, copy: Path) -> str:
    try:
        copy.parent.mkdir()
        with click.open_file(stream, "rb") as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target)
    except OSError as error:
        raise InputError(f"cannot copy {stream}: {error.strerror}") from error
    return str(copy)


def _take_settings(values: dict[str, Any]) -> dict[str, Any]:
    """What `_compare` takes, checked as far as it can be without reading the input."""
    from runner.diagnostics.targets import choose_targets

    listed, backend, precision = (values.pop(name) for name in ("backends", "backend", "precision"))
    save, against = values["save"], values["against"]
    if save is not None and against is not None:
        raise UsageError("give --save or --against, not both")
    read = ("model", "tokenizer", "batch", "load_state")
    options.check_target(save, *map(values.get, read), *values.get("prompt_file", ()))
    if listed is None and backend != "auto":
        alone = save is not None or against is not None or backend == "cpu"
        # Against the same quantised weights, a far smaller fault shows.
        reference = precision if precision.startswith("int") else "auto"
        listed = backend if alone else f"cpu:{reference},{backend}"
    targets = choose_targets(listed, precision, values["threads"])
    if len(targets) == 1 and save is None and against is None:
        raise UsageError(
            f"there is nothing to compare {targets[0]} with; "
            "name two --backends, or use --save or --against"
        )
    names = ("save", "against", "tolerance", "threads", "output_format", "quiet")
    return options.take(values, *names) | {"targets": targets}


def _compare(
    workload: "Workload",
    save: str | None,
    against: str | None,
    output_format: str,
    quiet: bool,
    **settings: Any,
) -> int:
    from runner.diagnostics.compare.baseline import read_baseline
    from runner.diagnostics.compare.comparison import compare
    from runner.diagnostics.compare.reports import REPORTS

    result = compare(
        workload,
        against=None if against is None else read_baseline(against),
        starting=lambda target: terminal.note(f"running {target}", quiet),
        **settings,
    )
    try:
        if save is not None and result.reference and not result.stand_in:
            result.reference.save(save)
        elif save is not None:
            terminal.warn(f"{save} was not written, since the reference failed")
    finally:
        terminal.emit(REPORTS[output_format](result))
    return 0 if result.passed else DIFFERENT
