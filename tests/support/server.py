"""A real server in this process, on a loopback port of its own."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from http.client import HTTPResponse
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import openai

from runner.server import running
from runner.server.limits import Limits
from runner.server.service import Served


@contextmanager
def serving(rwkv=None, whisper=None, api_key=None, state=None, origins=(), **limits):
    models = {"rwkv": rwkv, "whisper": whisper}
    served = {kind: Served(f"our/{kind}", model._model) for kind, model in models.items() if model}
    server = running.Server(served, Limits(**limits), api_key, state=state, origins=origins)
    with running.listen("127.0.0.1", 0, api_key) as listener:
        address, url = listener.getsockname(), running.url_of(listener)
        thread = threading.Thread(target=server.run, args=[listener])
        thread.start()
        try:
            with client_for(url, api_key) as client:
                yield SimpleNamespace(client=client, address=address, url=url, worker=server.worker)
        finally:
            server.worker.stop()
            thread.join()


def client_for(url, api_key=None):
    direct = openai.DefaultHttpxClient(trust_env=False)  # never through a proxy
    return openai.OpenAI(
        base_url=url, api_key=api_key or "none", max_retries=0, timeout=120, http_client=direct
    )


def send(server, path, body=b"", length=None, headers=""):
    """An open connection that has sent a POST, or the part of one that `body` holds."""
    connection = socket.create_connection(server.address, timeout=60)
    size = f"Content-Length: {len(body) if length is None else length}\r\n"
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\n{size * ('chunked' not in headers)}{headers}\r\n"
    connection.sendall(head.encode() + body)
    return connection


def answer(connection):
    """The status and the JSON body."""
    with connection, HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())


def wait_for_requests(server, count):
    """Until the server has that many in hand."""
    for _ in range(6000):
        with build_opener(ProxyHandler({})).open(server.url[:-3] + "/health") as response:
            if json.load(response) == {"status": "ok", "requests": count}:
                return
        time.sleep(0.01)
    raise AssertionError(f"the server never had {count} requests")
