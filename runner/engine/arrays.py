"""Array helpers for `xp`, which is NumPy on a CPU and MLX on a GPU."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np


def runs(indices: Sequence[int]) -> Iterator[slice]:
    """The indices as few slices. A GPU takes seconds to compile a gather for each type."""
    for _, pairs in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        run = [index for _, index in pairs]
        yield slice(run[0], run[-1] + 1)


def concatenate(xp: Any, parts: Sequence[Any]) -> Any:
    return xp.concatenate(list(parts)) if len(parts) > 1 else parts[0]


def pick_rows(xp: Any, array: Any, indices: Sequence[int]) -> Any:
    """`array[indices]`. There must be at least one."""
    return concatenate(xp, [array[run] for run in runs(indices)])


def column(xp: Any, values: Sequence[float], dtype: type = np.float32) -> Any:
    """(rows, 1)."""
    return xp.array(np.array(values, dtype)[:, None])


def log_softmax_at(xp: Any, logits: Any, tokens: Any) -> Any:
    """The log-probabilities of (rows, count) tokens under (rows, vocabulary) logits."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    total = xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))
    return xp.take_along_axis(shifted, tokens.astype(xp.int32), axis=-1) - total
