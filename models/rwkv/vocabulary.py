"""The World vocabulary, from each form that it is published in, as each id's bytes."""

import codecs
import importlib.util
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from runner.errors import ModelError

MAX_IDS = 1 << 20
MAX_TOKEN_BYTES = 1024  # the World vocabulary's longest is 128

# Byte-level tokenizers spell printable bytes as themselves, and the rest from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_SPELLINGS = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
# What `repr` writes for a str or bytes.
_LITERAL = re.compile(rb"""(b?)(['"])((?:[^\\]|\\[\\'"abfnrtvxuU])*)\2""")


def packaged_world() -> Path:
    """The copy in BlinkDL's `rwkv` package, found without importing its code."""
    spec = importlib.util.find_spec("rwkv")
    for folder in (spec and spec.submodule_search_locations) or ():
        if (path := Path(folder, "rwkv_vocab_v20230424.txt")).is_file():
            return path
    raise ModelError(
        "the World vocabulary comes with the rwkv package, which is missing\n"
        "Run `pip install rwkv`, or pass --tokenizer PATH."
    )


def from_byte_level(spelling: str) -> bytes:
    return bytes([_SPELLINGS[character] for character in spelling])


def from_lines(data: bytes) -> list[bytes]:
    """Lines of `ID LITERAL LENGTH`, or of one literal each with ids from 0."""
    lines = data.splitlines()
    numbered = data[:1].isdigit()
    tokens: dict[int, bytes] = {}
    for index, line in enumerate(lines):
        try:
            if numbered and line:
                number, _, rest = line.partition(b" ")
                literal, _, length = rest.rpartition(b" ")
                # All but 1% are plain text in quotes, which their stated length confirms.
                token, size = literal[1:-1], int(length)
                if len(token) != size and len(token := _unquote(literal)) != size:
                    raise ValueError
                tokens[int(number)] = token
            elif line:
                tokens[index] = _unquote(line)
        except ValueError:
            raise ValueError(f"line {index + 1} is not a token") from None
    return _by_id(tokens)


def from_json(document: Mapping[str, Any]) -> list[bytes]:
    """A WordPiece tokenizer.json, a map from id to token, or a map from token to id."""
    if isinstance(model := document.get("model"), dict):
        used = (item for item in model["vocab"].items() if item[1] and "\ue000" not in item[0])
        return _by_id({index: from_byte_level(token) for token, index in used})
    if not all(isinstance(value, int) for value in document.values()):
        return _by_id({int(index): _json_token(token) for index, token in document.items()})
    tokens = _by_id({index: _json_token(token) for token, index in document.items()})
    # JSON keys cannot spell the 486 tokens that are not UTF-8. If the rest match, so do they.
    world = from_lines(packaged_world().read_bytes())
    agreeing = sum(ours == theirs for ours, theirs in zip(tokens, world, strict=False))
    return world if len(tokens) == len(world) and agreeing > 0.98 * len(world) else tokens


def _json_token(token: str | list[int]) -> bytes:
    return token.encode(errors="surrogatepass") if isinstance(token, str) else bytes(list(token))


def _unquote(literal: bytes) -> bytes:
    match = _LITERAL.fullmatch(literal)
    if match is None or (match[1] and re.search(rb"(?<!\\)\\[uU]", match[3])):
        raise ValueError
    escaped = match[3].decode().encode("ascii", "backslashreplace")
    return codecs.decode(escaped, "unicode_escape").encode("latin-1" if match[1] else "utf-8")


def _by_id(tokens: dict[int, bytes]) -> list[bytes]:
    """Id 0 is the end of text, however it is spelled. It and unused ids have no bytes."""
    if not tokens or min(tokens) < 0 or max(tokens) >= MAX_IDS:
        raise ValueError(f"it must have tokens, with ids from 0 to {MAX_IDS - 1}")
    if max(map(len, tokens.values())) > MAX_TOKEN_BYTES:
        raise ValueError(f"a token is longer than {MAX_TOKEN_BYTES} bytes")
    return [b"", *(tokens.get(index, b"") for index in range(1, max(tokens) + 1))]
