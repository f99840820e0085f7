"""A real server in this process, on a loopback port of its own."""

import json
import socket
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPResponse
from types import SimpleNamespace

import openai

from runner.server import running
from runner.server.limits import Limits
from runner.server.service import Served

FORM = "Content-Type: multipart/form-data; boundary=cut\r\n"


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


def form(file, **fields):
    """The body of an upload, to be sent with the `FORM` header."""
    parts = [f'name="{name}"\r\n\r\n{value}'.encode() for name, value in fields.items()]
    parts.append(b'name="file"; filename="a"\r\n\r\n' + file)
    start = b"--cut\r\nContent-Disposition: form-data; "
    return b"".join(start + part + b"\r\n" for part in parts) + b"--cut--\r\n"


def answer(connection):
    """The status and the JSON body."""
    with connection, HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())


def get(server, path):
    """The status and the body."""
    with closing(HTTPConnection(*server.address, timeout=60)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def wait_for_requests(server, count):
    """Until the server has that many in hand."""
    for _ in range(6000):
        if json.loads(get(server, "/health")[1]) == {"status": "ok", "requests": count}:
            return
        time.sleep(0.01)
    raise AssertionError(f"the server never had {count} requests")
