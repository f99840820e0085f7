"""Load `runner serve` with many clients, some of which hang up or send junk.

    python scripts/server_load.py --rwkv demo --whisper tiny

It starts its own server on a loopback port. Every good request must get the answer that it got
alone, and memory must level off; the exit code is 1 otherwise.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

SAMPLE = Path(__file__).resolve().parents[1] / "samples" / "hello.wav"
OPENINGS = ["In the beginning", "It was a dark night, and", "The captain said", "Once upon a time"]
JUNK = [b"{", b"\xff\xfe", b'{"prompt": 7}', b'{"prompt": "a", "top_p": 9}', b'{"prompt": [-1]}']
JSON, FORM = "application/json", "multipart/form-data; boundary=cut-here"
MOST_GROWTH = 1.1  # of the last third's peak memory over the middle third's


class Request(NamedTuple):
    route: str
    body: bytes
    content_type: str = JSON


def text_requests(tokens: int) -> list[Request]:
    """Chats and completions, greedy and sampled, streamed and not."""
    requests = []
    for seed in range(16):
        text = " ".join([OPENINGS[seed % 4]] * (1 + seed % 3))
        fields = {"max_tokens": tokens, "ignore_eos": True, "seed": seed, "stream": seed % 2 == 0}
        fields |= {"temperature": 0} if seed % 3 == 0 else {}
        fields |= {"stream_options": {"include_usage": True}} if fields["stream"] else {}
        if seed % 5 == 0:
            route, fields["messages"] = "chat/completions", [{"role": "user", "content": text}]
        else:
            route, fields["prompt"] = "completions", text
        requests.append(Request(route, json.dumps(fields).encode()))
    return requests


def upload(audio: bytes) -> Request:
    head = b'--cut-here\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    return Request("audio/transcriptions", head + audio + b"\r\n--cut-here--\r\n", FORM)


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

    began, memory = time.monotonic(), []
    until = began + options.seconds
    with ThreadPoolExecutor(options.clients) as pool:
        clients = [pool.submit(client, port, n, until, alone) for n in range(options.clients)]
        while time.monotonic() < until:
            memory.append(resident_mib(pid))
            time.sleep(options.seconds / 120)
    counts = sum((each.result() for each in clients), Counter[str]())
    loaded = counts["tokens"] / (time.monotonic() - began)
    third = len(memory) // 3
    peaks = [max(memory[:third]), max(memory[third:-third]), max(memory[-third:])]

    print(f"1 client:   {solo:,.0f} tokens/s")
    print(f"{options.clients} clients: {loaded:,.0f} tokens/s ({loaded / solo:.1f}x)")
    print(", ".join(f"{counts[name]} {name}" for name in ("right", "wrong", "hung up", "refused")))
    print(f"peak memory in each third of the run: {', '.join(map(str, peaks))} MiB")
    return not counts["wrong"] and peaks[2] <= MOST_GROWTH * peaks[1]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], epilog="Other options go to `runner serve`."
    )
    parser.add_argument("--rwkv", default="demo")
    parser.add_argument("--whisper", help="also upload the sample recording")
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--tokens", type=int, default=64, help="written for each request")
    options, rest = parser.parse_known_args()
    command = [str(Path(sys.executable).with_name("runner")), "serve", "--rwkv", options.rwkv]
    command += ["--whisper", options.whisper] if options.whisper else []
    command += [*rest, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (line := server.stdout.readline()):
                return 1
            return 0 if measure(urlsplit(line.split()[-1]).port, server.pid, options) else 1
        finally:
            server.terminate()


if __name__ == "__main__":
    sys.exit(main())
