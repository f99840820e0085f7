"""From messages to a prompt: each family's template, turn boundary and sampling preset."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from runner.errors import InputError, UsageError
from runner.models.rwkv.tokenizer import NeoxTokenizer, Tokenizer
from runner.text import tools
from runner.text.options import TextOptions
from runner.text.stream import overlap

if TYPE_CHECKING:
    from runner.text.template import ChatTemplate

# Stands for token 0 in a rendered chat. No valid text holds a lone surrogate, so no user's does.
END_OF_TEXT = "\ud800"
_MARK = "\ud801"  # a message's content, to find where a template puts it
# The model writes each last ">", since tokens join it to what follows.
_THINK, _NO_THINK = "<think", "<think></think"
_THINK_TAIL = re.compile(r"<think>?\s*(</think>?\s*)?\Z")
_ROLES = ("system", "user", "assistant", "tool")

Message = Mapping[str, Any]
ChatTurn = dict[str, str]  # a `role` other than tool, and `content`


class ChatPrompt(NamedTuple):
    text: str
    opening: str | None  # the part of the reply that is in `text`; None if it was the caller's
    reasoning: bool  # whether the reply starts inside a think block
    shared: Sequence[int] = ()  # characters of `text` that later prompts are likely to start with


@dataclass(frozen=True)
class ChatStyle:
    user: str
    assistant: str
    preset: TextOptions
    thinks: bool = False
    thinks_unasked: bool = False  # so a reply without reasoning needs an empty think block
    template: "ChatTemplate | None" = None

    def turns(self, messages: Sequence[Message], listing: str | None = None) -> list[ChatTurn]:
        """The messages as the model reads them. `listing` joins the system message."""
        turns = [self._turn(message) for message in messages]
        if not turns:
            raise UsageError("a chat needs a message, such as one from the user")
        if turns[-1]["role"] == "assistant":  # begun, so its end is where the reply starts
            turns[-1]["content"] = _content(messages[-1]).lstrip()
            if not turns[-1]["content"] and len(turns) > 1:
                turns.pop()
        if listing:
            if turns[0]["role"] != "system":
                turns.insert(0, {"role": "system", "content": ""})
            turns[0]["content"] = f"{turns[0]['content']}\n{_valid(listing)}".lstrip()
        return turns

    def prompt(self, turns: Sequence[ChatTurn], think: bool, past: str) -> ChatPrompt:
        """What asks for the next reply. `past` is the end of what was already read."""
        if think and not self.thinks:
            raise UsageError("only RWKV-7 G1 models can think; leave out `think=True`")
        if turns[-1]["role"] == "assistant":
            begun = turns[-1]["content"]
            text = self._render([*turns[:-1], _marked("assistant")], False).partition(_MARK)[0]
            reasoning = begun.startswith(_THINK) and "</think>" not in begun
            return ChatPrompt(self._after(past, text + begun), None, reasoning)
        text = self._after(past, self._render(turns, True, think))
        tail = _THINK_TAIL.search(text, max(len(text) - 64, 0))
        block, text = (tail[0], text[: tail.start()]) if tail else ("", text)
        shared = [len(text)] if tail or think else []  # later turns leave the think block out
        if think and not (tail and not tail[1]):
            block = _THINK
        elif not think and tail and not tail[1]:
            block = _NO_THINK
        if turns[0]["role"] == "system" and (start := text.find(turns[0]["content"])) >= 0:
            shared.append(start + len(turns[0]["content"]))
        space = " " if block and text.endswith(":") else ""
        return ChatPrompt(text + space + block, block if think else "", think, shared)

    def _turn(self, message: Message) -> ChatTurn:
        if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
            raise UsageError(f"a message needs a role ({', '.join(_ROLES)}) and text as content")
        role, content = message["role"], _content(message)
        if role == "tool":
            role, content = "user", tools.render_output(content)
        if role == "assistant" and "\n\n" not in self.preset.stop:
            return {"role": role, "content": content.strip()}
        return {"role": role, "content": _one_paragraph(content)}

    def _render(self, turns: Sequence[ChatTurn], reply: bool, think: bool = False) -> str:
        if self.template:
            return self.template.render(turns, reply, think)
        names = {"system": "System", "user": self.user, "assistant": self.assistant}
        text = "".join(f"{names[turn['role']]}: {turn['content']}\n\n" for turn in turns)
        return text + f"{self.assistant}:{f' {_NO_THINK}' * self.thinks_unasked}" * reply

    def boundary(self) -> str:
        """All that lies between a reply and the user's next words."""
        turns = [{"role": "user", "content": "Hi"}, _marked("assistant"), _marked("user")]
        return [*self._render(turns, False).split(_MARK), ""][1]

    def _after(self, past: str, text: str) -> str:
        if not past:
            return text
        # The last reply may have gone as far as "\n\nUser:" before it was stopped.
        ending = self.boundary().rstrip("\n").rpartition("\n")
        gap = "\n" if past.endswith(f"\n{self.user}:") else ending[0] + "\n"
        text = gap + text.removeprefix(END_OF_TEXT)
        return text[overlap(past, text) :]

    def with_template(self, template: "ChatTemplate") -> "ChatStyle":
        """A reply also ends where that template would close it."""
        style = replace(self, template=template)
        boundary = style.boundary().partition(END_OF_TEXT)[0].rstrip()
        stops = [stop for stop in (boundary, boundary.partition("\n")[0]) if stop.strip()]
        thinks = self.thinks or _THINK in template.render([_marked("user")], True, True)
        return replace(style, preset=self.preset.updated({"stop": stops}), thinks=thinks)


_WORLD = ChatStyle(
    "User",
    "Assistant",
    TextOptions(
        max_tokens=4096,
        top_p=0.3,
        presence_penalty=0.5,
        frequency_penalty=0.5,
        penalty_decay=0.996,
        stop=("\n\n",),
    ),
)
_RAVEN = replace(_WORLD, user="Bob", assistant="Alice")
_RWKV7 = ChatStyle(
    "User",
    "Assistant",
    TextOptions(
        max_tokens=4096,
        top_p=0.5,
        presence_penalty=2.0,
        frequency_penalty=0.1,
        penalty_decay=0.99,
        # Its replies have paragraphs, so a blank line alone does not end one.
        stop=("\n\nUser:", "\n\nAssistant:", "\n\nSystem:", "\nUser:"),
    ),
    thinks=True,
)
_G1 = replace(_RWKV7, thinks_unasked=True)


def chat_style(version: int, tokenizer: Tokenizer, settings: Mapping[str, Any]) -> ChatStyle:
    """By the checkpoint's `series`, and its `chat_template` if it has one."""
    if isinstance(tokenizer, NeoxTokenizer):
        style = _RAVEN
    elif version < 7 or settings.get("series") == "world":
        style = _WORLD
    else:
        style = _G1 if settings.get("series") == "g1" else _RWKV7
    if not isinstance(source := settings.get("chat_template"), str):
        return style
    from runner.text.template import ChatTemplate  # Jinja is slow to import

    return style.with_template(ChatTemplate(source, settings, END_OF_TEXT))


def _marked(role: str) -> ChatTurn:
    return {"role": role, "content": _MARK}


def _content(message: Message) -> str:
    content, calls = message.get("content"), message.get("tool_calls")
    if content is None and message["role"] == "assistant":
        content = ""
    if not isinstance(content, str):
        raise UsageError(f"a message needs a role ({', '.join(_ROLES)}) and text as content")
    content = f"{content}\n{tools.render_calls(calls)}" if calls else content
    return _valid(content)


def _valid(text: str) -> str:
    if found := re.search("[\ud800-\udfff]", text):
        raise InputError(f"the text is not valid Unicode at character {found.start()}")
    return text


def _one_paragraph(text: str) -> str:
    """A blank line would read as the end of the turn."""
    return re.sub(r"\n(?:[^\S\n]*\n)+", "\n", text.replace("\r\n", "\n")).strip()
