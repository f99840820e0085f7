"""Tools in the format that RWKV-7 G1 was trained on: how they are listed, called and answered."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from runner.errors import RunnerWarning, UsageError

MAX_TOOLS = 256
MAX_CALLS = 16  # in one reply
FENCE = "```json\n"
_NAME = re.compile(r'[^"\\\x00-\x1f\ud800-\udfff]{1,128}')  # is the same in JSON

ToolChoice = str | Mapping[str, Any]


@dataclass(frozen=True)
class Tools:
    functions: Sequence[Mapping[str, Any]]  # each has a `name` and `parameters`
    required: bool
    parallel: bool

    @classmethod
    def of(
        cls, tools: Sequence[Mapping[str, Any]] | None, choice: ToolChoice | None, parallel: bool
    ) -> "Tools | None":
        """From OpenAI's `tools` and `tool_choice`; None if no tool may be called."""
        if not isinstance(tools, list | tuple | None) or len(tools or ()) > MAX_TOOLS:
            raise UsageError(f"tools must be a list of up to {MAX_TOOLS} functions")
        functions = [_function(tool) for tool in tools or ()]
        if len({each["name"] for each in functions}) < len(functions):
            raise UsageError("tools must each have a name of their own")
        if choice in (None, "auto", "none"):
            return cls(functions, False, parallel) if functions and choice != "none" else None
        if choice != "required":
            name = _function(choice)["name"] if isinstance(choice, Mapping) else choice
            functions, parallel = [each for each in functions if each["name"] == name], False
        if not functions:
            raise UsageError(f"tool_choice {choice!r:.80} needs such a tool in tools")
        return cls(functions, True, parallel)

    def listing(self) -> str:
        """For the system message."""
        lines = ",\n".join(_compact(_entry(function)) for function in self.functions)
        order = "Return" if self.required else "If a tool is needed, return"
        return f"Tools:\n[\n{lines}\n]\n{order} only a JSON function call."

    def rules(self, other: str | None) -> tuple[str, list[str]]:
        """An answer in Lark, and its rules. An optional call's alternative is `other`, or any text.

        An answer that starts as a call does is held to be one. `reply.py` tells it the same way.
        """
        if self.required or other:
            one, many = json.dumps(FENCE + '{"name":'), json.dumps(FENCE + '[{"name":')
            lines = [f"ONE: {one}", f"MANY: {many}"]
        else:
            fence, head = r"[\s\x1c-\x1f]*(```json[ \n]*)?", r'\{[ \n]*"name"[ \n]*:'
            lines = [f"ONE: /{fence}{head}/", rf"MANY: /{fence}\[[ \n]*{head}/"]
            lines.append("TEXT: /(?s:.*)/ & ~((ONE | MANY) /(?s:.*)/)")
            other = "TEXT"
        more = f'(",{{\\"name\\":" call){{0,{MAX_CALLS - 1}}}' if self.parallel else ""
        answers = ["ONE call"]
        if self.parallel or not self.required:
            answers.append(f'MANY call {more} "]"')
        if not self.required and other:
            answers.append(other)
        calls = [f'{_call_head(each)} {_arguments_rule(each)} "}}"' for each in self.functions]
        return " | ".join(answers), [f"call: {' | '.join(calls)}", *lines]


def _function(tool: Any) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if not (function and isinstance(name, str) and _NAME.fullmatch(name)):
        raise UsageError('a tool must be {"type": "function", "function": {"name": ...}}')
    parameters = function.get("parameters") or {"properties": {}}
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise UsageError(f"the parameters of the tool {name} must be the JSON schema of an object")
    return {**function, "parameters": {**parameters, "type": "object"}}


def _entry(function: Mapping[str, Any]) -> dict[str, Any]:
    """The models were shown each argument's schema alone, and do best with a short list."""
    schema = function["parameters"]
    whole = "properties" not in schema or "$defs" in schema or "definitions" in schema
    described = {key: function[key] for key in ("name", "description") if function.get(key)}
    return described | {"arguments": schema if whole else schema["properties"]}


def _call_head(function: Mapping[str, Any]) -> str:
    return json.dumps(f'"{function["name"]}","arguments":', ensure_ascii=False)


def _arguments_rule(function: Mapping[str, Any]) -> str:
    """Clients send whatever tools they have, so only a `strict` one is refused for a keyword."""
    from runner.text.grammar import json_rule

    schema, label = function["parameters"], f"the schema of the tool {function['name']}"
    try:
        return json_rule(schema, label, compact=True)
    except UsageError as error:
        if function.get("strict"):
            raise
        rule = json_rule(schema, label, compact=True, lenient=True)
        warnings.warn(f"{error}; the rest of it is enforced", RunnerWarning, stacklevel=1)
        return rule


def render_calls(calls: Any) -> str:
    """An earlier message's `tool_calls`, as the model would have written them."""
    try:
        functions = [call.get("function", call) for call in calls]
        written = [{"name": f["name"], "arguments": _parsed(f["arguments"])} for f in functions]
    except (AttributeError, KeyError, TypeError):
        raise UsageError("each of tool_calls needs a function's name and arguments") from None
    return f"{FENCE}{_compact(written if len(written) > 1 else written[0])}\n```"


def render_output(content: str) -> str:
    """A tool's result, which the user's turn carries."""
    return f"Function output:\n{content}"


def _parsed(arguments: Any) -> Any:
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            return json.loads(arguments or "{}")
    return arguments


def _compact(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"tools and their calls must be JSON: {error}") from None
