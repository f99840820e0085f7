"""The steps that loading any model takes, in the order that fails soonest."""

import math
from collections.abc import Callable, Mapping

from runner.backends import open_backend
from runner.backends.base import Backend
from runner.errors import BackendError
from runner.weights.checkpoint import Checkpoint
from runner.weights.quantize import Quantized, Tensor

_SAMPLE_ROWS = 64


def prepare(
    find: Callable[[], Checkpoint], backend: str, precision: str, threads: int | None
) -> tuple[Checkpoint, Backend]:
    """Open the backend before anything is downloaded, then find the checkpoint."""
    opened = open_backend(backend, precision, threads)
    checkpoint = find()
    if precision == "auto" and checkpoint.bits in (4, 8):
        opened = open_backend(opened.name, f"int{checkpoint.bits}", threads)
    _check_memory(checkpoint, opened)
    return checkpoint, opened


def _check_memory(checkpoint: Checkpoint, backend: Backend) -> None:
    """Refuse now, or the system would kill the process halfway, with no word of why."""
    shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
    weights, memory = sum(map(math.prod, shapes.values())), backend.memory()
    if 4 * weights <= memory:  # fits even in float32
        return
    needed = weights * _bytes_a_weight(checkpoint.tensors, shapes, backend)
    if needed > memory:
        bits = 4 if backend.bits else 8
        smaller = "" if backend.bits == 4 else f", or `precision='int{bits}'`"
        raise BackendError(
            f"{checkpoint.name} needs about {needed / 1e9:.3g} GB on {backend.name}, which has "
            f"{memory / 1e9:.3g} GB. Try a smaller model, another backend{smaller}."
        )


def _bytes_a_weight(
    tensors: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]], backend: Backend
) -> float:
    """Only the backend knows its layout, so it packs a few rows of a typical matrix."""
    names = [name for name, shape in shapes.items() if len(shape) == 2 and "emb" not in name]
    name = max(names, key=lambda name: math.prod(shapes[name]), default=None)
    if name is None or 0 in shapes[name]:
        return 4
    matrix, rows = tensors[name], slice(_SAMPLE_ROWS)
    sample: Tensor
    if isinstance(matrix, Quantized):
        sample = Quantized(
            matrix.words[rows], matrix.scales[rows], matrix.biases[rows], matrix.bits
        )
    else:
        sample = matrix[rows]
    with backend.active():
        return backend.pack(sample).nbytes / math.prod(sample.shape)
