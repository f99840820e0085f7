"""The fixed memory that replayed steps run over, and the handles that stand for arrays in it.

MLX moves an array when the host reads it, so no address that a graph holds is ever given out as an
MLX array. A step's results are `Slots` instead: the rows are copied out only if someone asks.
"""

import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends.gpu.expressions import Shape
from runner.backends.gpu.launch import TICKET, Launch, ceil_div
from runner.backends.gpu.recording import Gemm, Kernel

PAGE = 4096
_STAGING_BYTES, _LEAST_STAGED = 32 << 20, 64 << 10
_NUMPY_TYPES = {mx.float32: np.float32, mx.int32: np.int32}
_ADDRESSES = 64  # that one launch finds

Wait = Callable[[], None]  # returns once some queued work is done
BoundCall = tuple[Kernel | Gemm, Sequence[int]]  # with the address of each input and output


class Device(Protocol):
    """What replay needs of a GPU, which must run it in order with MLX's own work."""

    alignment: int  # bytes, that its widest loads need
    multiprocessors: int
    uploader: "Uploader"

    def launch(self, launch: Launch) -> list[mx.array]: ...

    def pin(self, nbytes: int) -> NDArray[np.uint8]:
        """Host memory that kernels can reach at the same address."""

    def fence(self) -> Wait:
        """Put what this thread queues next after every earlier fence and replay, of any thread."""

    def capture(self, stages: Sequence[Sequence[BoundCall]]) -> Callable[[], Wait]:
        """A function that queues the stages in order. The calls of one are independent."""


class Memory:
    """Bytes on the device, and pinned ones that a step's small inputs and results pass through."""

    def __init__(self, array: mx.array, address: int, pinned: NDArray[np.uint8]) -> None:
        self.array, self.address, self.nbytes = array, address, array.nbytes
        self.pinned, self.pinned_address = pinned, pinned.ctypes.data
        self.prepared: tuple[object, list[Any]] = None, []  # a plan, and what its `prepare` gave
        self.pending: Wait | None = None  # the work that last wrote it
        self.needs: object = None  # what that work reads, which must not be freed before it is done

    def wait(self) -> None:
        if pending := self.pending:
            pending()
            self.pending = self.needs = None


class Lease:
    """Once nothing refers to it, it waits for its memory's work and gives the memory back."""

    __slots__ = ("memory", "pool")

    def __init__(self, memory: Memory, pool: "Pool") -> None:
        self.memory, self.pool = memory, pool

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.memory.wait()
            self.pool.idle.append(self.memory)


class Pool:
    """Gives the same memory out again and again, so that a few graphs serve every step."""

    def __init__(self, device: Device, max_idle_bytes: int) -> None:
        self.device, self._max_idle_bytes = device, max_idle_bytes
        self.idle: deque[Memory] = deque()

    def lease(self, nbytes: int, pinned_bytes: int) -> Lease:
        nbytes = ceil_div(nbytes, PAGE) * PAGE
        found = None
        for memory in self.idle.copy():
            fits = memory.nbytes == nbytes and len(memory.pinned) >= pinned_bytes
            if fits and (found is None or memory.address < found.address):
                found = memory
        if found:
            self.idle.remove(found)
            return Lease(found, self)
        while sum(memory.nbytes for memory in self.idle.copy()) > self._max_idle_bytes:
            self.device.fence()()  # later work may still be reading it
            self.idle.popleft()
        array = mx.zeros((nbytes // PAGE, PAGE), mx.uint8)
        pinned = self.device.pin(max(1 << (pinned_bytes - 1).bit_length(), PAGE))
        return Lease(Memory(array, self.addresses([array])[0], pinned), self)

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

    def run_alone(self, launch: Launch) -> list[mx.array]:
        """For a launch that MLX cannot make, as it needs its inputs' addresses. This waits."""
        specs = launch.outputs.values()
        outputs = [mx.zeros((math.prod(shape), dtype.size), mx.uint8) for shape, dtype in specs]
        views = [*map(as_bytes, launch.inputs.values()), *outputs]
        call = Kernel.of(launch, launch.program()), self.addresses(views)
        graph = self.device.capture([[call]])
        graph()()
        pairs = zip(outputs, specs, strict=True)
        return [output.view(dtype).reshape(shape) for output, (shape, dtype) in pairs]


def as_bytes(array: mx.array) -> mx.array:
    """A view of a row-contiguous array, or else a copy that is one."""
    whole = mx.contiguous(array) if array.itemsize == 1 else array
    return whole.reshape(len(array), -1).view(mx.uint8)


def fetch(device: Device, address: int, shape: Shape, dtype: mx.Dtype) -> tuple[mx.array, mx.array]:
    """A copy of what is at an address, and a small array that is ready once it has been read."""
    rows, row_bytes = shape[0], math.prod(shape[1:]) * dtype.size
    low, high = np.array([address], np.int64).view(np.int32).tolist()
    outputs = {"y": ((rows, row_bytes), mx.uint8), "ticket": ((8,), TICKET)}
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
        self._lock, self._used = threading.Lock(), 0  # bytes, which are not yet sure to be read
        self._tickets: list[mx.array] = []

    def __call__(self, values: NDArray[Any], dtype: mx.Dtype) -> mx.array:
        """`values` is not empty, and its elements are of this type."""
        source, parts = values.ravel().view(np.uint8), []
        with self._lock:
            for first in range(0, len(source), _STAGING_BYTES):
                part = source[first : first + _STAGING_BYTES]
                address, shape = self._stage(part), (len(part) // dtype.size,)
                copied, ticket = fetch(self._device, address, shape, dtype)
                mx.async_eval(copied, ticket)  # type: ignore[no-untyped-call]
                parts.append(copied)
                self._tickets.append(ticket)
        return (mx.concatenate(parts) if len(parts) > 1 else parts[0]).reshape(values.shape)

    def _stage(self, part: NDArray[np.uint8]) -> int:
        """Its address in the pinned memory. Only when that is full is the card waited for."""
        if self._used + len(part) > _STAGING_BYTES:
            mx.eval(self._tickets)
            self._used, self._tickets = 0, []
        staged = self._pinned[self._used :][: len(part)]
        staged[:] = part
        self._used += ceil_div(len(part), _LEAST_STAGED) * _LEAST_STAGED
        return int(staged.ctypes.data)


class Slots:
    """An array of a step's results, a row to a slot. Spare slots follow the rows."""

    __slots__ = ("_lease", "_reported", "address", "dtype", "shape")

    def __init__(
        self, lease: Lease, offset: int, shape: Shape, dtype: mx.Dtype, reported: bool = False
    ) -> None:
        """If `reported`, the step also copies it to the same offset of the pinned memory."""
        self.address, self.shape, self.dtype = lease.memory.address + offset, shape, dtype
        self._lease, self._reported = lease, reported

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | slice) -> mx.array:
        """A copy of a row, or of a run of them."""
        if isinstance(rows, int):
            row = range(len(self))[rows]
            return self[row : row + 1].squeeze(0)  # to MLX, `[0]` is a gather
        start, stop, _ = rows.indices(len(self))
        address = self.address + start * math.prod(self.shape[1:]) * self.dtype.size
        device = self._lease.pool.device
        device.fence()
        copied, _ = fetch(device, address, (stop - start, *self.shape[1:]), self.dtype)
        mx.async_eval(copied)  # type: ignore[no-untyped-call]
        device.fence()
        return copied

    def tolist(self) -> Any:
        """Waits for its own step alone, and not for one that was queued after."""
        if not (self._reported and self.dtype in _NUMPY_TYPES):
            return self[:].tolist()
        memory = self._lease.memory
        memory.wait()
        dtype, offset = _NUMPY_TYPES[self.dtype], self.address - memory.address
        return np.frombuffer(memory.pinned, dtype, len(self), offset).tolist()
