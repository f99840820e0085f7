import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest

from runner.weights.quantize import GROUP, Quantized, dense, quantize

MATRIX = np.random.default_rng(0).standard_normal((7, 256)).astype(np.float32)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("group", [32, 64, 128])
def test_we_read_what_mlx_quantises(bits, group):
    parts = mx.quantize(mx.array(MATRIX), group, bits)
    ours = Quantized(*map(np.array, parts), bits)
    assert (ours.shape, ours.group) == (MATRIX.shape, group)
    np.testing.assert_allclose(dense(ours), mx.dequantize(*parts, group, bits), atol=1e-6, rtol=0)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_mlx_reads_what_we_quantise_to_within_half_a_step(bits, dtype):
    matrix = np.asfortranarray(MATRIX.astype(dtype))
    ours = quantize(matrix, bits)
    scales, biases = (mx.array(part.astype(np.float32)) for part in (ours.scales, ours.biases))
    theirs = np.array(mx.dequantize(mx.array(ours.words), scales, biases, GROUP, bits))
    np.testing.assert_allclose(dense(ours), theirs, atol=1e-6, rtol=0)
    groups = matrix.astype(np.float32).reshape(7, -1, GROUP)
    step = np.ptp(groups, axis=-1, keepdims=True) / (2**bits - 1)
    assert (np.abs(theirs.reshape(groups.shape) - groups) <= 0.501 * step).all()


@pytest.mark.parametrize("value", [0, -1.5, 1e-30])
def test_a_constant_group_stays_finite_and_right(value):
    matrix = np.full((2, GROUP), value, np.float32)
    np.testing.assert_allclose(dense(quantize(matrix, 8)), matrix, atol=1e-20, rtol=0)
