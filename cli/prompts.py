"""Prompts and batches from files and pipes, however an editor saved them."""

import codecs
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from runner.errors import InputError

MAX_PROMPT_BYTES = 64 << 20
MAX_BATCH_BYTES = 256 << 20

# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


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
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"{name}, line {line}: not valid {encoding.upper()}; save it as UTF-8"
        ) from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def trimmed(text: str) -> str:
    """Without the last line end or the blank lines around it, which editors and `echo` add."""
    if not (content := text.strip()):
        return ""
    start = len(text) - len(text.lstrip())
    end = text.find("\n", start + len(content))
    return text[text.rfind("\n", 0, start) + 1 : end if end >= 0 else None]


def source_name(path: str) -> str:
    return "standard input" if path == "-" else path


def _encoding(data: bytes) -> str:
    if marked := next((name for mark, name in _MARKS.items() if data.startswith(mark)), None):
        return marked
    # Unmarked UTF-16: spaces, line ends and Latin letters all have a zero in the same half.
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > 4 * min(even, odd) + min(len(data), 4096) // 16:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def batch_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number."""
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip().removeprefix("\ufeff"):  # joined files keep their marks
            yield number, line


def parse_request(line: str) -> dict[str, Any]:
    """A JSON string, or an object with a `prompt`."""
    try:
        request = json.loads(line, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f'not JSON ({getattr(error, "msg", error)}); write {{"prompt": "..."}} on each line'
        ) from None
    if isinstance(request, str):
        return {"prompt": request}
    if not isinstance(request, dict) or not isinstance(request.get("prompt"), str | list):
        raise InputError('no "prompt"; write {"prompt": "..."} on each line')
    return request


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")
