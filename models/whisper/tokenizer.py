"""Whisper's tokens: the special ids, and text to and from the rest."""

import codecs
import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from runner.errors import ModelError
from runner.models.byte_level import bpe_encoder, from_byte_level, to_byte_level
from runner.models.whisper.languages import LANGUAGES

TIMESTAMPS = 1501  # tokens for 0 to 30 s
TIMESTAMPS_PER_SECOND = 50

_ENGLISH_ONLY_EOT = 50256  # the `.en` models keep GPT-2's vocabulary, which ends here

# What captions use for speaker tags, sound effects and music, none of which is spoken.
_MARKUP = (
    *'"#()*+/:;<=>@[\\]^_`{|}~「」『』',
    *(mark * count for mark in "<>()-♪" for count in (2, 3)),
    *("[[", "]]", "{{", "}}", "-(", "-[", "('", '("'),
)
_MUSIC = "♩♪♫♬♭♮♯"


class Tokenizer:
    """From a tokenizer.json, for a decoder with `size` outputs.

    Ids run: text, `eot`, `sot`, languages, other markers, then timestamps from `timestamp_begin`.
    """

    def __init__(self, path: Path | None, size: int) -> None:
        if path is None:
            raise ModelError("the checkpoint has no tokenizer.json; put one beside its weights")
        self.size = size
        self._path = path
        try:
            self._read(path.read_bytes().decode())
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise ModelError(f"{path} is not a Whisper tokenizer: {error!r}") from error
        if self.timestamp_begin + TIMESTAMPS > size:
            raise ModelError(f"{path} does not fit a model with {size} tokens")

    def _read(self, document: str) -> None:
        self._ids: dict[str, int] = _member(document, "vocab", "{")
        added = {entry["content"]: entry["id"] for entry in _member(document, "added_tokens", "[")}

        def marker(*names: str) -> int:
            for spelt in (f"<|{name}|>" for name in names):
                if isinstance(found := added.get(spelt, self._ids.get(spelt)), int):
                    return found
            raise KeyError(spelt)

        self.eot = marker("endoftext")
        self.sot = marker("startoftranscript")
        self.tasks = {task: marker(task) for task in ("translate", "transcribe")}
        self.sot_prev = marker("startofprev")
        self.no_speech = marker("nocaptions", "nospeech")
        self.no_timestamps = marker("notimestamps")
        self.timestamp_begin = self.no_timestamps + 1
        self.multilingual = self.eot != _ENGLISH_ONLY_EOT
        codes = [code for code in LANGUAGES if f"<|{code}|>" in added]
        self.languages = {code: marker(code) for code in codes} if self.multilingual else {}
        self.space = self._ids[to_byte_level(" ")]
        self._spellings = dict(zip(self._ids.values(), self._ids, strict=True))
        never = [self.sot, *self.tasks.values(), marker("startoflm"), self.sot_prev]
        never += [self.no_speech, self.no_timestamps]
        self.suppressed = sorted({*never, *self._unspoken()})  # never to be decoded
        used = [self.space, *self.suppressed, *self.languages.values()]
        if not all(isinstance(token, int) and 0 <= token < self.timestamp_begin for token in used):
            raise ValueError("an id is out of range")
        if not self.space < self.eot < self.sot or (self.multilingual and not codes):
            raise ValueError("the special tokens are out of order")

    def _unspoken(self) -> set[int]:
        # A hyphen or an apostrophe may be inside a word, but cannot open one.
        whole = [" -", " '", *(space + mark for mark in _MARKUP for space in ("", " "))]
        found = {self._ids.get(to_byte_level(text)) for text in whole}
        # A note may take several tokens; ruling out the first is enough.
        for spelt in (to_byte_level(space + note) for note in _MUSIC for space in ("", " ")):
            starts = (self._ids.get(spelt[:length]) for length in range(len(spelt), 1, -1))
            found.add(next((token for token in starts if token is not None), None))
        return {token for token in found if token is not None}

    def sot_sequence(self, language: str, task: str) -> list[int]:
        """The tokens that set the decoder its task."""
        if not self.multilingual:
            return [self.sot]
        return [self.sot, self.languages[language], self.tasks[task]]

    def seconds(self, timestamp: int) -> float:
        return (timestamp - self.timestamp_begin) / TIMESTAMPS_PER_SECOND

    def encode(self, text: str) -> list[int]:
        """Text tokens alone: a marker spelt out in the text is not obeyed."""
        plain = text.encode(errors="replace").decode().replace("<|", "< |")
        return list(self._encoder.encode(plain, add_special_tokens=False).ids)

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """The text that each token completes: none for a marker or the start of a character."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        last = max((at for at, token in enumerate(tokens) if token < self.eot), default=0)
        return [decoder.decode(self._bytes(token), at == last) for at, token in enumerate(tokens)]

    def decode(self, tokens: Sequence[int]) -> str:
        return b"".join(map(self._bytes, tokens)).decode(errors="replace")

    def _bytes(self, token: int) -> bytes:
        spelt = self._spellings.get(token, "") if token < self.eot else ""
        try:
            return from_byte_level(spelt)
        except KeyError:  # a fine-tune's added token is spelled plainly
            return spelt.encode(errors="replace")

    @cached_property
    def _encoder(self) -> Any:
        try:
            return bpe_encoder(self._path.read_text("utf-8"))
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"cannot read the tokenizer {self._path}: {error}") from error


def _member(document: str, name: str, bracket: str) -> Any:
    """One member of a JSON document. The merges, which only prompts need, are most of the rest."""
    found = re.search(rf'"{name}"\s*:\s*(?={re.escape(bracket)})', document)
    if found is None:
        raise KeyError(name)
    return json.JSONDecoder().raw_decode(document, found.end())[0]
