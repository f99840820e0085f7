"""Renaming tensors from one layout to another."""

import re
from collections.abc import Mapping
from typing import TypeVar

Value = TypeVar("Value")
Rules = tuple[tuple[str, str], ...]  # a regular expression and its replacement, applied in order


def rename(tensors: Mapping[str, Value], steps: Rules) -> dict[str, Value]:
    names = list(tensors)
    for pattern, replacement in steps:
        substitute = re.compile(pattern).sub
        names = [substitute(replacement, name) for name in names]
    return dict(zip(names, tensors.values(), strict=True))
