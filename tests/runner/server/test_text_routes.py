import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import runner
from support.server import answer, client_for, send, serving, wait_for_requests
from support.text import chain_model, chain_weights, tiny_model, watch_reads, write_model

ENDLESS = {"model": "rwkv", "prompt": "a", "max_tokens": 10**9}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "tiny.safetensors")


@pytest.fixture(scope="module")
def model(path):
    return runner.load_rwkv(path)


@pytest.fixture(scope="module")
def server(model):
    with serving(model, max_prompt_tokens=500, max_json_mb=1, stall_s=1) as running:
        yield running


def test_a_completion_is_the_commands_streamed_or_not(server, cli, path):
    flags = ["-n", 20, "--seed", 3, "--top-p", 0.9, "--top-k", 20, "--presence-penalty", 1]
    expected = json.loads(cli("rwkv", "-m", path, "-p", "hi", "--format", "json", *flags).out)
    request = {"model": "our/rwkv", "prompt": "hi", "max_tokens": 20, "seed": 3, "top_p": 0.9}
    request |= {"presence_penalty": 1, "extra_body": {"top_k": 20}}
    whole = server.client.completions.create(**request)
    assert (whole.object, whole.model) == ("text_completion", "our/rwkv")
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (expected["text"], "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (2, 20)
    *chunks, last = server.client.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected["text"]
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    assert (last.choices, last.usage) == ([], whole.usage)


def test_a_chat_reply_is_the_commands_streamed_or_not(server, cli, path):
    expected = cli("rwkv", "-m", path, "--chat", "--system", "Be brief.", "-p", "Hi", "-n", 20).out
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, *HI]
    request = {"model": "rwkv", "messages": messages, "max_completion_tokens": 20}
    whole = server.client.chat.completions.create(**request, user="me", logprobs=False, tools=[])
    message = whole.choices[0].message
    assert (whole.object, message.role, message.content) == (
        "chat.completion",
        "assistant",
        expected,
    )
    with server.client.chat.completions.stream(**request) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0].message
    assert (streamed.role, streamed.content) == ("assistant", expected)
    again = server.client.chat.completions.create(**request | {"messages": [*HI, message, *HI]})
    assert again.usage.prompt_tokens > 2 * len("User: Hi\n\nAssistant:")


@pytest.mark.parametrize("stream", [False, True])
def test_several_prompts_and_copies_each_get_a_choice(server, model, stream):
    reply = server.client.completions.create(
        model="rwkv", prompt=[[104, 105], [97]], n=2, echo=True, max_tokens=5, stream=stream
    )
    texts = [""] * 4
    for choice in (choice for part in (reply if stream else [reply]) for choice in part.choices):
        texts[choice.index] += choice.text
    assert texts == [
        prompt + model.generate(prompt, max_tokens=5, seed=seed).read()
        for prompt in ("hi", "a")
        for seed in (0, 1)
    ]


def test_a_stop_string_is_left_out():
    with serving(chain_model(b">abENDc")) as server:
        choice = server.client.completions.create(model="rwkv", prompt=">", stop="END").choices[0]
    assert (choice.text, choice.finish_reason) == ("ab", "stop")


def test_concurrent_requests_share_a_batch_and_each_gets_its_own_answer(backend_name, monkeypatch):
    model = tiny_model(backend_name)
    requests = [
        {"prompt": "p" * seed, "seed": seed, "max_tokens": 4 + seed, "presence_penalty": seed % 2}
        for seed in range(8)
    ]
    alone = [model.generate(**request).read() for request in requests]
    shapes = watch_reads(model, monkeypatch)
    with serving(model, batch_size=4, max_tokens=10**9) as server, ThreadPoolExecutor(8) as pool:
        create = server.client.completions.create
        with create(**ENDLESS, stream=True):
            replies = pool.map(lambda request: create(model="rwkv", **request), requests)
            assert [reply.choices[0].text for reply in replies] == alone
    assert 2 <= max(batch for batch, _ in shapes) <= 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place_and_a_full_queue_refuses(model, stream):
    with serving(model, batch_size=1, max_queue=1, max_tokens=10**9) as server:
        with send(server, "/v1/completions", json.dumps(ENDLESS | {"stream": stream}).encode()):
            wait_for_requests(server, 1)
            with pytest.raises(openai.RateLimitError, match="queue is full"):
                server.client.completions.create(**ENDLESS)
        wait_for_requests(server, 0)
        reply = server.client.completions.create(**ENDLESS | {"max_tokens": 2})
        assert reply.usage.completion_tokens == 2


def test_a_failure_in_the_worker_reaches_the_client_and_the_next_request_works(
    tmp_path, monkeypatch
):
    weights = chain_weights(b">ab!", b"123")
    weights["emb.weight"][ord("!")] = np.nan
    model = runner.load_rwkv(write_model(tmp_path / "nan.safetensors", weights))
    with serving(model) as server:
        create, seen = server.client.completions.create, []
        with pytest.raises(openai.InternalServerError, match="not finite"):
            create(model="rwkv", prompt=">")
        with pytest.raises(openai.APIError, match="not finite"):
            seen.extend(c.choices[0].text for c in create(model="rwkv", prompt=">", stream=True))
        assert seen == ["a", "b", "!"]
        with monkeypatch.context() as patch:
            patch.setattr(model._model.network.backend, "embed", lambda *_: 1 / 0)
            with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
                create(model="rwkv", prompt="11", stream=True)
        assert create(model="rwkv", prompt="1", max_tokens=2).choices[0].text == "23"


def test_shutting_down_tells_the_clients(model):
    with serving(model, max_tokens=10**9) as server:
        stream = server.client.completions.create(**ENDLESS, stream=True)
        server.worker.stop()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)


@pytest.mark.parametrize(
    "field",
    [
        {"logprobs": 21},
        {"best_of": 2},
        {"suffix": "end"},
        {"logit_bias": {"1": 500}},
        {"unheard_of": 1},
        {"temperature": -1},
        {"max_tokens": 40000},
        {"n": 65},
        {"stream": "yes"},
        {"prompt": "a" * 501},
        {"prompt": 7},
        {"messages": HI, "continue_final_message": True},
        {"messages": HI, "tools": [{"type": "web_search"}]},
        {"messages": HI, "response_format": {"type": "json_schema"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
    ],
    ids=lambda field: list(field)[-1],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(server, field):
    with pytest.raises(openai.BadRequestError) as refusal:
        if "messages" in field:
            server.client.chat.completions.create(model="rwkv", messages=HI, extra_body=field)
        else:
            server.client.completions.create(model="rwkv", prompt="a", extra_body=field)
    assert (refusal.value.param, refusal.value.type) == (list(field)[-1], "invalid_request_error")


def test_models_are_listed_and_a_request_loads_no_other(server, path, hub):
    assert [card.id for card in server.client.models.list()] == ["our/rwkv"]
    assert server.client.models.retrieve("our/rwkv").object == "model"
    other = write_model(path.with_name("other.safetensors"))
    hub.publish("their/model", {"model.safetensors": other})
    for name in ("their/model", str(other)):
        with pytest.raises(openai.NotFoundError, match="use 'our/rwkv'"):
            server.client.completions.create(model=name, prompt="a")
    with pytest.raises(openai.NotFoundError, match="--whisper"):
        server.client.audio.transcriptions.create(model="whisper-1", file=b"RIFF")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("route", "body", "more", "status"),
    [
        ("/v1/completions", b"{", {}, 400),
        ("/v1/completions", b"[" * 100000, {}, 400),
        ("/v1/completions", b'{"prompt": "\\ud800"}', {}, 400),
        ("/v1/completions", b"", {"length": 2 << 20}, 413),
        (
            "/v1/completions",
            b"110000\r\n" + b" " * 0x110000 + b"\r\n0\r\n\r\n",
            {"headers": "Transfer-Encoding: chunked\r\n"},
            413,
        ),
        ("/v1/completions", b"{", {"length": 9}, 408),
        ("/v1/embeddings", b"{}", {}, 404),
        ("/v1/models", b"{}", {}, 405),
    ],
    ids=range(8),
)
def test_a_bad_request_gets_openais_error_shape(server, route, body, more, status):
    code, reply = answer(send(server, route, body, **more))
    assert (code, list(reply["error"])) == (status, ["message", "type", "param", "code"])


def test_no_mix_of_odd_values_is_a_server_error(server):
    odd = [None, True, -1, 0, 2, 2.0, 1e400, 10**40, "", "a", [], {}, [[]], [None], ["a", 1], HI]
    odd += [[{"role": []}], [{"role": "user"}], {"include_usage": 1}, [[-1]], float("nan")]
    names = ["prompt", "messages", "model", "n", "seed", "stop", "top_k", "temperature", "echo"]
    names += ["think", "stream_options", "tools", "tool_choice", "response_format", "logprobs"]
    names += ["logit_bias", "json_schema", "grammar", "chat_template_kwargs"]
    odd += [[{"function": {"name": "f", "parameters": 1}}], {"function": {}}, {"type": "text"}]
    draw, statuses = random.Random(0), set()
    for _ in range(300):
        route, valid = draw.choice([("", {"prompt": "a"}), ("/chat", {"messages": HI})])
        fields = valid | {"max_tokens": 1, draw.choice(names): draw.choice(odd)}
        status, _ = answer(send(server, f"/v1{route}/completions", json.dumps(fields).encode()))
        assert status < 500, fields
        statuses.add(status)
    assert statuses == {200, 400, 404}


def test_with_an_api_key_only_the_health_route_is_open(model):
    with serving(model, api_key="secret") as server:
        assert server.client.models.list().data
        wait_for_requests(server, 0)
        with client_for(server.url, "wrong") as other, pytest.raises(openai.AuthenticationError):
            other.models.list()
        assert answer(send(server, "/v1/completions", b"{}"))[0] == 401
