"""Time our decoding loops on the GPU beside transformers and the `rwkv` package.

Weights are random and full-size. Each figure is the median of warmed-up runs. The peers need
PyTorch with CUDA, and nvcc for the `rwkv` package's kernel; `--alone` leaves them out.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np

import runner
from runner.backends import open_backend
from runner.models.builder import Builder
from runner.models.whisper.network import WhisperNetwork
from runner.models.whisper.rows import DecoderRows
from runner.models.whisper.rules import Rules
from runner.models.whisper.search import Search, sample
from runner.models.whisper.vocabulary import Vocabulary
from runner.weights.checkpoint import Checkpoint

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.checkpoints import whisper_tokenizer
from support.random_weights import random_rwkv, random_whisper

TOKENS, PROMPT = 100, 4096
RANKS = {16: 96, 8: 64, 24: 256}  # the test model's low ranks, and RWKV-7 1.5B's
RANDOM = np.random.default_rng(0)
POOL = RANDOM.standard_normal(2**22, np.float32)


def enlarge(small, sizes, depths):
    """A one-block test model with each size replaced, and each stack of blocks deepened."""
    tensors = {}
    for name, tensor in small.items():
        shape = [sizes.get(size, size) for size in tensor.shape]
        if tensor.ndim > 1 and min(shape[:2]) > 32:
            spread = 0.5 * (shape[1] if name.endswith("weight") else shape[0]) ** -0.5
            tensor = POOL * spread
        tensor = np.resize(tensor.astype(np.float16), shape)
        depth = next((depth for stem, depth in depths.items() if name.startswith(stem)), 1)
        for block in range(1 if ".ln0." in name else depth):
            tensors[name.replace("blocks.0.", f"blocks.{block}.")] = tensor
    return tensors


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def median(work, runs=5):
    """The median time, and how much longer the first run took."""
    first = timed(work)
    usual = statistics.median(timed(work) for _ in range(runs))
    return usual, first - usual


def report(what, figure):
    print(f"{what:<52} {figure}", flush=True)


def copy_rate():
    """Bytes a second, read plus written: what this card's memory can do."""
    source = mx.ones(2**28)
    seconds, _ = median(lambda: mx.eval([source + step for step in range(4)]))
    return 8 * source.nbytes / seconds


def rwkv_weights():
    sizes = {128: 2048, 256: 8192, 2: 32, 300: 65536, **RANKS}
    return enlarge(random_rwkv("7", layers=1, vocabulary=300), sizes, {"blocks.": 24})


def bench_rwkv(backend, tensors):
    model = runner.Rwkv(Checkpoint("random", tensors), backend)
    prompt = RANDOM.integers(1, 65000, PROMPT + 1).tolist()

    def generation(ids, tokens, temperature=0):
        return model.generate(ids, max_tokens=tokens, temperature=temperature, ignore_eos=True)

    prefill, first_prefill = median(lambda: generation(prompt, 0).read())
    decode, first_decode = median(lambda: generation([1], 2 * TOKENS).read())
    sampled, first_sampled = median(lambda: generation([1], TOKENS, 1).read(), 3)
    batch, _ = median(
        lambda: list(model.batch((generation([1], TOKENS) for _ in range(16)), 16)), 3
    )
    report("RWKV-7 1.5B prefill", f"{PROMPT / prefill:.0f} tokens/s")
    report("RWKV-7 1.5B decode", f"{2 * TOKENS / decode:.0f} tokens/s")
    report("RWKV-7 1.5B decode, sampled with top-p", f"{TOKENS / sampled:.0f} tokens/s")
    report("RWKV-7 1.5B decode, batch of 16", f"{16 * TOKENS / batch:.0f} tokens/s")
    report("RWKV first-run compile time", f"{first_prefill + first_decode + first_sampled:.1f} s")
    if not backend.bits:
        size = sum(tensor.size for name, tensor in tensors.items() if name != "emb.weight")
        rate, limit = size * backend.dtype.size * 2 * TOKENS / decode, copy_rate()
        share = f"{rate / 1e9:.0f} of {limit / 1e9:.0f} GB/s ({rate / limit:.0%})"
        report("RWKV-7 1.5B decode, memory bandwidth", share)


def bench_rwkv_package(tensors, folder):
    os.environ.update(RWKV_V7_ON="1", RWKV_JIT_ON="1", RWKV_CUDA_ON="1")
    import torch

    torch.save({name: torch.from_numpy(value) for name, value in tensors.items()}, folder / "m.pth")
    with contextlib.redirect_stdout(sys.stderr):
        from rwkv.model import RWKV

        model = RWKV(str(folder / "m"), "cuda fp16")
    prompt = RANDOM.integers(1, 65000, PROMPT).tolist()

    def decode():
        token, state = 1, None
        for _ in range(TOKENS // 2):
            logits, state = model.forward([token], state)
            token = logits.argmax().item()

    prefill, _ = median(lambda: model.forward(prompt, None)[0].argmax().item())
    report("rwkv package prefill", f"{PROMPT / prefill:.0f} tokens/s")
    report("rwkv package decode", f"{TOKENS // 2 / median(decode, 3)[0]:.0f} tokens/s")


def our_whisper(backend, folder):
    small = random_whisper(layers=1, mel_bins=80, vocabulary=1864)
    sizes = {128: 1280, 512: 5120, 80: 128, 1864: 51866}
    large = enlarge(small, sizes, {"encoder.blocks.": 32, "decoder.blocks.": 4})
    tensors = {
        name.replace("mlp.0", "mlp1").replace("mlp.2", "mlp2"): (
            tensor.swapaxes(1, 2) if tensor.ndim == 3 else tensor
        )
        for name, tensor in large.items()
    }
    network = WhisperNetwork(Builder(tensors, backend))
    (folder / "tokenizer.json").write_bytes(whisper_tokenizer(51866))
    vocabulary = Vocabulary(folder / "tokenizer.json", 51866)
    vocabulary.suppressed.append(vocabulary.end)
    rules = Rules(vocabulary, backend.xp)

    def transcribe(mel):
        audio = network.decoder.listen(network.encoder(mel))
        rows = DecoderRows(network.decoder, audio, range(len(mel)))
        stream = rows.feed(np.full((len(mel), 3), vocabulary.start))
        search = Search(rows, rules, rules.begin([0] * len(mel)), TOKENS, cut_loops=False)
        found = sample(search, stream, 0, [[0]] * len(mel))
        assert all(len(hypothesis.tokens) == TOKENS for hypothesis in found)

    return transcribe


def transformers_whisper():
    """A bare greedy loop, which is quicker than `generate`: no logit rules, and no host read."""
    import torch
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    halves = {"attention_heads": 20, "ffn_dim": 5120}
    config = WhisperConfig(
        vocab_size=51866,
        num_mel_bins=128,
        d_model=1280,
        encoder_layers=32,
        decoder_layers=4,
        attn_implementation="sdpa",
        **{f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in halves.items()},
    )
    with torch.device("cuda"):
        model = WhisperForConditionalGeneration(config).half().eval()

    @torch.inference_mode()
    def transcribe(mel):
        heard = model.model.encoder(torch.from_numpy(mel).cuda().half().mT)
        ids, cache = torch.ones((len(mel), 3), dtype=torch.long, device="cuda"), None
        for _ in range(TOKENS):
            step = model(encoder_outputs=heard, decoder_input_ids=ids, past_key_values=cache)
            ids, cache = step.logits[:, -1:].argmax(-1), step.past_key_values
        torch.cuda.synchronize()

    return transcribe


def bench_whisper(contenders):
    """In turns: one window's time is mostly the host's, whose speed drifts."""
    for windows in (1, 16):
        mel = RANDOM.uniform(-1, 1, (windows, 3000, 128)).astype(np.float32)
        works = {name: partial(transcribe, mel) for name, transcribe in contenders.items()}
        rounds = [{name: timed(work) for name, work in works.items()} for _ in range(10)]
        for name in works:
            first, *times = (1e3 * each[name] for each in rounds)
            usual = statistics.median(times)
            figure = f"{usual:.0f} ms ({min(times):.0f} to {max(times):.0f}), first {first:.0f}"
            report(f"Whisper turbo, {windows} x {TOKENS} tokens, {name}", figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["rwkv", "whisper"])
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    options = parser.parse_args()
    backend = open_backend("metal" if sys.platform == "darwin" else "cuda", options.precision)
    report(backend.find_device(), f"{backend.name}, {backend.precision}, MLX {mx.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        tensors = None if options.only == "whisper" else rwkv_weights()
        if tensors:
            bench_rwkv(backend, tensors)
        if options.only != "rwkv":
            peers = {} if options.alone else {"transformers": transformers_whisper()}
            bench_whisper({"runner": our_whisper(backend, folder)} | peers)
        if tensors and not options.alone:
            bench_rwkv_package(tensors, folder)


if __name__ == "__main__":
    main()
