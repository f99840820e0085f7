"""/v1/completions, /v1/chat/completions, and the tokenizer's routes."""

import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from runner import UsageError
from runner.server import bodies
from runner.server.choices import EOS_TEXT, ChatChoice, CompletionChoice, Json
from runner.server.protocol import ApiError, Body, event_stream, json_response, parse_json
from runner.server.service import Service
from runner.server.worker import IdlePrefill, TextJob
from runner.text.model import RwkvModel
from runner.text.options import TextOptions, resolved_seed
from runner.text.tools import Tools

Parsed = TypeVar("Parsed", bound=Body)
Choice = CompletionChoice | ChatChoice

# How a refusal starts, and the field that it is about.
_FIELDS = {
    "json_schema": "response_format",
    "grammar": "grammar",
    "the schema of the tool": "tools",
}


async def complete(service: Service, request: Request) -> Response:
    body, model = await _read(service, request, bodies.CompletionBody)
    several = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    prompts: Any = body.prompt if several else [body.prompt]
    logprobs = None if body.logprobs is False else body.logprobs

    def choices() -> Iterator[Choice]:
        entries = 0
        for prompt in prompts:
            for options in _options(service, body, len(prompts)):
                made = model.completion(prompt, service.state, logprobs=logprobs, **options)
                ids = made.prompt[len(made.prompt) - made.prompt_tokens :] if body.echo else ()
                if ids and logprobs is not None:
                    made.score_prompt()
                    if (
                        entries := entries + len(ids) * (logprobs + 1)
                    ) > service.limits.max_logprobs:
                        message = "the prompts have too many log-probabilities; ask for fewer"
                        raise ApiError(400, message, "logprobs")
                echo = (
                    prompt if body.echo and isinstance(prompt, str) else model.tokenizer.decode(ids)
                )
                yield CompletionChoice(made, model.tokenizer, ids, echo)

    head = _head(service, "cmpl", "text_completion")
    return await _answer(service, request, body, head, choices(), "prompt")


async def chat(service: Service, request: Request) -> Response:
    body, model = await _read(service, request, bodies.ChatBody)
    messages = [_message(message) for message in body.messages]
    asked = body.model_dump(include={"tools", "tool_choice"})
    try:
        tools = Tools.of(asked["tools"], asked["tool_choice"], body.parallel_tool_calls)
    except UsageError as error:
        raise ApiError(400, str(error), "tools") from None

    def choices() -> Iterator[Choice]:
        # Clients send their own spellings to any model, so those ask only a model that can.
        wish = body.chat_template_kwargs.enable_thinking
        wish = body.reasoning_effort not in ("none", "minimal") if wish is None else wish
        think = wish and model.style.thinks if body.think is None else body.think
        logprobs = body.top_logprobs if body.logprobs else None
        for options in _options(service, body, 1):
            made = model.chat(
                messages, None, think, service.state, tools, logprobs=logprobs, **options
            )
            free = made.sampling.mask is None
            yield ChatChoice(made, model.tokenizer, tagged=bool(body.think) and free)

    def next_turn(first: Choice) -> IdlePrefill | None:
        """The client will send this reply back, so it can be read while the user reads it."""
        if body.n > 1 or not body.cache_prompt or messages[-1]["role"] == "assistant":
            return None
        reply = first.whole()["message"]
        history = [*messages, reply | {"content": (reply["content"] or "").strip()}]
        return partial(model.chat_history, history, service.state, tools)

    head = _head(service, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
    return await _answer(service, request, body, head, choices(), "messages", next_turn)


async def tokenizer_info(service: Service, _: Request) -> Response:
    """These three routes are as vLLM's, which lm-evaluation-harness looks for."""
    model: RwkvModel = service.find("rwkv", None)
    ending = None if model.tokenizer.end_of_text is None else EOS_TEXT
    # An empty prompt starts from the first of these.
    special = {"bos_token": ending or "\n", "eos_token": ending, "pad_token": None}
    return json_response(special | {"vocab_size": model.network.vocabulary})


async def tokenize(service: Service, request: Request) -> Response:
    body, model = await _read(service, request, bodies.TokenizeBody)
    if body.prompt == EOS_TEXT and model.tokenizer.end_of_text is not None:
        tokens = [model.tokenizer.end_of_text]  # how a client finds its id
    else:
        tokens = await service.prepare(request, model.tokenizer.encode, body.prompt)
    most = service.limits.max_prompt_tokens
    return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": most})


async def detokenize(service: Service, request: Request) -> Response:
    body, model = await _read(service, request, bodies.DetokenizeBody)
    if body.tokens == [model.tokenizer.end_of_text]:
        return json_response({"prompt": EOS_TEXT})
    if len(body.tokens) > (most := service.limits.max_prompt_tokens):
        raise ApiError(400, f"tokens is over the limit of {most}", "tokens")
    ids = await service.prepare(request, model.token_ids, body.tokens)
    return json_response({"prompt": model.tokenizer.decode(ids)})


async def _read(service: Service, request: Request, kind: type[Parsed]) -> tuple[Parsed, RwkvModel]:
    def parse(data: bytes) -> Any:
        return kind.parse(parse_json(data, service.limits))

    body = await service.prepare(request, parse, await service.admit(request, "rwkv").body())
    return body, service.find("rwkv", body.model)


def _message(message: bodies.Message) -> Json:
    content = message.content
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": "\n".join(part.text for part in content)
        if isinstance(content, list)
        else content,
        "tool_calls": [call.model_dump() for call in message.tool_calls],
    }


def _options(service: Service, body: Any, prompts: int) -> list[dict[str, Any]]:
    """Those of each of the `n` choices, from whichever spellings the client used."""
    limits = service.limits
    if not 1 <= body.n * prompts <= limits.max_choices:
        raise ApiError(400, f"n times the prompts must be from 1 to {limits.max_choices}", "n")
    options = {name: getattr(body, name) for name in bodies.OPTIONS}
    if body.max_completion_tokens is not None:
        options["max_tokens"] = body.max_completion_tokens
    if body.repetition_penalty is not None:
        options["repeat_penalty"] = body.repetition_penalty
    if (schema := _schema(body.response_format)) is not None:
        options["json_schema"] = schema
    for name, unlimited in (("max_tokens", limits.max_tokens), ("top_k", 0)):
        options[name] = unlimited if options[name] == -1 else options[name]
    if isinstance(stop := options["stop"], str | list):
        options["stop"] = [
            each for each in ([stop] if isinstance(stop, str) else stop) if each != ""
        ]
    seed = resolved_seed(service.seed if options["seed"] is None else options["seed"])
    options["seed"] = seed % (1 << 64) if type(seed) is int else seed  # OpenAI's are signed
    for name, value in options.items():
        try:
            TextOptions().updated({name: value})
        except UsageError as error:
            raise ApiError(400, str(error), name) from None
    if (options["max_tokens"] or 0) > limits.max_tokens:
        raise ApiError(400, f"max_tokens is over the limit of {limits.max_tokens}", "max_tokens")
    return [options | {"seed": int(options["seed"]) + copy} for copy in range(body.n)]


def _schema(asked: bodies.ResponseFormat | None) -> Json | None:
    if asked is None or asked.type == "text":
        return None
    if asked.json_schema:
        return asked.json_schema.document
    if asked.document is None and asked.type == "json_schema":
        raise ApiError(400, "response_format.json_schema is missing", "response_format")
    return {"type": "object"} if asked.document is None else asked.document


def _head(service: Service, prefix: str, kind: str) -> Json:
    return {
        "id": f"{prefix}-{secrets.token_hex(12)}",
        "object": kind,
        "created": int(time.time()),
        "model": service.models["rwkv"].name,
    }


async def _answer(
    service: Service,
    request: Request,
    body: Any,
    head: Json,
    unmade: Iterator[Choice],
    source: str,
    next_turn: Callable[[Choice], IdlePrefill | None] = lambda _: None,
) -> Response:
    """`source` is the field that the prompt is in."""
    choices = await service.prepare(request, _make, service, unmade, source)
    requests = [choice.request for choice in choices]
    if not body.cache_prompt:
        for each in requests:
            each.origin = None
    pieces = service.start(request, TextJob(requests, body.stream))

    def ended() -> Json:
        """The usage, in which a prompt counts once however many choices it has."""
        if prefill := next_turn(choices[0]):
            service.worker.submit(prefill)
        read = sum(each.prompt_tokens for each in requests[:: body.n])
        cached = sum(each.cached_prompt_tokens for each in requests[:: body.n])
        written = sum(len(each.tokens) for each in requests)
        for kind, count in ("prompt", read), ("cached", cached), ("completion", written):
            service.monitor.tokens.labels(kind).inc(count)
        usage = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        }
        return usage | {"prompt_tokens_details": {"cached_tokens": cached}}

    async def chunks() -> AsyncIterator[object]:
        async for index, tokens, finish_reason in pieces:
            yield head | {
                "choices": [{"index": index, **choices[index].chunk(tokens, finish_reason)}]
            }
        usage = ended()
        if body.stream_options.include_usage:
            yield head | {"choices": [], "usage": usage}

    if body.stream:
        return await event_stream(chunks())
    async for _ in pieces:
        pass
    wholes = [{"index": index, **choice.whole()} for index, choice in enumerate(choices)]
    return json_response(head | {"choices": wholes, "usage": ended()})


def _make(service: Service, unmade: Iterator[Choice], source: str) -> list[Choice]:
    choices, tokens, most = [], 0, service.limits.max_prompt_tokens
    try:
        for choice in unmade:
            if (tokens := tokens + choice.request.prompt_tokens) > most:
                message = f"the prompt is over the limit of {most} tokens"
                raise ApiError(400, message, source, "context_length_exceeded")
            choices.append(choice)
    except UsageError as error:
        named = (field for start, field in _FIELDS.items() if str(error).startswith(start))
        raise ApiError(400, str(error), next(named, None)) from None
    return choices
