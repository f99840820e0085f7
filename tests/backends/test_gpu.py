"""The GPU backend on each GPU present, and its kernels' text on the CPU where there is none."""

import gc
import weakref
from functools import partial

import mlx.core as mx
import numpy as np
import pytest

import runner
from runner.backends import open_backend
from runner.backends.gpu.checks import CHECKS
from runner.backends.gpu.kernels import wkv
from runner.models.builder import Builder
from runner.models.layers import Linear, SparseLinear
from runner.models.rwkv.network import RwkvNetwork
from runner.weights.quantize import dense, quantize
from support.checkpoints import whisper_logits
from support.emulator import Emulated, EmulatedCuda, emulates
from support.kernel_cases import CASES, Bench, exact, wkv6, wkv7
from support.random_weights import RWKV_VERSIONS, in_mlx_layout, random_rwkv, random_whisper

pytestmark = pytest.mark.filterwarnings("error::runner.RunnerWarning")  # no quiet fallback

STATUS = {status.name: status for status in runner.list_backends()}
GPUS = [name for name in ("metal", "cuda") if STATUS[name].available]
needs_gpu = pytest.mark.skipif(not GPUS, reason="this machine has no GPU")
# Of the largest logit: a few hundred roundings to 24, 11 or 8 bits.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2, "int8": 1e-2, "int4": 1e-2}


@pytest.fixture(params=GPUS or [pytest.param("emulated", marks=emulates)])
def open_gpu(request):
    return EmulatedCuda if request.param == "emulated" else partial(open_backend, request.param)


def reference(precision):
    return open_backend("cpu", precision if precision.startswith("int") else "float32")


def miss(found, expected):
    return np.abs(found - expected).max() / np.abs(expected).max()


def logits_in_pieces(tensors, backend, ids, lengths):
    network = RwkvNetwork(Builder(tensors, backend))
    state, logits = network.new_state(len(ids)), []
    for piece in np.split(ids, np.cumsum(lengths)[:-1], axis=1):
        features, state = network(piece, state)
        logits.append(np.array(network.logits(features)))
    assert all(part.dtype == mx.float32 for part in state)
    return np.concatenate(logits, axis=1)


def assert_rwkv_agrees(backend, tensors, batch, lengths):
    ids = np.random.default_rng(0).integers(256, size=(batch, sum(lengths)))
    expected = logits_in_pieces(tensors, reference(backend.precision), ids, lengths)
    found = logits_in_pieces(tensors, backend, ids, lengths)
    assert miss(found, expected) < TOLERANCES[backend.precision]


@pytest.mark.parametrize("name", [name for name in ("metal", "cuda") if name not in GPUS])
def test_a_missing_gpu_is_an_error_before_any_download(cli, hub, name):
    code, out, err = cli("whisper", "--backend", name, "samples/hello.wav")
    assert (code, out, hub.requests) == (1, "", [])
    assert STATUS[name].reason in err and "This machine has: cpu" in err


@needs_gpu
def test_auto_picks_the_gpu_and_16_bits():
    backend = open_backend()
    assert (backend.name, backend.precision) == (GPUS[0], "float16")


@pytest.mark.parametrize("precision", TOLERANCES if GPUS else ["float16"])
def test_every_kernel_passes_its_check(open_gpu, precision):
    backend = open_gpu(precision)
    assert all(backend.works(kernel) for kernel in CHECKS)


@emulates
@pytest.mark.parametrize(
    ("kernel", "case", "fault", "complaint"),
    [
        (
            "wkv_scan",
            "wkv7-2-7-3-8-later",
            ("- overwrite", "+ overwrite"),
            "differs from its plain",
        ),
        ("wkv4", "wkv4-2-37-1", ("float top", "flat top"), "did not run .*flat"),
        ("attention", "cached_attention-1-2-64", ("store(own + W", "//"), "differs"),
    ],
)
def test_a_faulty_kernel_warns_once_and_the_plain_one_answers(kernel, case, fault, complaint):
    class Faulty(Emulated):
        def edit(self, program, body):
            return body.replace(*fault)

    backend = Faulty("float32")
    with pytest.warns(runner.RunnerWarning, match=f"{kernel} kernel {complaint}") as caught:
        pairs = [*CASES[case](Bench(backend)), *CASES[case](Bench(backend))]
    assert len(caught) == 1
    for found, expected in pairs:
        np.testing.assert_allclose(*exact(found), expected, atol=1e-4)


@emulates
def test_a_program_that_does_not_build_falls_back_alone():
    launched = []

    class Limited(Emulated):
        def edit(self, program, body):
            return "#error too many registers\n" if ("WIDTH", 37) in program.macros else body

        def launch(self, launch):
            launched.append(launch.macros["WIDTH"])
            return super().launch(launch)

    bench = Bench(Limited("float32"))
    with pytest.warns(runner.RunnerWarning, match="layer_norm kernel did not build .*registers"):
        pairs = [*CASES["layer_norm-(2,3,37)"](bench), *CASES["layer_norm-(1,1,64)"](bench)]
    assert 64 in launched and 37 not in launched
    for found, expected in pairs:
        np.testing.assert_allclose(*exact(found), expected, atol=1e-4)


def test_stock_kernels_leave_every_operation_to_mlx(open_gpu, monkeypatch):
    monkeypatch.setenv("RUNNER_KERNELS", "stock")
    backend = open_gpu("float32")
    backend.build = None  # every kernel of ours is built before it is launched
    assert_rwkv_agrees(backend, random_rwkv("7", width=64), 2, [3, 1])


# Rows, inputs and outputs: each tiling, with ragged edges in all three.
PRODUCTS = [(1, 2048, 24), (13, 1280, 40), (32, 96, 136)]
if GPUS:
    PRODUCTS += [(8, 8192, 2048), (16, 2048, 8200), (29, 1280, 6150), (3, 5120, 1280), (5, 384, 99)]


@pytest.mark.parametrize("shape", PRODUCTS, ids=str)
@pytest.mark.parametrize("precision", ["float16", "int4", *["bfloat16", "int8"] * len(GPUS)])
def test_a_product_of_few_rows_loses_only_the_rounding_of_its_operands(open_gpu, precision, shape):
    backend, random, (rows, inputs, outputs) = open_gpu(precision), np.random.default_rng(0), shape
    # These fit in bfloat16, so only quantised weights are rounded.
    x, weight = (random.integers(-64, 64, (n, inputs)) / 64 for n in (rows, outputs))
    residual, bias = random.normal(size=(rows, outputs)), random.normal(size=outputs)
    with backend.active():
        layer = Linear(backend, weight, bias)
        y = layer(mx.array(x, mx.float32), residual=mx.array(residual, mx.float32))
    if bits := layer.projection.matrix.bits:
        weight = dense(quantize(weight, bits)).astype(float)
    ours = backend.name != "metal" or rows == 1  # MLX's own product rounds its sums too
    tolerance = (1e-3 if bits else 1e-5) if ours else TOLERANCES[precision]
    assert miss(np.array(y), x @ weight.T + bias + residual) < tolerance


@pytest.mark.parametrize(("rows", "zeros"), [(1, 0.9), (1, 0), (2, 0.5), (2, 1)])
def test_skipping_an_inputs_zeros_changes_no_sum(open_gpu, rows, zeros):
    backend, random = open_gpu("float16"), np.random.default_rng(0)
    x, weight = (random.integers(-64, 64, (n, 2100)) / 64 for n in (rows, 32))
    x, residual = x * (random.random(x.shape) >= zeros), random.normal(size=(rows, 32))
    with backend.active():
        y = SparseLinear(Linear(backend, weight))(
            mx.array(x, mx.float16), residual=mx.array(residual)
        )
    assert miss(np.array(y), x @ weight.T + residual) < (1e-3 if backend.name == "metal" else 1e-5)


def test_an_input_may_start_at_any_address(open_gpu):
    backend, random = open_gpu("float32"), np.random.default_rng(0)
    flat, weight = random.normal(size=67).astype(np.float32), random.normal(size=(8, 64))
    with backend.active():
        x = mx.array(flat)[3:].reshape(1, 1, 64)
        product = Linear(backend, weight)(x)
        answer = backend.attention(x, backend.keys_values(x, x, 1))
    assert miss(np.array(product)[0, 0], weight @ flat[3:]) < 1e-5
    assert miss(np.array(answer)[0, 0], flat[3:]) < 1e-5


@pytest.mark.parametrize("parts", [4, 8])
@pytest.mark.parametrize("size", wkv.STEP_HEAD_SIZES)
@pytest.mark.parametrize(("case", "variant"), [(wkv6, 6), (wkv7, "later")])
def test_the_recurrence_is_right_in_the_tilings_of_large_batches(
    open_gpu, monkeypatch, case, variant, size, parts
):
    monkeypatch.setattr(wkv, "step_parts", lambda blocks: parts)
    backend = open_gpu("float32")
    with backend.active():
        pairs = list(case(Bench(backend), 3, 1, 2, size, variant))
        assert pairs and all(miss(*exact(found), expected) < 1e-5 for found, expected in pairs)


@emulates
def test_a_block_of_rwkv7_decodes_one_row_in_five_fused_launches():
    backend, tensors = Emulated("float32"), random_rwkv("7", width=64)
    assert_rwkv_agrees(backend, tensors, 1, [1, 1])
    network, launch, kernels = RwkvNetwork(Builder(tensors, backend)), backend.launch, []
    backend.launch = lambda each: kernels.append(each.kernel) or launch(each)
    network([[1]], network.new_state())
    assert kernels == ["embed", "layer_norm", *["gemv", "wkv_step", "gemv", "gemv", "gemv"] * 2]


@needs_gpu
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("version", RWKV_VERSIONS)
def test_rwkv_agrees_with_the_cpu_through_prompts_and_steps(open_gpu, version, precision):
    assert_rwkv_agrees(open_gpu(precision), random_rwkv(version, width=64), 1, [40, 3, 1, 1])


@needs_gpu
@pytest.mark.parametrize("batch", [3, 9, 40])
def test_a_batch_of_any_size_agrees_with_the_cpu(open_gpu, batch):
    assert_rwkv_agrees(open_gpu("float32"), random_rwkv("7"), batch, [2, 1, 1])


@needs_gpu
@pytest.mark.parametrize("precision", TOLERANCES)
def test_whisper_agrees_with_the_cpu(open_gpu, precision):
    tensors = in_mlx_layout(random_whisper())
    expected = whisper_logits(tensors, reference(precision))
    assert miss(whisper_logits(tensors, open_gpu(precision)), expected) < TOLERANCES[precision]


@needs_gpu
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
@pytest.mark.parametrize("version", ["4", "6", "7"])
def test_a_deep_rwkv_whose_stream_outgrows_float16_reads_a_long_prompt(
    open_gpu, version, precision
):
    tensors = random_rwkv(version, layers=32)
    for name in tensors:
        if name.endswith(("att.output.weight", "ffn.value.weight")):
            tensors[name] *= 2**16  # so that single products, and not just their sum, pass 65504
    ids, lengths = np.random.default_rng(0).integers(256, size=(1, 8193)), [2048] * 4 + [1]
    expected = logits_in_pieces(tensors, open_gpu("float32"), ids, lengths)
    found = logits_in_pieces(tensors, open_gpu(precision), ids, lengths)
    assert np.isfinite(found).all()
    assert np.corrcoef(found.ravel(), expected.ravel())[0, 1] > 0.95


def test_a_dropped_model_leaves_a_crowded_card_before_the_next_is_loaded(open_gpu, monkeypatch):
    network = RwkvNetwork(Builder(random_rwkv("7"), open_gpu("float16")))
    backend = weakref.ref(network.backend)
    gc.collect()  # only a full collection looks at it again
    del network
    monkeypatch.setattr(mx, "get_active_memory", lambda: 1 << 40)
    open_gpu("float16")
    assert backend() is None
