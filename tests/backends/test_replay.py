"""Steps replayed over fixed slots: on CUDA where it is present, and else in the emulator."""

import threading
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import runner
from runner.backends import open_backend
from runner.backends.gpu.replay import slot_count
from runner.engine.sampler import Sampler, Sampling
from runner.engine.timestamps import TimestampRules
from runner.engine.whisper import DecodingRequest, EncodedWindow, WhisperEngine
from runner.models.builder import Builder
from runner.models.layers import Conv1d
from runner.models.whisper.network import EncoderBlock, WhisperNetwork
from runner.models.whisper.tokenizer import Tokenizer
from runner.text.model import RwkvModel
from runner.weights.checkpoint import Checkpoint
from support.checkpoints import whisper_tokenizer
from support.emulator import EmulatedCuda, emulates
from support.random_weights import random_rwkv, random_whisper

pytestmark = pytest.mark.filterwarnings("error::runner.RunnerWarning")

HAS_CUDA = any(each.name == "cuda" and each.available for each in runner.list_backends())
needs_cuda = pytest.mark.skipif(not HAS_CUDA, reason="this machine has no NVIDIA GPU")


@pytest.fixture(params=["cuda" if HAS_CUDA else pytest.param("emulated", marks=emulates)])
def open_cuda(request):
    return partial(open_backend, "cuda") if HAS_CUDA else EmulatedCuda


def rwkv_on(backend, version="7", width=64):
    tensors = random_rwkv(version, width=width, layers=2 if HAS_CUDA else 1)
    return runner.Rwkv(RwkvModel(Checkpoint("tiny", tensors), backend))


def all_replayed(backend):
    return backend.replayer.traces and all(backend.replayer.traces.values())


def test_slots_are_few_sizes_and_little_more_than_the_rows():
    counts = [slot_count(rows) for rows in range(1, 1025)]
    assert all(rows <= count < max(rows + 8, rows * 1.125) for rows, count in enumerate(counts, 1))
    assert counts[:8] == [*range(1, 9)] and len(set(counts)) < 50


def test_mlx_operations_in_a_step_are_replayed_with_the_same_results(open_cuda):
    table = mx.array(np.random.default_rng(0).normal(size=(9, 12)).astype(np.float32))

    def function(rows, shared):
        x, ids = rows
        joined = mx.concatenate([x[:, 1::2], table[ids], mx.exp(-x)[:, :1]], axis=1)
        kept = mx.where((joined > 0) & ~(mx.arange(19) == ids[:, None]), joined, -mx.inf)
        top = mx.maximum(kept.max(axis=-1, keepdims=True), 0.5)
        return (x.reshape(-1, 3, 4).sum(axis=-1), kept / top, ids + 1, ids), shared

    backend = open_cuda("float32")
    step, x = backend.compile_step(function), np.random.default_rng(1).normal(size=(5, 12))
    rows = x.astype(np.float32), np.array([0, 8, -1, 3, 3], np.int32)
    with backend.active():
        found, expected = step(rows)[0], function([*map(mx.array, rows)], None)[0]
        for ours, plain in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours.tolist(), plain, rtol=1e-5, atol=1e-6)
    assert step.replays


def test_a_step_with_any_other_operation_is_left_to_mlx(open_cuda):
    backend = open_cuda("float32")
    double = backend.compile_step(lambda rows, shared: (rows * 2, shared))
    step = backend.compile_step(lambda rows, shared: (mx.sort(rows, axis=1), shared))
    with backend.active():
        doubled, _ = double(np.float32([[3, 1, 2], [6, 5, 4]]))
        assert step(doubled)[0].tolist() == [[2, 4, 6], [8, 10, 12]]
        assert step(step.gather([(doubled, [1])]))[0].tolist() == [[8, 10, 12]]
    assert double.replays and not step.replays


def test_results_last_while_they_are_held_and_a_steady_batch_needs_few_graphs(open_cuda):
    backend = open_cuda("float32")
    step = backend.compile_step(lambda rows, shared: (rows + 1, shared))
    with backend.active():
        first = counts = step(np.zeros(3, np.int32))[0]
        for _ in range(50):
            counts, _ = step(counts)
        assert (first.tolist(), counts.tolist()) == ([1] * 3, [51] * 3)
    assert len(backend.replayer.graphs) <= 4


def batch_of(model, size, count):
    """Rows with every kind of option, which end at different times."""
    options = [
        {"temperature": 0},
        {"top_p": 0.7, "seed": 1},
        {"top_k": 9, "temperature": 1.5, "frequency_penalty": 0.5, "repeat_penalty": 1.3},
    ]
    generations = [
        model.generate([n + 1], max_tokens=3 + n * 5 % 7, ignore_eos=True, **options[n % 3])
        for n in range(count)
    ]
    return [[token.id for token in each] for each in model.batch(generations, size)]


def test_rows_that_join_and_leave_get_the_cpus_tokens(open_cuda):
    backend, sizes = open_cuda("float32"), (70, 100) if HAS_CUDA else (9, 11)
    assert batch_of(rwkv_on(backend), *sizes) == batch_of(rwkv_on(open_backend("cpu")), *sizes)
    assert all_replayed(backend)


@needs_cuda
@pytest.mark.parametrize("rows", [1, 2, 7, 32, 70])
@pytest.mark.parametrize(
    ("version", "precision"),
    [("7", "float16"), ("7", "int8"), ("4", "float16"), ("5.2", "int4"), ("6", "bfloat16")],
)
def test_a_replayed_step_gives_the_cpus_logits(version, precision, rows):
    def logits(backend):
        network = rwkv_on(backend, version, width=640)._model.network
        step, ids = backend.compile_step(network.step), np.arange(rows, dtype=np.int32)
        with backend.active():
            _, state = network(np.arange(20)[None], network.new_state())
            state = step.gather([(state, [0])] * rows)
            for shift in range(3):
                (found, state), _ = step((ids + shift, state))
            return np.array(found[:])

    backend = open_backend("cuda", precision)
    expected = logits(open_backend("cpu", precision if backend.bits else "float32"))
    tolerance = 8e-2 if precision == "bfloat16" else 1e-2
    assert np.abs(logits(backend) - expected).max() < tolerance * np.abs(expected).max()
    assert all_replayed(backend)


@needs_cuda
def test_threads_may_share_a_model():
    model, found = rwkv_on(open_backend("cuda", "float32")), {}

    def work(size):
        found[size] = batch_of(model, size, 20)

    threads = [threading.Thread(target=work, args=(size,)) for size in (1, 3, 8, 20)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert list(found.values()) == [batch_of(rwkv_on(open_backend("cpu")), 4, 20)] * 4


@pytest.fixture
def tokenizer(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(whisper_tokenizer(1864))
    return Tokenizer(tmp_path / "tokenizer.json", 1864)


def test_the_timestamp_rules_replay_as_they_run_on_a_cpu(open_cuda, tokenizer):
    def sampled(backend):
        rules, sampler = TimestampRules(backend, tokenizer), Sampler(backend)
        random, steps = np.random.default_rng(0), []
        with backend.active():
            sampler.extend([Sampling(processors={rules: 9.0}, logprobs=True), Sampling()])
            for _ in range(12):
                logits = random.normal(0, 2, (2, tokenizer.size)).astype(np.float32)
                logits[:, tokenizer.timestamp_begin :] -= 4
                result = sampler(logits)
                sampler.advance(result.ids)
                steps.append(result.ids.tolist() + result.logprobs.tolist())
        return steps

    backend = open_cuda("float32")
    np.testing.assert_allclose(sampled(backend), sampled(open_backend("cpu")), atol=1e-5)
    assert all_replayed(backend)


@needs_cuda
def test_whisper_windows_and_beams_that_come_and_go_get_the_cpus_tokens(tokenizer):
    tensors = {
        name.replace("mlp.0", "mlp1").replace("mlp.2", "mlp2"): (
            tensor.swapaxes(1, 2) if tensor.ndim == 3 else tensor
        )
        for name, tensor in random_whisper().items()
    }
    mels = np.random.default_rng(0).uniform(-1, 1, (3, 3000, 80)).astype(np.float32)

    def decoded(backend):
        engine = WhisperEngine(WhisperNetwork(Builder(tensors, backend)), 3, 7)
        sampling = Sampling(processors={TimestampRules(backend, tokenizer): 0}, logprobs=True)
        windows = [EncodedWindow(mel) for mel in mels]
        requests = [
            DecodingRequest(windows[n % 3], [n, 5], 6 + n, sampling, tokenizer.eot, 1 + n % 4 // 3)
            for n in range(11)
        ]
        engine.run(*requests)
        return [request.hypothesis.tokens for request in requests]

    backend = open_backend("cuda", "float32")
    assert decoded(backend) == decoded(open_backend("cpu"))
    assert list(backend.replayer.traces.values()).count(None) == 1  # a float32 encoder is MLX's


@pytest.mark.parametrize("precision", ["float16", *["bfloat16", "int8"] * HAS_CUDA])
def test_a_replayed_encoder_block_gives_the_cpus_features(open_cuda, precision):
    tensors = {
        name.replace("mlp.0", "mlp1").replace("mlp.2", "mlp2"): tensor
        for name, tensor in random_whisper(layers=1).items()
    }
    random = np.random.default_rng(0)
    mel = random.uniform(-1, 1, (3, 3000, 80) if HAS_CUDA else (1, 140, 80)).astype(np.float32)

    def features(backend):
        builder = Builder(tensors, backend) / "encoder"
        with backend.active():
            conv = Conv1d(backend, tensors["encoder.conv1.weight"].swapaxes(1, 2), stride=2)
            block = EncoderBlock(builder / "blocks" / 0, 128)
            step = backend.compile_step(lambda x, shared: (block(conv(mx.array(x))), shared))
            return np.array(step(mel)[0][:].astype(mx.float32))

    backend = open_cuda(precision)
    expected = features(open_backend("cpu", precision if backend.bits else "float32"))
    tolerance = 4e-2 if precision == "bfloat16" else 5e-3
    assert np.abs(features(backend) - expected).max() < tolerance * np.abs(expected).max()
    assert all_replayed(backend) or not backend.has_warpgroups


@emulates
def test_a_step_whose_program_does_not_build_is_left_to_mlx():
    class Limited(EmulatedCuda):
        def edit(self, program, body):
            return "#error too many registers\n" if program.kernel == "reduce" else body

    backend = Limited("float32")
    step = backend.compile_step(lambda rows, shared: (rows.sum(axis=1), shared))
    with backend.active(), pytest.warns(runner.RunnerWarning, match="reduce kernel did not build"):
        assert step(np.float32([[1, 2], [3, 4]]))[0].tolist() == [3, 7]
