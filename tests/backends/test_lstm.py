import numpy as np
import pytest

from runner.backends.lstm import lstm, plain_lstm
from runner.errors import BackendError
from support import float64

SIZES = [(300, 128), (7, 21), (1, 1), (0, 8)]


def problem(time, size):
    random = np.random.default_rng(0)
    inputs = random.normal(0, 2, (4 * size, time)).astype(np.float32).T  # not contiguous
    weight = random.normal(0, size**-0.5, (4 * size, size)).astype(np.float32)
    return inputs, weight, *random.uniform(-1, 1, (2, size)).astype(np.float32)


def assert_matches_float64(function, time, size):
    arguments = problem(time, size)
    expected = float64.lstm(*(part.astype(float) for part in arguments))
    for actual, wanted in zip(function(*arguments), expected, strict=True):
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=1e-5)
    for after, before in zip(arguments, problem(time, size), strict=True):
        np.testing.assert_array_equal(after, before)


@pytest.mark.parametrize(("time", "size"), SIZES)
def test_the_plain_lstm_matches_float64(time, size):
    assert_matches_float64(plain_lstm, time, size)


@pytest.mark.parametrize(("time", "size"), SIZES)
def test_the_native_lstm_matches_float64(open_native, monkeypatch, time, size):
    monkeypatch.delattr("runner.backends.lstm.plain_lstm")
    assert_matches_float64(lstm, time, size)


def test_without_the_kernels_the_plain_lstm_runs(monkeypatch):
    def missing():
        raise BackendError("its kernels were not built")

    monkeypatch.setattr("runner.backends.accelerate._extension", missing)
    np.testing.assert_array_equal(lstm(*problem(5, 8))[0], plain_lstm(*problem(5, 8))[0])


def test_the_native_lstm_refuses_sizes_that_differ(open_native):
    inputs, weight, h, c = problem(3, 8)
    for arguments in [(inputs[:, 1:], weight, h, c), (inputs, weight[1:], h, c)]:
        with pytest.raises(ValueError, match="differ in size"):
            lstm(*arguments)


@pytest.mark.parametrize("function", [lstm, plain_lstm])
def test_an_lstm_gives_the_same_bits_in_chunks_as_whole(function):
    inputs, weight, *state = problem(40, 128)
    whole = function(inputs, weight, *state)[0]
    for chunk in (slice(0, 13), slice(13, 13), slice(13, 40)):
        states, *state = function(inputs[chunk], weight, *state)
        np.testing.assert_array_equal(states, whole[chunk])
