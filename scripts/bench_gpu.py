"""Time RWKV and Whisper on the GPU, in turns with tuned PyTorch baselines.

Weights are random and full-size. Each figure is the median of warmed-up runs. The baselines need
PyTorch with CUDA, and are first checked against our logits; `--alone` leaves them out.
"""

import argparse
import contextlib
import gc
import io
import itertools
import shutil
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
import numpy as np

import runner
from runner.backends import open_backend
from runner.cli import commands
from runner.engine.sampler import Sampling
from runner.engine.whisper import DecodingRequest, EncodedWindow, WhisperEngine
from runner.models.whisper.network import sinusoids
from runner.speech import coverage
from runner.speech.model import WhisperModel
from runner.text.model import RwkvModel
from runner.weights.checkpoint import Checkpoint

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from support.checkpoints import whisper_tokenizer  # noqa: E402
from support.random_weights import in_mlx_layout, random_rwkv, random_whisper  # noqa: E402

TOKENS, PROMPT, HOUR = 100, 4096, 3600
# Blocks; then the width, the channel mix's, heads, and the ranks of w and a, of v, and of the gate.
RWKV_SIZES = {
    "1.5B": (24, 2048, 8192, 32, 96, 64, 256),
    "7.2B": (32, 4096, 16384, 64, 128, 96, 480),
}
RANDOM = np.random.default_rng(0)
POOL = RANDOM.standard_normal(2**22 + 1, np.float32)


def enlarge(small, sizes, depths):
    """A one-block test model with each size replaced, and each stack of blocks deepened."""
    tensors = {}
    for name, tensor in small.items():
        shape = [sizes.get(size, size) for size in tensor.shape]
        if tensor.ndim > 1 and min(shape[:2]) > 32:
            spread = 0.5 * (shape[1] if name.endswith("weight") else shape[0]) ** -0.5
            tensor = np.roll(POOL, RANDOM.integers(len(POOL))) * spread
        tensor = np.resize(tensor.astype(np.float16), shape)
        depth = next((depth for stem, depth in depths.items() if name.startswith(stem)), 1)
        for block in range(1 if ".ln0." in name else depth):
            tensors[name.replace("blocks.0.", f"blocks.{block}.")] = tensor
    return tensors


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_turns(works, runs=5):
    """For each, the median of its times, and how much longer its first run took."""
    gc.freeze()  # or each full collection would walk through all of PyTorch's objects
    rounds = [[timed(work) for work in works] for _ in range(1 + runs)]
    medians = [statistics.median(times[1:]) for times in zip(*rounds, strict=True)]
    return medians, [first - usual for first, usual in zip(rounds[0], medians, strict=True)]


def report(what, figure):
    print(f"{what:<48} {figure}", flush=True)


def compared(medians, show):
    """Our figure, then any baseline's and how many times as fast we are."""
    ours, *others = medians
    return show(ours) + "".join(f"; PyTorch {show(each)} ({each / ours:.2f}x)" for each in others)


def require_same_model(ours, theirs):
    if not np.linalg.norm(np.array(ours) - theirs) < 0.05 * np.linalg.norm(theirs):
        sys.exit("the baseline's logits are not ours")


def rwkv_weights(size, sparse):
    """Half of a random channel mix's squared ReLUs are zero, and seven in eight of a trained one's.

    If `sparse`, its inputs get a mean of 1 and its keys a negative one, to match.
    """
    depth, *sizes = RWKV_SIZES[size]
    sizes = dict(zip((128, 256, 2, 16, 8, 24), sizes, strict=True)) | {300: 65536}
    tensors = enlarge(random_rwkv("7", layers=1, vocabulary=300), sizes, {"blocks.": depth})
    if sparse:
        key = tensors["blocks.0.ffn.key.weight"]
        key, bias = key - np.float16(0.79 / key.shape[1]), np.ones(key.shape[1], np.float16)
        for block in range(depth):
            tensors[f"blocks.{block}.ffn.key.weight"], tensors[f"blocks.{block}.ln2.bias"] = (
                key,
                bias,
            )
    return tensors


def share_of_zeros(network):
    """In the channel mixes' hidden layers, on some random tokens."""
    backend, shares = network.backend, []

    def counting(x, *arguments):
        shares.append((np.array(x.astype(mx.float32)) == 0).mean())
        return backend.linear(x, *arguments)

    copy = network.rebound(lambda _: backend)  # which has compiled nothing yet
    with patch.multiple(backend, sparse_linear=counting, compile=lambda function: function):
        copy(RANDOM.integers(1, 65000, (1, PROMPT // 16)), network.new_state())
    return np.mean(shares)


def bench_rwkv(backend, options, baselines):
    tensors = rwkv_weights(options.size, not options.dense)
    loaded = RwkvModel(Checkpoint("random", tensors), backend)
    model, name = runner.Rwkv(loaded), f"RWKV-7 {options.size}"
    prompt = RANDOM.integers(1, 65000, PROMPT + 1).tolist()

    def generation(ids, tokens, temperature=0):
        return model.generate(ids, max_tokens=tokens, temperature=temperature, ignore_eos=True)

    def decode(rows, temperature=0):
        generations = [generation([1 + row], 2 * TOKENS, temperature) for row in range(rows)]
        done = [generations[0].read()] if rows == 1 else list(model.batch(generations, rows))
        assert len(done) == rows and len(generations[-1].tokens) == 2 * TOKENS

    works = [lambda: generation(prompt, 0).read(), partial(decode, 1, 1)]
    (prefill, sampled), extra = in_turns(works, 3)
    report(f"{name}, compiling at first use", f"{sum(extra):.1f} s")
    report(f"{name}, zeros in the channel mix", f"{share_of_zeros(loaded.network):.0%}")
    report(f"{name}, prefill", f"{PROMPT / prefill:,.0f} tokens/s")
    report(f"{name}, one row sampled with top-p", f"{2 * TOKENS / sampled:,.0f} tokens/s")
    peer = baselines and baselines.Rwkv7(tensors)
    for rows in options.rows:
        works = [partial(decode, rows)]
        if peer:
            theirs, network = peer.decoder(rows), loaded.network
            require_same_model(network.logits(network([[1]], network.new_state())[0]), theirs(1, 1))
            works.append(partial(theirs, 1, 2 * TOKENS))
        medians, _ = in_turns(works, 3)
        rate = lambda seconds, rows=rows: f"{rows * 2 * TOKENS / seconds:,.0f} tokens/s"  # noqa: E731
        report(f"{name}, greedy, rows: {rows}", compared(medians, rate))


def turbo_weights():
    small = random_whisper(layers=1, mel_bins=80, vocabulary=1864)
    sizes = {128: 1280, 512: 5120, 80: 128, 1864: 51866}
    tensors = enlarge(small, sizes, {"encoder.blocks.": 32, "decoder.blocks.": 4})
    return tensors | {"encoder.positional_embedding": sinusoids(1500, 1280).astype(np.float16)}


def load_turbo(tensors, backend, folder):
    ours = in_mlx_layout(tensors)
    (folder / "tokenizer.json").write_bytes(whisper_tokenizer(51866))
    return WhisperModel(Checkpoint("random", ours, tokenizer=folder / "tokenizer.json"), backend)


def bench_whisper(backend, options, baselines, folder):
    tensors = turbo_weights()
    model, peer = load_turbo(tensors, backend, folder), baselines and baselines.Whisper(tensors)
    prompt = model.tokenizer.sot_sequence("en", "transcribe")
    sampling = Sampling(processors={model.timestamp_rules: 0}, logprobs=True)

    def transcribe(mels, prompt=prompt, tokens=TOKENS):
        """No token is eot, so each window is decoded to the limit."""
        requests = [
            DecodingRequest(EncodedWindow(mel), prompt, tokens, sampling, -1) for mel in mels
        ]
        logits = []
        if tokens == 1:
            requests[0].report_logits([0], logits.append)
        WhisperEngine(model.network, len(mels), len(mels)).run(*requests)
        assert all(len(request.tokens) == tokens for request in requests)
        return logits

    for windows in options.windows:
        mels = RANDOM.uniform(-1, 1, (windows, 3000, 128)).astype(np.float32)
        works = [partial(transcribe, mels)]
        if peer:
            theirs = peer.transcriber(windows, TOKENS)
            works.append(partial(theirs, mels, prompt[0]))
        medians, extra = in_turns(works, 7)
        if peer:
            require_same_model(transcribe(mels, prompt[:1], 1)[0], theirs(mels, prompt[0], 1))
        figure = compared(medians, lambda seconds: f"{seconds * 1e3:.0f} ms")
        report(f"Turbo, {TOKENS} tokens, windows: {windows}", f"{figure}; first +{extra[0]:.1f} s")


def bench_command(backend, options, folder):
    """An hour of the recording over and over, as one WAV and as a folder of MP3s."""
    import soundfile
    import soxr

    model = load_turbo(turbo_weights(), backend, folder)
    samples, rate = soundfile.read(options.recording, dtype="float32")
    speech = np.resize(soxr.resample(samples, rate, 16000), 16000 * HOUR)
    soundfile.write(folder / "hour.wav", speech, 16000)
    part = soxr.resample(speech[: 16000 * HOUR // 30], 16000, 44100)
    soundfile.write(folder / "part.mp3", np.stack([part, part], axis=1), 44100)
    (folder / "mp3").mkdir()
    for index in range(30):
        shutil.copy(folder / "part.mp3", folder / "mp3" / f"{index}.mp3")
    zero, accept = model.tokenizer.timestamp_begin, DecodingRequest.accept
    script = [
        zero,
        *RANDOM.integers(300, 50000, TOKENS - 3).tolist(),
        zero + 1500,
        model.tokenizer.eot,
    ]

    def accept_scripted(request, token, logprob):
        """The card does all its work, but the transcript is as a trained model's would be."""
        accept(request, script[len(request.tokens)], -0.1)

    def command(source, runs=itertools.count()):  # noqa: B008
        arguments = [source, "--language", "en", "--output-dir", folder / f"out{next(runs)}"]
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            assert commands.run(["whisper", *map(str, arguments)]) == 0, errors.getvalue()

    with (
        patch.object(WhisperModel, "load", return_value=model),
        patch.object(DecodingRequest, "accept", accept_scripted),
        patch.object(coverage, "passes_screen", lambda *_: True),  # as clean speech does
    ):
        medians, _ = in_turns([partial(command, folder / name) for name in ("hour.wav", "mp3")])
    for what, seconds in zip(("an hour of WAV", "an hour in 30 MP3s"), medians, strict=True):
        report(f"Turbo, the whole command, {what}", f"{HOUR / seconds:,.0f} times real time")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["rwkv", "whisper", "command"])
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--size", choices=RWKV_SIZES, default="1.5B")
    parser.add_argument("--dense", action="store_true", help="leave RWKV's weights plainly random")
    parser.add_argument("--rows", type=int, nargs="*", default=[1, 16, 128, 512])
    parser.add_argument("--windows", type=int, nargs="*", default=[1, 16, 64])
    parser.add_argument("--recording", default=ROOT / "samples" / "hello.wav", help="mono speech")
    parser.add_argument("--alone", action="store_true", help="leave the baselines out")
    options = parser.parse_args()
    backend = open_backend("metal" if sys.platform == "darwin" else "cuda", options.precision)
    report(backend.find_device(), f"{backend.name}, {backend.precision}, MLX {mx.__version__}")
    baselines = None
    if not options.alone:
        import gpu_baselines as baselines
    with tempfile.TemporaryDirectory() as scratch:
        if options.only in (None, "whisper"):
            bench_whisper(backend, options, baselines, Path(scratch))
        if options.only in (None, "rwkv"):
            bench_rwkv(backend, options, baselines)
        if options.only in (None, "command"):
            bench_command(backend, options, Path(scratch))


if __name__ == "__main__":
    main()
