"""The tokenizers that RWKV models use, and which one a checkpoint needs."""

import codecs
import json
import os
import warnings
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.errors import InputError, ModelError, RunnerWarning
from runner.models.rwkv import vocabulary

MAX_FILE_BYTES = 64 << 20
MAX_TOKEN_BYTES = 1024  # the World vocabulary's longest is 128
MAX_PADDING = 256  # unused rows that round an embedding table up
STANDARD_SIZES = {"world": 65530, "neox": 50277, "bytes": 256}


class Tokenizer(ABC):
    size: int
    end_of_text: int | None = 0  # in both published vocabularies, whatever a config says

    def encode(self, text: str) -> list[int]:
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at character {error.start}") from None
        return self._encode(data)

    def decode(self, ids: Iterable[int]) -> str:
        return b"".join(map(self.piece, ids)).decode(errors="replace")

    @cached_property
    def unpenalised(self) -> list[int]:
        """Space, tab and the digits, which BlinkDL's frequency penalty does not count."""
        tokens = []
        for character in " \t0123456789":
            with suppress(InputError):
                tokens += self.encode(character)
        return tokens

    @abstractmethod
    def _encode(self, data: bytes) -> list[int]: ...

    @abstractmethod
    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. Some ids have none."""


class ByteTokenizer(Tokenizer):
    size = 256
    end_of_text = None

    def _encode(self, data: bytes) -> list[int]:
        return list(data)

    def piece(self, token: int) -> bytes:
        return bytes([token]) if token < self.size else b""


class WorldTokenizer(Tokenizer):
    """Greedy longest match over bytes."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.size = len(pieces)
        self._pieces = pieces
        self._ids = dict(zip(pieces, range(self.size), strict=True))
        self._sorted = sorted(self._ids)  # id 0's b"" is first, and starts every text
        self._longest = max(map(len, pieces))
        if self._longest > MAX_TOKEN_BYTES:
            raise ValueError(f"a token is longer than {MAX_TOKEN_BYTES} bytes")

    def _encode(self, data: bytes) -> list[int]:
        # The last piece that sorts no later than the text is the longest match, if it matches at
        # all. If not, the match lies within what the two have in common.
        ids, ordered, start = [], self._sorted, 0
        while start < len(data):
            text = data[start : start + self._longest]
            piece = ordered[bisect_right(ordered, text) - 1]
            while not text.startswith(piece):
                common = 0
                while text[common] == piece[common]:
                    common += 1
                text = text[:common]
                piece = text if text in self._ids else ordered[bisect_right(ordered, text) - 1]
            if not piece:
                raise InputError(f"the vocabulary has no token for the text at byte {start}")
            ids.append(self._ids[piece])
            start += len(piece)
        return ids

    def piece(self, token: int) -> bytes:
        return self._pieces[token] if token < self.size else b""


class NeoxTokenizer(Tokenizer):
    """Byte-level BPE, from a tokenizer.json."""

    def __init__(self, document: dict[str, Any]) -> None:
        import tokenizers

        tokens = {
            index: vocabulary.from_byte_level(token)
            for token, index in document["model"]["vocab"].items()
            if " " not in token  # runs of spaces are added tokens, and spelled plainly
        }
        for added in document.get("added_tokens", ()):
            tokens[added["id"]] = b"" if added["special"] else added["content"].encode()
        self.size = max(tokens) + 1
        self._pieces = tokens
        whole = document | {"truncation": None, "padding": None}
        loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(whole))
        self._bpe = loaded.compile() if hasattr(loaded, "compile") else loaded  # since 1.0

    def _encode(self, data: bytes) -> list[int]:
        return list(self._bpe.encode(data.decode(), add_special_tokens=False).ids)

    def piece(self, token: int) -> bytes:
        return self._pieces.get(token, b"")


def read_tokenizer(path: Path) -> Tokenizer:
    """The form is told from the content."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise ModelError(
            f"cannot read the tokenizer {path}: {error.strerror}\n"
            f"--tokenizer takes {', '.join(STANDARD_SIZES)} or a vocabulary file."
        ) from error
    try:
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is over {MAX_FILE_BYTES >> 20} MiB")
        if not data[:64].lstrip().startswith(b"{"):
            return WorldTokenizer(vocabulary.from_lines(data))
        document = json.loads(data)
        if isinstance(model := document.get("model"), dict) and "merges" in model:
            return NeoxTokenizer(document)
        return WorldTokenizer(vocabulary.from_json(document))
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise ModelError(f"{path} is not an RWKV vocabulary: {str(error)[:200]}") from error


def choose_tokenizer(
    rows: int, asked: str | os.PathLike[str] | None, found: Path | None, offline: bool = False
) -> Tokenizer:
    """For an embedding table of `rows`: the one asked for, found with it, or usual at that size."""
    usual = next((name for name, size in STANDARD_SIZES.items() if _fits(size, rows)), None)
    choice = asked or found or usual
    if choice is None:
        raise ModelError(f"no known tokenizer has the model's {rows} tokens; pass --tokenizer PATH")
    if isinstance(choice, str) and choice in STANDARD_SIZES:
        size = STANDARD_SIZES[choice]
        if _fits(size, rows):
            return _standard(choice, offline)
    else:
        tokenizer = read_tokenizer(Path(choice))
        if _fits(size := tokenizer.size, rows):
            return tokenizer
    mismatch = f"the tokenizer {choice} has {size} tokens but the model has {rows}"
    if usual is None:
        raise ModelError(f"{mismatch}; pass the model's own with --tokenizer PATH")
    if asked:
        raise ModelError(f"{mismatch}; use --tokenizer {usual}")
    warnings.warn(f"{mismatch}; using the {usual} tokenizer", RunnerWarning, stacklevel=1)
    return _standard(usual, offline)


def _fits(size: int, rows: int) -> bool:
    return size <= rows < size + min(MAX_PADDING, size // 4 + 8)


def _standard(name: str, offline: bool) -> Tokenizer:
    if name == "neox":
        from runner.weights.rwkv import neox_tokenizer

        return read_tokenizer(neox_tokenizer(offline))
    return read_tokenizer(vocabulary.packaged_world()) if name == "world" else ByteTokenizer()
