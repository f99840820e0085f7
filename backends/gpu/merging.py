"""Compiles a decoding step into as few launches as it can, since the host's work on each is what
limits decoding: an RWKV-7 block goes from ten launches to five.

While a graph is traced, each result remembers how it was made. A later operation that can do that
work itself starts from further back, and MLX, being lazy, never runs the launch that it passed.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx

from runner.backends.gpu import plans
from runner.backends.gpu.custom import Custom
from runner.backends.tracing import trace_per_signature
from runner.backends.types import Function, Graph, Projection, Wkv7Inputs, Wkv7Weights

COMPILED_SHAPES = 64  # of one graph; the least recently used goes first
# From this many layers on, their outputs share one array: MLX pays for each of a launch's outputs.
JOINED_LAYERS = 6


class _Normed(NamedTuple):
    """A layer norm of `x`; then, if there is a `mix`, a token shift that also gave `last`."""

    x: mx.array
    weight: mx.array
    bias: mx.array
    eps: float
    previous: mx.array | None = None
    mix: mx.array | None = None
    last: mx.array | None = None


class _Part(NamedTuple):
    """One layer's (rows, outputs), at `rows * start` in a flat array."""

    joined: mx.array
    start: int


class _Expanded(NamedTuple):
    part: _Part
    projection: Projection


class _Replaced(NamedTuple):
    by: mx.array


_Origin = TypeVar("_Origin")
# By id; the array is kept, so that its id stays its own.
_origins: ContextVar[dict[int, tuple[mx.array, Any]] | None] = ContextVar("origins", default=None)


def _note(array: mx.array, origin: object) -> None:
    if (origins := _origins.get()) is not None:
        origins[id(array)] = (array, origin)


def _traced(kind: type[_Origin], *arrays: mx.array) -> list[_Origin]:
    """How each array was made, if all were made in this way; or else nothing."""
    origins = _origins.get() or {}
    found: list[Any] = [origins.get(id(array), (None, None))[1] for array in arrays]
    return found if all(isinstance(origin, kind) for origin in found) else []


class Gpu(Custom):
    def __init__(self, precision: str = "auto", threads: int | None = None) -> None:
        super().__init__(precision, threads)
        self._tables: dict[tuple[int, ...], tuple[mx.array, Sequence[mx.array]]] = {}

    def compile(self, function: Function) -> Function:
        def trace(graph: Graph, _examples: Sequence[mx.array]) -> Graph:
            # A new function each time: MLX files its traces under the function, for good.
            compiled = mx.compile(lambda *arrays: self.merged(graph, *arrays))
            return lambda *arrays: (compiled if all(self.verdicts.values()) else graph)(*arrays)

        return trace_per_signature(function, trace, COMPILED_SHAPES)

    def merged(self, graph: Graph, *arrays: mx.array) -> list[mx.array]:
        """`graph(*arrays)`, with launches merged. Its weights must not be among the arrays."""
        token = _origins.set({})
        try:
            return [new[0].by if (new := _traced(_Replaced, y)) else y for y in graph(*arrays)]
        finally:
            _origins.reset(token)

    def _table(self, *vectors: mx.array) -> mx.array:
        """Weights stacked, once: a launch also pays for each of its inputs."""
        key = tuple(map(id, vectors))
        if key not in self._tables:
            self._tables[key] = (mx.stack(list(vectors)), vectors)
            mx.eval(self._tables[key][0])
        return self._tables[key][0]

    def layer_norm(
        self, x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float
    ) -> mx.array:
        y = super().layer_norm(x, weight, bias, eps)
        if weight is not None and bias is not None and x.dtype == mx.float32:
            _note(y, _Normed(x, weight, bias, eps))
        return y

    def token_shift(
        self, x: mx.array, previous: mx.array, mixes: Sequence[mx.array]
    ) -> tuple[list[mx.array], mx.array]:
        mixed, last = super().token_shift(x, previous, mixes)
        for normed in _traced(_Normed, x):
            for y, mix in zip(mixed, mixes, strict=True):
                if x.shape[1] == 1 and mix.ndim == 1 and normed.mix is None:
                    _note(y, normed._replace(previous=previous, mix=mix, last=last))
        return mixed, last

    def linear(
        self,
        x: mx.array,
        projection: Projection,
        gate: mx.array | None = None,
        residual: mx.array | None = None,
    ) -> mx.array:
        if gate is None and residual is None and self._streams(x, projection):
            return self.linears([x], [projection])[0]
        return super().linear(x, projection, gate, residual)

    def linears(
        self, inputs: Sequence[mx.array], projections: Sequence[Projection]
    ) -> list[mx.array]:
        if not all(map(self._streams, inputs, projections)):
            return super().linears(inputs, projections)
        sources = _traced(_Normed, *inputs)
        # All from one norm, and from one shift or none.
        if len({(id(s.x), id(s.weight), id(s.last)) for s in sources}) == 1 and self.works(
            "normed_linear"
        ):
            return self._normed_linears(sources, projections)
        outputs = super().linears(inputs, projections)
        for y, part, projection in zip(outputs, _traced(_Part, *inputs), projections, strict=False):
            if projection.matrix.bits is None:
                _note(y, _Expanded(part, projection))
        return outputs

    def _normed_linears(
        self, sources: Sequence[_Normed], projections: Sequence[Projection]
    ) -> list[mx.array]:
        x, weight, bias, eps, previous, _, last = sources[0]
        rows = x.size // x.shape[-1]
        aligned = all(projection.matrix.outputs % 8 == 0 for projection in projections)
        joined = aligned and len(projections) >= JOINED_LAYERS
        results: dict[int, mx.array] = {}
        for group in plans.linear_groups(projections):
            mixes = [mix for index in group if (mix := sources[index].mix) is not None]
            norm = plans.Norm(self._table(weight, bias, *mixes), eps, previous)
            layers = [projections[index] for index in group]
            outputs = self.launch(plans.linear([x] * len(group), layers, norm=norm, joined=joined))
            if last is not None:
                _note(last, _Replaced(outputs.pop()))
            if joined:
                flat, start = outputs.pop(), 0
                for layer in layers:
                    end = start + layer.matrix.outputs
                    outputs.append(flat[rows * start : rows * end].reshape(*x.shape[:-1], -1))
                    _note(outputs[-1], _Part(flat, start))
                    start = end
            results.update(zip(group, outputs, strict=True))
        return [results[index] for index in range(len(projections))]

    def wkv7(
        self, inputs: Wkv7Inputs, weights: Wkv7Weights, state: mx.array
    ) -> tuple[mx.array, mx.array]:
        r, w, k, v, a, gate, v_first, v_mix = inputs
        wide = _traced(_Part, r, k, v)
        narrow = _traced(_Expanded, w, a, gate, *([] if v_mix is None else [v_mix]))
        if not (
            len({id(part.joined) for part in wide}) == 1
            and len({id(part.joined) for part, _ in narrow}) == 1
            and r.shape[1] == 1
            and state.shape[2] in plans.WKV_HEAD_SIZES
            and self.works("expanding_wkv7")
        ):
            return super().wkv7(inputs, weights, state)
        biases = [projection.bias for _, projection in narrow if projection.bias is not None]
        plan = plans.expanding_wkv7(
            wide[0].joined,
            [part.start for part in wide],
            narrow[0].part.joined,
            [(part.start, projection) for part, projection in narrow],
            self._table(*weights, *biases),
            v_first,
            state,
        )
        y, state = self.launch(plan)
        return y, state
