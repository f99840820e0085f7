"""Whisper's published weights in the formats of faster-whisper and whisper.cpp."""

import json
import struct
from pathlib import Path

import gguf
import numpy as np

from runner.speech.mel import filters
from runner.weights.names import SHORT_NAMES
from runner.weights.whisper import open_whisper

# whisper.cpp's number for a file of each type; 2000 marks the current quantised layouts.
_FILE_TYPES = {"F16": 1, "Q4_0": 2002, "Q8_0": 2007}


def for_faster_whisper(size: str, compute_type: str, folder: Path) -> Path:
    """Stored in the type it will run in, so that loading converts nothing."""
    from ctranslate2.converters import TransformersConverter

    path = folder / f"whisper-{size}-ct2-{compute_type}"
    if not path.exists():
        converter = TransformersConverter(
            SHORT_NAMES["whisper"][size], copy_files=["tokenizer.json", "preprocessor_config.json"]
        )
        converter.convert(str(path), quantization=compute_type)
    return path


def for_whisper_cpp(size: str, kind: str, folder: Path) -> Path:
    path = folder / f"whisper-{size}-{kind}.bin"
    if not path.exists():
        path.write_bytes(b"".join(_ggml_parts(size, kind)))
    return path


def _ints(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)


def _ggml_parts(size: str, kind: str):
    checkpoint = open_whisper(size)
    tensors = checkpoint.tensors
    vocabulary, width = tensors["decoder.token_embedding.weight"].shape
    bins = tensors["encoder.conv1.weight"].shape[2]
    yield _ints(0x67676D6C, vocabulary)
    for half, positions in (("encoder", 1500), ("decoder", 448)):
        layers = sum(name.startswith(half) and name.endswith("mlp1.bias") for name in tensors)
        yield _ints(positions, width, width // 64, layers)
    yield _ints(bins, _FILE_TYPES[kind], *filters(bins).T.shape) + filters(bins).T.tobytes()

    tokens = _token_bytes(checkpoint.tokenizer)
    yield _ints(len(tokens)) + b"".join(_ints(len(token)) + token for token in tokens)
    for name in tensors:
        values = tensors[name].astype(np.float32)
        stored = kind if values.ndim == 2 and name.endswith("weight") else "F32"
        if values.ndim == 3:
            values, stored = values.swapaxes(1, 2), "F16"
        elif ".conv" in name:
            values = values[:, None]
        label = name.replace("mlp1", "mlp.0").replace("mlp2", "mlp.2").encode()
        code = gguf.GGMLQuantizationType[stored]
        yield _ints(values.ndim, len(label), code, *values.shape[::-1]) + label
        yield gguf.quantize(values, code).tobytes()


def _token_bytes(path: Path) -> list[bytes]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    byte_of = {byte: byte for byte in printable} | dict(enumerate(others, 256))
    ids = json.loads(path.read_text("utf-8"))["model"]["vocab"]
    return [bytes(byte_of[ord(letter)] for letter in token) for token in sorted(ids, key=ids.get)]
