"""Choosing rows of a batch by slicing. A GPU takes seconds to compile a gather for each type."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any


def runs(indices: Sequence[int]) -> Iterator[slice]:
    """The indices as few slices."""
    for _, pairs in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        run = [index for _, index in pairs]
        yield slice(run[0], run[-1] + 1)


def pick_rows(xp: Any, array: Any, indices: Sequence[int]) -> Any:
    """`array[indices]`, for NumPy or MLX. There must be at least one."""
    parts = [array[run] for run in runs(indices)]
    return xp.concatenate(parts) if len(parts) > 1 else parts[0]
