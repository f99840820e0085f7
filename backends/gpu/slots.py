"""The fixed memory that replayed steps run over, and the handles that stand for arrays in it.

MLX moves an array when the host reads it, so no address that a graph holds is ever given out as an
MLX array. A step's results are `Slots` instead: the rows are copied out only if someone asks.
"""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends.gpu.expressions import Shape
from runner.backends.gpu.launch import Launch, ceil_div
from runner.backends.gpu.recording import Gemm, Kernel

MAX_IDLE_BYTES = 1 << 30  # of memory that is kept for a batch of another size to use again
_PAGE = 4096
_STAGING_BYTES = 32 << 20
_ADDRESSES = 64  # that one launch finds

Wait = Callable[[], None]  # returns once some queued work is done
BoundCall = tuple[Kernel | Gemm, Sequence[int]]  # with the address of each input and output


class Device(Protocol):
    """What replay needs of a GPU, which must run it in order with MLX's own work."""

    alignment: int  # bytes, that its widest loads need
    uploader: "Uploader"

    def launch(self, launch: Launch) -> list[mx.array]: ...

    def pin(self, nbytes: int) -> NDArray[np.uint8]:
        """Host memory that kernels can reach at the same address."""

    def capture(self, stages: Sequence[Sequence[BoundCall]]) -> Callable[[], Wait]:
        """A function that queues the stages in order. The calls of one are independent."""


@dataclass(eq=False)
class Memory:
    """Bytes on the device, and pinned ones that a step's small inputs and results pass through."""

    array: mx.array
    address: int
    pinned: NDArray[np.uint8]
    wait: Wait = lambda: None  # for the work that last wrote it
    needs: object = None  # what that work reads, which must not be freed before it is done


class Lease:
    """Its memory goes back to the pool once nothing refers to it."""

    def __init__(self, memory: Memory, release: Callable[[Memory], None]) -> None:
        self.memory = memory
        weakref.finalize(self, release, memory).atexit = False


class Pool:
    """Gives the same memory out again and again, so that a few graphs serve every step."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.latest: Wait = lambda: None
        self._idle: deque[Memory] = deque()

    def lease(self, nbytes: int, pinned_bytes: int) -> Lease:
        pages = ceil_div(nbytes, _PAGE)
        pinned_bytes = max(1 << (pinned_bytes - 1).bit_length(), _PAGE)
        fitting = [
            memory
            for memory in self._idle.copy()
            if len(memory.array) == pages and len(memory.pinned) >= pinned_bytes
        ]
        if fitting:
            memory = min(fitting, key=lambda memory: memory.address)
            self._idle.remove(memory)
        else:
            self._trim()
            array = mx.zeros((pages, _PAGE), mx.uint8)
            memory = Memory(array, self.addresses([array])[0], self.device.pin(pinned_bytes))
        return Lease(memory, self._release)

    def addresses(self, arrays: Sequence[mx.array]) -> list[int]:
        """Of arrays from `as_bytes`, which keep them while they live and the host reads none."""
        macros = {"ARRAYS": " ".join(f"ARRAY({n})" for n in range(_ADDRESSES))}
        found = []
        for first in range(0, len(arrays), _ADDRESSES):
            inputs = {
                f"array{n}": arrays[min(first + n, len(arrays) - 1)] for n in range(_ADDRESSES)
            }
            outputs = {"y": ((_ADDRESSES,), mx.int64)}
            found += self.device.launch(Launch("addresses", 1, 32, macros, inputs, outputs))
        mx.eval(found)
        return [int(address) for part in found for address in np.array(part)][: len(arrays)]

    def _release(self, memory: Memory) -> None:
        memory.wait()
        memory.needs = None
        self._idle.append(memory)

    def _trim(self) -> None:
        while sum(memory.array.nbytes for memory in self._idle.copy()) > MAX_IDLE_BYTES:
            self.latest()  # which may still be reading it
            self._idle.popleft()


def as_bytes(array: mx.array) -> mx.array:
    """A view of a row-contiguous array, or else a copy that is one."""
    whole = mx.contiguous(array) if array.itemsize == 1 else array
    return whole.reshape(len(array), -1).view(mx.uint8)


def fetch(device: Device, address: int, shape: Shape, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    """A copy of what is at an address, and a small array that is ready once it has been read."""
    rows, row_bytes = shape[0], math.prod(shape[1:]) * dtype.size
    low, high = np.array([address], np.int64).view(np.int32).tolist()
    outputs = {"y": ((rows, row_bytes), mx.uint8), "ticket": ((8,), mx.int32)}
    sizes = {"low": low, "high": high, "rows": rows, "row_bytes": row_bytes}
    blocks = ceil_div(rows * row_bytes, 16 * 256)
    copied, ticket = device.launch(Launch("fetch", blocks, 256, {}, {}, outputs, sizes))
    return copied.view(dtype).reshape(shape), ticket


class Uploader:
    """Copies arrays to the device through pinned memory, and does not wait for them to arrive.

    What MLX copies from the host is in managed memory, whose pages fault across one by one.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._pinned = device, device.pin(_STAGING_BYTES)
        self._lock, self._ticket = threading.Lock(), mx.array(0)

    def __call__(self, values: NDArray[Any], dtype: mx.Dtype) -> mx.array:
        """`values` is not empty, and its elements are of this type."""
        source, parts = values.ravel().view(np.uint8), []
        with self._lock:
            for first in range(0, len(source), _STAGING_BYTES):
                part = source[first : first + _STAGING_BYTES]
                mx.eval(self._ticket)
                self._pinned[: len(part)] = part
                address, shape = self._pinned.ctypes.data, (len(part) // dtype.size,)
                copied, self._ticket = fetch(self._device, address, shape, dtype)
                mx.async_eval(copied, self._ticket)  # type: ignore[no-untyped-call]
                parts.append(copied)
        return (mx.concatenate(parts) if len(parts) > 1 else parts[0]).reshape(values.shape)


class Slots:
    """An array of a step's results, a row to a slot. Spare slots follow the rows."""

    __slots__ = ("_device", "_lease", "_reported", "address", "dtype", "shape")

    def __init__(
        self,
        device: Device,
        lease: Lease,
        offset: int,
        shape: Shape,
        dtype: mx.Dtype,
        reported: bool = False,
    ) -> None:
        """If `reported`, the step also copies it to the same offset of the pinned memory."""
        self.address, self.shape, self.dtype = lease.memory.address + offset, shape, dtype
        self._device, self._lease, self._reported = device, lease, reported

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | slice) -> mx.array:
        """A copy of a row, or of a run of them."""
        if isinstance(rows, int):
            return self[rows : rows + 1][0]
        start, stop, _ = rows.indices(len(self))
        row_bytes = math.prod(self.shape[1:]) * self.dtype.size
        self._lease.memory.wait()  # this may be another thread, with a stream of its own
        shape = (stop - start, *self.shape[1:])
        copied, _ = fetch(self._device, self.address + start * row_bytes, shape, self.dtype)
        mx.eval(copied)
        return copied

    def tolist(self) -> Any:
        """Waits for its own step alone, and not for one that was queued after."""
        if not self._reported:
            return self[:].tolist()
        memory = self._lease.memory
        memory.wait()
        dtype = str(self.dtype).rpartition(".")[2]
        return np.frombuffer(
            memory.pinned, dtype, len(self), self.address - memory.address
        ).tolist()
