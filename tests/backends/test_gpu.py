"""The GPU backend on each GPU present, and its kernels' text on the CPU where there is none."""

import shutil
import sys

import mlx.core as mx
import numpy as np
import pytest

import runner
from runner.backends import open_backend
from runner.backends.gpu.checks import CHECKS
from runner.models.builder import Builder
from runner.models.layers import Linear
from runner.models.rwkv.network import RwkvNetwork
from support.checkpoints import whisper_logits
from support.emulator import Emulated
from support.kernel_cases import CASES, Bench, exact
from support.random_weights import RWKV_VERSIONS, random_rwkv, random_whisper

pytestmark = pytest.mark.filterwarnings("error::runner.RunnerWarning")  # no quiet fallback

STATUS = {status.name: status for status in runner.list_backends()}
GPUS = [name for name in ("metal", "cuda") if STATUS[name].available]
emulates = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="the emulator needs Linux and g++"
)
needs_gpu = pytest.mark.skipif(not GPUS, reason="this machine has no GPU")
# Of the largest logit: a few hundred roundings to 24, 11 or 8 bits.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2, "int8": 1e-2, "int4": 1e-2}


@pytest.fixture(params=GPUS or [pytest.param("emulated", marks=emulates)])
def open_gpu(request):
    return Emulated if request.param == "emulated" else lambda p: open_backend(request.param, p)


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


@pytest.mark.parametrize("precision", TOLERANCES if GPUS else ["float16", "int4"])
def test_every_kernel_passes_its_check(open_gpu, precision):
    backend = open_gpu(precision)
    assert all(backend.works(kernel) for kernel in CHECKS)


@emulates
@pytest.mark.parametrize(
    ("kernel", "case", "fault", "complaint"),
    [
        ("wkv7", "wkv7-2-7-3-8-later", ("- overwrites", "+ overwrites"), "differs from its plain"),
        ("wkv4", "wkv4-2-37-1", ("float top", "flat top"), "did not run .*flat"),
        ("cached_attention", "cached_attention-1-2-64", ("store(own + W", "//"), "differs"),
    ],
)
def test_a_faulty_kernel_warns_once_and_the_plain_one_answers(kernel, case, fault, complaint):
    class Faulty(Emulated):
        def edit(self, body):
            return body.replace(*fault)

    backend = Faulty("float32")
    with pytest.warns(runner.RunnerWarning, match=f"{kernel} kernel {complaint}") as caught:
        pairs = [*CASES[case](Bench(backend)), *CASES[case](Bench(backend))]
    assert len(caught) == 1
    for found, expected in pairs:
        np.testing.assert_allclose(*exact(found), expected, atol=1e-4)


def test_an_input_may_start_at_any_address(open_gpu):
    backend, random = open_gpu("float32"), np.random.default_rng(0)
    flat, weight = random.normal(size=67).astype(np.float32), random.normal(size=(8, 64))
    with backend.active():
        x = mx.array(flat)[3:].reshape(1, 1, 64)
        product = Linear(backend, weight)(x)
        answer = backend.attention(x, backend.keys_values(x, x, 1))
    assert miss(np.array(product)[0, 0], weight @ flat[3:]) < 1e-5
    assert miss(np.array(answer)[0, 0], flat[3:]) < 1e-5


def test_merged_decoding_steps_give_the_plain_logits(open_gpu):
    assert_rwkv_agrees(open_gpu("float32"), random_rwkv("7", width=64), 2, [1, 1])


@emulates
def test_a_decoding_step_of_rwkv7_merges_its_norms_shifts_and_low_ranks():
    network = RwkvNetwork(Builder(random_rwkv("7", width=64), Emulated("float32")))
    state, ids = network.new_state(2), [[1], [2]]
    expected, _ = network(ids, state)
    launch = network.backend.launch

    def spoil_unmerged(plan):
        merged = {"NORM_WIDTH", "EXPANSIONS"} & set(plan.macros) or "residual" in plan.inputs
        outputs = launch(plan)
        # Only the embedding and its norm may also reach the result.
        kept = merged or plan.kernel == "embed" or plan.inputs.get("weight") is network.ln0.weight
        return outputs if kept else [output * mx.nan for output in outputs]

    network.backend.launch = spoil_unmerged
    found, after = network(ids, state)
    np.testing.assert_array_equal(found, expected)
    assert all(np.isfinite(part).all() for part in after)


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
    tensors = {
        name.replace("mlp.0", "mlp1").replace("mlp.2", "mlp2"): (
            tensor.swapaxes(1, 2) if tensor.ndim == 3 else tensor
        )
        for name, tensor in random_whisper().items()
    }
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
