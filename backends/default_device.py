"""MLX has one default device for the whole process, so threads take turns at setting it.

Any number compute on the CPU at once. One on the GPU computes alone, since it goes over to the CPU
to check a kernel. They go in the order in which they came.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

_changed = threading.Condition()
_queue: dict[int, mx.DeviceType] = {}  # the threads that compute or wait, oldest first
_before = mx.Device(mx.cpu)  # the default as the first of them found it


@contextmanager
def on_device(device: mx.DeviceType) -> Iterator[None]:
    """Stock MLX operations that this thread makes inside run on the device."""
    global _before
    thread = threading.get_ident()
    if thread in _queue:
        with mx.stream(mx.Device(device)):
            yield
        return
    try:
        with _changed:
            if not _queue:
                _before = mx.default_device()
            _queue[thread] = device
            _changed.wait_for(lambda: _has_turn(thread))
            mx.set_default_device(mx.Device(device))
        mx.default_stream(mx.default_device())  # which gives a new thread CUDA's context
        yield
    finally:
        with _changed:
            _queue.pop(thread, None)
            if not _queue:
                mx.set_default_device(_before)
            _changed.notify_all()


def _has_turn(thread: int) -> bool:
    devices = [*_queue.values()][: [*_queue].index(thread) + 1]
    return len(devices) == 1 or mx.gpu not in devices
