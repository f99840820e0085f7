"""The safetensors format: a JSON header, then each tensor's bytes.

Tensors are memory-mapped. The safetensors library would copy each one out of the file.
"""

import json
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from runner.files import atomic_write
from runner.weights.mapped import Arrays, Lazy, Malformed, MappedFile, byte_count, reading, sizes

MAX_HEADER_BYTES = 100_000_000  # the format's own limit

_TYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{k.upper()}{8 * size}": np.dtype(f"{k}{size}") for k in "iu" for size in (1, 2, 4, 8)},
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}


def read(path: str | os.PathLike[str]) -> tuple[Arrays, dict[str, str]]:
    """The tensors, as read-only views of the file, and its metadata. Raises ModelError."""
    with reading(Path(path)):
        file = MappedFile(Path(path))
        length = int.from_bytes(file.read(0, 8), "little")
        if length > MAX_HEADER_BYTES or file.read(8, 1) != b"{":
            raise Malformed("it is not a safetensors file")
        try:
            header = json.loads(file.read(8, length))
        except (ValueError, RecursionError):
            raise Malformed("its header is damaged") from None
        metadata = header.pop("__metadata__", None) or {}
        if not isinstance(metadata, dict) or not all(type(v) is str for v in metadata.values()):
            raise Malformed("its metadata is damaged")
        makers = {name: _locate(file, 8 + length, entry) for name, entry in header.items()}
        return Lazy(makers), metadata


def _locate(file: MappedFile, data_start: int, entry: object) -> "partial[NDArray[Any]]":
    if not isinstance(entry, dict) or not isinstance(entry.get("dtype"), str):
        raise Malformed("its header is damaged")
    if entry["dtype"] not in _TYPES:
        raise Malformed(f"tensors of type {entry['dtype'][:20]!r} are not supported")
    dtype, shape = _TYPES[entry["dtype"]], sizes(entry.get("shape"))
    span, size = sizes(entry.get("data_offsets")), byte_count(shape, dtype)
    if len(span) != 2 or span[1] - span[0] != size:
        raise Malformed("a tensor's size and shape disagree")
    file.check(data_start + span[0], size)
    return partial(_array, file, data_start + span[0], size, dtype, shape)


def _array(
    file: MappedFile, start: int, size: int, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> NDArray[Any]:
    return file.view(start, size).view(dtype).reshape(shape)


def write(
    path: str | os.PathLike[str],
    tensors: Mapping[str, NDArray[Any]],
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Store the tensors atomically. Raises OutputError."""
    # The widest types first, so that every tensor is aligned with no gaps between them.
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    end = 0
    for name in names:
        tensor = tensors[name]
        span = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 64)
    with atomic_write(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(np.ascontiguousarray(tensors[name]).reshape(-1).view(np.uint8).data)
