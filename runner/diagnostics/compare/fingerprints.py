"""Telling whether two runs had the same files and the same weights."""

import hashlib
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from runner.errors import InputError
from runner.weights.checkpoint import Checkpoint
from runner.weights.quantize import Quantized

_PIECE = 1 << 20  # bytes or weights hashed at once


class Weights(NamedTuple):
    digest: str  # of the values: the file's format and type make no difference
    stored: str  # the type that most of them are stored in


def file_digest(path: str) -> str:
    found = hashlib.sha256()
    try:
        with Path(path).open("rb") as file:
            while piece := file.read(_PIECE):
                found.update(piece)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    return found.hexdigest()[:16]


def weights_of(checkpoint: Checkpoint) -> Weights:
    found = hashlib.sha256()
    types: Counter[str] = Counter()
    for name in sorted(checkpoint.tensors):
        tensor = checkpoint.tensors[name]
        found.update(name.encode())
        if isinstance(tensor, Quantized):
            found.update(np.ascontiguousarray(tensor.words).data)
            tensor = np.stack([tensor.scales, tensor.biases])
        types[tensor.dtype.name] += tensor.size
        values = tensor.reshape(-1)
        for first in range(0, len(values), _PIECE):
            found.update(values[first : first + _PIECE].astype("<f4").data)
    stored = f"int{checkpoint.bits}" if checkpoint.bits else max(types, key=types.__getitem__)
    return Weights(found.hexdigest()[:16], stored)
