"""What an answer may be, as a grammar for llguidance: a JSON schema's, or the user's own."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import any_to_lark

from runner.errors import UsageError
from runner.text.options import TextOptions

LIMITS = LLParserLimits(verbose_errors=False)  # those hold the whole grammar and the text so far
# llguidance compiles by recursion, and overflows an 8 MiB stack at about twice these.
MAX_SCHEMA_DEPTH = 1200  # its nesting, times one more than the targets of its references
MAX_GRAMMAR_PARTS = 1500  # rules and opening brackets
_REASONING = r"reasoning[lazy]: /(?s:.*)<\/think>/"
# With any of these, an object's `properties` may not be all the keys that it is meant to have.
_OPENING = {"additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "$ref"}
_KEYWORDS = _OPENING | {
    *("type", "enum", "const", "default", "examples", "title", "description", "deprecated"),
    *("readOnly", "writeOnly", "id", "definitions", "oneOf", "properties", "required"),
    *("maxProperties", "items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    *("minLength", "maxLength", "pattern", "format", "contentMediaType", "contentEncoding"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "discriminator"),
}
# llguidance's formats allow the year 0, any 29 February and a 60th second, which parsers refuse.
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DATE = rf"([1-9]\d{{3}}-(0[13-9]-..|1.-..|02-([01].|2[0-8]))|([1-9]\d{_FOURTH}|2000)-02-29)"
_TIME = "..:..:[0-5]"
_FORMATS = {"date": f"^{_DATE}$", "time": f"^{_TIME}", "date-time": f"^{_DATE}T{_TIME}"}


class Grammar(NamedTuple):
    """A Lark expression. It may name more `rules`, and the user's own grammar as `@own`."""

    answer: str
    rules: Sequence[str] = ()
    own: str | None = None

    def compiled(self, lead: str = "", reasoning: bool = False) -> str:
        """The answer comes after the text `lead`, or after the end of a think block."""
        before = r"reasoning /\n{0,2}/" if reasoning else json.dumps(lead) if lead else ""
        lark = "\n".join(
            [f"start: {before} ({self.answer})", *[_REASONING] * reasoning, *self.rules]
        )
        own = [] if self.own is None else [{"name": "own", "lark_grammar": self.own}]
        return json.dumps({"grammars": [{"lark_grammar": lark}, *own]})


def asked_for(options: TextOptions) -> Grammar | None:
    """It needs no model, so a schema or grammar that cannot be honoured is refused early."""
    if options.json_schema is not None:
        return Grammar(json_rule(json.loads(options.json_schema), "json_schema"))
    if options.grammar is None:
        return None
    try:
        lark = any_to_lark(options.grammar)
    except Exception as error:  # the converter raises nothing narrower
        raise refusal("grammar", str(error)) from None
    if len(re.findall(r"^[^:(\[{\n]*:|[(\[{]", lark, re.M)) > MAX_GRAMMAR_PARTS:
        raise refusal("grammar", f"it has over {MAX_GRAMMAR_PARTS} rules and brackets")
    if problem := _problem(lark):
        raise refusal("grammar", problem)
    return Grammar("@own", own=lark)


def json_rule(schema: Any, label: str, compact: bool = False, lenient: bool = False) -> str:
    """A Lark expression for the schema's JSON, on one line so that no model can stall in spaces.

    With `lenient`, keywords that cannot be enforced are passed over.
    """
    space = "" if compact else " "
    style = {"item_separator": f",{space}", "key_separator": f":{space}"}
    settings = {"x-guidance": style | {"whitespace_flexible": False, "lenient": lenient}}
    if not isinstance(schema, dict):
        raise UsageError(f"{label} must be a JSON object")
    try:
        rule = f"%json {json.dumps(schema | settings, allow_nan=False)}"
        narrow = f"%json {json.dumps(_narrowed(schema) | settings)}"
        targets: set[str] = set()
        if _depth(schema, targets) * (len(targets) + 1) > MAX_SCHEMA_DEPTH:
            raise ValueError("it has too many references, or nests too deeply")
    except (TypeError, ValueError, RecursionError) as error:
        raise refusal(label, str(error)) from None
    if problem := _problem(f"start: {rule}"):
        raise refusal(label, problem)
    # Narrowing the branches of a oneOf could let in a value that fits two of the original ones.
    return rule if '"oneOf"' in rule or _problem(f"start: {narrow}") else narrow


def unknown_keywords(schema: Any) -> list[str]:
    """JSON Schema passes over them, so a slip of the pen, or an example, would allow anything."""
    if isinstance(schema, list):
        return [name for member in schema for name in unknown_keywords(member)]
    if not isinstance(schema, dict):
        return []
    own = [name for name in schema if name not in _KEYWORDS and not name.startswith(("$", "x-"))]
    inner = [schema.get(name) for name in ("items", "prefixItems", "allOf", "anyOf", "oneOf")]
    for name in ("properties", "$defs", "definitions"):
        inner += schema[name].values() if isinstance(schema.get(name), dict) else ()
    return list(dict.fromkeys(own + unknown_keywords(inner)))


def _depth(value: Any, targets: set[str]) -> int:
    """How deeply JSON nests. `targets` gains what its references name."""
    if isinstance(value, dict) and "$ref" in value:
        targets.add(str(value["$ref"]))
    if not isinstance(value, dict | list | tuple):
        return 0
    members = value.values() if isinstance(value, dict) else value
    return 1 + max((_depth(member, targets) for member in members), default=0)


def _narrowed(schema: Any) -> Any:
    """With real dates, and no keys but those listed: a model left free invents more for ever."""
    if not isinstance(schema, dict):
        return schema
    narrow = dict(schema)
    for keyword in ("properties", "$defs", "definitions"):
        if isinstance(members := schema.get(keyword), dict):
            narrow[keyword] = {name: _narrowed(member) for name, member in members.items()}
    for keyword in ("items", "prefixItems", "anyOf"):
        if (inner := schema.get(keyword)) is not None:
            narrow[keyword] = (
                [*map(_narrowed, inner)] if isinstance(inner, list) else _narrowed(inner)
            )
    if "properties" in schema and not _OPENING & schema.keys():
        narrow = {"type": "object"} | narrow | {"additionalProperties": False}
    if "pattern" not in schema and (pattern := _FORMATS.get(str(schema.get("format")))):
        narrow["pattern"] = pattern
    return narrow


def _problem(lark: str) -> str:
    grammar = json.dumps({"grammars": [{"lark_grammar": lark}]})
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    return messages[0] if failed else ""


def refusal(label: str, problem: str) -> UsageError:
    if "does not fetch" in problem:
        problem = "a $ref points outside it, and none is ever fetched; put that part in $defs"
    problem = re.sub(r"^at \d+\(\d+\): failed to compile JSON schema: ", "", problem)
    types = "object, array, string, integer, number, boolean or null"
    problem = re.sub(r"Invalid type: (.*)", rf'the type "\1" is none of {types}', problem)
    problem = problem.partition("<backtrace>")[0]
    lines = [line for line in problem.splitlines() if line.strip() and " | " not in line[:8]]
    reason = " ".join(" ".join(lines).replace("<non-verbose/>", "").split()).rstrip(" ^")
    return UsageError(f"{label} cannot be honoured: {reason:.300}")
