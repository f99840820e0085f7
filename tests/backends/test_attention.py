"""What continuous batching needs of attention: the same bits however rows are grouped."""

import mlx.core as mx
import numpy as np
import pytest

from support.kernel_cases import Bench, exact


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_pool_and_a_full_span_give_the_bits_of_keys_values(open_any, precision):
    bench = Bench(open_any(precision))
    backend = bench.backend
    with backend.active():
        q, k, v = bench.array(2, 1, 128), bench.array(2, 150, 128), bench.array(2, 150, 128)
        expected = exact(backend.attention(q, backend.keys_values(k, v, 2), mx.array([1, 0])))
        pool = backend.store_keys_values(backend.new_keys_values(4, 150, 128, 2), 1, k, v)
        for spans in (None, mx.array([[0, 150]] * 2)):
            y = backend.attention(q, pool, mx.array([2, 1]), spans)
            np.testing.assert_array_equal(exact(y), expected)


def test_a_cached_row_has_the_same_bits_whatever_the_other_rows_positions(open_any):
    bench = Bench(open_any())
    backend = bench.backend
    with backend.active():
        past, new = bench.array(2, 40, 128), bench.array(2, 1, 128)
        slots = mx.arange(82).reshape(2, 41)

        def first_row(*starts):
            rows, cache = len(starts), backend.new_cache(82, 128)
            _, cache = backend.cached_attention(past, past, past, 2, cache, slots, mx.array([0, 0]))
            x = new[:rows]
            y, _ = backend.cached_attention(x, x, x, 2, cache, slots[:rows], mx.array(starts))
            return exact(y[0])

        for other in (0, 17, 40):
            np.testing.assert_array_equal(first_row(17, other), first_row(17))


def test_a_nan_left_in_an_unused_slot_does_not_reach_the_next_row(open_any):
    bench = Bench(open_any())
    backend = bench.backend
    with backend.active():
        slots, start, bad = mx.arange(4)[None], mx.array([0]), mx.full((1, 4, 64), mx.nan)
        _, cache = backend.cached_attention(
            bad, bad, bad, 1, backend.new_cache(4, 64), slots, start
        )
        x = bench.array(1, 1, 64)
        y, _ = backend.cached_attention(x, x, x, 1, cache, slots, start)
        np.testing.assert_allclose(exact(y), exact(x), rtol=1e-6)
