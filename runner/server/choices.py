"""One choice of an answer in OpenAI's shapes, whole or a chunk at a time."""

import secrets
from collections.abc import Sequence
from typing import Any

from runner.models.rwkv.tokenizer import Tokenizer
from runner.text.reply import Delta, Reply
from runner.text.request import TextRequest
from runner.text.tokens import Token

EOS_TEXT = "<|endoftext|>"  # what clients are told that token is

Json = dict[str, Any]


def token_name(tokenizer: Tokenizer, token: int) -> str:
    """Its text. One that is not whole characters, or has no text, still has a name of its own."""
    if token == tokenizer.end_of_text:
        return EOS_TEXT
    try:
        return tokenizer.piece(token).decode() or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in tokenizer.piece(token))


class CompletionChoice:
    """`echoed` is the prompt, if that goes before the text."""

    def __init__(
        self, request: TextRequest, tokenizer: Tokenizer, echoed: Sequence[int], text: str
    ) -> None:
        self.request, self._tokenizer = request, tokenizer
        self._first, self._echo = echoed[:1], text
        self._offset = 0  # characters so far

    def whole(self) -> Json:
        return self.chunk(self.request.outputs, self.request.finish_reason)

    def chunk(self, tokens: Sequence[Token], finish_reason: str | None) -> Json:
        text = self._echo + "".join(token.text for token in tokens)
        logprobs = None
        if self.request.options.logprobs is not None:
            prompt = [Token(first, self._tokenizer.decode([first])) for first in self._first]
            prompt += self.request.prompt_logprobs if prompt else []
            if len(prompt) > self.request.prompt_tokens:  # after a state, the first has one too
                del prompt[0]
            # Scorers take the last entry for the generated token, so the end of text has one.
            ending = [self.request.ending] if finish_reason and self.request.ending else []
            logprobs = self._logprobs(prompt, [*tokens, *ending])
        self._first, self._echo = (), ""
        return {"text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def _logprobs(self, prompt: list[Token], written: list[Token]) -> Json:
        offsets: list[int] = []
        characters = self._offset
        for token in prompt:  # a character starts at any byte that does not continue one
            offsets.append(characters)
            characters += sum(byte >> 6 != 2 for byte in self._tokenizer.piece(token.id))
        self._offset += len(self._echo)
        for token in written:
            offsets.append(self._offset)
            self._offset += len(token.text)
        tokens = [*prompt, *written]
        return {
            "tokens": [token_name(self._tokenizer, token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if t.logprob is None else self._top(t) for t in tokens],
            "text_offset": offsets,
        }

    def _top(self, token: Token) -> Json:
        top: Json = {}
        for each in (*token.top_logprobs, token):  # of two ids with one text, the likelier stands
            top.setdefault(token_name(self._tokenizer, each.id), each.logprob)
        return top


class ChatChoice:
    """With `tagged`, the content keeps its think block."""

    def __init__(self, request: TextRequest, tokenizer: Tokenizer, tagged: bool) -> None:
        self.request, self._tokenizer, self._tagged = request, tokenizer, tagged
        self._reply = Reply(request.form)
        self._calls, self._started = 0, False

    def whole(self) -> Json:
        request, reply = self.request, self.request.reply()
        content = request.text if self._tagged else reply.content
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if request.form.reasoning:
            message["reasoning_content"] = reply.reasoning
        if calls := reply.tool_calls:
            message |= {"content": None, "tool_calls": [_call(**call) for call in calls]}
        return {"message": message} | self._rest(request.outputs, request.finish_reason, len(calls))

    def chunk(self, tokens: Sequence[Token], finish_reason: str | None) -> Json:
        text = "".join(token.text for token in tokens)
        parts = self._reply.push(text, final=finish_reason is not None)
        content = text if self._tagged else _joined(parts, "content")
        delta: Json = {} if self._started else {"role": "assistant"}
        self._started = True
        if content or self.request.form.calls == "none":
            delta["content"] = content
        if reasoning := _joined(parts, "reasoning"):
            delta["reasoning_content"] = reasoning
        calls: list[Json] = []
        for part, piece in parts:
            if part == "name":
                calls.append({"index": self._calls, **_call(piece, "")})
                self._calls += 1
            elif part == "arguments" and calls:
                calls[-1]["function"]["arguments"] += piece
            elif part == "arguments":
                calls.append({"index": self._calls - 1, "function": {"arguments": piece}})
        if calls:
            delta["tool_calls"] = calls
        return {"delta": delta} | self._rest(tokens, finish_reason, self._calls)

    def _rest(self, tokens: Sequence[Token], finish_reason: str | None, calls: int) -> Json:
        logprobs = None
        if self.request.options.logprobs is not None:
            content = [
                self._logprob(token) | {"top_logprobs": [*map(self._logprob, token.top_logprobs)]}
                for token in tokens
            ]
            logprobs = {"content": content, "refusal": None}
        called = calls and finish_reason == "stop"
        return {"logprobs": logprobs, "finish_reason": "tool_calls" if called else finish_reason}

    def _logprob(self, token: Token) -> Json:
        name, piece = token_name(self._tokenizer, token.id), self._tokenizer.piece(token.id)
        return {"token": name, "logprob": token.logprob, "bytes": list(piece)}


def _joined(deltas: Sequence[Delta], wanted: str) -> str:
    return "".join(text for part, text in deltas if part == wanted)


def _call(name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
