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
from runner.models.layers import Conv1d, Linear, grouped_linear
from runner.models.whisper.network import EncoderBlock, Placement, WhisperNetwork
from runner.models.whisper.tokenizer import Tokenizer
from runner.text.model import RwkvModel
from runner.weights.checkpoint import Checkpoint
from support import float64
from support.checkpoints import whisper_tokenizer
from support.emulator import EmulatedCuda, emulates
from support.kernel_cases import exact
from support.random_weights import in_mlx_layout, random_rwkv, random_whisper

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
@pytest.mark.parametrize("rows", [1, 2, 7, 32, 70, 400])
@pytest.mark.parametrize(
    ("version", "precision"),
    [("7", "float16"), ("7", "int8"), ("4", "float16"), ("5.2", "int4"), ("6", "bfloat16")],
)
def test_a_replayed_step_gives_the_cpus_logits(version, precision, rows):
    def logits(backend):
        network = rwkv_on(backend, version, width=640)._model.network
        step, ids = backend.compile_step(network.step), np.arange(rows, dtype=np.int32) % 250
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


def whisper_on(backend, **sizes):
    return WhisperNetwork(Builder(in_mlx_layout(random_whisper(**sizes)), backend))


def watch_indexing(monkeypatch):
    """A list that gains every index given to an MLX array from now on."""
    indices, getitem = [], mx.array.__getitem__
    monkeypatch.setattr(mx.array, "__getitem__", lambda *a: indices.append(a[1]) or getitem(*a))
    return indices


def test_prompts_and_rows_of_results_need_no_gather_which_takes_mlx_seconds_to_compile(
    open_cuda, monkeypatch
):
    backend = open_cuda("float16")
    model, decoder = rwkv_on(backend), whisper_on(backend, width=64, layers=1).decoder
    step = backend.compile_step(lambda rows, shared: (rows + 1, shared))
    ids, zero = np.int32([[3, 4]]), np.zeros(1, np.int32)
    placement = Placement(np.arange(1, decoder.n_text_ctx + 1, dtype=np.int32)[None], zero, None)

    def use():
        generation = model.generate([1, 2], max_tokens=0)
        assert (generation.read(), bool(generation.state)) == ("", True)
        with backend.active():
            decoder(ids, zero, placement, decoder.new_cache(1), decoder.new_audio(1))
            assert step(np.int32([[1], [2]]))[0][1].tolist() == [3]

    use()  # which checks the kernels, against gathers on the CPU
    indices = watch_indexing(monkeypatch)
    use()
    parts = [part for each in indices if type(each) is tuple for part in each]
    assert {type(each) for each in indices} <= {slice, tuple} and indices
    assert not any(isinstance(part, mx.array) for part in parts)


def test_an_encoder_that_is_not_replayed_needs_no_gather_either(monkeypatch):
    encoder = whisper_on(open_backend("cpu"), width=64, layers=1).encoder
    indices = watch_indexing(monkeypatch)
    assert encoder(np.zeros((2, 3000, 80))).shape == (2, 1500, 64)
    assert indices and int not in {type(each) for each in indices}


@needs_cuda
def test_whisper_windows_and_beams_that_come_and_go_get_the_cpus_tokens(tokenizer):
    mels = np.random.default_rng(0).uniform(-1, 1, (3, 3000, 80)).astype(np.float32)

    def decoded(backend):
        engine = WhisperEngine(whisper_on(backend), 3, 7)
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
    tensors = in_mlx_layout(random_whisper(layers=1))
    random = np.random.default_rng(0)
    mel = random.uniform(-1, 1, (3, 3000, 80) if HAS_CUDA else (1, 140, 80)).astype(np.float32)

    def features(backend):
        builder = Builder(tensors, backend) / "encoder"
        with backend.active():
            conv = Conv1d(backend, tensors["encoder.conv1.weight"], stride=2)
            block = EncoderBlock(builder / "blocks" / 0, 128)
            step = backend.compile_step(lambda x, shared: (block(conv(mx.array(x))), shared))
            return np.array(step(mel)[0][:].astype(mx.float32))

    backend = open_cuda(precision)
    expected = features(open_backend("cpu", precision if backend.bits else "float32"))
    tolerance = 4e-2 if precision == "bfloat16" else 5e-3
    assert np.abs(features(backend) - expected).max() < tolerance * np.abs(expected).max()
    assert all_replayed(backend) or not backend.has_warpgroups


def replayed_by(kernel, backend, function, *arrays):
    """The function's results, from a step that is sure to have launched that kernel."""
    if not backend.has_warpgroups:
        pytest.skip("this card is not a Hopper")
    step = backend.compile_step(lambda rows, shared: (function(*map(mx.array, rows)), shared))
    with backend.active():
        results = exact(*(each[:] for each in step(arrays)[0]))
    [trace] = backend.replayer.traces.values()
    assert kernel in {program.kernel for program in trace.plan.recording.programs}
    return results


def rounded(backend, values):
    return np.array(mx.array(values, backend.dtype).astype(mx.float32))


# Of the largest value: a rounding of the result, and for attention one of each share.
HALVES = [("float16", 1e-3), *[("bfloat16", 8e-3)] * HAS_CUDA]
# Rows; then each layer's inputs, outputs and activation. Every edge of a tile is ragged in some.
TILED = [(1030, [(72, 16, "gelu"), (8, 144, "none"), (136, 32, "tanh")])]
if HAS_CUDA:
    TILED += [
        (6000, [(1280, 5120, "gelu")]),
        (512, [(2048, 2048, "none"), (2048, 96, "tanh"), (2048, 256, "sigmoid")]),
        (70, [(96, 4096, "sigmoid"), (480, 4112, "relu2"), (64, 2048, "silu")]),
    ]


@pytest.mark.parametrize(("precision", "tolerance"), HALVES)
@pytest.mark.parametrize(("rows", "shapes"), TILED)
def test_tiled_layers_match_float64(open_cuda, precision, tolerance, rows, shapes):
    backend, random = open_cuda(precision), np.random.default_rng(0)
    layers, inputs, expected = [], [], []
    for n, (width, outputs, activation) in enumerate(shapes):
        x = rounded(backend, random.normal(0, 2, (1, rows, width)))
        weight = rounded(backend, random.normal(0, width**-0.5, (outputs, width)))
        bias = random.normal(size=outputs).astype(np.float32) * (n != 1)
        layers.append(Linear(backend, weight, bias if n != 1 else None, activation))
        inputs.append(x)
        expected.append(float64.ACTIVATIONS[activation](x.astype(float) @ weight.T + bias))
    found = replayed_by("tiled_linear", backend, lambda *x: grouped_linear(layers, x), *inputs)
    for ours, right in zip(found, expected, strict=True):
        assert np.abs(ours - right).max() < tolerance * np.abs(right).max()


def test_a_tiled_layer_adds_its_gelu_to_a_residual_within_the_fits_error(open_cuda):
    backend = open_cuda("float16")
    x = rounded(backend, np.r_[np.linspace(-12, 12, 1096), -6e4, -90, 90, 6e4])[None, :, None]
    residual = np.random.default_rng(0).normal(size=(1, 1100, 16)).astype(np.float32)
    layer = Linear(backend, np.full((16, 8), 1 / 8), None, "gelu")
    arrays = x.repeat(8, axis=2), residual
    [found] = replayed_by("tiled_linear", backend, lambda x, r: [layer(x, residual=r)], *arrays)
    expected = float64.ACTIVATIONS["gelu"](x.astype(float)) + residual
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=5e-5)


@pytest.mark.parametrize(("precision", "tolerance"), HALVES)
@pytest.mark.parametrize(
    ("items", "time", "length", "heads"), [(2, 200, 270, 1), *[(3, 1500, 1500, 6)] * HAS_CUDA]
)
def test_many_queries_match_float64_when_later_keys_score_far_higher(
    open_cuda, precision, tolerance, items, time, length, heads
):
    backend, random = open_cuda(precision), np.random.default_rng(0)
    q, k, v = (random.normal(size=(items, n, heads * 64)) for n in (time, length, length))
    q *= np.geomspace(0.1, 30, time)[:, None]  # so some warps keep their first reference
    k *= np.linspace(0.3, 2, length)[:, None]
    q, k, v = (rounded(backend, each) for each in (q, k, v))
    v[-1] = np.nan  # which the item before must not see, past its own end

    def attend(q, k, v):
        return [backend.attention(q, backend.keys_values(k, v, heads))]

    [found] = replayed_by("flash_attention", backend, attend, q, k, v)
    expected = float64.attention(*(each[:-1].astype(float) for each in (q, k, v)), heads)
    assert np.abs(found[:-1] - expected).max() < tolerance * np.abs(expected).max()
    assert np.isnan(found[-1]).all()


@emulates
def test_a_step_whose_program_does_not_build_is_left_to_mlx():
    class Limited(EmulatedCuda):
        def edit(self, program, body):
            return "#error too many registers\n" if program.kernel == "reduce" else body

    backend = Limited("float32")
    step = backend.compile_step(lambda rows, shared: (rows.sum(axis=1), shared))
    with backend.active(), pytest.warns(runner.RunnerWarning, match="reduce kernel did not build"):
        assert step(np.float32([[1, 2], [3, 4]]))[0].tolist() == [3, 7]
