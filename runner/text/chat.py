"""Each family's chat template, turn boundary and sampling preset."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from runner.errors import UsageError
from runner.models.rwkv.tokenizer import NeoxTokenizer, Tokenizer
from runner.text.options import TextOptions
from runner.text.stream import overlap

_THINK = "<think"  # the model writes the ">", since tokens join it to what follows


@dataclass(frozen=True)
class ChatStyle:
    user: str
    assistant: str
    preset: TextOptions
    thinks: bool = False

    def render(self, messages: Sequence[Mapping[str, str]], think: bool, past: str) -> str:
        """The text that asks for the next reply. `past` is the end of what was already read."""
        if think and not self.thinks:
            raise UsageError("only RWKV-7 G1 models can think; leave out --think")
        names = {"system": "System", "user": self.user, "assistant": self.assistant}
        turns = []
        for message in messages:
            known = isinstance(message, Mapping) and message.get("role") in names
            if not known or not isinstance(message.get("content"), str):
                raise UsageError(f"a message needs a role ({', '.join(names)}) and text as content")
            turns.append(f"{names[message['role']]}: {_one_paragraph(message['content'])}")
        if not messages or messages[-1]["role"] != "user":
            raise UsageError("a chat must end with a message from the user")
        text = "\n\n".join([*turns, f"{self.assistant}:" + f" {_THINK}" * think])
        if not past:
            return text
        # The last reply may have gone as far as "\n\nUser:" before it was stopped.
        text = ("\n" if past.endswith(f"\n{self.user}:") else "\n\n") + text
        return text[overlap(past, text) :]

    def opening(self, think: bool) -> str:
        """The part of the reply that was in the prompt."""
        return _THINK if think else ""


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
_G1 = ChatStyle(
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


def chat_style(version: int, tokenizer: Tokenizer) -> ChatStyle:
    if isinstance(tokenizer, NeoxTokenizer):
        return _RAVEN
    return _G1 if version >= 7 else _WORLD


def _one_paragraph(text: str) -> str:
    """A blank line would read as the end of the turn."""
    return re.sub(r"\n(?:[^\S\n]*\n)+", "\n", text.replace("\r\n", "\n")).strip()
