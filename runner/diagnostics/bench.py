"""Measuring a model's speed and memory on each backend, each in a fresh process."""

import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np

from runner.audio import SAMPLE_RATE
from runner.backends import host
from runner.backends.base import Backend
from runner.diagnostics.isolation import isolated
from runner.diagnostics.targets import Target, setup_of
from runner.engine.sampler import Sampling
from runner.engine.whisper import EncodedWindow, WhisperEngine, WhisperRequest
from runner.errors import BackendError, InputError, UsageError
from runner.loading import prepare
from runner.models.layers import Layer
from runner.rwkv import Rwkv
from runner.speech.mel import WINDOW_FRAMES, WINDOW_SAMPLES
from runner.speech.model import WhisperModel
from runner.text.model import RwkvModel
from runner.weights.checkpoint import Checkpoint
from runner.weights.rwkv import open_rwkv
from runner.weights.whisper import open_whisper
from runner.whisper import Whisper

Run = Callable[[], dict[str, float]]  # does the work once, and gives its figures


@dataclass(frozen=True)
class RwkvBench:
    """Greedy generation after seeded random prompts, as `Rwkv.batch` runs it."""

    family: ClassVar[str] = "rwkv"

    model: str
    prompt_tokens: int
    max_tokens: int
    batch_size: int = 1
    tokenizer: str | None = None
    revision: str | None = None
    offline: bool = False
    seed: int = 0

    def open(self) -> Checkpoint:
        return open_rwkv(self.model, self.revision, self.offline)

    def load(self, checkpoint: Checkpoint, backend: Backend) -> Run:
        return partial(self._run, RwkvModel(checkpoint, backend, self.tokenizer, self.offline))

    def _run(self, loaded: RwkvModel) -> dict[str, float]:
        model = Rwkv(loaded)
        # One more than is prefilled, since a prompt's last token is the first step of decoding.
        random = np.random.default_rng(self.seed)
        prompt = random.integers(loaded.network.vocabulary, size=self.prompt_tokens + 1).tolist()
        prefill = model.generate(prompt, max_tokens=0)
        prefill.read()
        write = partial(model.generate, max_tokens=self.max_tokens, temperature=0, ignore_eos=True)
        rows = [write(state=prefill.state) for _ in range(self.batch_size)]
        began = time.perf_counter()
        for generation in model.batch(rows, self.batch_size):
            generation.read()
        steps_per_s = self.max_tokens / (time.perf_counter() - began)
        return {
            "prefill_tokens_per_s": self.prompt_tokens / prefill.timings["prefill_s"],
            "decode_tokens_per_s": steps_per_s * self.batch_size,
            "bandwidth_gb_per_s": steps_per_s * _matrix_bytes(loaded.network) / 1e9,
        }


@dataclass(frozen=True)
class WhisperBench:
    """The network alone on windows of noise; and whole transcriptions, if there are recordings."""

    family: ClassVar[str] = "whisper"

    model: str
    max_tokens: int
    batch_size: int = 1
    recordings: Sequence[str] = ()
    raw_rate: int | None = None
    revision: str | None = None
    offline: bool = False
    seed: int = 0

    def open(self) -> Checkpoint:
        return open_whisper(self.model, self.revision, self.offline)

    def load(self, checkpoint: Checkpoint, backend: Backend) -> Run:
        model = WhisperModel(checkpoint, backend)
        if self.max_tokens > (room := model.network.decoder.n_text_ctx):
            raise UsageError(f"Whisper's decoder holds at most {room} tokens")
        engine = WhisperEngine(model.network, self.batch_size, self.batch_size, lockstep=True)
        return lambda: self._run_network(model, engine) | self._transcribe(Whisper(model))

    def _run_network(self, model: WhisperModel, engine: WhisperEngine) -> dict[str, float]:
        decoder, random = model.network.decoder, np.random.default_rng(self.seed)
        shape = self.batch_size, WINDOW_FRAMES, model.network.encoder.mel_bins
        windows = [EncodedWindow(mel) for mel in random.random(shape, np.float32)]
        tokens = random.integers(decoder.vocabulary, size=(self.batch_size, self.max_tokens + 1))
        requests = [
            WhisperRequest(window, row[:1], self.max_tokens, Sampling(forced=iter(row[1:])))
            for window, row in zip(windows, tokens.tolist(), strict=True)
        ]
        began = time.perf_counter()
        engine.run(*(WhisperRequest(window, []) for window in windows))
        encoded = time.perf_counter()
        engine.run(*requests)
        ended = time.perf_counter()
        for window in windows:
            engine.release(window)
        # A step reads the audio's keys and values in place of the matrices that made them.
        makers = [block.cross_attn[name] for block in decoder.blocks for name in ("key", "value")]
        read = _matrix_bytes(decoder) - sum(map(_matrix_bytes, makers))
        read += engine.audio_bytes
        steps_per_s = self.max_tokens / (ended - encoded)
        return {
            "real_time_factor": (ended - began) / (self.batch_size * WINDOW_SAMPLES / SAMPLE_RATE),
            "encode_s_per_window": (encoded - began) / self.batch_size,
            "decode_tokens_per_s": steps_per_s * self.batch_size,
            "bandwidth_gb_per_s": steps_per_s * read / 1e9,
        }

    def _transcribe(self, whisper: Whisper) -> dict[str, float]:
        audio_s = busy = 0.0
        for path in self.recordings:
            transcription = whisper.transcribe(path, raw_rate=self.raw_rate, seed=self.seed)
            for _ in transcription:
                pass
            audio_s += transcription.position
            busy += transcription.timings["transcribe_s"]
        if self.recordings and not audio_s:
            raise InputError("the recordings are empty, so they have no real-time factor")
        return {"real_time_factor": busy / audio_s} if audio_s else {}


def bench(
    work: RwkvBench | WhisperBench, target: Target, threads: int | None, warmup: int, runs: int
) -> dict[str, Any]:
    """The result as JSON. If the backend fails, that has a `failure`."""
    try:
        return isolated(partial(_measure, work, target, threads, warmup, runs))
    except BackendError as error:
        return {**target._asdict(), "failure": str(error)}


def _measure(
    work: RwkvBench | WhisperBench, target: Target, threads: int | None, warmup: int, runs: int
) -> dict[str, Any]:
    began = time.perf_counter()
    checkpoint, backend = prepare(work.open, *target, threads)
    run = work.load(checkpoint, backend)
    load_s = time.perf_counter() - began
    taken = [run() for _ in range(warmup + runs)][warmup:]
    return {
        **setup_of(backend, work.family),
        "machine": _machine(backend),
        "failure": None,
        "load_s": load_s,
        **{name: spread([figures[name] for figures in taken]) for name in taken[0]},
        "peak_memory_bytes": _peak_resident_bytes(),
        "peak_gpu_memory_bytes": mx.get_peak_memory() if backend.device == mx.gpu else None,
    }


def _machine(backend: Backend) -> str:
    """The hardware, whatever kernels and threads are run on it."""
    gpu = f", {backend.find_device()}" if backend.device == mx.gpu else ""
    return f"{host.processor_description()}, {host.usable_cores()} cores{gpu}"


def spread(values: list[float]) -> dict[str, Any]:
    median = statistics.median(values)
    return {"median": median, "min": min(values), "max": max(values), "runs": values}


def _matrix_bytes(layer: Layer) -> int:
    """Of every matrix in and under it, as the backend holds them: what one step must read."""
    modules = layer.modules()  # type: ignore[no-untyped-call]
    return sum(module.projection.matrix.nbytes for module in modules if "projection" in module)


def _peak_resident_bytes() -> int:
    if sys.platform == "linux":  # where getrusage counts the parent's peak too
        words = Path("/proc/self/status").read_text().split()
        if "VmHWM:" in words:
            return int(words[words.index("VmHWM:") + 1]) << 10
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak << 10
