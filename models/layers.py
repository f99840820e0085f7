"""The layers that every model is built from. They hold weights and leave the work to a backend."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module
from numpy.typing import NDArray

from runner.backends.base import Backend
from runner.backends.types import Activation, Norm, Projection
from runner.errors import UsageError
from runner.weights.quantize import Tensor, dense

SomeLayer = TypeVar("SomeLayer", bound="Layer")


class Layer(Module):
    """A module that calls a backend."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.backend = backend

    def rebound(
        self: SomeLayer, backend_for: Callable[[str], Backend], path: str = ""
    ) -> SomeLayer:
        """A copy that shares the weights, in which each module calls `backend_for(its path)`."""

        def copied(value: Any, name: object) -> Any:
            if isinstance(value, list):
                return [copied(item, f"{name}.{index}") for index, item in enumerate(value)]
            own = f"{path}.{name}".lstrip(".")
            return value.rebound(backend_for, own) if isinstance(value, Layer) else value

        copy = dict.__new__(type(self))
        dict.update(copy, {name: copied(value, name) for name, value in self.items()})
        for name, value in vars(self).items():  # a cached function was compiled for this backend
            if not isinstance(getattr(type(self), name, None), cached_property):
                vars(copy)[name] = value
        vars(copy)["backend"] = backend_for(path)
        return copy

    def _optional(self, values: NDArray[Any] | None) -> mx.array | None:
        return None if values is None else self.backend.constant(values)


class Linear(Layer):
    """`activation(x @ weight.T + bias)`, with an (outputs, inputs) weight that is packed once.

    An `exact` layer is never quantised.
    """

    def __init__(
        self,
        backend: Backend,
        weight: Tensor,
        bias: NDArray[Any] | None = None,
        activation: Activation = "none",
        exact: bool = False,
    ) -> None:
        super().__init__(backend)
        self.exact = exact
        self.projection = Projection(backend.pack(weight, exact), self._optional(bias), activation)

    def __call__(
        self, x: mx.array, gate: mx.array | None = None, residual: mx.array | None = None
    ) -> mx.array:
        return self.backend.linear(x, self.projection, gate, residual)


class SparseLinear(Linear):
    """Takes over a layer whose inputs are mostly zeros."""

    def __init__(self, layer: Linear) -> None:
        Layer.__init__(self, layer.backend)
        self.exact = layer.exact
        matrix = self.backend.for_sparse_inputs(layer.projection.matrix)
        self.projection = layer.projection._replace(matrix=matrix)

    def __call__(
        self, x: mx.array, gate: mx.array | None = None, residual: mx.array | None = None
    ) -> mx.array:
        return self.backend.sparse_linear(x, self.projection, gate, residual)


def grouped_linear(layers: Sequence[Linear], inputs: Sequence[mx.array]) -> list[mx.array]:
    """Each layer on its own input, in one launch where the backend can."""
    return layers[0].backend.linears(inputs, [layer.projection for layer in layers])


class Conv1d(Layer):
    """A centred convolution over (batch, time, width), with an (outputs, taps, width) weight."""

    def __init__(
        self,
        backend: Backend,
        weight: NDArray[Any],
        bias: NDArray[Any] | None = None,
        activation: Activation = "none",
        stride: int = 1,
    ) -> None:
        super().__init__(backend)
        matrix = backend.pack(weight.reshape(len(weight), -1), exact=True)
        self.projection = Projection(matrix, self._optional(bias), activation)
        self.stride = stride

    def __call__(self, x: mx.array, residual: mx.array | None = None) -> mx.array:
        return self.backend.conv1d(x, self.projection, self.stride, residual)


class LayerNorm(Layer):
    """Normalises the last axis, with the biased variance."""

    def __init__(
        self,
        backend: Backend,
        weight: NDArray[Any] | None = None,
        bias: NDArray[Any] | None = None,
        eps: float = 1e-5,
    ) -> None:
        super().__init__(backend)
        self.weight = self._optional(weight)
        self.bias = self._optional(bias)
        self.eps = eps

    def __call__(self, x: mx.array) -> mx.array:
        return self.backend.layer_norm(x, *self.norm)

    @property
    def norm(self) -> Norm:
        return Norm(self.weight, self.bias, self.eps)

    def then(self, x: mx.array, *layers: Linear) -> list[mx.array]:
        """Each layer on the normalised input, fused where the backend can."""
        return self.backend.normed_linears(x, self.norm, [layer.projection for layer in layers])


class Embedding(Layer):
    """Rows of a table by integer id."""

    def __init__(self, backend: Backend, table: Tensor) -> None:
        super().__init__(backend)
        self.rows = table.shape[0]
        self.table = backend.pack_table(dense(table))

    def __call__(self, ids: Any, sampled: bool = False) -> mx.array:
        """`sampled` ids index this vocabulary's logits, so a GPU need not stop to check them."""
        if not sampled:
            ids = np.asarray(ids)
            if ids.size and ids.dtype.kind not in "iu":
                raise UsageError(f"token ids must be integers, not {ids.dtype}")
            if (outside := ids[(ids < 0) | (ids >= self.rows)]).size:
                raise UsageError(f"token id {outside[0]} is outside 0 to {self.rows - 1}")
            ids = ids.astype(np.int32)
        return self.backend.embed(self.table, ids)
