"""Measuring a model's speed and memory on each backend, each in a fresh process."""

import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np

from runner.backends.base import Backend
from runner.errors import BackendError, InputError, UsageError
from runner.isolation import isolated
from runner.loading import prepare
from runner.models.layers import Layer
from runner.models.whisper.mel import WINDOW_FRAMES, WINDOW_SAMPLES
from runner.models.whisper.rows import DecoderRows
from runner.models.whisper.tape import SAMPLE_RATE
from runner.rwkv import Rwkv
from runner.targets import Target, setup_of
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
        return partial(self._run, Rwkv(checkpoint, backend, self.tokenizer, self.offline))

    def _run(self, model: Rwkv) -> dict[str, float]:
        # One more than is to be read, since a prompt's last token is the first step of decoding.
        random = np.random.default_rng(self.seed)
        prompt = random.integers(model._network.vocabulary, size=self.prompt_tokens + 1).tolist()
        reading = model.generate(prompt, max_tokens=0)
        reading.read()
        write = partial(model.generate, max_tokens=self.max_tokens, temperature=0, ignore_eos=True)
        rows = [write(state=reading.state) for _ in range(self.batch_size)]
        began = time.perf_counter()
        for generation in model.batch(rows, self.batch_size):
            generation.read()
        steps_per_s = self.max_tokens / (time.perf_counter() - began)
        return {
            "prefill_tokens_per_s": self.prompt_tokens / reading.timings["prefill_s"],
            "decode_tokens_per_s": steps_per_s * self.batch_size,
            "bandwidth_gb_per_s": steps_per_s * _matrix_bytes(model._network) / 1e9,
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
        whisper = Whisper(checkpoint, backend)
        if self.max_tokens > (room := len(whisper._network.decoder.positions)):
            raise UsageError(f"Whisper's decoder holds at most {room} tokens")
        return lambda: self._run_network(whisper) | self._transcribe(whisper)

    def _run_network(self, whisper: Whisper) -> dict[str, float]:
        encoder, decoder = whisper._network.encoder, whisper._network.decoder
        random = np.random.default_rng(self.seed)
        mel = random.random((self.batch_size, WINDOW_FRAMES, encoder.mel_bins), np.float32)
        tokens = random.integers(decoder.vocabulary, size=(self.max_tokens, self.batch_size, 1))
        began = time.perf_counter()
        audio = decoder.listen(encoder(mel))
        heard = time.perf_counter()
        rows = DecoderRows(decoder, audio, range(self.batch_size))
        for ids in tokens:
            mx.eval(decoder.logits(rows.feed(ids)))
        ended = time.perf_counter()
        # A step reads the audio's keys and values in place of the matrices that made them.
        makers = [block.cross_attn[name] for block in decoder.blocks for name in ("key", "value")]
        read = _matrix_bytes(decoder) - sum(map(_matrix_bytes, makers))
        read += sum(part.nbytes for pair in audio for part in pair)
        steps_per_s = self.max_tokens / (ended - heard)
        return {
            "real_time_factor": (ended - began) / (self.batch_size * WINDOW_SAMPLES / SAMPLE_RATE),
            "encode_s_per_window": (heard - began) / self.batch_size,
            "decode_tokens_per_s": steps_per_s * self.batch_size,
            "bandwidth_gb_per_s": steps_per_s * read / 1e9,
        }

    def _transcribe(self, whisper: Whisper) -> dict[str, float]:
        heard = busy = 0.0
        for path in self.recordings:
            transcription = whisper.transcribe(path, raw_rate=self.raw_rate, seed=self.seed)
            for _ in transcription:
                pass
            heard += transcription.position
            busy += transcription.timings["transcribe_s"]
        if self.recordings and not heard:
            raise InputError("the recordings are empty, so they have no real-time factor")
        return {"real_time_factor": busy / heard} if heard else {}


def bench(
    work: RwkvBench | WhisperBench,
    targets: Sequence[Target],
    threads: int | None,
    warmup: int,
    runs: int,
) -> Iterator[dict[str, Any]]:
    """A result for each target, as JSON. One that fails has a `failure`, and the rest go on."""
    work.open()  # so that no load time holds a download
    for target in targets:
        try:
            yield isolated(partial(_measure, work, target, threads, warmup, runs))
        except BackendError as error:
            yield {**target._asdict(), "failure": str(error)}


def _measure(
    work: RwkvBench | WhisperBench, target: Target, threads: int | None, warmup: int, runs: int
) -> dict[str, Any]:
    began = time.perf_counter()
    checkpoint, backend = prepare(work.open, *target, threads)
    run = work.load(checkpoint, backend)
    load_s = time.perf_counter() - began
    taken = [run() for _ in range(warmup + runs)][warmup:]
    return {
        **setup_of(backend),
        "failure": None,
        "load_s": load_s,
        **{name: _spread([figures[name] for figures in taken]) for name in taken[0]},
        "peak_memory_bytes": _peak_resident_bytes(),
        "peak_gpu_memory_bytes": mx.get_peak_memory() if backend.device == mx.gpu else None,
    }


def _spread(values: list[float]) -> dict[str, Any]:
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
