"""A checkpoint's own chat template, run in Jinja's sandbox."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

from runner.errors import ModelError, UsageError

_END = re.compile(r"<\|(rwkv_(tokenizer_)?end_of_text|endoftext)\|>|<s>")
MAX_ADDED = 1 << 20  # characters that a template may add, beyond twice those of its messages
MAX_STEPS = 1 << 18  # of all its ranges together


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [
            abs(each) if isinstance(each, int | float) else len(each) for each in (left, right)
        ]
        if operator == "**" or sizes[0] * sizes[1] > MAX_ADDED:
            raise OverflowError(f"its {operator} may give too large a result")
        return left * right


class ChatTemplate:
    def __init__(self, source: str, settings: Mapping[str, Any], end_of_text: str) -> None:
        """`settings` may spell `bos_token` and `eos_token`. Token 0 is written as `end_of_text`."""
        sandbox = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **more: json.dumps(
            value, ensure_ascii=False, **more
        )
        spelled = {name: settings.get(name, end_of_text) for name in ("bos_token", "eos_token")}
        self._names = {name: _END.sub(end_of_text, str(text)) for name, text in spelled.items()}
        try:
            self._template = sandbox.from_string(_END.sub(end_of_text, source))
        except Exception as error:
            raise _broken(error) from None

    def render(
        self, messages: Sequence[Mapping[str, str]], reply: bool, think: bool = False
    ) -> str:
        """With `reply`, it ends by asking for one."""
        steps = MAX_STEPS

        def counted_range(*bounds: int) -> range:
            nonlocal steps
            if (steps := steps - len(range(*bounds)) - 1) < 0:
                raise OverflowError("it loops for too long")
            return range(*bounds)

        given = {"messages": messages, "add_generation_prompt": reply, "enable_thinking": think}
        functions = {"range": counted_range, "raise_exception": _refuse}
        limit = MAX_ADDED + sum(2 * len(message["content"]) + 64 for message in messages)
        try:
            return "".join(
                _limited(self._template.generate(self._names | given | functions), limit)
            )
        except UsageError:
            raise
        except Exception as error:  # a template may raise anything
            raise _broken(error) from None


def _limited(parts: Iterator[str], limit: int) -> Iterator[str]:
    for part in parts:
        if (limit := limit - len(part) - 1) < 0:
            raise OverflowError("it writes too much")
        yield part


def _refuse(message: object) -> NoReturn:
    raise UsageError(f"the model's chat template refuses these messages: {message!s:.200}")


def _broken(error: Exception) -> ModelError:
    return ModelError(
        f"the model's chat template cannot be run: {error!s:.200}\n"
        "Take it out of the model's folder to use its family's."
    )
