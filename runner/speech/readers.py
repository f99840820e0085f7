"""`find_windows` in other processes, for a card that one Python interpreter cannot keep supplied.

They are not `multiprocessing`'s, which would import the program's main module again. Each has a
session of its own, so Ctrl-C passes it by, and ends when its socket closes.
"""

import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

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
_CLOSED = (EOFError, OSError, pickle.UnpicklingError)  # the other end, perhaps in mid-message


class Order(NamedTuple):
    path: str
    options: SpeechOptions
    max_seconds: float | None
    position: int  # the sample before which all is done
    bins: int


class _Connection:
    """Pickles over a socket. Arrays are read straight into their own memory."""

    def __init__(self, end: socket.socket) -> None:
        self._socket, self._sending = end, threading.Lock()
        self._file = end.makefile("rb", buffering=1)  # a buffer would hide a message from `poll`
        self._arrivals = select.poll()
        self._arrivals.register(end, select.POLLIN)

    def poll(self) -> bool:
        return bool(self._arrivals.poll(0))

    def send(self, message: object) -> None:
        with self._sending:
            self._socket.sendall(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Any:
        return pickle.load(self._file)

    def close(self) -> None:
        self._file.close()
        self._socket.close()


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
    """One recording's windows, from a process of the pool. Its warnings and errors come here."""

    def __init__(self, pool: ReaderPool, order: Order) -> None:
        self.length = 0  # samples, once the end has come
        self._pool, self._order = pool, order
        folder = _working_folder(order)
        self._process: _Process | None = pool.idle.pop() if pool.idle else _Process()
        self._received = deque[Window | int]()
        with suppress(OSError):  # a process that has died is noticed below
            self._process.connection.send((folder, order))

    @property
    def ready(self) -> bool:
        """Whether `next` would not wait."""
        while not self._received and self._process and self._process.connection.poll():
            self._receive(self._process)
        return bool(self._received) or not self._process

    def __next__(self) -> Window | int:
        while not self._received:
            if not self._process:
                raise StopIteration
            self._receive(self._process)
        return self._received.popleft()

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process = None

    def _receive(self, process: _Process) -> None:
        try:
            message = process.connection.receive()
        except _CLOSED:
            text = f"cannot read {self._order.path}: the process that was reading it has died"
            raise InputError(text) from None
        if isinstance(message, list):
            self._received += message
        elif isinstance(message, Warning):
            warnings.warn(message, stacklevel=1)
        else:
            self._pool.idle.append(process)
            self._process = None
            if isinstance(message, Exception):
                raise message
            self.length = message


def _working_folder(order: Order) -> Path:
    """The program may have changed its own since the reader began, or removed it."""
    return Path("/") if Path(order.path).is_absolute() else Path.cwd()


def serve(descriptor: int) -> None:
    """A reader's whole life. Its last message about a recording is the length, or an error."""
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    connection = _Connection(socket.socket(fileno=descriptor))
    warnings.simplefilter("always", RunnerWarning)
    warnings.showwarning = lambda message, *_: connection.send(message)
    with suppress(*_CLOSED):
        while True:
            folder, order = connection.receive()
            try:
                os.chdir(folder)
                connection.send(_read(order, connection))
            except Exception as error:
                connection.send(error)


def _read(order: Order, connection: _Connection) -> int:
    """Sends the windows, and gives the recording's length."""
    path, options, max_seconds, position, bins = order
    with open_audio(path, options, max_seconds) as audio, ExitStack() as stages:
        threads = _THREADS if (audio.duration or _LONG_S) >= _LONG_S else 0
        blocks = stages.enter_context(closing(ahead(audio.streams()[0], threads)))
        buffer = SampleBuffer(blocks, options.start_sample)
        found = find_windows(buffer, options, position, bins, threads)
        items = stages.enter_context(closing(ReadAhead(found)))
        for item in items:
            connection.send([item, *items.take_made()])  # together, they share an encoder pass
    return buffer.length
