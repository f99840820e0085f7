"""`find_windows` in other processes, for a card that one Python interpreter cannot keep supplied.

They are not `multiprocessing`'s, which would import the program's main module again. Each has a
session of its own, so Ctrl-C passes it by, and ends when its socket closes.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runner.audio import Source, open_audio
from runner.backends.host import memory_cap, usable_cores
from runner.errors import InputError, RunnerWarning
from runner.speech.ahead import ReadAhead, ahead
from runner.speech.buffer import SampleBuffer
from runner.speech.options import SpeechOptions
from runner.speech.reading import find_windows
from runner.speech.windows import Window

_LONG_S = 300  # a recording this long may be the only one in hand, so its reader uses threads
_THREADS = 4
_SWITCH_INTERVAL_S = 0.0005  # or a thread that leaves NumPy waits 5 ms for one that runs Python
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # Or glibc gives its threads' arrays back to the system, and each new one faults its pages in.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "MALLOC_TOP_PAD_": str(64 << 20),
}
_START = (
    f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as r; r.serve(int(sys.argv[1]))"
)
_CLOSED = (EOFError, OSError)  # the other end, perhaps in mid-message
_LARGE_BYTES = 1 << 16


class Order(NamedTuple):
    path: str
    options: SpeechOptions
    max_seconds: float | None
    position: int  # the sample before which all is done
    bins: int


class _End(NamedTuple):
    """The last message about a recording."""

    length: int = 0  # samples
    error: Exception | None = None


_Message = Window | int | Warning | _End


class _Connection:
    """Pickles over a socket. A large array goes whole, with no copy and one wait for the GIL."""

    def __init__(self, end: socket.socket) -> None:
        self._socket, self._sending = end, threading.Lock()

    def send(self, message: object) -> None:
        large: list[memoryview] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if not (small := buffer.raw().nbytes < _LARGE_BYTES):
                large.append(buffer.raw())
            return small

        body = pickle.dumps(message, 5, buffer_callback=is_small)
        head = pickle.dumps((body, [each.nbytes for each in large]))
        with self._sending:
            self._socket.sendall(len(head).to_bytes(8, "little") + head)
            for part in large:
                self._socket.sendall(part)

    def receive(self) -> Any:
        body, sizes = pickle.loads(self._read(int.from_bytes(self._read(8), "little")))
        return pickle.loads(body, buffers=[self._read(size) for size in sizes])

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> memoryview:
        rest = whole = np.empty(size, np.uint8).data
        while rest:  # a signal may cut a wait short
            if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise EOFError
            rest = rest[count:]
        return whole


class _Process:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self.connection = _Connection(ours)
        with theirs:
            self.popen = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ | _ENVIRONMENT,
            )

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()
        self.connection.close()


class ReaderPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self.idle = [_Process() for _ in range(size)]


_shared_pool = cache(ReaderPool)


def start_readers(most: int, options: SpeechOptions) -> ReaderPool | None:
    """None if they would not help. Call it before loading the model, which hides their start."""
    count = min(most, usable_cores() - 2)
    in_turn = options.one_window_at_a_time or options.diarize or options.channel == "each"
    return None if count < 1 or in_turn or memory_cap() else _shared_pool(count)


def can_share(source: Source) -> bool:
    """Whether it is a path that means the same to another process, as /dev/stdin does not."""
    return isinstance(source, str) and not os.path.abspath(source).startswith(("/dev/", "/proc/"))  # noqa: PTH100


class Reader(Iterator[Window | int]):
    """One recording's windows, from a process of the pool. Its warnings and errors come here.

    A thread receives them, mostly while the model's own waits for the card.
    """

    def __init__(self, pool: ReaderPool, order: Order) -> None:
        self.length = 0  # samples, once the end has come
        self._pool = pool
        folder = _working_folder(order)
        process = pool.idle.pop() if pool.idle else _Process()
        self._process: _Process | None = process
        self._messages = ReadAhead(_messages(process.connection, folder, order))
        self._item: Window | int | None = None

    @property
    def ready(self) -> bool:
        """Whether `next` would not wait."""
        while self._item is None and self._process and self._messages.ready:
            self._take(self._process)
        return self._item is not None or not self._process

    def __next__(self) -> Window | int:
        while (item := self._item) is None:
            if not self._process:
                raise StopIteration
            self._take(self._process)
        self._item = None
        return item

    def close(self) -> None:
        if process := self._process:
            self._process = None
            process.popen.kill()  # which ends the thread's wait
            self._messages.close()
            process.kill()

    def _take(self, process: _Process) -> None:
        message = next(self._messages)
        if isinstance(message, Warning):
            warnings.warn(message, stacklevel=1)
        elif isinstance(message, _End):
            self._pool.idle.append(process)
            self._process, self.length = None, message.length
            if message.error:
                raise message.error
        else:
            self._item = message


def _messages(connection: _Connection, folder: Path, order: Order) -> Iterator[_Message]:
    try:
        connection.send((folder, order))
        while not isinstance(message := connection.receive(), _End):
            yield message
    except _CLOSED:
        text = f"cannot read {order.path}: the process that was reading it has died"
        raise InputError(text) from None
    yield message


def _working_folder(order: Order) -> Path:
    """The program may have changed its own since the reader began, or removed it."""
    return Path("/") if Path(order.path).is_absolute() else Path.cwd()


def serve(descriptor: int) -> None:
    """A reader's whole life."""
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    connection = _Connection(socket.socket(fileno=descriptor))
    warnings.simplefilter("always", RunnerWarning)
    warnings.showwarning = lambda message, *_: connection.send(message)
    with suppress(*_CLOSED):
        while True:
            folder, order = connection.receive()
            try:
                os.chdir(folder)
                connection.send(_End(_read(order, connection)))
            except Exception as error:
                connection.send(_End(error=error))


def _read(order: Order, connection: _Connection) -> int:
    """Sends the windows, and gives the recording's length."""
    path, options, max_seconds, position, bins = order
    with open_audio(path, options, max_seconds) as audio, ExitStack() as stages:
        threads = _THREADS if (audio.duration or _LONG_S) >= _LONG_S else 0
        blocks = stages.enter_context(closing(ahead(audio.streams()[0], threads)))
        buffer = SampleBuffer(blocks, options.start_sample)
        found = find_windows(buffer, options, position, bins, threads, together=threads or 1)
        for item in stages.enter_context(closing(ahead(found, threads))):
            connection.send(item)
    return buffer.length
