"""Memory-mapped tensors, which stay in their file until they are used."""

import math
import mmap
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from runner.errors import ModelError

MAX_AXES = 8

Value = TypeVar("Value", covariant=True)


class Lazy(Mapping[str, Value], Generic[Value]):
    """A mapping that makes each value on lookup, and keeps none."""

    def __init__(self, makers: Mapping[str, Callable[[], Value]]) -> None:
        self.makers = makers

    def __getitem__(self, name: str) -> Value:
        return self.makers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self.makers

    def __iter__(self) -> Iterator[str]:
        return iter(self.makers)

    def __len__(self) -> int:
        return len(self.makers)


Arrays = Lazy[NDArray[Any]]


class Malformed(Exception):
    """What is wrong with a file's content; `reading` adds which file."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Malformed as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from error


class MappedFile:
    """A memory-mapped file. Only the pages that a live array has read are resident."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise Malformed("it is not a regular file")
        self.size = path.stat().st_size
        if not self.size:
            raise Malformed("it is empty")
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def check(self, start: int, size: int) -> None:
        if start < 0 or size < 0 or start + size > self.size:
            raise Malformed("it is cut short or damaged; fetch or copy it again")

    def starts_with(self, magic: bytes) -> bool:
        return self._map[: len(magic)] == magic

    def read(self, start: int, size: int) -> bytes:
        self.check(start, size)
        return self._map[start : start + size]

    def view(self, start: int, size: int) -> NDArray[np.uint8]:
        """Read-only bytes, whose pages go back to the system when their last view is dropped."""
        data = np.frombuffer(self._map, np.uint8, size, start)
        if size >= mmap.PAGESIZE:
            lead = start % mmap.PAGESIZE
            release = (mmap.MADV_DONTNEED, start - lead, size + lead)
            weakref.finalize(data, self._map.madvise, *release).atexit = False
        return data


def sizes(values: object) -> tuple[int, ...]:
    """A shape, strides or offsets from a file, as counts that NumPy can multiply."""
    if (
        isinstance(values, (list, tuple))
        and len(values) <= MAX_AXES
        and all(type(value) is int and 0 <= value < 2**48 for value in values)
    ):
        return tuple(values)
    raise Malformed("a tensor's shape or position is damaged")


def byte_count(shape: Sequence[int], dtype: np.dtype[Any]) -> int:
    if math.prod(size or 1 for size in shape) >= 2**48:
        raise Malformed("a tensor's shape is damaged")
    return math.prod(shape) * dtype.itemsize
