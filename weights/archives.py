"""The checkpoints that are zip files: torch's .pth, .pt and .bin, and NumPy's .npz."""

import io
import re
import struct
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from runner.weights import pickles
from runner.weights.mapped import Arrays, Lazy, Malformed, MappedFile, byte_count, reading, sizes

MAX_PICKLE_BYTES = 16 << 20  # a tensor's entry takes about 150
COMPRESSION_RATIO_THRESHOLD = 100  # weights hardly compress, so more is a zip bomb

_STORAGES = {
    "BFloat16": ml_dtypes.bfloat16,
    "Half": np.float16,
    "Float": np.float32,
    "Double": np.float64,
    "Long": np.int64,
    "Int": np.int32,
    "Short": np.int16,
    "Char": np.int8,
    "Byte": np.uint8,
    "Bool": np.bool_,
}
# The keys under which a training checkpoint, or OpenAI's Whisper, keeps its state dict.
_WRAPPERS = ("model_state_dict", "state_dict", "model", "module")
_NPY_HEADER = re.compile(
    rb"\{'descr': '[<|]([fiu][248]|[iub]1|V2)', 'fortran_order': (True|False), "
    rb"'shape': \(((?:\d{1,14},? ?){0,8})\),? ?\}"
)


class _Member:
    """A file in the archive. It is mapped unless it is deflated; `zipfile` would copy it."""

    def __init__(self, file: MappedFile, info: zipfile.ZipInfo) -> None:
        magic, *lengths = struct.unpack("<4s22xHH", file.read(info.header_offset, 30))
        self.file, self.start = file, info.header_offset + 30 + sum(lengths)
        self.size, self.stored_size = info.file_size, info.compress_size
        self.deflated = info.compress_type != zipfile.ZIP_STORED
        file.check(self.start, self.stored_size)
        most = (
            self.stored_size * COMPRESSION_RATIO_THRESHOLD + (1 << 16)
            if self.deflated
            else self.stored_size
        )
        if magic != b"PK\3\4" or self.size > most:
            raise Malformed("the archive is damaged")

    def view(self, start: int, size: int) -> NDArray[np.uint8]:
        if not self.deflated or not size:
            return self.file.view(self.start + start * bool(size), size)
        try:
            stored = self.file.view(self.start, self.stored_size).data
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(stored, start + size)
            return np.frombuffer(data, np.uint8, size, start)
        except (zlib.error, ValueError):
            raise Malformed("the archive is damaged") from None


@dataclass(frozen=True)
class _Tensor:
    path: Path
    member: _Member
    dtype: np.dtype[Any]
    start: int  # bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # elements

    def __post_init__(self) -> None:
        # The first test stops a small file from passing as a vast broadcast tensor.
        if byte_count(self.shape, self.dtype) > self.member.size or (
            self.start + self.extent > self.member.size
        ):
            raise Malformed("a tensor is larger than its data")

    @property
    def extent(self) -> int:
        """Bytes from the first element to the end of the last."""
        steps = zip(self.shape, self.strides, strict=True)
        last = sum((size - 1) * stride for size, stride in steps)
        return 0 if 0 in self.shape else (last + 1) * self.dtype.itemsize

    def load(self) -> NDArray[Any]:
        with reading(self.path):
            data = self.member.view(self.start, self.extent)
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, data, strides=strides)


def read(path: Path) -> tuple[Arrays, dict[str, Any]]:
    """The tensors, and the plain values stored beside them. Raises ModelError."""
    with reading(path):
        file = MappedFile(path)
        try:
            with zipfile.ZipFile(path) as archive:
                infos = archive.infolist()
        except (zipfile.BadZipFile, ValueError, NotImplementedError, OverflowError, struct.error):
            raise Malformed("it is cut short or damaged; fetch or copy it again") from None
        members = {info.filename: _Member(file, info) for info in infos}
        index = next((name for name in members if name.endswith("data.pkl")), None)
        if index is not None:
            return _read_torch(path, members, index.removesuffix("data.pkl"))
        arrays = {name[:-4]: member for name, member in members.items() if name.endswith(".npy")}
        return Lazy({name: _npy(path, member).load for name, member in arrays.items()}), {}


def _npy(path: Path, member: _Member) -> _Tensor:
    head = io.BytesIO(member.view(0, min(member.size, 1024)).tobytes())
    magic, version = head.read(6), head.read(2)
    length = int.from_bytes(head.read(2 if version == b"\1\0" else 4), "little")
    start = head.tell() + length
    match = _NPY_HEADER.match(head.read(length))
    if magic != b"\x93NUMPY" or not match:
        raise Malformed("it holds something other than arrays of numbers")
    # MLX stores bfloat16 as two opaque bytes.
    dtype = np.dtype(ml_dtypes.bfloat16 if match[1] == b"V2" else match[1].decode())
    shape = sizes([int(size) for size in re.findall(rb"\d+", match[3])])
    byte_count(shape, dtype)
    inner = [shape[:i] if match[2] == b"True" else shape[i + 1 :] for i in range(len(shape))]
    return _Tensor(path, member, dtype, start, shape, tuple(int(np.prod(axes)) for axes in inner))


def _read_torch(
    path: Path, members: dict[str, _Member], folder: str
) -> tuple[Arrays, dict[str, Any]]:
    def storage(identity: Any) -> tuple[_Member, np.dtype[Any]]:
        _, dtype, key, *_ = identity[:5]
        if not isinstance(dtype, np.dtype):
            raise TypeError
        return members[folder + "data/" + key], dtype

    def tensor(stored: Any, offset: Any, shape: Any, strides: Any, *_: object) -> _Tensor:
        member, dtype = stored
        start = sizes([offset])[0] * dtype.itemsize
        return _Tensor(path, member, dtype, start, sizes(shape), sizes(strides))

    allowed: dict[str, object] = {
        "collections.OrderedDict": lambda: {},
        "torch._utils._rebuild_tensor_v2": tensor,
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        **{f"torch.{name}Storage": np.dtype(dtype) for name, dtype in _STORAGES.items()},
    }
    index, order = members[folder + "data.pkl"], members.get(folder + "byteorder")
    if index.size > MAX_PICKLE_BYTES:
        raise Malformed("its list of tensors is too long")
    if order and order.view(0, min(order.size, 3)).tobytes() == b"big":
        raise Malformed("it was saved on a big-endian machine")
    root = pickles.load(index.view(0, index.size).tobytes(), allowed, storage)
    if not isinstance(root, dict):
        raise Malformed("it holds no named tensors")
    weights = next((root[key] for key in _WRAPPERS if isinstance(root.get(key), dict)), root)
    makers: dict[str, Callable[[], NDArray[Any]]] = {
        name: value.load for name, value in weights.items() if isinstance(value, _Tensor)
    }
    return Lazy(makers), {name: value for name, value in root.items() if name not in makers}
