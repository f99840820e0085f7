"""/v1/completions and /v1/chat/completions."""

import json
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response

from runner import UsageError
from runner.options import declared
from runner.server.protocol import ApiError, Fields, event_stream, json_response
from runner.server.service import Service
from runner.server.worker import TextJob
from runner.text.model import RwkvModel
from runner.text.options import TextOptions
from runner.text.request import TextRequest

_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # no part of an answer
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "parallel_tool_calls": (False, True),
    "reasoning_effort": ("none",),
    "response_format": ({"type": "text"},),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}


class Completion:
    """One request to /v1/completions, and the shape of its answer."""

    prefix, whole, chunk = "cmpl", "text_completion", "text_completion"
    source = "prompt"

    def __init__(self, fields: Fields, model: RwkvModel) -> None:
        self.model = model
        prompt = fields.take("prompt")
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        self.prompts: list[Any] = prompt if several else [prompt]
        if not all(isinstance(each, str | list) for each in self.prompts):
            raise ApiError(400, "prompt must be text, token ids, or a list of either", "prompt")
        self.echo = fields.take("echo", bool, False)

    def generation(self, prompt: Any, **options: Any) -> TextRequest:
        return self.model.completion(prompt, **options)

    def opening(self, prompt: Any) -> str:
        if not self.echo:
            return ""
        if isinstance(prompt, str):
            return prompt
        return self.model.tokenizer.decode(self.model.token_ids(prompt))

    def content(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def deltas(self, text: str, first: bool) -> dict[str, Any]:
        return {"text": text}


class Chat(Completion):
    prefix, whole, chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"
    source = "messages"

    def __init__(self, fields: Fields, model: RwkvModel) -> None:
        self.model, self.echo = model, False
        self.prompts = [[_message(message) for message in fields.take("messages", list, [])]]
        self.think = fields.take("think", bool, False)

    def generation(self, prompt: Any, **options: Any) -> TextRequest:
        return self.model.chat(prompt, think=self.think, **options)

    def content(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def deltas(self, text: str, first: bool) -> dict[str, Any]:
        return {"delta": ({"role": "assistant"} if first else {}) | {"content": text}}


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
        raise ApiError(400, "each message must be an object with a role", "messages")
    if extra := [key for key, value in message.items() if value and key not in ("role", "content")]:
        raise ApiError(400, f"a message's {extra[0]:.40} is not supported", "messages")
    if isinstance(content := message.get("content"), list):
        if not all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            raise ApiError(400, "RWKV reads text only; a message has other content", "messages")
        content = "\n".join(part["text"] for part in content)
    return {"role": "system" if role == "developer" else role, "content": content}


async def respond(service: Service, kind: type[Completion], request: Request) -> Response:
    body = await service.admit(request, "rwkv", service.limits.max_json_mb).body()
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        document = None
    if not isinstance(document, dict):
        raise ApiError(400, "the request's body must be a JSON object")
    fields = Fields(document)
    call = kind(fields, service.find("rwkv", fields.take("model", str)))
    options, copies = _options(service, fields), fields.take("n", int, 1)
    streamed, asked = fields.take("stream", bool, False), fields.take("stream_options", dict, {})
    extras = Fields(asked)
    with_usage = extras.take("include_usage", bool, False)
    extras.finish({"include_obfuscation": (False,)})
    for label in _LABELS:
        fields.take(label)
    fields.finish(_NEUTRAL)

    # Tokenising a long prompt would hold up the event loop.
    generations, openings = await run_in_threadpool(_prepare, service, call, options, copies)
    pieces = service.start(request, TextJob(generations, streamed))
    head = {
        "id": f"{call.prefix}-{secrets.token_hex(12)}",
        "object": call.chunk if streamed else call.whole,
        "created": int(time.time()),
        "model": service.models["rwkv"].name,
    }

    def usage() -> dict[str, int]:
        read = sum(generation.prompt_tokens for generation in generations[::copies])
        written = sum(len(generation.tokens) for generation in generations)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    if streamed:
        return await event_stream(
            _chunks(call, head, pieces, openings, usage if with_usage else None)
        )
    async for _ in pieces:
        pass
    choices = [
        _choice(index, call.content(openings[index] + generation.text), generation.finish_reason)
        for index, generation in enumerate(generations)
    ]
    return json_response(head | {"choices": choices, "usage": usage()})


def _options(service: Service, fields: Fields) -> dict[str, Any]:
    options = {option.name: fields.take(option.name) for option in declared(TextOptions)}
    options["max_tokens"] = fields.take("max_completion_tokens", int, options["max_tokens"])
    if options["seed"] is None:
        options["seed"] = service.seed
    elif type(options["seed"]) is int:
        options["seed"] %= 1 << 64  # OpenAI's are signed
    for name, value in options.items():
        try:
            TextOptions().updated({name: value})
        except UsageError as error:
            raise ApiError(400, str(error), name) from None
    if (options["max_tokens"] or 0) > (most := service.limits.max_tokens):
        raise ApiError(400, f"max_tokens is over the limit of {most}", "max_tokens")
    return options


def _prepare(
    service: Service, call: Completion, options: dict[str, Any], copies: int
) -> tuple[list[TextRequest], list[str]]:
    """Each choice's generation, and the text that goes before it."""
    limits = service.limits
    if not 1 <= copies * len(call.prompts) <= limits.max_choices:
        raise ApiError(400, f"n times the prompts must be from 1 to {limits.max_choices}", "n")
    generations, openings, tokens = [], [], 0
    for prompt in call.prompts:
        for copy in range(copies):
            generation = call.generation(prompt, **options | {"seed": int(options["seed"]) + copy})
            if (tokens := tokens + generation.prompt_tokens) > limits.max_prompt_tokens:
                message = f"the prompt is over the limit of {limits.max_prompt_tokens} tokens"
                raise ApiError(400, message, call.source, "context_length_exceeded")
            generations.append(generation)
            openings.append(call.opening(prompt))
    return generations, openings


async def _chunks(
    call: Completion,
    head: dict[str, Any],
    pieces: AsyncIterator[tuple[int, str, str | None]],
    openings: list[str],
    usage: Callable[[], dict[str, int]] | None,
) -> AsyncIterator[object]:
    unopened = dict(enumerate(openings))
    async for index, text, finish_reason in pieces:
        first = index in unopened
        content = call.deltas(unopened.pop(index, "") + text, first)
        yield head | {"choices": [_choice(index, content, finish_reason)]}
    if usage:
        yield head | {"choices": [], "usage": usage()}


def _choice(index: int, content: dict[str, Any], finish_reason: str | None) -> dict[str, Any]:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}
