"""The few calls of CUDA's driver that replay needs. Graphs run on MLX's own stream."""

import ctypes
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from functools import cache, lru_cache
from itertools import cycle
from typing import Any, ClassVar

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from runner.backends.gpu import cublas, nvrtc
from runner.backends.gpu.launch import Launch, Program, TensorMap
from runner.backends.gpu.recording import Gemm, Kernel
from runner.backends.gpu.slots import BoundCall, Uploader, Wait
from runner.errors import BackendError

_NON_BLOCKING, _DISABLE_TIMING, _RELAXED_CAPTURE, _PROGRAMMATIC_SERIALIZATION = 1, 2, 2, 6
_MULTIPROCESSOR_COUNT, _MAX_DYNAMIC_SHARED, _UINT16, _SWIZZLE_128, _PROMOTE_128 = 16, 8, 1, 3, 2
_TILE_MEMORY = 227 << 10  # bytes: all the shared memory that a block may have on Hopper


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int64), ("value", c_int * 16))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", c_uint),
    )


class _MlxDevice(ctypes.Structure):
    _fields_ = (("type", c_int), ("index", c_int))


class _MlxStream(ctypes.Structure):
    _fields_ = (("index", c_int), ("device", _MlxDevice))


_GPU = _MlxDevice(1, 0)


@cache
def _libcuda(waits: bool = False) -> ctypes.CDLL:
    """A call that does not wait keeps the GIL, which threads that read audio are slow to return."""
    return (ctypes.CDLL if waits else ctypes.PyDLL)("libcuda.so.1")


def call(name: str, *arguments: Any, waits: bool = False) -> None:
    if code := getattr(_libcuda(waits), name)(*arguments):
        text = ctypes.c_char_p()
        _libcuda().cuGetErrorString(code, byref(text))
        raise BackendError(f"CUDA's {name} failed: {(text.value or b'').decode()} ({code})")


def _create(name: str, *arguments: Any) -> c_void_p:
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


@cache
def _libmlx() -> tuple[Any, Any]:
    library = ctypes.PyDLL(mx.__file__)
    default_stream = library["_ZN3mlx4core14default_streamENS0_6DeviceE"]
    command_encoder = library["_ZN3mlx4core2cu19get_command_encoderENS0_6StreamE"]
    default_stream.restype, command_encoder.restype = _MlxStream, ctypes.POINTER(c_void_p)
    return default_stream, command_encoder


def mlx_stream() -> c_void_p:
    """This thread's: `cu::get_command_encoder(default_stream(gpu)).stream()` in MLX's C++ API.

    Python has no name for it. It is the encoder's second member in the MLX that we are pinned to.
    """
    default_stream, command_encoder = _libmlx()
    return c_void_p(command_encoder(default_stream(_GPU))[1])


@cache
def _function(program: Program) -> c_void_p:
    module = c_void_p()
    call("cuModuleLoadData", byref(module), nvrtc.machine_code(program), waits=True)
    function = _create("cuModuleGetFunction", module, program.kernel.encode())
    if program.mapped:
        call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, _TILE_MEMORY)
    return function


class _Event:
    """Marks the work queued so far on a stream."""

    __slots__ = ("_context", "handle", "stream")
    _spare: ClassVar[list[tuple[c_void_p, c_void_p]]] = []

    def __init__(self, stream: c_void_p) -> None:
        try:
            self._context, self.handle = self._spare.pop()
        except IndexError:
            self._context = _create("cuCtxGetCurrent")
            self.handle = _create("cuEventCreate", _DISABLE_TIMING)
        self.stream = stream.value
        call("cuEventRecord", self.handle, stream)

    def __del__(self) -> None:
        self._spare.append((self._context, self.handle))

    def wait(self) -> None:
        call("cuCtxSetCurrent", self._context)  # any thread may wait
        if _libcuda().cuEventQuery(self.handle):  # not done yet, or failed
            call("cuEventSynchronize", self.handle, waits=True)


class Driver:
    """`slots.Device` for CUDA."""

    alignment = 16

    def __init__(self) -> None:
        self.overlaps = nvrtc.compute_capability() >= 90  # see kernels/cuda.h
        count = c_int()
        call("cuDeviceGetAttribute", byref(count), _MULTIPROCESSOR_COUNT, _GPU.index)
        self.multiprocessors = count.value
        self._latest: _Event | None = None
        self._lock = threading.RLock()
        self._spare_pins: defaultdict[int, list[int]] = defaultdict(list)
        self.uploader = Uploader(self)

    def launch(self, launch: Launch) -> list[mx.array]:
        return mx.fast.precompiled_cuda_kernel(
            name=launch.kernel,
            compiled_source=nvrtc.machine_code(launch.program()),
            inputs=list(launch.inputs.values()),
            scalars=list(launch.sizes.values()),
            ensure_row_contiguous=True,
            stream=mx.gpu,
            **launch.layout(),
        )

    def pin(self, nbytes: int) -> NDArray[np.uint8]:
        """It is used again instead of being freed, which would stop the whole card."""
        spare = self._spare_pins[nbytes]
        address = spare.pop() if spare else _create("cuMemHostAlloc", c_size_t(nbytes), 0).value
        memory = (ctypes.c_uint8 * nbytes).from_address(address or 0)
        weakref.finalize(memory, spare.append, address or 0).atexit = False
        return np.ctypeslib.as_array(memory)

    def capture(self, stages: Sequence[Sequence[BoundCall]]) -> Callable[[], Wait]:
        streams = [_create("cuStreamCreate", _NON_BLOCKING) for _ in range(max(map(len, stages)))]
        main, graph = streams[0], c_void_p()
        call("cuStreamBeginCapture_v2", main, _RELAXED_CAPTURE)
        try:
            follows_kernel = False
            for stage in stages:
                # Our kernels overlap in one stream. cuBLAS's need a branch each.
                forks = len(stage) > 1 and any(isinstance(work, Gemm) for work, _ in stage)
                branches = streams[1 : len(stage)] if forks else []
                for branch in branches:
                    _order(main, branch)
                for (work, addresses), stream in zip(stage, cycle([main, *branches])):
                    if isinstance(work, Gemm):
                        cublas.gemm(work, addresses, stream)
                    else:
                        overlaps = self.overlaps and follows_kernel and not branches
                        _queue(work, addresses, stream, overlaps)
                    follows_kernel = isinstance(work, Kernel) and not branches
                for branch in branches:
                    _order(branch, main)
        finally:
            call("cuStreamEndCapture", main, byref(graph))
            for stream in streams:
                call("cuStreamDestroy_v2", stream)
        executable = _create("cuGraphInstantiateWithFlags", graph, ctypes.c_uint64(0))
        call("cuGraphDestroy", graph)

        def replay() -> Wait:
            return self.fence(executable)

        weakref.finalize(replay, _libcuda().cuGraphExecDestroy, executable).atexit = False
        return replay

    def fence(self, graph: c_void_p | None = None) -> Wait:
        """With a graph, it launches that too."""
        stream = mlx_stream()
        with self._lock:
            if self._latest and self._latest.stream != stream.value:
                call("cuStreamWaitEvent", stream, self._latest.handle, 0)
            if graph:
                call("cuGraphLaunch", graph, stream)
            self._latest = _Event(stream)
            return self._latest.wait


@cache
def driver() -> Driver:
    mx.eval(mx.zeros(8, stream=mx.gpu))  # so that this thread has CUDA's context
    return Driver()


def _order(first: c_void_p, second: c_void_p) -> None:
    """What is queued next on the second stream waits for what the first has now."""
    event = _Event(first)
    call("cuStreamWaitEvent", second, event.handle, 0)


def _queue(kernel: Kernel, addresses: Sequence[int], stream: c_void_p, overlaps: bool) -> None:
    values = (ctypes.c_int64 * (len(addresses) + len(kernel.sizes)))(*addresses, *kernel.sizes)
    first = ctypes.addressof(values)
    pointers = (c_void_p * len(values))(*range(first, first + 8 * len(values), 8))
    encoded = {index: _encode(each, addresses[index]) for index, each in kernel.maps}
    for index, own in encoded.items():
        pointers[index] = own.ctypes.data
    attribute = ctypes.pointer(_Attribute(_PROGRAMMATIC_SERIALIZATION, (1,)))
    grid, block = (kernel.blocks, 1, 1), (kernel.program.threads, 1, 1)
    config = _LaunchConfig(grid, block, _TILE_MEMORY * bool(encoded), stream, attribute, overlaps)
    call("cuLaunchKernelEx", byref(config), _function(kernel.program), pointers, None)


@lru_cache(4096)
def _encode(described: TensorMap, address: int) -> NDArray[np.uint8]:
    room = np.zeros(192, np.uint8)
    encoded = room[-room.ctypes.data % 64 :]  # which must be aligned
    call(
        "cuTensorMapEncodeTiled",
        *(c_void_p(encoded.ctypes.data), _UINT16, 5, c_void_p(address)),
        (c_size_t * 5)(*described.shape),
        (c_size_t * 4)(*(2 * stride for stride in described.strides)),
        *((c_uint * 5)(*described.tile), (c_uint * 5)(1, 1, 1, 1, 1)),
        *(0, _SWIZZLE_128, _PROMOTE_128, 0),
    )
    return encoded
