"""A checkpoint's tensors under the names they were published with, from any kind of file."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from runner.errors import ModelError
from runner.weights import safetensors
from runner.weights.hub import is_inside
from runner.weights.mapped import Arrays, Lazy, Malformed, MappedFile, reading
from runner.weights.names import TITLES, Family
from runner.weights.quantize import Quantized, Tensor, widened
from runner.weights.sources import Source, wrong_family

FORMAT_KEY = "runner_format"  # in the config.json of a converted model
FORMAT_VERSION = 1
MAX_JSON_BYTES = 32 << 20

Makers = dict[str, Callable[[], Tensor]]

_USE_ORIGINAL = "use the checkpoint that it was made from"
_GGUF = f"it is a GGUF file, which runner reads only as an RWKV model; {_USE_ORIGINAL}"
_CTRANSLATE = f"it is a CTranslate2 file, for faster-whisper; {_USE_ORIGINAL}"
# Magic bytes, and why such a file cannot be read.
_UNSUPPORTED_FORMATS = {
    b"GGUF": _GGUF,
    b"lmgg": f"it is a GGML file, for whisper.cpp; {_USE_ORIGINAL}",
    b"fmgg": f"it is a GGML file, for rwkv.cpp; {_USE_ORIGINAL}",
    b"\6\0\0\0\x0c\0Whisper": _CTRANSLATE,
    b"version https://git-lfs": "it is a Git LFS pointer; run `git lfs pull` to get the weights",
    b"\x80\2\x8a\nl\xfc\x9c": "it is in the format of torch before 1.6; save it with a newer one",
}
_FLOATS = (np.float32, np.float16, ml_dtypes.bfloat16, np.float64)


@dataclass(frozen=True)
class Published:
    source: Source
    tensors: Lazy[Tensor]
    config: Mapping[str, Any]  # config.json, and the plain values in a torch file
    bits: int | None
    vocabulary: list[bytes] | None = None  # a GGUF file's

    @property
    def family(self) -> Family | None:
        if any(name.endswith("encoder.conv1.weight") for name in self.tensors):
            return "whisper"
        marks = (".att.", ".attention.time_", ".attn.r_proj.")
        return "rwkv" if any(mark in name for name in self.tensors for mark in marks) else None

    def require(self, family: Family) -> None:
        if any(".lora_A" in name for name in self.tensors):
            raise self.refusal("holds a LoRA adapter; merge it into its base model first")
        found = self.family
        if found is None:
            raise self.refusal(f"is not a checkpoint of {TITLES[family]} in any known layout")
        if found != family:
            raise wrong_family(self.source.name, found, family)

    def refusal(self, reason: str) -> ModelError:
        return ModelError(f"{self.source.name} {reason}")


def read_published(source: Source, family: Family | None) -> Published:
    config = read_json(source.companion("config.json"))
    version = config.get(FORMAT_KEY, FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise ModelError(
            f"{source.name} is in format {version!r:.20} of `runner convert`, and this runner "
            f"reads format {FORMAT_VERSION}; upgrade runner, or convert the model again"
        )
    if not source.downloaded:
        _check_before_download(source, config, family)
    path = source.get(source.weights)
    with reading(path):
        if family != "whisper" and MappedFile(path).starts_with(b"GGUF"):
            from runner.weights import gguf  # its package is slow to import

            makers, own, bits, vocabulary = gguf.read(path)
            return Published(source, Lazy(makers), own, bits, vocabulary)
    arrays, extras = _read_weights(source)
    tensors, bits = _join_quantized(source.name, arrays, config.get("quantization"))
    return Published(source, tensors, {**extras, **config}, bits)


def read_json(path: Path | None) -> dict[str, Any]:
    """A file's JSON object; an empty one for no file."""
    if path is None:
        return {}
    with reading(path):
        if path.stat().st_size > MAX_JSON_BYTES:
            raise Malformed("it is too large")
        try:
            value = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise Malformed(f"it is not valid JSON ({error})") from None
        if not isinstance(value, dict):
            raise Malformed("it is not a JSON object")
        return value


def read_file(path: Path) -> tuple[Arrays, Mapping[str, Any]]:
    """One file's tensors and plain values. The format is detected from the content."""
    with reading(path):
        file = MappedFile(path)
        start = file.read(0, min(file.size, 32))
        if start.startswith(b"PK\3\4"):
            from runner.weights import archives  # zipfile and pickletools are slow to import

            return archives.read(path)
        if start[8:9] == b"{":
            return safetensors.read(path)[0], {}
        known = (
            reason for magic, reason in _UNSUPPORTED_FORMATS.items() if start.startswith(magic)
        )
        raise Malformed(next(known, "it is not a safetensors, torch or npz checkpoint"))


def _check_before_download(
    source: Source, config: Mapping[str, Any], family: Family | None
) -> None:
    """Refuse a wrong model by its config, to save the download. Later, the tensors decide."""
    if source.weights.endswith(".gguf") and family == "whisper":
        raise ModelError(f"cannot read {source.name}: {_GGUF}")
    if source.weights == "model.bin" and "suppress_ids" in config:
        raise ModelError(f"cannot read {source.name}: {_CTRANSLATE}")
    kind = config.get("model_type")
    if not isinstance(kind, str):
        return
    found = next((key for key in TITLES if key in kind.lower()), None)
    if found is None:
        raise ModelError(f"{source.name} is a {kind[:40]!r} model; runner runs RWKV and Whisper")
    if family and found != family:
        raise wrong_family(source.name, found, family)


def _read_weights(source: Source) -> tuple[Arrays, Mapping[str, Any]]:
    path = source.get(source.weights)
    if not source.weights.endswith(".index.json"):
        return read_file(path)
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not all(
        isinstance(shard, str) and is_inside(shard) for shard in shards.values()
    ):
        raise ModelError(f"cannot read {path}: its weight_map is not a list of files beside it")
    parts = [read_file(source.fetch(shard))[0] for shard in sorted(set(shards.values()))]
    return Lazy({name: make for part in parts for name, make in part.makers.items()}), {}


def _join_quantized(model: str, arrays: Arrays, settings: Any) -> tuple[Lazy[Tensor], int | None]:
    """Make one tensor of each `weight`, `scales` and `biases` that MLX stores for a layer."""
    makers: Makers = dict(arrays.makers)
    layers: dict[str, Quantized] = {}
    for layer in [name.removesuffix(".scales") for name in arrays if name.endswith(".scales")]:
        parts = [f"{layer}.{part}" for part in ("weight", "scales", "biases")]
        if not isinstance(settings, dict):
            raise ModelError(f"{model} is quantised, but no config.json beside it says how")
        own = settings[layer] if isinstance(settings.get(layer), dict) else settings
        bits = own.get("bits")
        if own.get("mode", "affine") != "affine" or not all(part in arrays for part in parts):
            raise ModelError(f"{model} is not in MLX's affine quantisation; {_USE_ORIGINAL}")
        make = partial(_quantized, arrays, parts, bits)
        if type(bits) is not int or not _is_consistent(
            layers.setdefault(parts[0], make()), own.get("group_size")
        ):
            raise ModelError(f"{model}: {layer} is not quantised as config.json says")
        makers[parts[0]] = make
        del makers[parts[1]], makers[parts[2]]
    for name, maker in makers.items():
        tensor = maker() if name.endswith("weight") else None
        if isinstance(tensor, np.ndarray) and tensor.dtype not in _FLOATS:
            raise ModelError(
                f"{model} is quantised in a way that runner cannot read "
                f"({name[:80]} is {tensor.dtype}); {_USE_ORIGINAL}"
            )
    bits = _usual_bits(layers)
    for name, each in layers.items():
        if bits == 4 and each.bits > 4:  # no layer is rounded again to fewer bits
            makers[name] = partial(_pinned, makers[name])
    return Lazy(makers), bits


def _usual_bits(layers: Mapping[str, Quantized]) -> int | None:
    """That of most of the blocks' weights. A small model's table and head outweigh them all."""
    sizes: Counter[int] = Counter()
    for name, layer in layers.items():
        sizes[layer.bits] += math.prod(layer.shape) if re.search(r"\.\d+\.", name) else 1
    return max(sizes, key=lambda bits: (sizes[bits], bits), default=None)


def _pinned(make: Callable[[], Any]) -> Quantized:
    return replace(widened(make()), pinned=True)


def _quantized(arrays: Arrays, parts: list[str], bits: Any) -> Quantized:
    words, scales, biases = (arrays[part] for part in parts)
    return Quantized(words, scales, biases, bits)


def _is_consistent(tensor: Quantized, group: object) -> bool:
    words, scales, biases = tensor.words, tensor.scales, tensor.biases
    return (
        tensor.bits in (2, 3, 4, 5, 6, 8)
        and words.dtype == np.uint32
        and scales.dtype in _FLOATS
        and biases.dtype in _FLOATS
        and words.ndim == scales.ndim == 2
        and scales.size > 0
        and scales.shape == biases.shape
        and len(scales) == len(words)
        and group in (32, 64, 128)
        and tensor.group == group
        and words.shape[1] * 32 == scales.shape[1] * tensor.group * tensor.bits
    )
