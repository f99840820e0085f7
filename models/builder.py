"""Makes layers from a checkpoint's tensors, checking each name and shape on the way."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
from numpy.typing import NDArray

from runner.backends.base import Backend
from runner.backends.types import Activation
from runner.errors import ModelError
from runner.models.layers import Embedding, LayerNorm, Linear
from runner.weights.quantize import Tensor, dense


@dataclass(frozen=True)
class Builder:
    """The tensors under one prefix: `builder / "att"` goes a level down."""

    tensors: Mapping[str, Tensor]
    backend: Backend
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Builder":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def numbered(self, name: str) -> list["Builder"]:
        """`name.0`, `name.1` and so on."""
        stem = f"{self.prefix}{name}."
        found = {key[len(stem) :].split(".")[0] for key in self.tensors if key.startswith(stem)}
        if not found:
            raise ModelError(f"the checkpoint has no tensors under {stem}*")
        return [self / name / index for index in range(len(found))]

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """The tensor, which must have the shape if one is given; None stands for any size."""
        if name not in self:
            raise ModelError(f"the checkpoint has no tensor {self.prefix}{name}")
        tensor = self.tensors[self.prefix + name]
        fits = len(shape) == len(tensor.shape) and all(
            wanted in (None, size) for wanted, size in zip(shape, tensor.shape, strict=True)
        )
        if (shape and not fits) or 0 in tensor.shape:
            raise self.misshapen(name, ", ".join(str(size or "any") for size in shape))
        return tensor

    def misshapen(self, name: str, wanted: str) -> ModelError:
        found = self.tensors[self.prefix + name].shape
        return ModelError(f"the checkpoint's {self.prefix}{name} has shape {found}, not ({wanted})")

    def array(self, name: str, *shape: int | None) -> NDArray[Any]:
        return dense(self.tensor(name, *shape))

    def flat(self, name: str, size: int) -> NDArray[Any]:
        """A tensor of any shape that holds `size` values, as (size,)."""
        values = self.array(name).reshape(-1)
        if values.size != size:
            raise self.misshapen(name, str(size))
        return values

    def vector(self, name: str, size: int) -> mx.array:
        return self.backend.constant(self.flat(name, size))

    def linear(
        self, name: str, outputs: int | None, inputs: int, activation: Activation = "none"
    ) -> Linear:
        """A layer that the precision may quantise."""
        weight = self.tensor(f"{name}.weight", outputs, inputs)
        bias = self.flat(f"{name}.bias", weight.shape[0]) if f"{name}.bias" in self else None
        return Linear(self.backend, weight, bias, activation)

    def layer_norm(self, name: str, width: int) -> LayerNorm:
        weight, bias = (self.flat(f"{name}.{part}", width) for part in ("weight", "bias"))
        return LayerNorm(self.backend, weight, bias)

    def embedding(self, name: str) -> Embedding:
        return Embedding(self.backend, self.tensor(f"{name}.weight", None, None))
