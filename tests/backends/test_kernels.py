import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest

from runner.models.layers import LayerNorm, Linear
from runner.weights.quantize import Quantized, dense, quantize
from support import float64
from support.kernel_cases import CASES, LAYOUTS, Bench, exact

# Of the largest expected value. float32 has 7 digits, and sums and exponentials cost under two.
TOLERANCE = 1e-5


def relative_error(actual, expected):
    (actual,) = exact(actual)
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max(initial=0) / np.abs(expected).max(initial=1e-3)


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_matches_float64_in_every_layout(open_any, name):
    backend = open_any()
    with backend.active():
        for layout in LAYOUTS:
            errors = [relative_error(*pair) for pair in CASES[name](Bench(backend, layout))]
            assert errors and np.max(errors) < TOLERANCE, layout


def test_a_float32_product_is_not_rounded_to_tf32(open_any):
    bench = Bench(open_any())
    with bench.backend.active():
        x, weight = bench.array(256, 256), bench.host(256, 256)
        assert relative_error(Linear(bench.backend, weight)(x), exact(x)[0] @ weight.T) < 1e-5


@pytest.mark.parametrize("activation", float64.ACTIVATIONS)
def test_an_activation_is_accurate_over_its_whole_range(open_any, activation):
    backend = open_any()
    x = np.concatenate([np.linspace(-12, 12, 4001), [-500, -90, 90, 500]]).astype(np.float32)
    with backend.active():
        y = Linear(backend, np.ones((1, 1)), None, activation)(mx.array(x[:, None]))
    expected = float64.ACTIVATIONS[activation](x.astype(float))
    np.testing.assert_allclose(np.array(y)[:, 0], expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("group", [32, 64, 128])
@pytest.mark.parametrize("rows", [1, 2, 5, 100])
def test_a_quantised_product_is_close_to_that_of_its_dequantised_weights(
    open_any, bits, group, rows
):
    bench = Bench(open_any(f"int{bits}"))
    with mx.stream(mx.cpu):
        parts = mx.quantize(mx.array(bench.host(77, 256, scale=0.1), mx.float16), group, bits)
    weight, bias = Quantized(*map(np.array, parts), bits), bench.host(77)
    with bench.backend.active():
        x = bench.array(1, rows, 256)
        y = Linear(bench.backend, weight, bias)(x)
    # Rounding the inputs to bytes, or to bfloat16, leaves an error of about 1 / 200 in each term.
    assert relative_error(y, exact(x)[0] @ dense(weight).astype(float).T + bias) < 0.015


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_every_backend_quantises_to_the_same_bits(open_any, bits, dtype):
    random = np.random.default_rng(0)
    weight = (random.normal(size=(37, 192)) * np.geomspace(1e-7, 100, 37)[:, None]).astype(dtype)
    weight[5, :64] = 0.25
    backend = open_any(f"int{bits}")
    with backend.active():
        ours, plain = backend.quantize(weight, bits), quantize(weight, bits)
    for part in ("words", "scales", "biases"):
        np.testing.assert_array_equal(getattr(ours, part), getattr(plain, part))


@pytest.mark.parametrize("precision", ["float32", "int8", "int4"])
@pytest.mark.parametrize("activation", float64.ACTIVATIONS)
def test_a_nan_propagates_within_its_row_only(open_any, precision, activation):
    bench = Bench(open_any(precision))
    x = bench.host(3, 1, 128).astype(np.float32)
    x[1, 0, 70] = np.nan
    with bench.backend.active():
        y = Linear(bench.backend, bench.host(20, 128, scale=0.1), None, activation)(mx.array(x))
        (y,) = exact(LayerNorm(bench.backend)(y))
    assert np.isnan(y[1]).all()
    assert np.isfinite(y[[0, 2]]).all()
