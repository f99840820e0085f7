"""`runner bench`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from runner.audio import AudioOptions
from runner.cli import options, rwkv, terminal, whisper
from runner.cli.compare import recordings
from runner.diagnostics.tables import table
from runner.errors import BackendError
from runner.speech.options import MAX_BATCH_SIZE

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


_measuring = options.combined(
    click.option("--backends", metavar="A,B:int8", help="Default: --backend, or all present."),
    _count("--runs", default=3, most=1000, help="Timed runs."),
    _count("--warmup", default=1, least=0, most=1000, help="Runs before those."),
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
@_count("--prompt-tokens", default=256, most=1 << 20, help="To read.")
@_count("-n", "--max-tokens", default=64, most=1 << 16, help="To write.")
@_count("--batch-size", default=1, most=1024, help="Rows written together.")
@_measuring
def bench_rwkv(context: click.Context, /, **values: Any) -> None:
    """Time the reading of a random prompt, and greedy decoding."""
    from runner.diagnostics.bench import RwkvBench

    settings = options.take(values, *_SETTINGS)
    context.exit(_bench(RwkvBench(**values), **settings))


@command.command("whisper")
@whisper.input_options
@options.of(AudioOptions, "raw_rate")
@options.model("base")
@_count("-n", "--max-tokens", default=100, most=448, help="To write for a window.")
@_count("--batch-size", default=1, most=MAX_BATCH_SIZE, help="Windows together.")
@_measuring
def bench_whisper(context: click.Context, /, **values: Any) -> None:
    """Time the encoder and decoder on noise.

    Given recordings, the real-time factor is that of transcribing them with the defaults.
    """
    from runner.diagnostics.bench import WhisperBench

    settings = options.take(values, *_SETTINGS)
    reading = AudioOptions(raw_rate=values["raw_rate"])
    with recordings(whisper.take_inputs(values), reading) as paths:
        code = _bench(WhisperBench(recordings=paths, **values), **settings)
    context.exit(code)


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
) -> int:
    from runner.diagnostics.bench import bench
    from runner.diagnostics.targets import choose_targets

    if backends is None and backend != "auto":
        backends = backend
    targets = choose_targets(backends, precision, threads)
    measuring, results = bench(work, targets, threads, warmup, runs), []
    for target in targets:
        terminal.note(f"measuring {target}", quiet)
        results.append(next(measuring))
        if results[-1]["failure"]:
            terminal.report(BackendError(f"{target}: {results[-1]['failure']}"))
    sizes = {name: value for name, value in vars(work).items() if name in _SIZES}
    sizes |= {"warmup": warmup, "runs": runs}
    if output_format == "json":
        heading = {"version": 1, "family": work.family, "model": work.model}
        terminal.emit_json(heading | sizes | {"backends": results})
    elif done := [result for result in results if not result["failure"]]:
        listed = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in sizes.items())
        lines = [f"{work.family} {work.model}: {listed}", *_text(done)]
        terminal.emit("\n".join(lines) + "\n")
    return int(any(result["failure"] for result in results))


def _text(results: list[dict[str, Any]]) -> list[str]:
    columns = [name for name in _COLUMNS if name in results[0]]
    rows = [["backend", "load s", *(_COLUMNS[name] for name in columns), "peak MB"]]
    for result in results:
        memory = f"{result['peak_memory_bytes'] / 1e6:,.0f}"
        if on_gpu := result["peak_gpu_memory_bytes"]:
            memory += f" (GPU {on_gpu / 1e6:,.0f})"
        name, load = f"{result['backend']}:{result['precision']}", f"{result['load_s']:.2f}"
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
