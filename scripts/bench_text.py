"""Time what a schema costs and what the prefix cache saves, and watch the cache's memory.

    python scripts/bench_text.py MODEL schema|chat|memory

`chat` and `memory` start their own server on a loopback port. They need the `dev` extra.
"""

import argparse
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import openai
import psutil

import runner

WORDS = ["ship", "sea", "people", "country", "whale", "night", "captain", "house", "water", "day"]
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer"}},
    "required": ["name", "age"],
}
draw = random.Random(0)


def words(count: int) -> str:
    return " ".join(draw.choices(WORDS, k=count))


@contextmanager
def served(model: str, *options: str) -> Iterator[tuple[openai.OpenAI, psutil.Process]]:
    command = [str(Path(sys.executable).with_name("runner")), "serve", "--rwkv", model]
    with subprocess.Popen([*command, "--port", "0", *options], stdout=subprocess.PIPE) as server:
        try:
            url = server.stdout.readline().split()[-1].decode()
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=url, api_key="none", http_client=direct)
            yield client, psutil.Process(server.pid)
        finally:
            server.terminate()


def schema(name: str) -> None:
    model, people = runner.load_rwkv(name), {"type": "array", "items": PERSON, "minItems": 99}
    seconds: list[list[float]] = [[], []]
    for seed in range(9):
        for times, options in zip(seconds, ({}, {"json_schema": people}), strict=True):
            began = time.perf_counter()
            model.generate("People:", max_tokens=64, ignore_eos=True, seed=seed, **options).read()
            times.append(time.perf_counter() - began)
    ratio = median(held / free for free, held in zip(*seconds, strict=True))
    print(f"{64 / median(seconds[0]):.0f} tokens/s; a schema takes {ratio:.3f} times as long")
    print(f"the first use takes {seconds[1][0] - median(seconds[1]):.2f} s more")


def reply(client: openai.OpenAI, messages: list[dict], **fields: object) -> tuple[float, str]:
    """Seconds to its first chunk, and its text."""
    began, waited, text = time.perf_counter(), 0.0, ""
    request = {"model": "rwkv", "messages": messages, "max_tokens": 24, "stream": True}
    for chunk in client.chat.completions.create(**request, extra_body=fields):
        waited = waited or time.perf_counter() - began
        text += chunk.choices[0].delta.content or ""
    return waited, text


def chat(name: str) -> None:
    with served(name) as (client, _):
        for pause in (0, 0.3):
            messages, turns, bare = [{"role": "system", "content": words(900)}], [], []
            for turn in range(1, 23):
                time.sleep(pause)
                messages.append({"role": "user", "content": f"{words(10)}?"})
                waited, text = reply(client, messages)
                if turn == 20:
                    twentieth = list(messages), text
                turns.append(waited)
                messages.append({"role": "assistant", "content": text})
            for _ in range(7):
                time.sleep(pause)
                bare.append(reply(client, [{"role": "user", "content": f"{words(10)}?"}])[0])
            uncached, text = reply(client, twentieth[0], cache_prompt=False)
            print(
                f"with {pause} s between turns: a bare question {1000 * median(bare):.0f} ms, "
                f"turns 18 to 22 {1000 * median(turns[17:]):.0f} ms, uncached "
                f"{1000 * uncached:.0f} ms, the same text: {text == twentieth[1]}"
            )


def memory(name: str) -> None:
    for megabytes in (0, 64):
        with served(name, "--cache-mb", str(megabytes)) as (client, server):
            chats = [[{"role": "user", "content": words(20)}] for _ in range(128)]
            with ThreadPoolExecutor(32) as pool:
                replies = pool.map(lambda each: reply(client, each, max_tokens=4), chats)
                peak = max(server.memory_info().rss for _ in replies)
        print(f"--cache-mb {megabytes}: {peak >> 20} MiB with 32 clients")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("what", choices=["schema", "chat", "memory"])
    arguments = parser.parse_args()
    {"schema": schema, "chat": chat, "memory": memory}[arguments.what](arguments.model)
