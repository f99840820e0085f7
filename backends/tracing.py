"""What every `Backend.compile` shares: nested arguments as flat arrays, and a cache of traces."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import mlx.core as mx

from runner.backends.types import Function, Graph

# A nested value with its arrays taken out. None stands for an array; anything else is a tuple of
# the value's type and its contents.
Structure = tuple[Any, ...] | None

_STATIC = (type(None), int, float, str, mx.Dtype)


def flatten(tree: object, leaves: Any = mx.array) -> tuple[list[Any], Structure]:
    """The arrays in nested tuples, lists and dicts, in order, and the hashable remainder.

    `leaves` is the type, or tuple of types, that counts as an array.
    """
    arrays: list[Any] = []
    return arrays, _take_arrays(tree, arrays, leaves)


def unflatten(structure: Structure, arrays: Sequence[Any]) -> Any:
    """The inverse of `flatten`."""
    return _put_arrays(structure, iter(arrays))


def _take_arrays(tree: object, arrays: list[Any], leaves: Any) -> Structure:
    if isinstance(tree, leaves):
        arrays.append(tree)
        return None
    if isinstance(tree, (tuple, list)):
        return type(tree), tuple([_take_arrays(child, arrays, leaves) for child in tree])
    if isinstance(tree, dict):
        children = [_take_arrays(child, arrays, leaves) for child in tree.values()]
        return dict, tuple(children), tuple(tree)
    if isinstance(tree, _STATIC):
        return type(tree), tree, repr(tree)  # 0.0 equals -0.0, but their traces may differ
    raise TypeError(
        "a compiled function takes and returns MLX arrays and Python scalars, in tuples, lists "
        f"and dicts, not {type(tree).__name__}"
    )


def _put_arrays(structure: Structure, arrays: Iterator[mx.array]) -> Any:
    if structure is None:
        return next(arrays)
    kind, contents = structure[:2]
    if issubclass(kind, _STATIC):
        return contents
    children = [next(arrays) if part is None else _put_arrays(part, arrays) for part in contents]
    if kind is dict:
        return dict(zip(structure[2], children, strict=True))
    return kind(*children) if hasattr(kind, "_fields") else kind(children)


@dataclass
class _FlatFunction:
    """`function` from flat arrays to flat arrays, for arguments of one structure."""

    function: Callable[..., Any]
    arguments: Structure
    result: Structure = None  # known after the first call

    def __call__(self, *arrays: mx.array) -> list[mx.array]:
        args, kwargs = unflatten(self.arguments, arrays)
        outputs, self.result = flatten(self.function(*args, **kwargs))
        return outputs


def shapes_and_dtypes(arrays: Sequence[mx.array]) -> Hashable:
    return tuple([(array.shape, array.dtype) for array in arrays])


def trace_per_signature(
    function: Function,
    trace: Callable[[Graph, Sequence[mx.array]], Graph],
    max_traces: int,
    signature: Callable[[Sequence[mx.array]], Hashable] = shapes_and_dtypes,
) -> Function:
    """`function`, run through one trace for each structure and signature of its arguments.

    `trace(graph, arrays)` returns a faster `graph` for arrays like those. It must have called
    `graph` by the time that its result first returns. The least recently used trace goes first.
    """
    traces: OrderedDict[Hashable, tuple[_FlatFunction, Graph]] = OrderedDict()

    def run(*args: Any, **kwargs: Any) -> Any:
        arrays, structure = flatten((args, kwargs))
        key = structure, signature(arrays)
        entry = traces.pop(key, None)
        if entry is None:
            flat = _FlatFunction(function, structure)
            entry = flat, trace(flat, arrays)
        traces[key] = flat, traced = entry
        if len(traces) > max_traces:
            traces.popitem(last=False)
        outputs = traced(*arrays)
        return unflatten(flat.result, outputs)

    return cast(Function, run)
