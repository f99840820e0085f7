"""RWKV 6 and 7 in llama.cpp's GGUF, read back into BlinkDL's names and shapes.

Blocks of 8 and 4 bits become MLX's affine layout with the same levels, so nothing is rounded twice.
"""

import re
import struct
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import ml_dtypes
import numpy as np
from gguf import GGMLQuantizationType as Kind
from numpy.typing import NDArray

from runner.weights.mapped import Malformed, MappedFile
from runner.weights.quantize import Quantized, Tensor, can_quantize, quantize
from runner.weights.renaming import rename

Maker = Callable[[], Tensor]

_BLOCK = 32  # weights that share a scale
_ROWS = 1024  # worked on at a time
_FLOATS = {Kind.F32: np.float32, Kind.F16: np.float16, Kind.BF16: ml_dtypes.bfloat16}
_KEPT = {Kind.Q8_0: 8, Kind.Q4_0: 4, Kind.Q4_1: 4, Kind.Q4_K: 4}
_LARGE = re.compile(r"(head|.*\.(receptance|key|value|output|gate))\.weight")
_LOW_RANK = re.compile(r".*\.att\.([wavg]|time_maa_w|time_decay_w)[12]")
_FUSED = {"rwkv6": ("time_maa_", "wkvrg"), "rwkv7": ("x_", "rwkvag")}
_NAMES = (
    (r"^token_embd\.", "emb."),
    (r"^token_embd_norm\.", "blocks.0.ln0."),
    (r"^output_norm\.", "ln_out."),
    (r"^output\.", "head."),
    (r"^blk\.", "blocks."),
    (r"\.attn_norm\.", ".ln1."),
    (r"\.attn_norm_2\.", ".ln2."),
    (r"\.time_mix_ln\.", ".att.ln_x."),
    (r"\.time_mix_", ".att."),
    (r"\.channel_mix_", ".ffn."),
    (r"\.(lerp_\w+|[wavg][012]|k_k|k_a|r_k|first|decay(_w[12])?)\.weight$", r".\1"),
)
_VERSION_NAMES = {
    "rwkv6": (
        (r"\.lerp_", ".time_maa_"),
        (r"\.att\.w(?=[12])", ".att.time_maa_w"),
        (r"\.att\.decay", ".att.time_decay"),
        (r"\.att\.first$", ".att.time_faaaa"),
    ),
    "rwkv7": ((r"\.lerp_", ".x_"),),
}

MAX_TENSORS, MAX_KEYS = 20_000, 2_000  # RWKV-7 13.3B has some 2,000 and 40


class Contents(NamedTuple):
    makers: dict[str, Maker]
    config: dict[str, Any]  # `name`, and any `chat_template`
    bits: int | None
    vocabulary: list[bytes] | None


class _Reader(gguf.GGUFReader):
    """The package makes arrays of each item of a list, which takes seconds for a vocabulary."""

    def __init__(self, path: Path) -> None:
        self._lists: dict[int, list[Any]] = {}
        super().__init__(path)

    def value(self, key: str) -> Any:
        if (field := self.get_field(key)) is None:
            return None
        start = field.offset + sum(part.nbytes for part in field.parts[:3])
        return self._lists[start] if start in self._lists else field.contents()

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, position = self.data.data, orig_offs + 12
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        if count > 1 << 21:
            raise ValueError("a list is too long")
        if kind == gguf.GGUFValueType.STRING:
            items = []
            for _ in range(count):
                start = position + 8
                position = start + struct.unpack_from("<Q", data, position)[0]
                items.append(bytes(data[start:position]))
        else:
            numbers = np.frombuffer(data, self.gguf_scalar_to_np[kind], count, position)
            items, position = numbers.tolist(), position + numbers.nbytes
        self._lists[orig_offs] = items
        return position - orig_offs, [], [], [gguf.GGUFValueType.ARRAY]


def read(path: Path) -> Contents:
    try:
        with path.open("rb") as file:
            tensors, keys = struct.unpack("<8xQQ", file.read(24))
        if tensors > MAX_TENSORS or keys > MAX_KEYS:
            raise Malformed(f"it is over the limit of {MAX_TENSORS:,} tensors or {MAX_KEYS:,} keys")
        with np.errstate(over="raise"):
            reader = _Reader(path)
        return _contents(reader, MappedFile(path))
    except Malformed:
        raise
    except Exception as error:  # the package raises whatever a bad file leads to
        raise Malformed(
            f"it is a GGUF file that is cut short or damaged ({error!s:.80})"
        ) from error


def _contents(reader: _Reader, file: MappedFile) -> Contents:
    architecture = reader.value("general.architecture")
    if architecture not in _VERSION_NAMES or reader.byte_order != "I":
        raise Malformed(f"it is a GGUF file of {architecture!r:.40}, not of plain RWKV 6 or 7")
    if (reader.value("split.count") or 1) > 1:
        raise Malformed("it is one part of a GGUF file; `llama-gguf-split --merge` joins them")
    stored = {
        tensor.name: _Stored(file, tensor.data_offset, tensor.tensor_type, tensor.data.shape)
        for tensor in reader.tensors
    }
    stored = rename(stored, _NAMES + _VERSION_NAMES[architecture])
    bits = _bits([each for name, each in stored.items() if _LARGE.fullmatch(name)])
    head_size = int(reader.value(f"{architecture}.wkv.head_size"))
    halved_every = int(reader.value(f"{architecture}.rescale_every_n_layers") or 0)
    prefix, letters = _FUSED[architecture]
    makers: dict[str, Maker] = {}
    for name, tensor in stored.items():
        if name.endswith(f".{prefix}fused"):
            for row, letter in enumerate(letters):
                makers[name.replace("fused", letter)] = partial(tensor.rows, len(letters), row)
        elif name.endswith((".r_k", ".time_faaaa")):
            makers[name] = partial(tensor.rows, max(tensor.size // head_size, 1))
        elif _LOW_RANK.fullmatch(name):
            makers[name] = tensor.transposed
        elif _LARGE.fullmatch(name):
            # llama.cpp halves the stream every few blocks, and stores what adds to it to match.
            halved = halved_every and name.endswith(("att.output.weight", "ffn.value.weight"))
            factor = 2.0 ** (int(name.split(".")[1]) // halved_every) if halved else 1.0
            make = partial(tensor.matrix, bits, factor)
            makers[name] = cache(make) if bits and tensor.kind not in _KEPT else make
        elif name == "emb.weight" and tensor.kind not in _FLOATS:
            makers[name] = cache(partial(tensor.values, np.float16))
        else:
            makers[name] = tensor.values
    names = (reader.value(f"general.{key}") for key in ("name", "basename", "finetune"))
    config = {"name": " ".join(filter(None, names))}
    if "{" in (template := reader.value("tokenizer.chat_template") or ""):  # else a name
        config["chat_template"] = template
    return Contents(makers, config, bits, _vocabulary(reader))


def _bits(matrices: "list[_Stored]") -> int | None:
    """By the kind that most of the blocks' weights have. Kinds with no twin here go up to 8."""
    sizes: dict[Kind, int] = {}
    for matrix in sorted(matrices, key=lambda matrix: matrix.size)[:-1]:  # without the head
        sizes[matrix.kind] = sizes.get(matrix.kind, 0) + matrix.size
    usual = max(sizes, key=sizes.__getitem__, default=Kind.F32)
    return None if usual in _FLOATS else _KEPT.get(usual, 8)


def _vocabulary(reader: _Reader) -> list[bytes] | None:
    """Each id's bytes, which are stored as `repr` writes them."""
    tokens = reader.value("tokenizer.ggml.tokens")
    if reader.value("tokenizer.ggml.model") != "rwkv" or not tokens:
        return None
    kinds = reader.value("tokenizer.ggml.token_type") or [gguf.TokenType.NORMAL] * len(tokens)
    unused = int(gguf.TokenType.UNUSED)
    pieces = [
        b"" if kind == unused else t.decode("unicode_escape").encode("latin-1") if b"\\" in t else t
        for t, kind in zip(tokens, kinds, strict=True)
    ]
    while len(pieces) > 1 and not pieces[-1]:
        pieces.pop()
    return [b"", *pieces[1:]]


class _Stored:
    """A tensor in its file. A quantised one's `shape` counts each row in bytes."""

    def __init__(self, file: MappedFile, start: int, kind: Kind, shape: tuple[int, ...]) -> None:
        if kind not in _FLOATS:
            try:
                gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
            except NotImplementedError:
                raise Malformed(f"it has {kind.name} weights; use a Q8_0 or Q4_0 file") from None
        self._file, self._start, self.kind = file, start, kind
        block, size = gguf.GGML_QUANT_SIZES[kind]
        row = shape[-1] * (size if kind in (Kind.F32, Kind.F16) else 1)
        self._bytes, self.shape = (*shape[:-1], row), (*shape[:-1], row // size * block)
        self.size = int(np.prod(self.shape))

    def values(self, dtype: type = np.float32) -> NDArray[Any]:
        """As stored if they are floats; else in `dtype`."""
        data = self._data()
        if self.kind in _FLOATS:
            return np.asarray(data.view(_FLOATS[self.kind]))
        values: NDArray[Any] = np.empty(self.shape, dtype)
        for start in range(0, len(data), _ROWS if data.ndim > 1 else len(data)):
            part = slice(start, start + _ROWS) if data.ndim > 1 else slice(None)
            values[part] = gguf.dequantize(data[part], self.kind)
        return values

    def rows(self, count: int, row: int | None = None) -> NDArray[Any]:
        """As `count` rows, or one of those."""
        if self.size % count:
            return self.values()  # for the network to refuse by its shape
        values = self.values().reshape(count, -1)
        return values if row is None else values[row]

    def transposed(self) -> NDArray[Any]:
        values = self.values()
        return values.swapaxes(-1, -2) if values.ndim > 1 else values

    def matrix(self, bits: int | None, factor: float) -> Tensor:
        """For a model of `bits`. If its own kind is finer, it has 8."""
        if self.kind in _KEPT and len(self.shape) == 2:
            matrix = self._affine()
        elif bits and len(self.shape) == 2 and can_quantize(self.shape):
            values = self.values(np.float16)
            parts = [quantize(values[at : at + _ROWS], 8) for at in range(0, len(values), _ROWS)]
            columns = zip(*((part.words, part.scales, part.biases) for part in parts), strict=True)
            words, scales, biases = map(np.concatenate, columns)
            matrix = Quantized(words, scales, biases, 8)
        else:
            return self.values() if factor == 1 else self.values().astype(np.float32) * factor
        scales, biases = matrix.scales * factor, matrix.biases * factor
        return replace(matrix, scales=scales, biases=biases, pinned=matrix.bits != bits)

    def _data(self) -> NDArray[np.uint8]:
        return self._file.view(self._start, int(np.prod(self._bytes))).reshape(self._bytes)

    def _affine(self) -> Quantized:
        outputs = self.shape[0]
        blocks = self._data().reshape(outputs, -1, gguf.GGML_QUANT_SIZES[self.kind][1])
        scales = blocks[..., :2].view(np.float16)[..., 0]
        if self.kind == Kind.Q8_0:  # signed levels
            levels, biases = blocks[..., 2:] ^ np.uint8(0x80), scales * np.float16(-128)
        elif self.kind == Kind.Q4_0:
            levels, biases = _paired(blocks[..., 2:]), scales * np.float16(-8)
        elif self.kind == Kind.Q4_1:
            levels, biases = _paired(blocks[..., 4:]), blocks[..., 2:4].view(np.float16)[..., 0]
        else:  # eight groups a block, each with a 6-bit multiple of its scale and of its minimum
            steps, lows = gguf.quants.Q4_K.get_scale_min(blocks[..., 4:16].reshape(-1, 12))
            both = blocks[..., :4].view(np.float16).reshape(-1, 2).astype(np.float32)
            scales, biases = both[:, :1] * steps, -both[:, 1:] * lows
            levels = _paired(blocks[..., 16:].reshape(outputs, -1, _BLOCK))
        words = levels.reshape(outputs, -1).view(np.uint32)
        by_group = (outputs, self.shape[1] // _BLOCK)
        return Quantized(
            words, scales.reshape(by_group), biases.reshape(by_group), _KEPT[self.kind]
        )


def _paired(packed: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """ggml's low nibbles are a block's first half. Here a byte holds two neighbours."""
    even, odd = packed[..., 0::2], packed[..., 1::2]
    return np.concatenate([even & 15 | odd << 4, even >> 4 | odd & 240], axis=-1)
