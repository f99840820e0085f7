"""`runner bench`."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import click

import runner
from runner.audio import AudioOptions
from runner.cli import options, rwkv, terminal, whisper
from runner.cli.compare import DIFFERENT, recordings
from runner.diagnostics import target_name
from runner.diagnostics.tables import table
from runner.errors import BackendError, UsageError
from runner.speech.options import MAX_BATCH_SIZE
from runner.text.options import MAX_BATCH_SIZE as MAX_ROWS

if TYPE_CHECKING:
    from runner.diagnostics.bench import RwkvBench, WhisperBench

_SETTINGS = (
    "backends",
    "backend",
    "precision",
    "threads",
    "warmup",
    "runs",
    "output_format",
    "quiet",
    "save",
    "against",
    "max_slowdown",
)
_SIZES = ("prompt_tokens", "max_tokens", "batch_size")
_COLUMNS = {
    "real_time_factor": "real-time factor",
    "encode_s_per_window": "encode s/window",
    "prefill_tokens_per_s": "prefill tokens/s",
    "decode_tokens_per_s": "decode tokens/s",
    "bandwidth_gb_per_s": "GB/s",
}


def _count(*names: str, default: int, most: int, least: int = 1, help: str) -> Callable[[Any], Any]:
    limits = click.IntRange(least, most)
    return click.option(
        *names, type=limits, default=default, show_default=True, metavar="N", help=help
    )


def _share(value: Any) -> float:
    """A percentage, with or without its sign."""
    if not 0 <= (percent := float(str(value).removesuffix("%"))) < math.inf:
        raise ValueError("it must be 0 or more")
    return percent / 100


_measuring = options.combined(
    click.option("--backends", metavar="A,B:int8", help="Default: --backend, or all present."),
    _count("--runs", default=3, most=1000, help="Timed runs."),
    _count("--warmup", default=1, least=0, most=1000, help="Runs before those."),
    click.option(
        "--save", type=options.PATH, metavar="FILE", help="Write the speeds as a baseline."
    ),
    click.option(
        "--against",
        type=options.PATH,
        metavar="FILE",
        help="Time what that baseline timed, and exit with 3 if it has become slower.",
    ),
    click.option(
        "--max-slowdown",
        type=_share,
        default="15%",
        metavar="N%",
        help="Allowed beyond the measured noise. Default: 15%.",
    ),
    options.backend,
    options.precision,
    options.threads,
    options.seed,
    options.output_format("text", "json"),
    options.quiet,
    click.pass_context,
)


@click.group("bench")
def command() -> None:
    """Measure speed and memory on each backend."""


@command.command("rwkv")
@rwkv.model_options
@_count("--prompt-tokens", default=256, most=1 << 20, help="To prefill.")
@_count("-n", "--max-tokens", default=64, most=1 << 16, help="To decode.")
@_count("--batch-size", default=1, most=MAX_ROWS, help="Rows decoded together.")
@_measuring
def bench_rwkv(context: click.Context, /, **values: Any) -> None:
    """Time the prefill of a random prompt, and greedy decoding."""
    from runner.diagnostics.bench import RwkvBench

    settings = _take_settings(context, values)
    context.exit(_bench(RwkvBench(**values), **settings))


@command.command("whisper")
@whisper.input_options
@options.of(AudioOptions, "raw_rate")
@options.model("base")
@_count("-n", "--max-tokens", default=100, most=448, help="To decode for a window.")
@_count("--batch-size", default=1, most=MAX_BATCH_SIZE, help="Windows together.")
@_measuring
def bench_whisper(context: click.Context, /, **values: Any) -> None:
    """Time the encoder and decoder on noise.

    Given recordings, the real-time factor is that of transcribing them with the defaults.
    """
    from runner.diagnostics.bench import WhisperBench

    settings = _take_settings(context, values)
    reading = AudioOptions(raw_rate=values["raw_rate"])
    with recordings(whisper.take_inputs(values), reading) as files:
        code = _bench(WhisperBench(recordings=[*files.values()], **values), **settings)
    context.exit(code)


def _take_settings(context: click.Context, values: dict[str, Any]) -> dict[str, Any]:
    """What `_bench` takes. With a baseline, options that were left out get its values."""
    from runner.diagnostics import speed_gate

    settings = options.take(values, *_SETTINGS)
    if settings["save"] and settings["against"]:
        raise UsageError("give --save or --against, not both")
    options.check_target(settings["save"], values["model"])
    baseline = settings["against"] = settings["against"] and speed_gate.read(settings["against"])
    if not baseline and "max_slowdown" not in options.left_out(context):
        raise UsageError("--max-slowdown needs --against")
    if not baseline:
        return settings
    if baseline["family"] != context.command.name:
        raise UsageError(f"the baseline is for `runner bench {baseline['family']:.20}`")
    left_out = options.left_out(context)
    for name in left_out.keys() & baseline["work"].keys() & {"model", *_SIZES}:
        values[name] = left_out[name].type_cast_value(context, str(baseline["work"][name]))
    if left_out.keys() >= {"backends", "precision"} and settings["backend"] == "auto":
        present = {status.name for status in runner.list_backends() if status.available}
        results = (each for each in baseline["backends"] if each["backend"] in present)
        settings["backends"] = ",".join(map(target_name, results)) or None
    return settings


def _bench(
    work: "RwkvBench | WhisperBench",
    backends: str | None,
    backend: str,
    precision: str,
    threads: int | None,
    warmup: int,
    runs: int,
    output_format: str,
    quiet: bool,
    save: str | None,
    against: dict[str, Any] | None,
    max_slowdown: float,
) -> int:
    from runner.diagnostics import speed_gate
    from runner.diagnostics.bench import bench
    from runner.diagnostics.compare.fingerprints import file_digest
    from runner.diagnostics.targets import choose_targets

    if backends is None and backend != "auto":
        backends = backend
    targets = choose_targets(backends, precision, threads)
    sizes = {name: value for name, value in vars(work).items() if name in _SIZES}
    timed = sizes | {"recordings": [*map(file_digest, vars(work).get("recordings", ()))]}
    if against and (other := [key for key in timed if against["work"].get(key) != timed[key]]):
        raise UsageError(f"the baseline timed other work ({other[0].replace('_', ' ')})")
    work.open()  # so that no load time holds a download
    results = []
    for target in targets:
        terminal.note(f"measuring {target}", quiet)
        measure = partial(bench, work, target, threads, warmup, runs)
        if against:
            results.append(speed_gate.judged(measure, against["backends"], max_slowdown))
        else:
            results.append(speed_gate.for_baseline(measure) if save else measure())
        if results[-1]["failure"]:
            terminal.report(BackendError(f"{target}: {results[-1]['failure']}"))
        elif note := results[-1].get("gate", {}).get("note"):
            terminal.warn(f"{target} was not judged: {note}")
    failed = any(result["failure"] for result in results)
    if save and not failed:
        speed_gate.save(save, work.family, timed | {"model": work.model}, results)
    _report(work, sizes | {"warmup": warmup, "runs": runs}, results, output_format)
    slower = any(result.get("gate", {}).get("passed") is False for result in results)
    return 1 if failed else DIFFERENT * slower


def _report(
    work: "RwkvBench | WhisperBench",
    sizes: dict[str, int],
    results: list[dict[str, Any]],
    style: str,
) -> None:
    if style == "json":
        heading = {"version": 1, "family": work.family, "model": work.model}
        terminal.emit_json(heading | sizes | {"backends": results})
    elif done := [result for result in results if not result["failure"]]:
        listed = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in sizes.items())
        lines = [f"{work.family} {work.model}: {listed}", *_text(done), *_gates(done)]
        terminal.emit("\n".join(lines) + "\n")


def _gates(results: list[dict[str, Any]]) -> list[str]:
    rows = [
        [
            target_name(result),
            _COLUMNS[name],
            f"{figure['slowdown']:+.0%}",
            f"{figure['noise']:.0%}",
            "ok" if figure["passed"] else "SLOWER",
        ]
        for result in results
        for name, figure in result.get("gate", {}).get("figures", {}).items()
    ]
    return ["", *table([["backend", "figure", "time", "noise", "result"], *rows])] if rows else []


def _text(results: list[dict[str, Any]]) -> list[str]:
    columns = [name for name in _COLUMNS if name in results[0]]
    rows = [["backend", "load s", *(_COLUMNS[name] for name in columns), "peak MB"]]
    for result in results:
        memory = f"{result['peak_memory_bytes'] / 1e6:,.0f}"
        if on_gpu := result["peak_gpu_memory_bytes"]:
            memory += f" (GPU {on_gpu / 1e6:,.0f})"
        name, load = target_name(result), f"{result['load_s']:.2f}"
        rows.append([name, load, *(_figure(result[column]) for column in columns), memory])
    devices = (
        f"{each['backend']}: {each['device']}, threads {each['threads']}" for each in results
    )
    return [*dict.fromkeys(devices), "", *table(rows)]


def _figure(spread: dict[str, Any]) -> str:
    """The median, and how far the furthest run was from it."""
    median = spread["median"]
    reach = max(spread["max"] - median, median - spread["min"]) / median
    figure = f"{median:,.0f}" if median >= 100 else f"{median:.3g}"
    return f"{figure} ±{reach:.0%}" if len(spread["runs"]) > 1 else figure
