"""Uses of runner that every release must serve, through the public API and the command alone.

scripts/record_release.py notes what they give with one release, and tests/test_promises.py holds
the later ones to that.
"""

import dataclasses
import inspect
import json
import os
import subprocess
import wave
from contextlib import contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import runner
from support import ROOT, RUNNER

HELLO = ROOT / "samples" / "hello.wav"
PROMPT = "The ship sailed on, and"
GREEDY = {"max_tokens": 12, "temperature": 0}


def examples(folder):
    """An instance of each public class, and for each public callable the arguments it needs."""
    rwkv, whisper = runner.load_rwkv("demo"), runner.load_whisper("tiny")
    generation = rwkv.generate(PROMPT, **GREEDY)
    token = next(generation)
    generation.state.save(folder / "saved")
    transcription = whisper.transcribe(HELLO, word_timestamps=True)
    segment = next(transcription)
    instances = [rwkv, generation, generation.state, token, rwkv.score(PROMPT)]
    instances += [whisper, transcription, segment, segment.words[0], runner.list_backends()[0]]
    instances += [transcript := runner.Transcript([segment])]
    transcript.save(folder / "saved.json")
    arguments = {
        "convert": {"model": "demo", "output": folder / "converted"},
        "load_rwkv": {"model": "demo"},
        "load_transcript": {"source": folder / "saved.json"},
        "load_whisper": {"model": "tiny"},
        "Rwkv.batch": {"generations": []},
        "Rwkv.chat": {"messages": PROMPT},
        "Rwkv.decode": {"tokens": [token.id]},
        "Rwkv.encode": {"text": PROMPT},
        "Rwkv.load_state": {"path": folder / "saved"},
        "Rwkv.score": {"text": PROMPT},
        "RwkvState.save": {"path": folder / "saved"},
        "Transcript.render": {"format": "srt"},
        "Transcript.save": {"path": folder / "saved.srt", "format": "srt"},
        "Whisper.align": {"source": HELLO, "script": "Hello, and welcome."},
        "Whisper.transcribe": {"source": HELLO},
    }
    return {type(instance).__name__: instance for instance in instances}, arguments


def positional(function):
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    return [p.name for p in inspect.signature(function).parameters.values() if p.kind in kinds]


def fields(instance):
    """Of a dataclass, in the order that `astuple` and `match` give them."""
    found = dataclasses.fields(instance) if dataclasses.is_dataclass(instance) else ()
    return [field.name for field in found if not field.name.startswith("_")]


def shape(value, path=""):
    """A JSON value's keys and types, as a set of lines such as `.segments[].start number`."""
    if isinstance(value, dict):
        return set().union(*(shape(value[key], f"{path}.{key}") for key in value))
    if isinstance(value, list):
        return set().union(*(shape(item, f"{path}[]") for item in value))
    kinds = {bool: "boolean", int: "number", float: "number", str: "string"}
    return {path} if value is None else {path, f"{path} {kinds[type(value)]}"}


def write_talk(path):
    """The greeting three times, a window apart: the same bytes and time on every machine."""
    with wave.open(str(HELLO)) as hello, wave.open(str(path), "wb") as talk:
        talk.setparams(hello.getparams())
        speech = hello.readframes(hello.getnframes())
        talk.writeframes(bytes(2 * 35 * hello.getframerate()).join([speech] * 3))
    os.utime(path, (1_700_000_000, 1_700_000_000))


@contextmanager
def served(**environment):
    """The address of `runner serve`, on a loopback port of its own."""
    command = [RUNNER, "serve", "--rwkv", "demo", "--whisper", "tiny", "--port", "0", "--quiet"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment) as server:
        try:
            yield urlsplit(server.stdout.readline().split()[-1].decode()).netloc
        finally:
            server.terminate()


def ask(address, request, key="none"):
    """An answer's status, media type and shape. `request` has `route`, and `json` or `form`."""
    headers, body = {"Authorization": f"Bearer {key}"}, None
    if "json" in request:
        headers["Content-Type"], body = "application/json", json.dumps(request["json"])
    elif "form" in request:
        headers["Content-Type"] = "multipart/form-data; boundary=field-boundary"
        parts = [(f'"{name}"', value.encode()) for name, value in request["form"].items()]
        parts.append(('"file"; filename="hello.wav"', HELLO.read_bytes()))
        part = b"--field-boundary\r\nContent-Disposition: form-data; name=%s\r\n\r\n%s\r\n"
        body = b"".join(part % (name.encode(), value) for name, value in parts)
        body += b"--field-boundary--\r\n"
    connection = HTTPConnection(address, timeout=300)
    connection.request(*request["route"].split(), body, headers)
    with connection.getresponse() as response:
        kind, text = response.headers.get_content_type(), response.read().decode()
    connection.close()
    value = json.loads(text) if kind == "application/json" else text
    if kind == "text/event-stream":
        value = [json.loads(line[5:]) for line in text.split("\n") if line.startswith("data: {")]
    return {"status": response.status, "type": kind, "shape": sorted(shape(value))}
