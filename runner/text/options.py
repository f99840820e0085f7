"""What a generation can be asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from runner.errors import UsageError
from runner.options import checked, declared, option

MAX_HISTORY = 4096  # tokens that a state remembers, for the penalties
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024  # characters


@dataclass(frozen=True)
class TextOptions:
    """The keywords of `Rwkv.generate`, the flags of `runner rwkv` and the server's fields."""

    max_tokens: int = option(256, "Default: 256, or 4096 with --chat.", "-n", "--sample-len")
    temperature: float = option(1.0, "0 is greedy. Default: 1.", span=(0, 1000))
    top_p: float = option(0.85, "Keep this much probability. Default: 0.85.", span=(0, 1))
    top_k: int = option(0, "Keep the N likeliest tokens.")
    min_p: float = option(0.0, "Drop tokens under this share of the likeliest.", span=(0, 1))
    presence_penalty: float = option(
        0.0, "Subtract from tokens already written.", span=(-1000, 1000)
    )
    frequency_penalty: float = option(0.0, "The same, for each time written.", span=(-1000, 1000))
    penalty_decay: float = option(1.0, "Multiply those counts by this each step.", span=(0, 1))
    repeat_penalty: float = option(1.0, "Divide recent tokens' logits by this.", span=(0.001, 1000))
    repeat_last_n: int = option(64, "What is recent. Default: 64.", span=(0, MAX_HISTORY))
    stop: tuple[str, ...] = option((), "End before this text; repeatable.", metavar="TEXT")
    ignore_eos: bool = option(False, "Go on past the end-of-text token.")
    seed: int = option(0, "Default: 0.")

    def updated(self, keywords: Mapping[str, Any]) -> "TextOptions":
        """With these changes, each checked. None changes nothing, and stop strings add up."""
        changes: dict[str, Any] = {}
        for name, value in keywords.items():
            if value is None:
                continue
            if name not in _DECLARED:
                raise UsageError(f"unknown option {name!r:.40}; there are {', '.join(_DECLARED)}")
            is_stop = name == "stop"
            changes[name] = (
                self.stop + _stops(value) if is_stop else checked(_DECLARED[name], value)
            )
        return replace(self, **changes)


_DECLARED = {each.name: each for each in declared(TextOptions)}


class Keywords(TypedDict, total=False):
    """`TextOptions` as a type checker must see keywords that may be None. A test holds it true."""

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


def _stops(value: object) -> tuple[str, ...]:
    stops = tuple(value) if isinstance(value, list | tuple) else (value,)
    texts = tuple(s for s in stops if isinstance(s, str) and 0 < len(s) <= MAX_STOP_LENGTH)
    if len(texts) < len(stops) or len(texts) > MAX_STOPS:
        raise UsageError(
            f"stop must be up to {MAX_STOPS} strings, each of 1 to {MAX_STOP_LENGTH} characters"
        )
    return texts
