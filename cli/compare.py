"""`runner compare`."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from runner.audio import AudioOptions
from runner.cli import options, prompts, rwkv, terminal, whisper
from runner.diagnostics.compare import RWKV_DEFAULTS
from runner.errors import InputError, UsageError
from runner.speech.options import SpeechOptions
from runner.text.options import TextOptions

if TYPE_CHECKING:
    from runner.diagnostics.compare.baseline import Baseline
    from runner.diagnostics.compare.workload import Workload
    from runner.diagnostics.targets import Target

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
        "--against",
        type=options.PATH,
        metavar="FILE",
        help="Take a baseline as the reference. With no input, run its cases again.",
    ),
    click.option("--case", "chosen", metavar="ID", multiple=True, help="Run only this case."),
    click.option(
        "--approve", metavar="ID", multiple=True, help="Run this case, and put it in the baseline."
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
      runner compare whisper clips/ --backends cpu --save clips.json
      runner compare whisper --against clips.json

    Exits with 3 on a difference.
    """


@command.command("rwkv")
@rwkv.model_options
@rwkv.input_options
@options.of(TextOptions, without=rwkv.SHAPING, defaults=RWKV_DEFAULTS)
@rwkv.mode_options
@_comparing
def compare_rwkv(context: click.Context, /, **values: Any) -> None:
    """Compare a continuation, or with --batch a suite of them."""
    from runner.diagnostics.compare.rwkv import Prompt, RwkvWorkload

    source = options.take(values, "prompt", "prompt_file")
    inputless = source["prompt"] is None and not (source["prompt_file"] or values["batch"])
    settings = _take_settings(values, source["prompt_file"])
    baseline = _replayable(settings, "rwkv")
    text = None
    if not values["batch"] and not (baseline and inputless and prompts.is_idle()):
        text = rwkv.read_prompt(**source)
    if replayed := baseline if inputless and not text else None:
        _recall(context, replayed, settings, values)
    else:
        rwkv.check_combination(values | source)
    loading = options.take(values, *rwkv.LOADING, "chat", "score", "load_state")
    batch, size = values.pop("batch"), values.pop("batch_size")
    if replayed:
        listed = [Prompt.of(name, case.input, values) for name, case in replayed.cases.items()]
    elif batch:
        listed = [Prompt(*request) for request in _requests(batch, values, loading["chat"])]
    elif text is not None or loading["load_state"]:
        listed = [Prompt("the text", text or "", values)]
    else:
        raise UsageError("there is no prompt; use --prompt, --prompt-file or a pipe")
    workload = RwkvWorkload(prompts=listed, batch_size=size or rwkv.BATCH_SIZE, **loading)
    context.exit(_compare(workload, **settings))


def _requests(path: str, usual: dict[str, Any], chat: bool) -> list[tuple[str, Any, Any]]:
    """Each line's name, prompt and options. Every line must be good, or there is no verdict."""
    text, name, requests = prompts.read_batch(path), prompts.source_name(path), []
    for request in prompts.batch_requests(text, name, usual.keys(), chat):
        if isinstance(request, InputError):
            raise request
        requests.append(request)
    if not requests:
        raise InputError(f"{name} has no prompts")
    names = _distinct(str(each.label.get("id", f"line {each.label['line']}")) for each in requests)
    return [(n, each.prompt, usual | each.options) for n, each in zip(names, requests, strict=True)]


def _distinct(names: Iterable[str]) -> list[str]:
    """A name that comes again is numbered."""
    found: dict[str, None] = {}
    counts: Counter[str] = Counter()
    for given in names:
        name = given
        while name in found:
            counts[given] += 1
            name = f"{given} ({counts[given] + 1})"
        found[name] = None
    return list(found)


@command.command("whisper")
@whisper.input_options
@options.model("base")
@options.of(SpeechOptions, without=["live", "diarize", "speakers", "speaker_model"])
@_comparing
def compare_whisper(context: click.Context, /, **values: Any) -> None:
    """Compare the transcription of a recording, or of a suite of them."""
    from runner.diagnostics.compare.whisper import WhisperWorkload

    settings = _take_settings(values)
    inputs, names = whisper.take_inputs(values), None
    if not inputs and (baseline := _replayable(settings, "whisper")):
        _recall(context, baseline, settings, values)
        wanted = {*settings["chosen"], *settings["approve"]} & baseline.cases.keys()
        names = [name for name in baseline.cases if name in wanted or not wanted]
        inputs = [str(baseline.cases[name].source.get("path")) for name in names]
    if not inputs:
        raise UsageError("give a recording, a folder, or - for standard input")
    decoding = options.take_given(values, SpeechOptions)
    with recordings(inputs, SpeechOptions(**decoding)) as files:
        options.check_target(settings["save"], *files.values())
        files = dict(zip(names or files, files.values(), strict=True))
        code = _compare(WhisperWorkload(recordings=files, options=decoding, **values), **settings)
    context.exit(code)


@contextmanager
def recordings(inputs: Sequence[str], reading: AudioOptions) -> Iterator[dict[str, str]]:
    """By name, files that other processes can read again and again: a pipe is copied to one."""
    from runner.audio import open_audio
    from runner.files import rereadable
    from runner.jobs.plan import find_recordings, is_stream

    found, problems = find_recordings(inputs, raw=reading.raw_rate is not None)
    if problems:
        raise problems[0]
    with ExitStack() as copies:
        paths = []
        for path, name in found:
            if is_stream(path) or path.startswith("/dev/"):
                pipe = copies.enter_context(click.open_file(path, "rb"))
                path = copies.enter_context(rereadable(pipe, Path(name).name))
            open_audio(path, reading).close()  # refused before a model is fetched
            paths.append(path)
        yield dict(zip(_distinct(name for _, name in found), paths, strict=True))


def _take_settings(values: dict[str, Any], read: Sequence[str] = ()) -> dict[str, Any]:
    """What `_compare` takes, checked as far as it can be without reading the input."""
    from runner.diagnostics.compare.baseline import read_baseline

    names = "backends backend precision threads save against chosen approve tolerance quiet"
    settings = options.take(values, *names.split(), "output_format")
    save, against = settings["save"], settings["against"]
    if save is not None and against is not None:
        raise UsageError("give --save or --against, not both")
    if settings["approve"] and (against is None or settings["chosen"]):
        raise UsageError("--approve needs --against, and does not go with --case")
    sources = *map(values.get, ("model", "tokenizer", "batch", "load_state")), *read
    options.check_target(against if settings["approve"] else save, *sources)
    _targets(settings, save or against)
    return settings | {"baseline": against and read_baseline(against)}


def _targets(settings: dict[str, Any], file: str | None) -> "list[Target]":
    """`file` is the baseline, if one is read or written."""
    from runner.diagnostics.targets import choose_targets

    listed, backend, precision = (settings[name] for name in ("backends", "backend", "precision"))
    if listed is None and backend != "auto":
        # Against the same quantised weights, a far smaller fault shows.
        reference = precision if precision.startswith("int") else "auto"
        listed = backend if file or backend == "cpu" else f"cpu:{reference},{backend}"
    targets = choose_targets(listed, precision, settings["threads"])
    if len(targets) == 1 and not file:
        raise UsageError(
            f"there is nothing to compare {targets[0]} with; "
            "name two --backends, or use --save or --against"
        )
    return targets


def _replayable(settings: dict[str, Any], family: str) -> "Baseline | None":
    """The baseline, if it holds its inputs."""
    baseline: Baseline | None = settings["baseline"]
    if baseline:
        baseline.require_family(family)
    return baseline if baseline and baseline.version > 1 else None


def _recall(
    context: click.Context, baseline: "Baseline", settings: dict[str, Any], values: dict[str, Any]
) -> None:
    """Give the options that were left out the values that the baseline was made with."""
    from runner.backends.base import Backend

    case = next(iter(baseline.cases.values()))
    precision = case.record.setup["precision"]
    stored = baseline.shared | case.source | {"model": case.model}
    stored["precision"] = precision if precision in Backend.precisions else "auto"
    for name in stored.keys() & {"precision", *values} & options.left_out(context).keys():
        (settings if name in settings else values)[name] = stored[name]


def _compare(
    workload: "Workload",
    *,
    save: str | None,
    against: str | None,
    baseline: "Baseline | None",
    chosen: Sequence[str],
    approve: Sequence[str],
    output_format: str,
    quiet: bool,
    **settings: Any,
) -> int:
    from runner.diagnostics.compare.comparison import compare
    from runner.diagnostics.compare.reports import REPORTS

    if names := chosen or approve:
        if missing := [name for name in names if name not in workload.sources()]:
            known = textwrap.shorten(", ".join(workload.sources()), 200)
            raise UsageError(f"there is no case {missing[0]!r}; there are {known}")
        workload = workload.only(set(names))
    if approve and baseline:
        baseline.require_open_to(workload.family, workload.shared())
    result = compare(
        workload,
        _targets(settings, save or against),
        against=None if approve else baseline,
        starting=lambda target: terminal.note(f"running {target}", quiet),
        **options.take(settings, "tolerance", "threads"),
    )
    try:
        if (path := against if approve else save) is not None:
            if result.reference and not result.stand_in:
                kept = baseline.cases if baseline else {}
                replace(result.reference, cases=kept | result.reference.cases).save(path)
            else:
                terminal.warn(f"{path} was not written, since the reference failed")
    finally:
        terminal.emit(REPORTS[output_format](result))
    return 0 if result.passed else DIFFERENT
