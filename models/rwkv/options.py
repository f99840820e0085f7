"""What a generation can be asked for, and the range of each option."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import TypedDict

from runner.errors import UsageError

MAX_HISTORY = 4096  # tokens that a state remembers, for the penalties
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024  # characters

_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (Integral, 0, math.inf),
    "temperature": (Real, 0, 1000),
    "top_p": (Real, 0, 1),
    "top_k": (Integral, 0, math.inf),
    "min_p": (Real, 0, 1),
    "presence_penalty": (Real, -1000, 1000),
    "frequency_penalty": (Real, -1000, 1000),
    "penalty_decay": (Real, 0, 1),
    "repeat_penalty": (Real, 0.001, 1000),
    "repeat_last_n": (Integral, 0, MAX_HISTORY),
    "seed": (Integral, 0, math.inf),
}


class Keywords(TypedDict, total=False):
    """`Options` as keyword arguments. None leaves one at its default."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    penalty_decay: float | None
    repeat_penalty: float | None
    repeat_last_n: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    seed: int | None


@dataclass(frozen=True)
class Options:
    max_tokens: int = 256
    temperature: float = 1.0  # applied after the three cuts, as in BlinkDL's package
    top_p: float = 0.85
    top_k: int = 0  # 0 is no limit
    min_p: float = 0.0  # as a share of the likeliest token's probability
    presence_penalty: float = 0.0  # these two count generated tokens alone
    frequency_penalty: float = 0.0
    penalty_decay: float = 1.0  # each step multiplies the frequency counts by this
    repeat_penalty: float = 1.0  # this one counts the prompt too
    repeat_last_n: int = 64
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    seed: int = 0

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-6

    @property
    def penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repeat_penalty != 1)

    def updated(self, keywords: Keywords) -> "Options":
        """With these changes, each checked. Stop strings add to those already here."""
        changes = {
            name: _checked(name, value) for name, value in keywords.items() if value is not None
        }
        if isinstance(stop := changes.get("stop"), tuple):
            changes["stop"] = self.stop + stop
        return replace(self, **changes)  # type: ignore[arg-type]


def _checked(name: str, value: object) -> object:
    if name == "stop":
        return _stops(value)
    if name == "ignore_eos":
        if not isinstance(value, bool):
            raise UsageError(f"ignore_eos must be true or false, not {value!r:.40}")
        return value
    if name not in _RANGES:
        known = ", ".join(field.name for field in fields(Options))
        raise UsageError(f"unknown option {name!r:.40}; there are {known}")
    kind, low, high = _RANGES[name]
    if kind is Integral and isinstance(value, float) and value.is_integer():
        value = int(value)  # as a table with gaps exports it
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        noun = "a whole number" if kind is Integral else "a number"
        span = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
        raise UsageError(f"{name} must be {noun} {span}, not {value!r:.40}")
    return int(value) if isinstance(value, Integral) else value


def _stops(value: object) -> tuple[str, ...]:
    stops = tuple(value) if isinstance(value, list | tuple) else (value,)
    texts = tuple(s for s in stops if isinstance(s, str) and 0 < len(s) <= MAX_STOP_LENGTH)
    if len(texts) < len(stops) or len(texts) > MAX_STOPS:
        raise UsageError(
            f"stop must be up to {MAX_STOPS} strings, each of 1 to {MAX_STOP_LENGTH} characters"
        )
    return texts
