"""A decoding step: one function, called on a batch's rows again and again."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import mlx.core as mx
import numpy as np

from runner.backends.tracing import flatten, unflatten

# `function(rows, shared)` gives `(results, shared)`. See `Backend.compile_step`.
StepFunction = Callable[[Any, Any], tuple[Any, Any]]
Rows = tuple[Any, Sequence[int]]  # nested arrays with the rows first, and which rows are meant
ARRAYS = (mx.array, np.ndarray)


class Step:
    """The plain definition: it calls the function, and waits for its results."""

    def __init__(self, function: StepFunction) -> None:
        self.function = function

    def __call__(self, rows: Any, shared: Any = None) -> tuple[Any, Any]:
        results = self.function(rows, shared)
        mx.eval(results)
        return results

    def gather(self, parts: Sequence[Rows]) -> Any:
        """One batch for this step, from rows of others."""
        return gather_rows(parts)


class QueuedStep(Step):
    """For a backend that runs ahead. The function is given MLX arrays alone."""

    def __call__(self, rows: Any, shared: Any = None) -> tuple[Any, Any]:
        leaves, structure = flatten(rows, ARRAYS)
        results = self.function(unflatten(structure, [*map(mx.array, leaves)]), shared)
        mx.async_eval(results)  # type: ignore[no-untyped-call]
        return results


def gather_rows(parts: Sequence[Rows]) -> Any:
    """The chosen rows, in order. Slices come first, so that each is copied once."""
    slices = []
    for tree, rows in parts:
        arrays, structure = flatten(tree, ARRAYS)
        for run in runs(rows):
            whole = run.stop - run.start == len(arrays[0])
            slices.append(arrays if whole else [array[run] for array in arrays])
    return unflatten(structure, [*map(_concatenate, zip(*slices, strict=True))])


def _concatenate(parts: Sequence[Any]) -> Any:
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.concatenate(parts)
    return mx.concatenate([*map(mx.array, parts)])


def runs(indices: Sequence[int]) -> Iterator[slice]:
    """The indices as few slices. A GPU takes seconds to compile a gather for each type."""
    for _, pairs in groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        run = [index for _, index in pairs]
        yield slice(run[0], run[-1] + 1)
