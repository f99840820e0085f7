"""The contract of `Backend.compile`, on every backend."""

from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

from runner.backends.tracing import flatten, unflatten
from runner.backends.types import KeysValues
from runner.models.layers import LayerNorm, Linear
from support.kernel_cases import Bench


def assert_same(actual, expected):
    (arrays, structure), (wanted, wanted_structure) = flatten(actual), flatten(expected)
    assert structure == wanted_structure
    for array, other in zip(arrays, wanted, strict=True):
        np.testing.assert_allclose(array, other, rtol=1e-6, atol=1e-6, strict=True)


def test_unflatten_restores_what_flatten_took_apart():
    a, b, c = mx.array(1), mx.array(2), mx.array(3)
    tree = {"pair": KeysValues(a, b), "rest": [None, (c, 2.5, "text"), [], True, mx.float16]}
    arrays, structure = flatten(tree)
    assert [array.item() for array in arrays] == [1, 2, 3]
    restored = unflatten(structure, arrays)
    assert restored == tree
    assert isinstance(restored["pair"], KeysValues)


def test_values_that_trace_differently_have_different_structures():
    x = mx.array(1)
    trees = [1, 1.0, True, 0.0, -0.0, None, x, [x], (x,), (x, x), KeysValues(x, x), {"a": x}]
    assert len({flatten(tree)[1] for tree in [*trees, {"b": x}]}) == len(trees) + 1


def test_flatten_refuses_an_object_that_could_hide_an_array():
    with pytest.raises(TypeError, match="not ndarray"):
        flatten([np.zeros(2)])


def test_a_compiled_function_takes_and_returns_nested_values(open_any):
    bench = Bench(open_any())

    def function(pair, extras, *, scale=1):
        total = pair.keys * scale + (0 if extras["bias"] is None else extras["bias"])
        return {"same": [total, total], "swapped": KeysValues(*pair[::-1]), "rows": len(total)}

    with bench.backend.active():
        compiled = bench.backend.compile(function)
        for bias, scale in [(None, 2), (bench.array(4), 2), (None, 3), (None, 2)]:
            arguments = KeysValues(bench.array(3, 4), bench.array(2)), {"bias": bias}
            assert_same(compiled(*arguments, scale=scale), function(*arguments, scale=scale))


def test_mlx_operations_mix_with_kernels_in_a_compiled_function(open_any):
    bench = Bench(open_any())
    with bench.backend.active():
        layer, norm = Linear(bench.backend, bench.host(16, 16) / 4), LayerNorm(bench.backend)
        table, strided = bench.array(9, 16), bench.array(16, 5).T
        mx.eval(table, strided)
        inner = bench.backend.compile(lambda x: layer(norm(layer(x))))

        def function(x, positions, key):
            first = layer(norm(x + table[positions]), residual=strided)
            left, right = mx.split(layer(first), 2, axis=-1)
            y = layer(inner(norm(layer(mx.concatenate([right, mx.cumsum(left, -1)], -1)))), first)
            y[:, 0] = mx.random.uniform(shape=(16,), key=key)
            return norm(y), first, mx.argmax(y, axis=-1), table

        compiled = bench.backend.compile(function)
        for seed in range(3):
            arguments = bench.array(2, 5, 16), mx.arange(seed, seed + 5), mx.random.key(seed)
            assert_same(compiled(*arguments), function(*arguments))


def test_a_cache_is_carried_through_a_compiled_function(open_any):
    bench = Bench(open_any())
    backend = bench.backend

    def step(x, cache, slots, start):
        y, cache = backend.cached_attention(x, x * 2, -x, 1, cache, slots, start)
        return y + 1, cache, start + 1

    with backend.active():
        tokens, slots = bench.array(4, 2, 1, 64), mx.arange(8).reshape(2, 4)
        results = []
        for run in (step, backend.compile(step)):
            cache, start = backend.new_cache(8, 64), mx.array([0, 0])
            for x in tokens:
                y, cache, start = run(x, cache, slots, start)
                results.append(y)
        assert_same(results[4:], results[:4])


def test_a_compiled_function_may_be_thousands_of_operations_deep(open_native):
    def count(x):
        for _ in range(20_000):
            x = x + 1
        return x

    assert open_native().compile(count)(mx.array(5)).item() == 20_005


def test_a_compiled_function_runs_on_any_thread(open_native):
    backend = open_native()
    compiled = backend.compile(lambda x: backend.layer_norm(x + 1, None, None, 0) * 2)

    def run():
        with backend.active():
            return compiled(mx.array([0.0, 2.0])).tolist()

    for _ in range(2):
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(run).result() == run() == [-2, 2]
