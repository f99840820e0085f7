"""Byte-level BPE, as GPT-2 has it: how it spells bytes, and the library's encoder."""

from typing import Any

# Each byte is one character: itself if it is visible, and else one from U+0100 up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(0x100)) - set(_VISIBLE))
_LETTERS = {byte: chr(byte) for byte in _VISIBLE} | {
    byte: chr(0x100 + rank) for rank, byte in enumerate(_INVISIBLE)
}
_BYTES = {letter: byte for byte, letter in _LETTERS.items()}


def to_byte_level(text: str) -> str:
    return "".join(map(_LETTERS.__getitem__, text.encode()))


def from_byte_level(spelling: str) -> bytes:
    """Raises KeyError for a character that spells no byte."""
    return bytes(map(_BYTES.__getitem__, spelling))


def bpe_encoder(document: str) -> Any:
    """From a tokenizer.json's text."""
    import tokenizers

    loaded: Any = tokenizers.Tokenizer.from_str(document)
    return loaded.compile() if hasattr(loaded, "compile") else loaded  # since 1.0
