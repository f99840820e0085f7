"""Load `runner serve` with many clients, some of which hang up, send junk or abuse it.

    python scripts/server_load.py --rwkv demo --whisper tiny --abuse

It starts its own server on a loopback port. Every good request must get the answer that it got
alone, memory must level off, and the log must have no traceback; the exit code is 1 otherwise.
"""

import argparse
import io
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import av
import numpy as np

SAMPLE = Path(__file__).resolve().parents[1] / "samples" / "hello.wav"
OPENINGS = ["In the beginning", "It was a dark night, and", "The captain said", "Once upon a time"]
JUNK = [b"{", b"\xff\xfe", b'{"prompt": 7}', b'{"prompt": "a", "top_p": 9}', b'{"prompt": [-1]}']
JSON, FORM = "application/json", "multipart/form-data; boundary=cut-here"
MOST_GROWTH = 1.1  # of the last third's peak memory over the middle third's
LONGEST_WAIT_S = 2  # of a request for five tokens
SCHEMA = {"type": "array", "items": {"enum": ["land", "sea"]}, "maxItems": 9}


class Request(NamedTuple):
    route: str
    body: bytes
    content_type: str = JSON


def text_requests(tokens: int) -> list[Request]:
    """Chats and completions, greedy, sampled and held to a schema, streamed and not."""
    requests = []
    for seed in range(16):
        text = " ".join([OPENINGS[seed % 4]] * (1 + seed % 3))
        fields = {"max_tokens": tokens, "ignore_eos": True, "seed": seed, "stream": seed % 2 == 0}
        fields |= {"temperature": 0} if seed % 3 == 0 else {}
        fields |= {"stream_options": {"include_usage": True}} if fields["stream"] else {}
        fields |= {"json_schema": SCHEMA, "ignore_eos": False} if seed % 4 == 3 else {}
        if seed % 5 == 0:
            route, fields["messages"] = "chat/completions", [{"role": "user", "content": text}]
        else:
            route, fields["prompt"] = "completions", text
        requests.append(Request(route, json.dumps(fields).encode()))
    return requests


def upload(audio: bytes, **fields: str) -> Request:
    parts = [f'name="{name}"\r\n\r\n{value}'.encode() for name, value in fields.items()]
    parts.append(b'name="file"; filename="a"\r\n\r\n' + audio)
    head = b"--cut-here\r\nContent-Disposition: form-data; "
    body = b"".join(head + part + b"\r\n" for part in parts) + b"--cut-here--\r\n"
    return Request("audio/transcriptions", body, FORM)


def silence(container: str, starts: range) -> bytes:
    """A second of it at each of those seconds, in a file that does not state its length."""
    file = io.BytesIO()
    with av.open(file, "w", format=container, options={"live": "1"}) as output:
        stream = output.add_stream("flac", 16000, layout="mono")
        for start in starts:
            frame = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.int16), layout="mono")
            frame.sample_rate, frame.pts = 16000, start * 16000
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def abuses(port: int, audio: bool) -> list:
    """Each is a function that opens connections in a stack, to be left there for a few seconds."""

    def sending(request: Request, copies: int, stack: ExitStack) -> None:
        for _ in range(copies):
            stack.enter_context(send(port, request))

    def stalling(start: bytes, stack: ExitStack) -> None:
        for _ in range(128):
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(start)

    def completion(**fields: object) -> Request:
        return Request("completions", json.dumps(fields, separators=",:").encode())

    heavy = [
        (completion(prompt="a", n=32, max_tokens=32768, ignore_eos=True), 1),
        (completion(prompt="a", user=[{}] * 1_390_000), 10),
        (completion(prompt="It was a dark night. " * 10_000, cache_prompt=False), 1),
    ]
    if audio:
        heavy.append((upload(silence("matroska", range(3 * 3600)), vad="false"), 1))
        heavy.append((upload(silence("matroska", range(0, 82 * 3600, 3600))), 1))
    head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n"
    unfinished = head, head + b"Content-Length: 9999\r\n\r\n{"
    return [partial(sending, *each) for each in heavy] + [partial(stalling, s) for s in unfinished]


def abuser(abuse, until: float) -> None:
    while time.monotonic() < until:
        with ExitStack() as stack:
            with suppress(OSError):  # refused before it was all sent
                abuse(stack)
            time.sleep(min(12, max(until - time.monotonic(), 0)))


def longest_wait(port: int, until: float) -> float:
    """Of requests for five tokens, sent one after another."""
    request, longest = Request("completions", b'{"prompt": "It was", "max_tokens": 5}'), 0.0
    while (began := time.monotonic()) < until:
        if ask(port, request)[0] != 200:
            return float("inf")
        longest = max(longest, time.monotonic() - began)
        time.sleep(0.2)
    return longest


def send(port: int, request: Request) -> closing[HTTPConnection]:
    connection = HTTPConnection("127.0.0.1", port, timeout=300)
    headers = {"Content-Type": request.content_type}
    connection.request("POST", f"/v1/{request.route}", request.body, headers)
    return closing(connection)


def ask(port: int, request: Request) -> tuple[int, str, int]:
    """The status, the text, and the number of tokens written."""
    with send(port, request) as connection:
        response = connection.getresponse()
        lines = [line.removeprefix(b"data: ") for line in response.read().splitlines()]
    text, tokens = "", 0
    for part in (json.loads(line) for line in lines if line not in (b"", b"[DONE]")):
        tokens += part.get("usage", {}).get("completion_tokens", 0)
        for choice in part.get("choices", [part]):
            message = choice.get("delta") or choice.get("message") or {}
            text += message.get("content", choice.get("text", ""))
    return response.status, text, tokens


def client(port: int, seed: int, until: float, alone: dict[Request, tuple]) -> Counter[str]:
    draw, counts = random.Random(seed), Counter[str]()
    bad = [Request("completions", body) for body in JUNK] + [upload(b"junk")]
    while time.monotonic() < until:
        request, mood = draw.choice(list(alone)), draw.random()
        try:
            if mood < 0.1:
                with send(port, request):
                    time.sleep(draw.uniform(0, 0.5))
                counts["hung up"] += 1
            elif mood < 0.2:
                counts["refused" if 400 <= ask(port, draw.choice(bad))[0] < 500 else "wrong"] += 1
            else:
                answer = ask(port, request)
                counts["right" if answer == alone[request] else "wrong"] += 1
                counts["tokens"] += answer[2]
        except (OSError, HTTPException):
            counts["wrong"] += 1
    return counts


def resident_mib(pid: int) -> int:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) // 1024


def measure(port: int, pid: int, options: argparse.Namespace) -> bool:
    requests = text_requests(options.tokens) + [upload(SAMPLE.read_bytes())] * bool(options.whisper)
    ask(port, requests[0])  # a GPU compiles on first use
    began = time.monotonic()
    alone = {request: ask(port, request) for request in requests}
    solo = sum(tokens for *_, tokens in alone.values()) / (time.monotonic() - began)
    if failed := [answer for answer in alone.values() if answer[0] != 200]:
        sys.exit(f"a request failed even alone: {failed[0]}")

    abusive = abuses(port, bool(options.whisper)) if options.abuse else []
    began, memory = time.monotonic(), []
    until = began + options.seconds
    with ThreadPoolExecutor(options.clients + len(abusive) + 1) as pool:
        abusers = [pool.submit(abuser, abuse, until) for abuse in abusive]
        wait = pool.submit(longest_wait, port, until)
        clients = [pool.submit(client, port, n, until, alone) for n in range(options.clients)]
        while time.monotonic() < until:
            memory.append(resident_mib(pid))
            time.sleep(options.seconds / 120)
    for each in abusers:
        each.result()
    counts = sum((each.result() for each in clients), Counter[str]())
    loaded = counts["tokens"] / (time.monotonic() - began)
    third = len(memory) // 3
    peaks = [max(memory[:third]), max(memory[third:-third]), max(memory[-third:])]

    print(f"1 client:   {solo:,.0f} tokens/s")
    print(f"{options.clients} clients: {loaded:,.0f} tokens/s ({loaded / solo:.1f}x)")
    print(", ".join(f"{counts[name]} {name}" for name in ("right", "wrong", "hung up", "refused")))
    print(f"peak memory in each third of the run: {', '.join(map(str, peaks))} MiB")
    print(f"longest wait for five tokens: {wait.result():.2f} s")
    level = peaks[2] <= MOST_GROWTH * peaks[1]
    return level and not counts["wrong"] and wait.result() <= LONGEST_WAIT_S


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], epilog="Other options go to `runner serve`."
    )
    parser.add_argument("--rwkv", default="demo")
    parser.add_argument("--whisper", help="also upload the sample recording")
    parser.add_argument("--abuse", action="store_true", help="add clients that try to hog it")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--tokens", type=int, default=64, help="written for each request")
    options, rest = parser.parse_known_args()
    command = [str(Path(sys.executable).with_name("runner")), "serve", "--rwkv", options.rwkv]
    command += ["--whisper", options.whisper] if options.whisper else []
    command += [*rest, "--host", "127.0.0.1", "--port", "0"]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            line = server.stdout.readline()
            passed = line and measure(urlsplit(line.split()[-1]).port, server.pid, options)
        finally:
            server.terminate()
            server.wait()
        log.seek(0)
        if "Traceback" in (text := log.read()) or not line:
            sys.exit(text[max(text.find("Traceback"), 0) :][:4000])
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
