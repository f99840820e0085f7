"""Storing a model as it would be after loading, so that it starts with no work to do."""

import os
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from runner.backends import PRECISIONS, open_backend
from runner.backends.base import Backend
from runner.backends.types import Activation, Matrix
from runner.errors import ModelError, RunnerWarning, UsageError
from runner.models.builder import Builder
from runner.models.layers import Linear
from runner.models.rwkv.network import RwkvNetwork
from runner.models.whisper.network import WhisperNetwork
from runner.weights import converted
from runner.weights.checkpoint import Checkpoint
from runner.weights.names import Family
from runner.weights.published import read_published
from runner.weights.quantize import Quantized, Tensor, can_quantize, dense
from runner.weights.rwkv import as_rwkv, neox_tokenizer
from runner.weights.sources import locate
from runner.weights.whisper import EMBEDDING, HEAD, as_whisper

_NETWORKS = {"rwkv": RwkvNetwork, "whisper": WhisperNetwork}
_FLOATS = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
_BITS = {"int8": 8, "int4": 4}
_NEOX_ROWS = ((50277,), (50304,))  # as it is, and padded
_PIECE = 1 << 20  # weights worked on at a time


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    precision: str = "auto",
    backend: str = "auto",
    threads: int | None = None,
    revision: str | None = None,
    offline: bool = False,
) -> Path:
    """Store an RWKV or Whisper model in the new folder `output`, with its tokenizer.

    Loading that folder gives the same results as loading `model` in `precision`. With `auto`,
    nothing is rounded. `backend` does the quantising; the folder loads on any.
    """
    if precision not in PRECISIONS:
        raise UsageError(f"unknown precision {precision!r}; choose from {', '.join(PRECISIONS)}")
    worker = open_backend(backend, "auto", threads)
    with converted.new_folder(Path(output)) as draft:
        checkpoint, family = _open_either(os.fspath(model), revision, offline)
        if precision == "auto" and checkpoint.bits in _BITS.values():
            precision = f"int{checkpoint.bits}"
        tensors = _stored_tensors(checkpoint, family, precision, worker)
        converted.write(draft, replace(checkpoint, tensors=tensors), family)
    return Path(output)


def pull(model: str, revision: str | None) -> None:
    """Fetch every file that a model of either kind needs."""
    published = read_published(locate(model, revision, False, None), None)
    if published.family == "whisper":
        as_whisper(published, False)
    elif _needs_neox(as_rwkv(published)):
        neox_tokenizer()


def _open_either(model: str, revision: str | None, offline: bool) -> tuple[Checkpoint, Family]:
    published = read_published(locate(model, revision, offline, None), None)
    if published.family == "whisper":
        return as_whisper(published, offline), "whisper"
    return _with_tokenizer(as_rwkv(published), offline), "rwkv"


def _needs_neox(checkpoint: Checkpoint) -> bool:
    """NeoX's is the one standard tokenizer that a later load would have to download."""
    table = checkpoint.tensors.get("emb.weight")
    own = checkpoint.tokenizer or checkpoint.vocabulary
    return not own and table is not None and table.shape[:1] in _NEOX_ROWS


def _with_tokenizer(checkpoint: Checkpoint, offline: bool) -> Checkpoint:
    if not _needs_neox(checkpoint):
        return checkpoint
    try:
        return replace(checkpoint, tokenizer=neox_tokenizer(offline))
    except ModelError as error:
        warnings.warn(f"the folder gets no tokenizer: {error}", RunnerWarning, stacklevel=1)
        return checkpoint


def _stored_tensors(
    checkpoint: Checkpoint, family: Family, precision: str, backend: Backend
) -> dict[str, Tensor]:
    # Building the network checks the checkpoint, and shows which matrices a precision applies to.
    survey = _Survey(checkpoint.tensors, _Hollow())
    _NETWORKS[family](survey)
    stored: dict[str, Tensor] = {}
    for name, tensor in checkpoint.tensors.items():
        if name not in survey.matrices:
            stored[name] = _narrowed(dense(tensor))
        elif name != EMBEDDING:
            stored[name] = _rounded(name, tensor, precision, backend)
        else:  # Whisper's head too. Rounding is for that use alone.
            stored[name] = table = _narrowed(dense(tensor))
            head = _rounded(name, tensor, precision, backend)
            if isinstance(head, Quantized) or not _holds(head.dtype, table):
                stored[HEAD] = head
    return stored


def _rounded(name: str, matrix: Tensor, precision: str, backend: Backend) -> Tensor:
    """What `Backend.pack` would keep of a layer's weight."""
    bits = _BITS.get(precision)
    if isinstance(matrix, Quantized) and bits and (matrix.bits == bits or matrix.pinned):
        return matrix
    values = dense(matrix)
    if bits and can_quantize(values.shape):
        return backend.quantize(values, bits)
    if precision not in _FLOATS:
        return _narrowed(values)
    try:
        with np.errstate(over="raise"):
            return values.astype(_FLOATS[precision], copy=False)
    except FloatingPointError:
        raise ModelError(f"{name} has values too large for {precision}; try bfloat16") from None


def _narrowed(values: NDArray[Any]) -> NDArray[Any]:
    """In 16 bits, if that loses nothing."""
    if values.itemsize <= 2 or values.dtype.kind != "f":
        return values
    exact = (dtype for dtype in (np.float16, ml_dtypes.bfloat16) if _holds(dtype, values))
    return values.astype(next(exact, np.float32), copy=False)


def _holds(dtype: Any, values: NDArray[Any]) -> bool:
    flat = values.reshape(-1)
    pieces = (flat[start : start + _PIECE] for start in range(0, flat.size, _PIECE))
    with np.errstate(all="ignore"):
        return all(np.array_equal(p.astype(dtype).astype(p.dtype), p) for p in pieces)


@dataclass(frozen=True)
class _Survey(Builder):
    """Notes the weights of the layers that a precision may round."""

    matrices: set[str] = field(default_factory=set)

    def linear(
        self, name: str, outputs: int | None, inputs: int, activation: Activation = "none"
    ) -> Linear:
        self.matrices.add(f"{self.prefix}{name}.weight")
        return super().linear(name, outputs, inputs, activation)


class _Hollow(Backend):
    """Takes a matrix's shape and none of its weights."""

    name = "hollow"

    @classmethod
    def find_device(cls) -> str:
        return "none"

    def pack(self, weight: Tensor, exact: bool = False) -> Matrix:
        return Matrix(weight.shape[0], weight.shape[1], ())
