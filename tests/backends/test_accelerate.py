import mlx.core as mx
import numpy as np
import pytest

import runner
from runner.backends import accelerate, open_backend
from runner.backends.base import Backend
from runner.backends.types import Wkv7Inputs, Wkv7Weights
from runner.models.layers import LayerNorm, Linear, grouped_linear
from runner.weights.quantize import dense, quantize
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
    x = bench.random.integers(-127, 128, (7, 128)).astype(float)
    x[:, ::64], x[0], x[1] = 127, 127, -127  # the sums that could overflow 16 bits
    weight = bench.host(70, 128)
    weight[:2] = [[1], [-1]]
    weight[:2, ::64] *= -1
    expected = x @ dense(quantize(weight, bits)).astype(float).T
    y = Linear(bench.backend, weight)(mx.array(x, mx.float32))
    np.testing.assert_allclose(y, expected, atol=1e-6 * np.abs(expected).max())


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
    for name, case in CASES.items():
        for actual, expected in case(Bench(Plain())):
            tolerance = 1e-5 * np.abs(expected).max(initial=1e-3)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, err_msg=name)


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
