"""A small problem for each custom kernel, solved on the GPU and by the plain definition."""

from collections.abc import Callable, Sequence

import mlx.core as mx
import numpy as np

from runner.backends import host
from runner.backends.base import Backend
from runner.backends.types import (
    Activation,
    Norm,
    Projection,
    Wkv4Weights,
    Wkv6Inputs,
    Wkv6Weights,
    Wkv7Inputs,
    Wkv7Weights,
)

HEADS, HEAD_SIZE = 2, 64
WIDTH = HEADS * HEAD_SIZE
SEQUENCE = (2, 19, WIDTH)  # more tokens than a tile
# Of the largest value. These catch a broken kernel; the test suite measures rounding.
TOLERANCES = {mx.float32: 1e-4, mx.float16: 5e-3, mx.bfloat16: 4e-2}


class _Reference(Backend):
    """The plain definitions on the CPU, which needs nothing compiled."""

    name = "reference"

    @classmethod
    def find_device(cls) -> str:
        return host.processor_name()


class Problem:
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

    def shifted_linears(self) -> Sequence[mx.array]:
        group = [self.projection("tanh"), self.projection("gelu"), self.projection("silu", True)]
        x, previous, mixes = self.draw(1, 1, WIDTH), self.draw(1, WIDTH), [self.draw(WIDTH)] * 2
        norm, layers = (
            Norm(self.draw(WIDTH), self.draw(WIDTH), 1e-5),
            [*zip((0, 1, 0), group, strict=True)],
        )
        outputs, last = self.backend.shifted_linears(x, norm, previous, mixes, layers)
        return [*outputs, last]

    def linear_of_few_rows(self) -> Sequence[mx.array]:
        x, extra = self.draw(11, WIDTH), self.draw(11, 21)
        return [self.backend.linear(x, self.projection("silu"), extra, extra)]

    def sparse_linear(self) -> Sequence[mx.array]:
        x = mx.array(np.maximum(self.random.uniform(-2, 1, (2, WIDTH)), 0).astype(np.float32))
        projection = self.projection("none", shape=(32, WIDTH))
        return [self.backend.sparse_linear(x, projection, residual=self.draw(2, 32))]

    def epilogue(self) -> Sequence[mx.array]:
        x, extra = self.draw(1100, WIDTH), self.draw(1100, 21)  # more rows than our products take
        return [self.backend.linear(x, self.projection("relu2"), extra, extra)]

    def linear_of_many_rows(self) -> Sequence[mx.array]:
        x, projection = self.draw(1030, 72), self.projection("gelu", True, (16, 72))
        return [self.backend.linear(x, projection, residual=self.draw(1030, 16))]

    def layer_norm(self) -> Sequence[mx.array]:
        x, norm = self.draw(*SEQUENCE), Norm(self.draw(WIDTH), self.draw(WIDTH), 1e-5)
        return [self.backend.layer_norm(x, *norm)]

    def attention(self) -> Sequence[mx.array]:
        backend, cache = self.backend, self.backend.new_cache(8, WIDTH)
        pool = backend.new_keys_values(3, 70, WIDTH, HEADS)
        pool = backend.store_keys_values(pool, 1, self.draw(2, 70, WIDTH), self.draw(2, 70, WIDTH))
        attended = backend.attention(self.draw(3, 1, WIDTH), pool, mx.array([1, 2, 1]))
        slots = mx.array([[0, 2, 4, 6], [1, 3, 5, 7]])
        for start in (0, 2):  # the second call must wait for the first one's write
            queries, keys, values = (self.draw(2, 2, WIDTH) for _ in range(3))
            answers, cache = backend.cached_attention(
                queries, keys, values, HEADS, cache, slots, mx.array([start] * 2)
            )
        return [attended, answers]

    def attention_of_many_queries(self) -> Sequence[mx.array]:
        queries, keys, values = (self.draw(2, length, WIDTH) for length in (150, 200, 200))
        source = self.backend.keys_values(keys, values, HEADS)
        return [self.backend.attention(queries * 4, source)]

    def token_shift(self) -> Sequence[mx.array]:
        mixes = [self.draw(WIDTH), self.draw(*SEQUENCE)]
        mixed, last = self.backend.token_shift(self.draw(*SEQUENCE), self.draw(2, WIDTH), mixes)
        return [*mixed, last]

    def sample(self) -> Sequence[mx.array]:
        options = [(0, 1, 0, 0, 0, -1), (0.7, 0.6, 0, 0, 0.4, -1), (2, 1, 9, 0.1, 0.8, -1)]
        xp, logits = self.backend.xp, self.backend.for_sampling(self.draw(3, 300, low=-9))
        results = self.backend.sample(logits, xp.array(options, xp.float32), logprobs=True)
        return [mx.array(part) for part in results if part is not None]

    def wkv4(self) -> Sequence[mx.array]:
        r, k, v = (self.draw(*SEQUENCE) for _ in range(3))
        weights = Wkv4Weights(self.draw(WIDTH), self.draw(WIDTH))
        return self.backend.wkv4(r, k, v, weights, self.draw(2, 3, WIDTH, low=0.5))

    def wkv_sequence(self, shape: tuple[int, ...] = SEQUENCE) -> Sequence[mx.array]:
        state = self.draw(2, HEADS, HEAD_SIZE, HEAD_SIZE)
        inputs = [self.draw(*shape, low=0) for _ in Wkv7Inputs._fields]
        weights = [self.draw(WIDTH) for _ in Wkv7Weights._fields]
        sixth = self.backend.wkv6(Wkv6Inputs(*inputs[:5]), Wkv6Weights(*weights[:3]), state)
        return [*sixth, *self.backend.wkv7(Wkv7Inputs(*inputs), Wkv7Weights(*weights), state)]

    def wkv_token(self) -> Sequence[mx.array]:
        r, k, v, v_first = (self.draw(1, 1, WIDTH) for _ in range(4))
        w, a, gate, v_mix = (self.draw(1, 1, 24) for _ in range(4))
        inputs = Wkv7Inputs(r, w, k, v, a, gate, v_first, v_mix)
        expansions = [self.projection("sigmoid", True, (WIDTH, 24)) for _ in range(4)]
        weights = Wkv7Weights(*(self.draw(WIDTH) for _ in Wkv7Weights._fields))
        state = self.draw(1, HEADS, HEAD_SIZE, HEAD_SIZE)
        expanded = self.backend.low_rank_wkv7(inputs, expansions, weights, state)
        return [*expanded, *self.wkv_sequence((2, 1, WIDTH))]


Check = Callable[[Problem], Sequence[mx.array]]
# For each kernel, a problem that launches it.
CHECKS: dict[str, Check] = {
    "attention": Problem.attention,
    "dequantize": Problem.epilogue,
    "embed": Problem.embed,
    "epilogue": Problem.epilogue,
    "flash_attention": Problem.attention_of_many_queries,
    "gemv": Problem.shifted_linears,
    "head_norm": Problem.wkv_sequence,
    "layer_norm": Problem.layer_norm,
    "mma_linear": Problem.linear_of_few_rows,
    "sample": Problem.sample,
    "sparse_linear": Problem.sparse_linear,
    "store_items": Problem.attention,
    "tiled_linear": Problem.linear_of_many_rows,
    "token_shift": Problem.token_shift,
    "wkv4": Problem.wkv4,
    "wkv_scan": Problem.wkv_sequence,
    "wkv_step": Problem.wkv_token,
}


def _solve(check: Check, backend: Backend) -> list[np.ndarray]:
    with backend.active():
        return [np.array(part.astype(mx.float32)) for part in check(Problem(backend))]


def find_fault(check: Check, backend: Backend) -> str | None:
    """What is wrong with the backend's kernel, if anything."""
    expected = _solve(check, _Reference(backend.precision if backend.bits else "float32"))
    try:
        found = _solve(check, backend)
    except (RuntimeError, ValueError, OSError) as error:
        return f"did not run ({describe(error)})"
    for ours, plain in zip(found, expected, strict=True):
        miss = np.abs(ours - plain).max() / np.abs(plain).max()
        if not miss <= TOLERANCES[backend.dtype]:
            return f"differs from its plain definition by {miss:.1e}"
    return None


def describe(error: Exception) -> str:
    """The line of a compiler's complaint that says most."""
    lines = str(error).splitlines() or [type(error).__name__]
    return next((line for line in lines if "error" in line), lines[0])
