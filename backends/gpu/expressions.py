"""MLX's elementwise operations, slices and broadcasts as C, so that a run of them is one kernel.

An expression knows the C for its element at any index. Nothing is launched until `recording.py`
needs the values in memory.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from runner.backends.gpu.launch import C_TYPES, TICKET

Shape = tuple[int, ...]
Index = Sequence[str]  # C for the position along each axis
Names = Callable[["Buffer"], str]  # makes a buffer an input of the kernel being written

# Primitives, by name or by name and arguments.
_FORMULAS: dict[object, str] = {
    **dict.fromkeys(("AsType", "Full", "Copy", "Contiguous"), "{0}"),
    "Add": "{0} + {1}",
    "Subtract": "{0} - {1}",
    "Multiply": "{0} * {1}",
    "Divide": "{0} / {1}",
    "Negative": "-{0}",
    "Exp": "exp({0})",
    ("Log", "[2]"): "log({0})",
    "Less": "{0} < {1}",
    "LessEqual": "{0} <= {1}",
    "Greater": "{0} > {1}",
    "GreaterEqual": "{0} >= {1}",
    ("Equal", "[False]"): "{0} == {1}",
    "NotEqual": "{0} != {1}",
    "LogicalNot": "!{0}",
    "LogicalAnd": "{0} && {1}",
    "LogicalOr": "{0} || {1}",
    ("BitwiseBinary", "[0]"): "{0} & {1}",
    ("BitwiseBinary", "[1]"): "{0} | {1}",
    "Select": "{0} ? {1} : {2}",
}
_EXTREMES = {"Maximum": "max", "Minimum": "min"}
RESHAPES = ("Reshape", "ExpandDims", "Squeeze", "Flatten", "Unflatten")


class UnsupportedError(Exception):
    """The step holds an operation that only MLX can run."""


@dataclass(eq=False)
class Buffer:
    """Row-contiguous memory that a step reads or writes."""

    nbytes: int
    constant: mx.array | None = None  # such as a weight


@dataclass(frozen=True, eq=False)
class Expression:
    shape: Shape
    dtype: mx.Dtype
    element: Callable[[Index, Names], str]
    buffer: Buffer | None = None  # if its values are in memory, in order


def stored(buffer: Buffer, shape: Shape, dtype: mx.Dtype) -> Expression:
    def element(index: Index, names: Names) -> str:
        terms = [
            f"long({index[axis]}) * {math.prod(shape[axis + 1 :])}"
            for axis, size in enumerate(shape)
            if size > 1
        ]
        return f"{_arithmetic_type(dtype)}({names(buffer)}[{' + '.join(terms) or 0}])"

    return Expression(shape, dtype, element, buffer)


def literal(scalar: mx.array) -> Expression:
    value: Any = scalar.item()
    text = str(int(value)) if isinstance(value, int) else f"{value!r}f"
    text = text.replace("inff", "INFINITY").replace("nanf", "(INFINITY * 0.0f)")
    return Expression((), scalar.dtype, lambda *_: f"{_arithmetic_type(scalar.dtype)}({text})")


def unravel(position: str, shape: Shape) -> list[str]:
    """The index at a flat position. The first axis has no limit, so rows share a program."""
    index = [f"{position} / {math.prod(shape[axis + 1 :])}" for axis in range(len(shape))]
    return [f"int({at} % {shape[axis]})" if axis else f"int({at})" for axis, at in enumerate(index)]


def apply(
    name: str, arguments: Sequence[Any], inputs: Sequence[Expression], shape: Shape, dtype: mx.Dtype
) -> Expression:
    """A primitive's result. A reshape must only add or drop axes of size 1."""
    if name == "Arange":
        start, _, step = arguments
        kind = _arithmetic_type(dtype)
        return Expression(
            shape, dtype, lambda at, _: f"({kind}({start}) + {at[0]} * {kind}({step}))"
        )
    first = inputs[0]
    if name == "Concatenate":
        return Expression(shape, dtype, _concatenated(inputs, arguments[0]))
    if name == "Pad":
        for axis, low, high in zip(*arguments, strict=True):
            before, after = (_filled(inputs[1], first.shape, axis, size) for size in (low, high))
            padded = (*first.shape[:axis], shape[axis], *first.shape[axis + 1 :])
            parts = [part for part in (before, first, after) if part.shape[axis]]
            first = Expression(padded, dtype, _concatenated(parts, axis))
        return first
    if name == "Gather" and list(map(tuple, arguments)) == [(0,), (1, *first.shape[1:])]:
        return Expression(shape, dtype, _gathered(first, inputs[1]))
    if name in ("Broadcast", "Slice", *RESHAPES):
        source = _source_index(name, arguments, first.shape, shape)
        return Expression(shape, dtype, lambda at, names: first.element(source(at), names))
    if name in _EXTREMES:
        function = name.lower() if mx.issubdtype(dtype, mx.floating) else _EXTREMES[name]
        formula: str | None = function + "({0}, {1})"
    else:
        formula = _FORMULAS.get(name) or _FORMULAS.get((name, repr(arguments)))
    if formula is None:
        raise UnsupportedError(name)
    rounding = f"{_arithmetic_type(dtype)}({C_TYPES[dtype]}({formula}))"
    return Expression(
        shape, dtype, lambda at, names: rounding.format(*(x.element(at, names) for x in inputs))
    )


def _source_index(
    name: str, arguments: Sequence[Any], before: Shape, after: Shape
) -> Callable[[Index], Index]:
    if name == "Slice":
        starts, _, steps = arguments
        if any(start < 0 for start in starts):
            raise UnsupportedError("Slice from the end")
        return lambda index: [
            f"({start} + {at} * {step})"
            for at, start, step in zip(index, starts, steps, strict=True)
        ]
    if name == "Broadcast":
        own = range(len(after) - len(before), len(after))
        return lambda index: [
            index[to] if size > 1 else "0" for to, size in zip(own, before, strict=True)
        ]

    def same_axes(index: Index) -> Index:
        positions = (at for at, size in zip(index, after, strict=True) if size > 1)
        return [next(positions) if size > 1 else "0" for size in before]

    return same_axes


def _filled(value: Expression, shape: Shape, axis: int, size: int) -> Expression:
    own = (*shape[:axis], size, *shape[axis + 1 :])
    return Expression(own, value.dtype, lambda _, names: value.element((), names))


def _gathered(table: Expression, rows: Expression) -> Callable[[Index, Names], str]:
    def element(index: Index, names: Names) -> str:
        row = f"int({rows.element(index[: len(rows.shape)], names)})"
        wrapped = f"({row} < 0 ? {row} + {table.shape[0]} : {row})"
        return table.element([wrapped, *index[len(rows.shape) + 1 :]], names)

    return element


def _concatenated(parts: Sequence[Expression], axis: int) -> Callable[[Index, Names], str]:
    def element(index: Index, names: Names) -> str:
        text, start = "", 0
        for count, part in enumerate(parts, 1):
            own = [*index[:axis], f"({index[axis]} - {start})", *index[axis + 1 :]]
            start += part.shape[axis]
            value = part.element(own, names)
            text += value if count == len(parts) else f"{index[axis]} < {start} ? {value} : "
        return f"({text})"

    return element


def _arithmetic_type(dtype: mx.Dtype) -> str:
    if dtype not in C_TYPES or dtype == TICKET:
        raise UnsupportedError(str(dtype))
    return "float" if mx.issubdtype(dtype, mx.floating) else C_TYPES[dtype]
