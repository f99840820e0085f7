"""Prompts and batches from files and pipes, however an editor saved them."""

import fcntl
import json
import os
import re
import select
import sys
import termios
from collections.abc import Collection, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

from runner.cli import terminal
from runner.errors import InputError
from runner.finite_json import FINITE_JSON

MAX_PROMPT_BYTES = 64 << 20
MAX_BATCH_BYTES = 256 << 20
MAX_FIELD_WARNINGS = 10
_VISIBLE = re.compile(r"\S")


def read_text(path: str, limit: int = MAX_PROMPT_BYTES) -> str:
    """A file, or standard input for "-", with no byte order mark and with LF line ends."""
    name = source_name(path)
    try:
        if path == "-":
            data = sys.stdin.buffer.read(limit + 1) if sys.stdin else b""
        else:
            with Path(path).open("rb") as file:
                data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from error
    if len(data) > limit:
        raise InputError(f"{name} is over the limit of {limit >> 20} MiB; split it")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        if error.encoding == "utf-8" and b"\0" in data:
            raise InputError(f"{name} is not a plain text file") from None
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise InputError(
            f"{name}, line {line}: not valid {error.encoding.upper()}; save it as UTF-8"
        ) from None
    del data
    if "\0" in text:
        terminal.warn(f"{name} has NUL characters; if it is UTF-16 text, save it as UTF-8")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def trimmed(text: str) -> str:
    """Without the last line end or the blank lines around it, which editors and `echo` add."""
    if not (first := _VISIBLE.search(text)):
        return ""
    end = text.find("\n", len(text.rstrip()))
    return text[text.rfind("\n", 0, first.start()) + 1 : end if end >= 0 else None]


def joined(parts: Sequence[str]) -> str:
    """Several inputs as one prompt, with a blank line between each two."""
    filled = [part for part in parts if part]
    if len(filled) > 1 and sum(map(len, filled)) > MAX_PROMPT_BYTES:
        raise InputError(f"the prompts together are over the limit of {MAX_PROMPT_BYTES >> 20} MiB")
    return "\n\n".join(filled)


def is_piped() -> bool:
    return bool(sys.stdin) and not sys.stdin.isatty()


def is_idle() -> bool:
    """Whether standard input stays open and silent for a second, as one inherited from CI may."""
    try:
        return is_piped() and not select.select([sys.stdin], [], [], 1)[0]
    except (OSError, ValueError):
        return False


def holds_input() -> bool:
    """Whether piped input is waiting, found without taking any of it."""
    if not is_piped():
        return False
    if (stream := sys.stdin.buffer).seekable():
        here = stream.tell()
        return stream.seek(0, os.SEEK_END) > stream.seek(here)
    try:
        return any(fcntl.ioctl(stream, termios.FIONREAD, bytes(4)))
    except OSError:  # a device
        return False


def source_name(path: str) -> str:
    return "standard input" if path == "-" else path


def read_batch(path: str) -> str:
    text = read_text(path, MAX_BATCH_BYTES)
    found = _VISIBLE.search(text)
    if (first := found[0] if found else "") in ("", "["):
        problem = "is one JSON array; `jq -c .[]` makes lines of it" if first else "is empty"
        raise InputError(f"{source_name(path)} {problem}")
    return text


class BatchLine(NamedTuple):
    label: dict[str, Any]  # its `line`, and any `id`
    prompt: str | list[Any]
    options: dict[str, Any]


def batch_requests(
    text: str, name: str, known: Collection[str], chat: bool
) -> Iterator[BatchLine | InputError]:
    """Each line that is not blank, or what is wrong with it. `known` is the options' names."""
    ignored: set[str] = set()  # fields that are no option, such as a data set's own
    for number, found in enumerate(re.finditer("^.*", text, re.M), 1):
        if not (line := found[0].strip().removeprefix("\ufeff")):  # joined files keep their marks
            continue
        try:
            fields = _parse(line)
            prompt = fields.pop("prompt")
            if chat and not isinstance(prompt, str):
                raise InputError("with --chat, the prompt must be text")
            label = {"line": number} | ({"id": fields.pop("id")} if "id" in fields else {})
            for field in sorted(key for key in fields if key not in known and key not in ignored):
                if meant := get_close_matches(field, known, 1, 0.8):
                    raise InputError(f"unknown field {field!r}; did you mean {meant[0]!r}?")
                ignored.add(field)
                if len(ignored) <= MAX_FIELD_WARNINGS:
                    more = ", and any more like it" * (len(ignored) == MAX_FIELD_WARNINGS)
                    terminal.warn(f"{name}, line {number}: ignoring the field {field!r}{more}")
        except InputError as error:
            yield InputError(f"{name}, line {number}: {error}")
        else:
            own = {key: v for key, v in fields.items() if key in known and v is not None}
            yield BatchLine(label, prompt, own)


def _parse(line: str) -> dict[str, Any]:
    """A JSON string, or an object with a `prompt`."""
    try:
        request = FINITE_JSON.decode(line)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'not JSON ({getattr(error, "msg", error)}); write {{"prompt": "..."}} on each line'
        ) from None
    if isinstance(request, str):
        return {"prompt": request}
    if not isinstance(request, dict) or not isinstance(request.get("prompt"), str | list):
        raise InputError('no "prompt"; write {"prompt": "..."} on each line')
    return request
