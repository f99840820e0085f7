"""What a generation can be asked for."""

import json
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict

from runner.errors import UsageError
from runner.options import checked, declared, option

MAX_HISTORY = 4096  # tokens that a state remembers, for the penalties
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024  # characters
MAX_LOGPROBS = 20
MAX_GRAMMAR_LENGTH = 1 << 20  # characters, of a schema too
MAX_BATCH_SIZE = 1024
DEFAULT_CACHE_MB = 256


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
    logit_bias: Mapping[int, float] | None = option(
        None, 'Add to tokens\' logits: {"ID": -100 to 100}.', metavar="JSON"
    )
    json_schema: str | None = option(None, "Write JSON that fits this.", metavar="FILE|JSON")
    grammar: str | None = option(None, "Write text that fits a Lark or GBNF one.", metavar="FILE")
    logprobs: int | None = option(
        None, "Give each token's log-probability, and the N likeliest.", span=(0, MAX_LOGPROBS)
    )

    def updated(self, keywords: Mapping[str, Any]) -> "TextOptions":
        """With these changes, each checked. None changes nothing, and stop strings add up."""
        changes: dict[str, Any] = {}
        for name, value in keywords.items():
            if value is None:
                continue
            if name not in _DECLARED:
                raise UsageError(f"unknown option {name!r:.40}; there are {', '.join(_DECLARED)}")
            if name == "stop":
                value = self.stop + _stops(value)
            elif name in _PARSERS:
                value = _PARSERS[name](value)
            changes[name] = checked(_DECLARED[name], value)
        options = replace(self, **changes)
        if options.json_schema is not None and options.grammar is not None:
            raise UsageError("give json_schema or grammar, not both")
        return options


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
    seed: int | Literal["random"] | None
    logit_bias: Mapping[int, float] | None
    json_schema: Mapping[str, Any] | str | None
    grammar: str | None
    logprobs: int | None


def _stops(value: object) -> tuple[str, ...]:
    stops = tuple(value) if isinstance(value, list | tuple) else (value,)
    texts = tuple(s for s in stops if isinstance(s, str) and 0 < len(s) <= MAX_STOP_LENGTH)
    if len(texts) < len(stops) or len(texts) > MAX_STOPS:
        raise UsageError(
            f"stop must be up to {MAX_STOPS} strings, each of 1 to {MAX_STOP_LENGTH} characters"
        )
    return texts


def resolved_seed(value: Any) -> Any:
    """A number for "random", which can be given again."""
    return secrets.randbelow(1 << 31) if isinstance(value, str) and value == "random" else value


def _biases(value: Any) -> dict[int, float]:
    try:
        given = json.loads(value) if isinstance(value, str) else value
        biases = {int(str(token)): float(bias) for token, bias in given.items()}
        if all(token >= 0 and -100 <= bias <= 100 for token, bias in biases.items()):
            return biases
    except (AttributeError, TypeError, ValueError, OverflowError, RecursionError):
        pass
    raise UsageError("logit_bias must map token ids to numbers from -100 to 100")


def _schema(value: Any) -> str:
    """As JSON text."""
    try:
        schema = json.loads(value) if isinstance(value, str) else value
        text = json.dumps({} if schema is True else schema, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"json_schema is not JSON: {error}") from None
    if not text.startswith("{") or len(text) > MAX_GRAMMAR_LENGTH:
        raise UsageError(
            f"json_schema must be a JSON object of up to {MAX_GRAMMAR_LENGTH >> 20} MiB"
        )
    return text


def _grammar(value: Any) -> str:
    if not isinstance(value, str) or len(value) > MAX_GRAMMAR_LENGTH:
        raise UsageError(f"grammar must be a text of up to {MAX_GRAMMAR_LENGTH >> 20} MiB")
    return value


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "seed": resolved_seed,
    "logit_bias": _biases,
    "json_schema": _schema,
    "grammar": _grammar,
}
