"""A small problem for each custom kernel, solved on the GPU and by the plain definition."""

from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from runner.backends import host
from runner.backends.base import Backend
from runner.backends.types import (
    Activation,
    Graph,
    Projection,
    Wkv4Weights,
    Wkv6Inputs,
    Wkv6Weights,
    Wkv7Inputs,
    Wkv7Weights,
)

HEADS, HEAD_SIZE = 2, 64
WIDTH = HEADS * HEAD_SIZE
SEQUENCE = (2, 19, WIDTH)  # more rows than are few, and more tokens than a tile
# Of the largest value. These catch a broken kernel; the test suite measures rounding.
TOLERANCES = {mx.float32: 1e-4, mx.float16: 5e-3, mx.bfloat16: 4e-2}


class _Reference(Backend):
    """The plain definitions on the CPU, which needs nothing compiled."""

    name = "reference"

    @classmethod
    def find_device(cls) -> str:
        return host.processor_name()


class _Problem:
    """Each method runs a kernel on inputs that are the same for every backend."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.random = np.random.default_rng(0)

    def draw(self, *shape: int, low: float = -1) -> mx.array:
        return mx.array(self.random.uniform(low, 1, shape).astype(np.float32))

    def projection(
        self, activation: Activation, exact: bool = False, shape: tuple[int, int] = (21, WIDTH)
    ) -> Projection:
        matrix = self.backend.pack(self.random.normal(0, 0.1, shape), exact)
        return Projection(matrix, self.draw(shape[0]), activation)

    def embed(self) -> Sequence[mx.array]:
        table = self.backend.pack_table(self.random.normal(size=(5, WIDTH)))
        return [self.backend.embed(table, np.array([[4, 0, 3]], np.int32))]

    def linear(self) -> Sequence[mx.array]:
        group = [self.projection("tanh"), self.projection("gelu"), self.projection("silu", True)]
        return self.backend.linears([self.draw(1, 1, WIDTH) for _ in group], group)

    def epilogue(self) -> Sequence[mx.array]:
        x, extra = self.draw(*SEQUENCE), self.draw(*SEQUENCE[:2], 21)
        return [self.backend.linear(x, self.projection("relu2"), extra, extra)]

    def layer_norm(self) -> Sequence[mx.array]:
        x, weight, bias = self.draw(*SEQUENCE), self.draw(WIDTH), self.draw(WIDTH)
        return [self.backend.layer_norm(x, weight, bias, 1e-5)]

    def attention(self) -> Sequence[mx.array]:
        source = self.backend.keys_values(self.draw(2, 70, WIDTH), self.draw(2, 70, WIDTH), HEADS)
        return [self.backend.attention(self.draw(3, 1, WIDTH), source, mx.array([1, 0, 1]))]

    def cached_attention(self) -> Sequence[mx.array]:
        cache = self.backend.new_cache(8, WIDTH)
        slots = mx.array([[0, 2, 4, 6], [1, 3, 5, 7]])
        for start in (0, 2):
            queries, keys, values = (self.draw(2, 2, WIDTH) for _ in range(3))
            answers, cache = self.backend.cached_attention(
                queries, keys, values, HEADS, cache, slots, mx.array([start] * 2)
            )
        return [answers]  # the second call's, which must wait for the first one's write

    def token_shift(self) -> Sequence[mx.array]:
        mixes = [self.draw(WIDTH), self.draw(*SEQUENCE)]
        mixed, last = self.backend.token_shift(self.draw(*SEQUENCE), self.draw(2, WIDTH), mixes)
        return [*mixed, last]

    def wkv4(self) -> Sequence[mx.array]:
        r, k, v = (self.draw(*SEQUENCE) for _ in range(3))
        weights = Wkv4Weights(self.draw(WIDTH), self.draw(WIDTH))
        return self.backend.wkv4(r, k, v, weights, self.draw(2, 3, WIDTH, low=0.5))

    def wkv6(self) -> Sequence[mx.array]:
        inputs = Wkv6Inputs(*(self.draw(*SEQUENCE) for _ in Wkv6Inputs._fields))
        weights = Wkv6Weights(*(self.draw(WIDTH) for _ in Wkv6Weights._fields))
        return self.backend.wkv6(inputs, weights, self.draw(2, HEADS, HEAD_SIZE, HEAD_SIZE))

    def wkv7(self) -> Sequence[mx.array]:
        inputs = Wkv7Inputs(*(self.draw(*SEQUENCE, low=0) for _ in Wkv7Inputs._fields))
        weights = Wkv7Weights(*(self.draw(WIDTH) for _ in Wkv7Weights._fields))
        return self.backend.wkv7(inputs, weights, self.draw(2, HEADS, HEAD_SIZE, HEAD_SIZE))

    def _shifted_linears(self, projections: Sequence[Projection]) -> Graph:
        backend = self.backend
        weight, bias, *mixes = (self.draw(WIDTH) for _ in range(2 + len(projections)))

        def graph(x: mx.array, previous: mx.array) -> list[mx.array]:
            normed = backend.layer_norm(x, weight, bias, 1e-5)
            mixed, last = backend.token_shift(normed, previous, mixes)
            return [*backend.linears(mixed, projections), last]

        return graph

    def normed_linear(self) -> Sequence[mx.array]:
        graph = self._shifted_linears([self.projection("relu2"), self.projection("none")])
        return self.backend.compile(graph)(self.draw(1, 1, WIDTH), self.draw(1, WIDTH))

    def expanding_wkv7(self) -> Sequence[mx.array]:
        wide = [self.projection("none", False, (WIDTH, WIDTH)) for _ in range(3)]
        down = [self.projection("tanh", True, (24, WIDTH)) for _ in range(4)]
        up = [self.projection("sigmoid", True, (WIDTH, 24)) for _ in range(4)]
        project = self._shifted_linears(wide + down)
        weights = Wkv7Weights(*(self.draw(WIDTH) for _ in Wkv7Weights._fields))

        def graph(x: mx.array, previous: mx.array, state: mx.array) -> list[mx.array]:
            r, k, v, *narrow, _ = project(x, previous)
            w, a, gate, v_mix = self.backend.linears(narrow, up)
            return [*self.backend.wkv7(Wkv7Inputs(r, w, k, v, a, gate, x, v_mix), weights, state)]

        state = self.draw(1, HEADS, HEAD_SIZE, HEAD_SIZE)
        return self.backend.compile(graph)(self.draw(1, 1, WIDTH), self.draw(1, WIDTH), state)


CHECKS: dict[str, Callable[[_Problem], Sequence[mx.array]]] = {
    check.__name__: check
    for check in (
        _Problem.embed,
        _Problem.linear,
        _Problem.epilogue,
        _Problem.layer_norm,
        _Problem.attention,
        _Problem.cached_attention,
        _Problem.token_shift,
        _Problem.wkv4,
        _Problem.wkv6,
        _Problem.wkv7,
        _Problem.normed_linear,
        _Problem.expanding_wkv7,
    )
}


def _solve(kernel: str, backend: Backend) -> list[np.ndarray]:
    with backend.active():
        return [np.array(part.astype(mx.float32)) for part in CHECKS[kernel](_Problem(backend))]


def find_fault(kernel: str, backend: Backend) -> str | None:
    """What is wrong with the backend's kernel, if anything."""
    expected = _solve(kernel, _Reference(backend.precision if backend.bits else "float32"))
    try:
        found = _solve(kernel, backend)
    except (RuntimeError, ValueError, OSError) as error:
        lines = str(error).splitlines() or [type(error).__name__]
        return f"did not run ({next((line for line in lines if 'error' in line), lines[0])})"
    for ours, plain in zip(found, expected, strict=True):
        miss = np.abs(ours - plain).max() / np.abs(plain).max()
        if not miss <= TOLERANCES[backend.dtype]:
            return f"differs from its plain definition by {miss:.1e}"
    return None
