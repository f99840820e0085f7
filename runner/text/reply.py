"""Splitting a chat reply, as it is written, into its reasoning, its content and its tool calls."""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from runner.text.stream import overlap
from runner.text.tools import FENCE

_BEGIN, _END = "<think>", "</think>"
_CALL = re.compile(r'(```json[ \n]*)?(\[[ \n]*)?\{[ \n]*"name"[ \n]*:')
_CALL_STARTS = [f'{fence}{many}{{"name":' for fence in ("```json", "") for many in ("[", "")]
_NAME = re.compile(r'"([^"]*)","arguments":')


class ReplyForm(NamedTuple):
    """What a reply may hold."""

    reasoning: bool = False  # it starts inside a think block
    calls: Literal["none", "fenced", "any"] = "none"  # beside a schema, bare JSON is no call


class Delta(NamedTuple):
    """New text for one part of a reply. A `name` starts a call, and `arguments` are the last's."""

    part: Literal["reasoning", "content", "name", "arguments"]
    text: str


class Reply:
    def __init__(self, form: ReplyForm) -> None:
        self._form = form
        self._deltas: list[Delta] = []
        self._held = ""
        self._depth, self._quoted, self._escaped = 0, False, False  # within a call's arguments
        # Each reader takes what it can of the held text, and may hand over to another.
        self._read: Callable[[bool], None] = self._tag if form.reasoning else self._answer

    def push(self, text: str, final: bool = False) -> list[Delta]:
        """What is now certain."""
        self._held += text
        before, reader = len(self._deltas), None
        while reader != self._read:
            (reader := self._read)(final)
        return self._deltas[before:]

    @property
    def reasoning(self) -> str:
        return "".join(text for part, text in self._deltas if part == "reasoning")

    @property
    def content(self) -> str:
        return "".join(text for part, text in self._deltas if part == "content")

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        """Each one's `name`, and its `arguments` as JSON text."""
        calls: list[dict[str, Any]] = []
        for part, text in self._deltas:
            if part == "name":
                calls.append({"name": text, "arguments": ""})
            elif part == "arguments":
                calls[-1]["arguments"] += text
        return calls

    def _give(self, part: Any, length: int, skipped: int = 0) -> None:
        if length:
            self._deltas.append(Delta(part, self._held[:length]))
        self._held = self._held[length + skipped :]

    def _tag(self, final: bool) -> None:
        rest = self._held.removeprefix(_BEGIN if self._held.startswith(_BEGIN) else _BEGIN[:-1])
        if rest.strip() and (final or not _BEGIN.startswith(self._held)):
            self._held, self._read = rest.lstrip(), self._reasoning

    def _reasoning(self, final: bool) -> None:
        found = self._held.find(_END)
        certain = found if found >= 0 else len(self._held) - (not final) * overlap(self._held, _END)
        length = len(self._held[:certain].rstrip())
        if found < 0:
            self._give("reasoning", length)
        else:
            self._give("reasoning", length, found - length + len(_END))
            self._read = self._gap

    def _gap(self, final: bool) -> None:
        if held := self._held.lstrip():
            self._held, self._read = held, self._answer

    def _answer(self, final: bool) -> None:
        if self._form.calls == "none":
            self._read = self._content
            return
        call, bare = _CALL.match(self._held), re.sub("[ \n]", "", self._held)
        if call and (self._form.calls == "any" or self._held.startswith(FENCE)):
            self._read = self._name
        elif final or not any(start.startswith(bare) for start in _CALL_STARTS):
            self._read = self._content

    def _content(self, final: bool) -> None:
        self._give("content", len(self._held))

    def _name(self, final: bool) -> None:
        if found := _NAME.search(self._held):
            self._deltas.append(Delta("name", found[1]))
            self._held, self._read = self._held[found.end() :], self._arguments

    def _arguments(self, final: bool) -> None:
        """To the brace that closes them. The grammar has made them an object."""
        for index, character in enumerate(self._held):
            if self._escaped:
                self._escaped = False
            elif self._quoted:
                self._quoted, self._escaped = character != '"', character == "\\"
            else:
                self._quoted = character == '"'
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    self._give("arguments", index + 1)
                    self._read = self._name
                    return
        self._give("arguments", len(self._held))
