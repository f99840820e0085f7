"""No client harms another, and an operator can see what goes on."""

import json
import logging
import socket
import threading
import time
from contextlib import ExitStack, suppress

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.server import answer, get, send, serving, wait_for_requests
from support.text import tiny_model

ROUTE = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 10**9, "ignore_eos": True}


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def post(server, **fields):
    return send(server, ROUTE, json.dumps(fields).encode())


def five_tokens(server):
    return answer(post(server, prompt="b", max_tokens=5))[1]["choices"][0]["text"]


@pytest.mark.parametrize("cache_mb", [0, 16])
def test_a_request_for_every_row_leaves_others_their_share(model, cache_mb):
    with (
        serving(model, batch_size=4, max_tokens=10**9, cache_mb=cache_mb) as server,
        post(server, **ENDLESS, n=8, stream=True) as greedy,
    ):
        greedy.recv(1)
        assert five_tokens(server) == model.generate("b", max_tokens=5).read()


def test_bodies_that_trickle_keep_nobody_out_and_meet_a_deadline(model):
    with serving(model, max_queue=1, stall_s=0.5) as server:
        slow = [send(server, ROUTE, b"{", length=10**6) for _ in range(3)]
        assert five_tokens(server)
        while json.loads(get(server, "/health")[1])["requests"]:  # never silent for long
            for connection in slow:
                connection.sendall(b" ")
            time.sleep(0.05)
        assert [answer(connection)[0] for connection in slow] == [408] * 3


@pytest.mark.parametrize("before", [b"", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"])
def test_headers_that_never_end_lose_their_connection(model, before):
    with serving(model, headers_s=0.2) as server, socket.create_connection(server.address) as slow:
        slow.sendall(before + b"POST / HTTP/1.1\r\nX: ")
        with pytest.raises(ConnectionError):
            for _ in range(3000):
                slow.sendall(b"x")
                time.sleep(0.02)


def test_a_client_that_stops_reading_is_dropped(model):
    with serving(model, max_tokens=10**9, stall_s=0.1) as server:
        with post(server, **ENDLESS, n=32, logprobs=20, stream=True) as deaf:
            deaf.recv(1)
            wait_for_requests(server, 0)
        assert five_tokens(server)


def test_the_bodies_in_hand_are_bounded_in_bytes(model):
    with serving(model, max_json_mb=1) as server, ExitStack() as stack:
        for _ in range(16):
            stack.enter_context(send(server, ROUTE, bytes((1 << 20) - 1), length=1 << 20))
        while metrics(server)["runner_queue_bytes", "rwkv"] < 16 * ((1 << 20) - 1):
            time.sleep(0.01)
        assert answer(post(server, prompt="b" * 99))[0] == 429
        stack.close()
        wait_for_requests(server, 0)
        assert five_tokens(server)


@pytest.mark.parametrize(("item", "what"), [("{}", "objects"), ("[]", "arrays"), ("1", "values")])
def test_a_body_of_countless_values_is_refused_unparsed(model, item, what):
    many = ",".join([item] * 600_000)
    with serving(model) as server:
        code, reply = answer(send(server, ROUTE, f'{{"prompt":"\\\\","user":[{many}]}}'.encode()))
        assert code == 400 and what in reply["error"]["message"]
        assert answer(post(server, prompt="a", max_tokens=1, user=f'"[{many}'))[0] == 200


def test_health_says_when_the_models_have_stalled(model, monkeypatch):
    release = threading.Event()
    with serving(model, longest_step_s=0.05) as server:
        monkeypatch.setattr(server.worker._engine, "step", lambda: release.wait(60))
        with post(server, prompt="a"):
            while get(server, "/health")[0] == 200:
                time.sleep(0.01)
        stalled = get(server, "/health")
        release.set()
        wait_for_requests(server, 0)
    assert (stalled[0], json.loads(stalled[1])) == (503, {"status": "stalled", "requests": 1})


def metrics(server):
    families = text_string_to_metric_families(get(server, "/metrics")[1])
    samples = (sample for family in families for sample in family.samples)
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


def test_requests_are_counted_and_logged_without_a_clients_words(model, caplog):
    caplog.set_level(logging.INFO, "runner.server.access")
    with serving(model, max_tokens=10**9) as server:
        answer(post(server, prompt="secret", max_tokens=3, n=2, ignore_eos=True))
        answer(send(server, "/secret?key=secret"))
        with post(server, **ENDLESS, stream=True) as leaving, suppress(OSError):
            leaving.recv(1)
        wait_for_requests(server, 0)
        found = metrics(server)
    assert found["runner_tokens_total", "prompt"] == found["runner_tokens_total", "completion"] == 6
    ends = [(ROUTE, "200"), ("-", "404"), (ROUTE, "499")]
    assert [found["runner_requests_total", route, status] for route, status in ends] == [1, 1, 1]
    assert [tuple(line.split()[2:4]) for line in caplog.messages if "POST" in line] == ends
    assert "secret" not in caplog.text
