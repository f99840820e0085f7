"""The World vocabulary, from each form that it is published in, as each id's bytes."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from runner.models.byte_level import from_byte_level
from runner.weights.packaged import WORLD_VOCABULARY

MAX_IDS = 1 << 20

# What `repr` writes for a str or bytes.
_LITERAL = re.compile(rb"""(b?)(['"])([^\\]*(?:\\[\\'"abfnrtvxuU][^\\]*)*)\2""")


def packaged_world() -> Path:
    """The copy in BlinkDL's `rwkv` package."""
    return WORLD_VOCABULARY.path("name a tokenizer")


def from_lines(data: bytes) -> list[bytes]:
    """Lines of `ID LITERAL LENGTH`, or of one literal each with ids from 0."""
    if data[:1].isdigit():
        return _from_numbered_lines(data.rstrip().replace(b"\r", b"") + b"\n")
    lines = data.rstrip().splitlines()
    return _by_id(range(len(lines)), [_unquote(line, index) for index, line in enumerate(lines)])


def _from_numbered_lines(data: bytes) -> list[bytes]:
    """A column at a time, since a loop over 65,529 lines would be felt at every start."""
    text = np.frombuffer(data, np.uint8)
    ends, spaces = np.flatnonzero(text == ord("\n")), np.flatnonzero(text == ord(" "))
    if not 0 < len(ends) <= min(len(spaces), MAX_IDS):
        raise ValueError("its lines are not tokens")
    starts = np.append(0, ends[:-1] + 1)
    first = spaces.take(np.searchsorted(spaces, starts), mode="clip")
    last = spaces[np.searchsorted(spaces, ends) - 1]
    ids, lengths = _integers(text, starts, first), _integers(text, last + 1, ends)
    if (wrong := np.flatnonzero((ids < 0) | (lengths < 0) | (last - first < 3))).size:
        raise _not_a_token(wrong[0])
    spans = zip((first + 2).tolist(), (last - 1).tolist(), strict=True)
    tokens = [data[start:end] for start, end in spans]
    # All but 1% are plain text in quotes, which their stated length confirms.
    for line in np.flatnonzero(last - first - 3 != lengths).tolist():
        tokens[line] = _unquote(data[first[line] + 1 : last[line]], line)
        if len(tokens[line]) != lengths[line]:
            raise _not_a_token(line)
    return _by_id(ids, tokens)


def _integers(text: NDArray[np.uint8], starts: NDArray[Any], ends: NDArray[Any]) -> NDArray[Any]:
    """The number that each span of the text spells, or -1."""
    widths = ends - starts
    valid, values = (widths > 0) & (widths <= 7), np.zeros(len(starts), np.int32)
    for place in range(min(int(widths.max()), 7)):
        digits = (text.take(ends - 1 - place, mode="clip") - ord("0")) * (place < widths)
        valid &= digits < 10
        values += digits * np.int32(10**place)
    return np.where(valid, values, -1)


def from_json(document: Mapping[str, Any]) -> list[bytes]:
    """A WordPiece tokenizer.json, a map from id to token, or a map from token to id."""
    if isinstance(model := document.get("model"), dict):
        used = {t: index for t, index in model["vocab"].items() if index and "\ue000" not in t}
        return _by_id(list(used.values()), list(map(from_byte_level, used)))
    if not all(isinstance(value, int) for value in document.values()):
        return _by_id(list(map(int, document)), list(map(_json_token, document.values())))
    tokens = _by_id(list(document.values()), list(map(_json_token, document)))
    # JSON keys cannot spell the 486 tokens that are not UTF-8. If the rest match, so do they.
    world = from_lines(packaged_world().read_bytes())
    agreeing = sum(ours == theirs for ours, theirs in zip(tokens, world, strict=False))
    return world if len(tokens) == len(world) and agreeing > 0.98 * len(world) else tokens


def _json_token(token: str | list[int]) -> bytes:
    return token.encode(errors="surrogatepass") if isinstance(token, str) else bytes(list(token))


def _unquote(literal: bytes, line: int) -> bytes:
    if match := _LITERAL.fullmatch(literal):
        with suppress(UnicodeError):
            text = match[3].decode().encode("ascii", "backslashreplace").decode("unicode_escape")
            return text.encode("latin-1" if match[1] else "utf-8")
    raise _not_a_token(line)


def _not_a_token(line: int) -> ValueError:
    return ValueError(f"line {line + 1} is not a token")


def _by_id(ids: ArrayLike, tokens: list[bytes]) -> list[bytes]:
    """Id 0 is the end of text, however it is spelled. It and unused ids have no bytes."""
    ids = np.asarray(ids)
    if not tokens or ids.min() < 0 or ids.max() >= MAX_IDS:
        raise ValueError(f"it must have tokens, with ids from 0 to {MAX_IDS - 1}")
    table = np.full(ids.max() + 1, b"", object)
    table[ids] = np.array(tokens, object)
    return [b"", *table[1:].tolist()]
