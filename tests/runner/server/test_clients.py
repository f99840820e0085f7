"""What real clients send, through the unchanged `openai` package."""

import json
import time
from functools import partial
from http.client import HTTPConnection
from typing import Literal

import openai
import pydantic
import pytest

from runner.server import bodies
from support.server import serving
from support.text import chain_model, rwkv_of, script, tiny_model, tiny_weights, watch_reads

HI = [{"role": "user", "content": "Hi"}]
LONG = "A long text that is worth reading only once. " * 3


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    legs: int = pydantic.Field(ge=0, le=8)


@pytest.fixture(scope="module")
def model():
    return rwkv_of(tiny_weights(), series="g1")


@pytest.fixture(scope="module")
def server(model):
    with serving(model, max_tokens=200, origins=["https://ours.example/"]) as running:
        yield running


def both_ways(server, **request):
    """The choice, which streaming must also give."""
    chat = server.client.chat.completions
    whole = chat.parse(model="rwkv", **request).choices[0]
    with chat.stream(model="rwkv", **request) as stream:
        streamed = stream.get_final_completion().choices[0]

    def parts(choice):
        message = choice.message
        calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
        reasoning = getattr(message, "reasoning_content", None)
        return message.content or "", reasoning, calls, choice.finish_reason, choice.logprobs

    assert parts(streamed) == parts(whole)
    return whole


def call(server, method, path, body=None, **headers):
    connection = HTTPConnection(*server.address, timeout=60)
    connection.request(method, path, body and json.dumps(body), headers)
    with connection.getresponse() as response:
        result = response.status, response.headers, response.read()
    connection.close()
    return result


def test_parse_gives_an_object_or_says_that_it_was_cut(server):
    assert isinstance(both_ways(server, messages=HI, response_format=Pet).message.parsed, Pet)
    with pytest.raises(openai.LengthFinishReasonError):
        both_ways(server, messages=HI, response_format=Pet, max_tokens=5)


def test_json_mode_gives_an_object(server, model, monkeypatch):
    script(model, monkeypatch, '{"any": [1]} and more')
    choice = both_ways(server, messages=HI, response_format={"type": "json_object"})
    assert choice.message.content == '{"any": [1]}'


def test_a_tool_is_called_and_its_result_is_taken(server, model, monkeypatch):
    request = {"messages": HI, "tools": [openai.pydantic_function_tool(Pet)]}
    choice = both_ways(server, **request, tool_choice="required", parallel_tool_calls=False)
    [made] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert isinstance(made.function.parsed_arguments, Pet)
    result = {"role": "tool", "tool_call_id": made.id, "content": "Fed."}
    script(model, monkeypatch, "Done.\n\nUser:")
    after = both_ways(server, **request | {"messages": [*HI, choice.message, result]})
    assert (after.message.content, after.finish_reason) == ("Done.", "stop")


def test_reasoning_then_two_calls(server, model, monkeypatch):
    one = '{"name":"Pet","arguments":{"kind":"cat","legs":4}}'
    script(model, monkeypatch, f">Two.</think>\n```json\n[{one},{one.replace('cat', 'dog')}]")
    tools = [openai.pydantic_function_tool(Pet)]
    message = both_ways(server, messages=HI, tools=tools, reasoning_effort="low").message
    assert message.reasoning_content == "Two."
    assert [each.function.parsed_arguments.kind for each in message.tool_calls] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("switch", "content"),
    [
        ({"reasoning_effort": "high"}, "Yes."),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "Yes."),
        ({"think": True}, "<think>Hm.</think>\nYes."),
    ],
)
def test_reasoning_has_a_field_of_its_own(server, model, monkeypatch, switch, content):
    script(model, monkeypatch, ">Hm.</think>\nYes.\n\nUser:")
    message = both_ways(server, messages=HI, extra_body=switch).message
    assert (message.reasoning_content, message.content) == ("Hm.", content)


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": -1, "stop": "", "store": True, "cache_prompt": True, "repetition_penalty": 1.0},
        {"stop": [], "logit_bias": {}, "reasoning_effort": "none", "tools": [], "seed": None},
        {"chat_template_kwargs": {"enable_thinking": False}, "response_format": {"type": "text"}},
        {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "none"},
        {"messages": [HI[0] | {"name": "ann", "reasoning_content": "Hm."}]},
    ],
)
def test_fields_that_ask_for_nothing_change_nothing(server, model, fields):
    create = server.client.chat.completions.create
    choice = create(model="rwkv", messages=HI, max_tokens=5, extra_body=fields).choices[0]
    assert choice.message.content == model.chat("Hi", max_tokens=5).read()


def test_other_servers_spellings_reach_the_model(server, model):
    fields = {"max_tokens": -1, "repetition_penalty": 1.5, "logit_bias": {"97": 4}}
    reply = server.client.completions.create(model="rwkv", prompt="a", extra_body=fields)
    expected = model.generate("a", max_tokens=200, repeat_penalty=1.5, logit_bias={97: 4})
    assert reply.choices[0].text == expected.read()


@pytest.mark.parametrize("stream", [False, True])
def test_echoed_logprobs_sum_to_the_score(server, model, stream):
    text, request = f"é{LONG}", {"echo": True, "logprobs": 2, "max_tokens": 1, "temperature": 0}
    server.client.completions.create(model="rwkv", prompt=text, max_tokens=1)  # now it is cached
    reply = server.client.completions.create(model="rwkv", prompt=text, stream=stream, **request)
    [logprobs] = [part.choices[0].logprobs for part in (reply if stream else [reply])]
    first, *scores, written = logprobs.token_logprobs
    assert first is None and sum(scores) == pytest.approx(model.score(text).log_likelihood)
    assert written == max(logprobs.top_logprobs[-1].values())
    assert logprobs.tokens[:3] == ["bytes:\\xc3", "bytes:\\xa9", "A"]
    assert logprobs.text_offset[2:] == list(range(1, len(text) + 1))


def test_a_scorer_finds_the_end_of_text_and_an_entry_for_it():
    with serving(chain_model([33155, 0], vocabulary=65536)) as server:
        ending = json.loads(call(server, "GET", "/tokenizer_info")[2])["eos_token"]
        for text, ids in ((ending, [0]), ("Hello, world", [33155, 45, 40213])):
            assert (
                json.loads(call(server, "POST", "/tokenize", {"prompt": text})[2])["tokens"] == ids
            )
            assert (
                json.loads(call(server, "POST", "/detokenize", {"tokens": ids})[2])["prompt"]
                == text
            )
        request = {"prompt": [[45, 33155]], "echo": True, "logprobs": 1, "temperature": 0}
        choice = server.client.completions.create(model="rwkv", **request).choices[0]
    assert (choice.text, choice.logprobs.tokens) == (",Hello", [",", "Hello", ending])


def test_a_chat_has_logprobs(server, model):
    request = {"messages": HI, "logprobs": True, "top_logprobs": 2, "max_tokens": 4}
    whole = server.client.chat.completions.create(model="rwkv", **request).choices[0]
    chunks = server.client.chat.completions.create(model="rwkv", **request, stream=True)
    entries = whole.logprobs.content
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == entries
    exact = model.backend in ("cpu", "accelerate")  # a GPU's last bit depends on prefill's chunks
    near = partial(pytest.approx, abs=0 if exact else 1e-6)
    assert [(e.bytes, e.logprob, e.top_logprobs[1].logprob) for e in entries] == [
        ([token.id], near(token.logprob), near(token.top_logprobs[1].logprob))
        for token in model.chat("Hi", logprobs=2, max_tokens=4)
    ]


def test_choices_share_one_reading_and_a_repeat_is_cached(monkeypatch):
    model = tiny_model()
    expected = [model.generate(LONG, max_tokens=3, seed=seed).read() for seed in range(4)]
    shapes = watch_reads(model, monkeypatch)
    with serving(model) as server:
        request = {"model": "rwkv", "prompt": LONG, "max_tokens": 3, "n": 4}
        replies = [server.client.completions.create(**request) for _ in range(2)]
        assert sum(rows * length for rows, length in shapes) == len(LONG) - 1 + 2 * 4 * 3
        replies.append(
            server.client.completions.create(**request, extra_body={"cache_prompt": False})
        )
    assert [[choice.text for choice in reply.choices] for reply in replies] == [expected] * 3
    assert [r.usage.prompt_tokens_details.cached_tokens for r in replies] == [0, len(LONG) - 1, 0]


def test_an_idle_server_reads_its_reply_before_the_next_turn(model, monkeypatch):
    script(model, monkeypatch, f">{LONG}\n\nUser:")
    shapes = watch_reads(model, monkeypatch)
    with serving(model) as server:
        create = server.client.chat.completions.create
        reply = create(model="rwkv", messages=HI).choices[0].message
        for _ in range(6000):
            if max(length for _, length in shapes) > 100:
                break
            time.sleep(0.01)
        usage = create(model="rwkv", messages=[*HI, reply, *HI], max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens > len(LONG)


def test_every_text_starts_from_the_servers_state(model):
    (reading := model.generate(LONG, max_tokens=0)).read()
    with serving(model, state=reading.state) as server:
        request = {"prompt": "Who?", "echo": True, "logprobs": 0, "max_tokens": 3}
        choice = server.client.completions.create(model="rwkv", **request).choices[0]
    assert choice.text == "Who?" + model.generate(f"{LONG}Who?", max_tokens=3).read()
    score = model.score("Who?", state=reading.state).log_likelihood
    assert sum(choice.logprobs.token_logprobs[:-3]) == pytest.approx(score)


@pytest.mark.parametrize(
    ("origin", "allowed"),
    [
        ("http://localhost:3000", True),
        ("https://ours.example", True),
        ("https://ours.example.org", False),
        ("http://localhost.example", False),
        ("null", False),
    ],
)
def test_only_local_and_allowed_pages_may_call(server, origin, allowed):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-any"}
    for status, headers, _ in (
        call(server, "OPTIONS", "/v1/completions", Origin=origin, **asking),
        call(server, "POST", "/v1/completions", {"prompt": "a", "max_tokens": 1}, Origin=origin),
    ):
        expected = (200, origin) if allowed else (403, None)
        assert (status, headers["Access-Control-Allow-Origin"]) == expected


def test_with_a_key_any_page_may_ask_and_still_needs_it(model):
    page = {"Origin": "https://any.example"}
    with serving(model, api_key="secret") as server:
        asking = {"Access-Control-Request-Method": "POST"}
        assert call(server, "OPTIONS", "/v1/completions", **page, **asking)[0] == 200
        assert call(server, "POST", "/v1/completions", {"prompt": "a"}, **page)[0] == 401


@pytest.mark.parametrize("field", ["prompt", "messages", "tools"])
def test_a_long_list_of_faults_costs_no_more_than_its_first(field):
    kind = bodies.CompletionBody if field == "prompt" else bodies.ChatBody
    with pytest.raises(pydantic.ValidationError) as refusal:
        kind.model_validate(({} if field == "prompt" else {"messages": HI}) | {field: [{}] * 5000})
    assert refusal.value.error_count() < 10
