import mlx.core as mx
import numpy as np
import pytest

import runner
from runner.backends import accelerate, open_backend
from runner.backends.base import Backend
from runner.backends.sampling import Bans, Options, Vocabulary
from runner.backends.types import Wkv7Inputs, Wkv7Weights
from runner.models.layers import LayerNorm, Linear, SparseLinear, grouped_linear
from runner.weights.quantize import Quantized, dense, quantize
from support import float64
from support.kernel_cases import CASES, Bench, exact


@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
def test_a_row_has_the_same_bits_alone_and_in_any_batch(open_native, precision):
    bench = Bench(open_native(precision))
    layer = Linear(bench.backend, bench.host(150, 192), bench.host(150), "gelu")
    x = bench.array(111, 1, 192)
    whole = np.array(layer(x))
    for rows in range(1, 15):
        np.testing.assert_array_equal(layer(x[97 : 97 + rows]), whole[97 : 97 + rows])


def test_no_result_depends_on_the_number_of_threads(open_native):
    one, five = open_native(threads=1), open_native(threads=5)
    for case in CASES.values():
        for (alone, _), (shared, _) in zip(case(Bench(one)), case(Bench(five)), strict=True):
            np.testing.assert_array_equal(alone, shared)


@pytest.mark.parametrize("bits", [8, 4])
def test_integer_products_are_exact_on_inputs_that_fit_in_bytes(open_native, bits):
    bench = Bench(open_native(f"int{bits}"))
    x = bench.random.integers(-63, 64, (7, 128)).astype(float)
    x[:, ::64], x[:, 1::64] = 127, 0
    x[:3] = np.tile([[64, 63], [-64, -63], [127, -127]], 64)  # sums that could overflow 16 bits
    weight = bench.host(70, 128)
    weight[:2] = [[1], [-1]]
    weight[:2, ::64] *= -1
    expected = x @ dense(quantize(weight, bits)).astype(float).T
    y = Linear(bench.backend, weight)(mx.array(x, mx.float32))
    np.testing.assert_allclose(y, expected, atol=1e-6 * np.abs(expected).max())


@pytest.mark.parametrize("group", [64, 256])
def test_the_largest_sums_overflow_nothing(open_native, group):
    words = np.tile(np.array([[0xFFFFFFFF], [0x00FF00FF]], np.uint32), 64)
    scales = np.ones((2, 256 // group), np.float16)
    weight = Quantized(words, scales, scales * 0, 8)
    x = np.tile([[1, 1], [-1, -1], [1, -1], [1, 0]], 128)
    y = Linear(open_native("int8"), weight)(mx.array(x, mx.float32))
    np.testing.assert_allclose(y, x @ dense(weight).astype(float).T, rtol=1 / 127)


@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
@pytest.mark.parametrize("rows", [1, 3, 16, 40])
def test_skipping_zeros_changes_no_bit(open_native, precision, rows):
    bench = Bench(open_native(precision))
    weight = bench.host(150, 448)
    plain, sparse = Linear(bench.backend, weight), SparseLinear(Linear(bench.backend, weight))
    residual = bench.array(1, rows, 150)
    for share in 0, 0.01, 0.125, 1:
        x = bench.host(1, rows, 448) * (bench.random.random((rows, 448)) < share)
        x = mx.array(x, mx.float32)
        np.testing.assert_array_equal(sparse(x, None, residual), plain(x, None, residual))
    assert np.isnan(sparse(x * np.where(np.arange(448) == 70, np.nan, 0))).all()


@pytest.mark.parametrize("precision", ["int8", "int4"])
@pytest.mark.parametrize("rows", [0, 1, 103])
def test_a_fusion_gives_the_bits_of_its_parts(open_native, precision, rows):
    bench = Bench(backend := open_native(precision))
    norm = LayerNorm(backend, bench.host(128), bench.host(128))
    up = Linear(backend, bench.host(192, 128, scale=0.2), bench.host(192), "gelu")
    down = Linear(backend, bench.host(128, 192), bench.host(128))
    x = bench.array(1, rows, 128)
    np.testing.assert_array_equal(norm.then(x, up, up)[1], up(norm(x)))
    fused = backend.feed_forward(x, norm.norm, up.projection, down.projection)
    np.testing.assert_array_equal(fused, down(up(norm(x)), residual=x))


def test_a_quantised_layers_gelu_is_close_over_its_whole_range(open_native):
    x = np.concatenate([np.linspace(-12, 12, 4001), [-500, -90, 90, 500]]).astype(np.float32)
    y = Linear(open_native("int8"), np.zeros((len(x), 64)), x, "gelu")(mx.zeros((1, 64)))
    expected = float64.ACTIVATIONS["gelu"](x.astype(float))
    np.testing.assert_allclose(np.array(y)[0], expected, rtol=1e-6, atol=2e-4)


@pytest.mark.parametrize("length", [1, 64, 150, 1100])
@pytest.mark.parametrize("sharpness", [0.1, 1, 3])
def test_attention_in_integers_is_close_to_float64(open_native, length, sharpness):
    """Keys and values have large means, as Whisper's do."""
    bench = Bench(backend := open_native("int8"))
    q = bench.host(2, 8, 128, scale=sharpness)
    k, v = (bench.host(2, length, 128) + bench.host(128, scale=20) for _ in "kv")
    pool = backend.store_keys_values(backend.new_keys_values(3, length, 128, 2), 1, *as_mlx(k, v))
    for start, end in (0, length), (length // 2, length * 3 // 4 + 1):
        spans = mx.array([[start, end]] * 2)
        y = np.array(backend.attention(*as_mlx(q), pool, mx.array([1, 2]), spans))
        expected = float64.attention(q, k[:, start:end], v[:, start:end], 2)
        # Values vary by 1. Rounding them leaves 0.006, and a score's error grows with its size.
        assert np.sqrt(np.mean((y - expected) ** 2)) < 0.007 * (1 + sharpness)
        alone = backend.attention(*as_mlx(q[1:, 3:4]), pool, mx.array([2]), spans[:1])
        np.testing.assert_array_equal(alone, y[1:, 3:4])


@pytest.mark.parametrize("broken", range(3), ids=["queries", "keys", "values"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_attention_in_integers_does_not_hide_what_is_not_finite(open_native, broken, value):
    bench = Bench(backend := open_native("int8"))
    parts = [bench.host(2, 70, 64) for _ in "qkv"]
    parts[broken][1, 5, 9] = value
    q, k, v = as_mlx(*parts)
    y = np.array(backend.attention(q, backend.keys_values(k, v, 1)))
    assert np.isfinite(y[0]).all() and not np.isfinite(y[1, 5]).all()


def as_mlx(*arrays):
    return [mx.array(array, mx.float32) for array in arrays]


@pytest.mark.parametrize("size", [5, 1024, 3001])
def test_the_choice_of_token_is_numpys(open_native, size):
    bench = Bench(backend := open_native())
    logits = bench.host(6, size, scale=3).astype(np.float32)
    logits[0, [size // 2, -1]], logits[1, :-1], logits[2, ::2] = 20, -np.inf, -np.inf
    options = [Options(0, 1, 0, 0, 0, -1)] * 4 + [Options(0, 1, 0, 0, 0, 3)]
    options = np.array([*options, Options(0.9, 0.9, 0, 0, 0.7, -1)], np.float32)
    ids, logprobs = backend.sample(logits, options, True)
    plain_ids, plain_logprobs = Backend.sample(backend, logits, options, True)
    np.testing.assert_array_equal(ids, plain_ids)
    np.testing.assert_allclose(logprobs, plain_logprobs, atol=3e-6)


def test_the_timestamp_rules_are_numpys(open_native):
    bench, rows = Bench(backend := open_native()), 200
    logits, draw = bench.host(rows, 203, scale=3).astype(np.float32), bench.random
    vocabulary = Vocabulary(
        np.where(draw.random(203) < 0.1, -np.inf, 0).astype(np.float32), 99, 110
    )
    flags = (draw.random((rows, 1)) < share for share in (0.9, 0.3, 0.3))
    bans = Bans(*flags, *draw.integers(0, 300, (2, rows, 1), np.int32))
    with np.errstate(invalid="ignore"):
        plain = Backend.timestamp_rules(backend, logits, vocabulary, bans)
    np.testing.assert_array_equal(backend.timestamp_rules(logits, vocabulary, bans), plain)


def test_different_inputs_at_one_address_are_quantised_separately(open_native):
    bench = Bench(open_native("int8"))
    layers = [Linear(bench.backend, bench.host(8, width)) for width in (64, 256)]
    x = bench.array(1, 1, 256)
    np.testing.assert_array_equal(grouped_linear(layers, [x[..., :64], x])[1], layers[1](x))


def test_float32_weights_are_stored_in_16_bits_only_if_that_is_lossless(open_native):
    bench = Bench(open_native())
    weight = bench.host(64, 64).astype(np.float16).astype(np.float32)
    assert bench.backend.pack(weight).nbytes == weight.nbytes // 2
    weight[63, 63] = np.nextafter(weight[63, 63], np.float32(9))
    assert bench.backend.pack(weight).nbytes == weight.nbytes


def test_a_compiled_graph_gives_the_bits_of_the_plain_one(open_native):
    bench = Bench(open_native())
    layers = [Linear(bench.backend, bench.host(48, 48, scale=0.2), None, "tanh") for _ in range(6)]
    norm = LayerNorm(bench.backend, bench.host(48))

    def graph(x, other):
        kept = layers[0](x)  # read again at the end, so its memory must not be reused
        for layer in layers[1:]:
            x = layer(norm(x), other, x)
        return [layers[0](x, residual=kept), x]

    compiled = bench.backend.compile(graph)
    for time in [1, 40, 1, 3]:
        x = bench.array(2, time, 48)
        for inputs in [(x, x), (x, bench.array(48, time, 2).T)]:
            np.testing.assert_array_equal(exact(*compiled(*inputs)), exact(*graph(*inputs)))


def test_a_compiled_function_is_traced_once_for_each_shape_dtype_and_scalar(open_native):
    traces = []

    def scale(x, factor):
        traces.append(factor)
        return x * factor

    compiled = open_native().compile(scale)
    calls = [(mx.ones(2), 2), (mx.ones(3), 2), (mx.ones(2, mx.int32), 2), (mx.ones(2), 3)]
    for x, factor in calls * 2:
        np.testing.assert_array_equal(compiled(x, factor), x * factor, strict=True)
    assert len(traces) == len(calls)


def test_reading_an_argument_while_tracing_is_an_error(open_native):
    with pytest.raises(ValueError, match="cannot read the values"):
        open_native().compile(lambda x: x * x.sum().item())(mx.ones(2))


def test_every_plain_definition_runs_in_a_recorded_program(open_native):
    class Plain(Backend):
        name, find_device = "plain", None

        def __getattribute__(self, name):
            method = super().__getattribute__(name)
            return native.compile(method) if name in traced else method

    native = open_native()
    traced = {"attention", "cached_attention", "store_keys_values", "wkv4", "wkv6", "wkv7"}
    traced |= {"layer_norm", "token_shift", "unfold", "keys_values", "matmul"}
    with native.active():
        for name, case in CASES.items():
            for actual, expected in case(Bench(Plain())):
                tolerance = 1e-5 * np.abs(expected).max(initial=1e-3)
                np.testing.assert_allclose(*exact(actual), expected, 0, tolerance, err_msg=name)


def test_a_pool_is_written_in_place(open_native):
    backend, x = open_native(), mx.ones((1, 70, 64))
    pool = backend.new_keys_values(3, 70, 64, 1)
    addresses = [np.asarray(part).ctypes.data for part in pool]
    for store in (backend.store_keys_values, backend.compile(backend.store_keys_values)):
        pool = store(pool, 1, x, x)
        assert [np.asarray(part).ctypes.data for part in pool] == addresses


def _misuses(backend):
    x, z = mx.zeros((1, 2, 8)), mx.zeros
    layer, source = Linear(backend, np.ones((4, 8))), backend.keys_values(x, x, 2)
    weights = Wkv7Weights(*[z(8)] * 5)

    def cached(slots, start):
        cache = backend.new_cache(4, 8)
        return backend.cached_attention(x, x, x, 2, cache, mx.array([slots]), mx.array([start]))[0]

    yield lambda: layer(z((2, 9)))
    yield lambda: layer(x, residual=z((3, 4)))
    yield lambda: backend.layer_norm(x, z(7), None, 1e-5)
    yield lambda: backend.token_shift(x, z((2, 8)), [z(8)])
    yield lambda: backend.token_shift(x, z((1, 8)), [z((1, 1, 8))])
    yield lambda: backend.keys_values(x, z((1, 3, 8)), 2)
    yield lambda: backend.keys_values(x, x, 3)
    yield lambda: backend.attention(z((2, 1, 8)), source)
    yield lambda: backend.attention(z((1, 1, 16)), source)
    yield lambda: backend.attention(x, source, mx.array([1]))
    for span in ([-1, 1], [1, 1], [0, 3]):
        yield lambda span=span: backend.attention(x, source, spans=mx.array([span]))
    pool = backend.new_keys_values(2, 2, 8, 2)
    yield lambda: backend.store_keys_values(pool, 2, x, x)
    yield lambda: backend.store_keys_values(pool, -1, x, x)
    yield lambda: backend.store_keys_values(pool, 0, z((1, 3, 8)), z((1, 3, 8)))
    yield lambda: backend.wkv7(Wkv7Inputs(*[x] * 6), weights, z((1, 2, 4, 5)))
    yield lambda: backend.wkv7(Wkv7Inputs(*[x] * 7), weights, z((1, 2, 4, 4)))
    norm = LayerNorm(backend).norm
    yield lambda: backend.feed_forward(x, norm, layer.projection, layer.projection)
    yield lambda: cached([0, 4], 0)
    yield lambda: cached([0, -1], 0)
    yield lambda: cached([0, 1], 1)


def test_shapes_and_indices_are_checked_before_memory_is_touched(open_native):
    for misuse in _misuses(open_native()):
        with pytest.raises((ValueError, RuntimeError)):
            mx.eval(misuse())


@pytest.fixture
def no_kernels(monkeypatch):
    def fail(name):
        raise ModuleNotFoundError(name)

    monkeypatch.setattr(accelerate, "import_module", fail)
    accelerate._extension.cache_clear()
    yield
    accelerate._extension.cache_clear()


def test_without_the_kernels_accelerate_says_how_to_get_them(no_kernels):
    with pytest.raises(runner.BackendError, match=r"install a C\+\+20 compiler"):
        open_backend("accelerate")


def test_without_the_kernels_auto_warns_and_uses_cpu(no_kernels):
    if sum(status.available for status in runner.list_backends()) > 1:
        pytest.skip("auto takes this machine's GPU")
    with pytest.warns(runner.RunnerWarning, match="slow cpu backend") as caught:
        assert open_backend().name == "cpu"
    assert len(caught) == 1
