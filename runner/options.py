"""Declaring an option once: its type, default, range and help, for the API, command and server."""

import dataclasses
import math
from collections.abc import Sequence
from numbers import Integral, Real
from types import UnionType
from typing import Any, NamedTuple, TypeVar, get_args

from runner.errors import UsageError

Value = TypeVar("Value")


class Declared(NamedTuple):
    name: str
    kind: type  # bool, int, float, or str for anything that the class parses itself
    default: Any
    help: str
    flags: tuple[str, ...]  # on the command line
    metavar: str | None
    span: tuple[float, float]  # of a number
    choices: Sequence[str]
    repeatable: bool


def option(
    default: Value,
    help: str,
    *aliases: str,
    metavar: str | None = None,
    span: tuple[float, float] = (0, math.inf),
    choices: Sequence[str] = (),
) -> Value:
    """A dataclass field. Its flag is its name, and any `aliases`."""
    details = {"help": help, "flags": aliases, "metavar": metavar, "span": span, "choices": choices}
    return dataclasses.field(default=default, metadata=details)


def declared(options: Any) -> list[Declared]:
    """The options of a dataclass, in order."""
    found = []
    for each in dataclasses.fields(options):
        kinds = set(get_args(each.type) if isinstance(each.type, UnionType) else [each.type])
        kind = next((kind for kind in (bool, int, float) if kinds - {type(None)} == {kind}), str)
        repeatable = each.default == ()
        found.append(
            Declared(each.name, kind, each.default, repeatable=repeatable, **each.metadata)
        )
    return found


def checked(option: Declared, value: object, label: str | None = None) -> Any:
    """A switch, a number or a choice, if it is in range. Other values pass as they are."""
    label = label or option.name
    if value is None and option.default is None:
        return None
    if option.choices and value not in option.choices:
        raise UsageError(f"unknown {label} {value!r:.40}; choose from {', '.join(option.choices)}")
    if option.kind is bool and not isinstance(value, bool):
        raise UsageError(f"{label} must be true or false, not {value!r:.40}")
    return _number(option, value, label) if option.kind in (int, float) else value


def _number(option: Declared, value: Any, label: str) -> float:
    whole, (low, high) = option.kind is int, option.span
    if whole and isinstance(value, float) and value.is_integer():
        value = int(value)  # as a table with gaps exports it
    typed = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not (typed and low <= value <= high):
        noun = "a whole number" if whole else "a number"
        span = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
        raise UsageError(f"{label} must be {noun} {span}, not {value!r:.40}")
    return int(value) if isinstance(value, Integral) else float(value)
