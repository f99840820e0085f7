"""The tokenizers that RWKV models use, and which one a checkpoint needs."""

import codecs
import json
import os
import re
import warnings
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.errors import InputError, ModelError, RunnerWarning
from runner.models.byte_level import bpe_encoder, from_byte_level
from runner.models.rwkv import vocabulary
from runner.weights.checkpoint import Checkpoint

MAX_FILE_BYTES = 64 << 20
MAX_TOKEN_BYTES = 1024  # the World vocabulary's longest is 128
MAX_PADDING = 256  # unused rows that round an embedding table up
STANDARD_SIZES = {"world": 65530, "neox": 50277, "bytes": 256}
_PART_BYTES = 1 << 16
_WORD_END = re.compile(rb"[!-~](?=[ \n])")  # no token of a byte-level BPE reaches across one


class Tokenizer(ABC):
    size: int
    end_of_text: int | None = 0  # in both published vocabularies, whatever a config says

    def encode(self, text: str) -> list[int]:
        return self.encode_packed(text).tolist()

    def encode_packed(self, text: str) -> "array[int]":
        """In two bytes a token, where they fit."""
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"the text is not valid Unicode at character {error.start}") from None
        ids = array("H" if self.size + MAX_PADDING <= 1 << 16 else "i")
        ids.extend(self._encode(data))
        return ids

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
    def _encode(self, data: bytes) -> Iterable[int]: ...

    @abstractmethod
    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. Some ids have none."""


class ByteTokenizer(Tokenizer):
    size = 256
    end_of_text = None

    def _encode(self, data: bytes) -> Iterable[int]:
        return iter(data)

    def piece(self, token: int) -> bytes:
        return bytes([token]) if token < self.size else b""


class WorldTokenizer(Tokenizer):
    """Greedy longest match over bytes."""

    def __init__(self, pieces: list[bytes]) -> None:
        self.size = len(pieces)
        self._pieces = list(pieces)
        self._ids = dict(zip(pieces, range(self.size), strict=True))
        self._sorted = sorted(self._ids)  # id 0's b"" is first, and starts every text
        self._longest = max(map(len, pieces))
        if self._longest > MAX_TOKEN_BYTES:
            raise ValueError(f"a token is longer than {MAX_TOKEN_BYTES} bytes")

    def add(self, token: int, piece: bytes) -> None:
        """Give an unused id bytes. If they have an id already, text is still encoded as that."""
        if token > 0 and 0 < len(piece) <= MAX_TOKEN_BYTES and not self.piece(token):
            self._pieces += [b""] * (token + 1 - len(self._pieces))
            self._pieces[token], self._longest = piece, max(self._longest, len(piece))
            if self._ids.setdefault(piece, token) == token:
                insort(self._sorted, piece)

    def _encode(self, data: bytes) -> Iterator[int]:
        # The last piece that sorts no later than the text is the longest match, if it matches at
        # all. If not, the match lies within what the two have in common.
        ordered, start = self._sorted, 0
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
            yield self._ids[piece]
            start += len(piece)

    def piece(self, token: int) -> bytes:
        return self._pieces[token] if token < len(self._pieces) else b""


class NeoxTokenizer(Tokenizer):
    """Byte-level BPE, from a tokenizer.json."""

    def __init__(self, document: dict[str, Any]) -> None:
        tokens = {
            index: from_byte_level(token)
            for token, index in document["model"]["vocab"].items()
            if " " not in token  # runs of spaces are added tokens, and spelled plainly
        }
        for added in document.get("added_tokens", ()):
            tokens[added["id"]] = b"" if added["special"] else added["content"].encode()
        self.size = max(tokens) + 1
        self._pieces = tokens
        whole = document | {"truncation": None, "padding": None}
        self._bpe = bpe_encoder(json.dumps(whole))

    def _encode(self, data: bytes) -> Iterator[int]:
        """In parts, since the library keeps some hundred bytes for each token."""
        start = 0
        while start < len(data):
            cut = _WORD_END.search(data, start + _PART_BYTES)
            end = cut.end() if cut else len(data)
            yield from self._bpe.encode(data[start:end].decode(), add_special_tokens=False).ids
            start = end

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
            f"`tokenizer=` takes {', '.join(STANDARD_SIZES)} or a vocabulary file."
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


def tokenizer_for(
    checkpoint: Checkpoint, rows: int, asked: str | os.PathLike[str] | None, offline: bool
) -> Tokenizer:
    """The one asked for; or else the checkpoint's, with the tokens that it adds."""
    if asked:
        return choose_tokenizer(rows, asked, None, offline)
    if checkpoint.unused_vocabularies:
        name = checkpoint.unused_vocabularies[0]
        text = f"{name} lies beside the model, and is not used without `tokenizer=PATH`"
        warnings.warn(text, RunnerWarning, stacklevel=1)
    if pieces := checkpoint.vocabulary:
        if len(pieces) > rows or max(map(len, pieces)) > MAX_TOKEN_BYTES:
            raise ModelError(f"{checkpoint.name} has a damaged vocabulary; give `tokenizer=PATH`")
        tokenizer: Tokenizer = WorldTokenizer(pieces)
    else:
        tokenizer = choose_tokenizer(rows, None, checkpoint.tokenizer, offline)
    if isinstance(tokenizer, WorldTokenizer):
        added = checkpoint.settings.get("added_tokens")
        tokens = list(added.items()) if isinstance(added, dict) else []
        if tokenizer.size == STANDARD_SIZES["world"]:
            # transformers gives a blank line the first free id, which models tuned with it learn.
            tokens.append((str(tokenizer.size), "\n\n"))
        for token, text in tokens:
            if re.fullmatch("[0-9]{1,9}", token) and int(token) < rows:
                tokenizer.add(int(token), str(text).encode(errors="replace"))
    return tokenizer


def choose_tokenizer(
    rows: int, asked: str | os.PathLike[str] | None, found: Path | None, offline: bool = False
) -> Tokenizer:
    """For an embedding table of `rows`: the one asked for, found with it, or usual at that size."""
    usual = next((name for name, size in STANDARD_SIZES.items() if _fits(size, rows)), None)
    choice = asked or found or usual
    if choice is None:
        raise ModelError(f"no known tokenizer has the model's {rows} tokens; give `tokenizer=PATH`")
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
        raise ModelError(f"{mismatch}; give the model's own as `tokenizer=PATH`")
    if asked:
        raise ModelError(f"{mismatch}; use `tokenizer='{usual}'`")
    warnings.warn(f"{mismatch}; using the {usual} tokenizer", RunnerWarning, stacklevel=1)
    return _standard(usual, offline)


def _fits(size: int, rows: int) -> bool:
    return size <= rows < size + min(MAX_PADDING, size // 4 + 8)


def _standard(name: str, offline: bool) -> Tokenizer:
    if name == "neox":
        from runner.weights.rwkv import neox_tokenizer

        return read_tokenizer(neox_tokenizer(offline))
    return read_tokenizer(vocabulary.packaged_world()) if name == "world" else ByteTokenizer()
