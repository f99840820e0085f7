"""Reads the pickle inside a torch file, as data.

Python's unpickler is never run: even with `find_class` restricted, a few bytes make it allocate
gigabytes. This builds numbers, strings and containers, and calls only the functions it is given.
"""

import pickletools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from runner.weights.mapped import Malformed

_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


def load(data: bytes, allowed: Mapping[str, object], persistent: Callable[[Any], object]) -> Any:
    """`allowed` stands in for `module.name` imports, and `persistent` for outside objects."""
    unpickler = _Unpickler(allowed, persistent)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of bad escapes in a damaged name
            for opcode, argument, _ in pickletools.genops(data):
                unpickler.step(opcode.name, argument)
        return unpickler.stack.pop()
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise Malformed("its list of tensors is damaged") from error


class _Unpickler:
    def __init__(self, allowed: Mapping[str, object], persistent: Callable[[Any], object]) -> None:
        self.allowed = allowed
        self.persistent = persistent
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case "BINPUT" | "LONG_BINPUT":
                self.memo[argument] = stack[-1]
            case "MEMOIZE":
                self.memo[len(self.memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self.memo[argument])
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case _ if opcode in _CONSTANTS:
                stack.append(_CONSTANTS[opcode])
            case "MARK":
                self.marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._take(int(opcode[5:]) if opcode[5:] else None)))
            case "EMPTY_LIST":
                stack.append([])
            case "APPEND" | "APPENDS":
                items = self._take(1 if opcode == "APPEND" else None)
                stack[-1].extend(items)
            case "EMPTY_DICT":
                stack.append({})
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if opcode == "SETITEM" else None)
                # Hashing a nested tuple can take exponential time, and only names matter here.
                pairs = zip(items[::2], items[1::2], strict=True)
                stack[-1].update(pair for pair in pairs if type(pair[0]) is str)
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(self._find(".".join(argument.split() if argument else self._take(2))))
            case "REDUCE":
                function, arguments = self._take(2)
                if type(arguments) is not tuple or len(arguments) > 8:
                    raise ValueError
                stack.append(function(*arguments))
            case "BINPERSID":
                stack.append(self.persistent(stack.pop()))
            case "BUILD":
                stack.pop()  # attributes, such as a state dict's `_metadata`
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise Malformed(f"it holds more than weights (pickle opcode {opcode})")

    def _take(self, count: int | None) -> list[Any]:
        """The top `count` items, or those since the last mark."""
        start = self.marks.pop() if count is None else len(self.stack) - count
        if start < 0:
            raise IndexError
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def _find(self, name: str) -> object:
        if name not in self.allowed:
            raise Malformed(
                f"loading it would run {name[:80]!r}, and runner runs no code from a checkpoint.\n"
                "Save the state dict alone, or as safetensors."
            )
        return self.allowed[name]
