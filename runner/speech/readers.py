"""`find_windows` in other processes, for a card that one Python interpreter cannot keep supplied.

They are not `multiprocessing`'s, which would import the program's main module again. Each has a
session of its own, so Ctrl-C passes it by, and ends when its socket closes.
"""

import os
import select
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from functools import cache
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple

from runner.audio import Source, open_audio
from runner.backends.host import memory_cap, usable_cores
from runner.errors import InputError, RunnerWarning
from runner.speech.ahead import ahead
from runner.speech.buffer import SampleBuffer
from runner.speech.options import SpeechOptions
from runner.speech.reading import find_windows
from runner.speech.windows import Window

_LONG_S = 300  # a recording this long may be the only one in hand, so its reader uses threads
_THREADS = 4
_SWITCH_INTERVAL_S = 0.0005  # or a thread that leaves NumPy waits 5 ms for one that runs Python
_START = (
    f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as r; r.serve(int(sys.argv[1]))"
)


class Order(NamedTuple):
    path: str
    options: SpeechOptions
    max_seconds: float | None
    position: int  # the sample before which all is done
    bins: int


class _End(NamedTuple):
    length: int  # samples


class _Process:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self.popen = subprocess.Popen(
                [sys.executable, "-c", _START, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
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
        self._process: _Process | None = pool.idle.pop() if pool.idle else _Process()
        self._arrivals = select.poll()
        self._arrivals.register(self._process.connection, select.POLLIN)
        with suppress(OSError):  # a process that has died is noticed below
            self._process.connection.send(order)

    @property
    def ready(self) -> bool:
        """Whether `next` would hardly wait."""
        return self._process is None or bool(self._arrivals.poll(0))

    def __next__(self) -> Window | int:
        while self._process:
            try:
                message = self._process.connection.recv()
            except (EOFError, OSError):
                raise InputError(
                    f"cannot read {self._order.path}: the process that was reading it has died"
                ) from None
            if isinstance(message, Window | int):
                return message
            if isinstance(message, Warning):
                warnings.warn(message, stacklevel=1)
                continue
            self._pool.idle.append(self._process)
            self._process = None
            if isinstance(message, Exception):
                raise message
            self.length = message.length
        raise StopIteration

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process = None


def serve(descriptor: int) -> None:
    """A reader's whole life. Its last message about a recording is the end, or an error."""
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    connection, sending = Connection(descriptor), threading.Lock()

    def send(message: object, *_: object) -> None:
        with sending:
            connection.send(message)

    warnings.simplefilter("always", RunnerWarning)
    warnings.showwarning = send  # type: ignore[assignment]
    with suppress(EOFError, OSError):
        while order := connection.recv():
            try:
                send(_End(_read(order, send)))
            except Exception as error:
                send(error)


def _read(order: Order, send: Callable[[Window | int], None]) -> int:
    """Gives the recording's length."""
    path, options, max_seconds, position, bins = order
    with open_audio(path, options, max_seconds) as audio, ExitStack() as stages:
        threads = _THREADS if (audio.duration or _LONG_S) >= _LONG_S else 0
        blocks = stages.enter_context(closing(ahead(audio.streams()[0], threads)))
        buffer = SampleBuffer(blocks, options.start_sample)
        windows = find_windows(buffer, options, position, bins, threads)
        for item in stages.enter_context(closing(ahead(windows, threads))):
            send(item)
    return buffer.length
