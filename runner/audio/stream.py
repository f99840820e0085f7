"""One way to read bytes from a file, a pipe or any binary file object."""

import io
import os
import re
import select
from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO

_SCAN_BYTES = 1 << 20  # searched at a time
_LONGEST_MATCH = 64  # bytes
_WAKE_S = 0.2


class Stream:
    """Bytes that can be read once, in order. It has no name, so no decoder goes by one."""

    size: int | None = None

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self._ahead = b""

    def read(self, count: int) -> bytes:
        """Up to `count` bytes, as soon as there are any."""
        if not self._ahead:
            return bytes(self._read(count))
        data, self._ahead = self._ahead[:count], self._ahead[count:]
        return data

    def peek(self, count: int) -> bytes:
        """The next `count` bytes, fewer only at the end, which stay to be read."""
        return self.arrived(count)[:count]

    def arrived(self, least: int) -> bytes:
        """All that has been read ahead, once that is `least` bytes or the end has come."""
        while len(self._ahead) < least and (data := self._read(max(least, 4096))):
            self._ahead += data
        return self._ahead

    def skip(self, count: int) -> int:
        """Pass over `count` bytes, and say how many there were."""
        done = 0
        while done < count and (data := self.read(min(count - done, _SCAN_BYTES))):
            done += len(data)
        return done


class FileSlice(Stream):
    """A stretch of a seekable file. It has its own position, so several can share the file."""

    size: int

    def __init__(self, file: BinaryIO, origin: int, size: int, descriptor: int | None) -> None:
        super().__init__(self._next)
        self._file, self._origin, self.size = file, origin, size
        self.fileno = descriptor  # of the whole file, if it has one
        self._position = 0

    def at(self, position: int, count: int) -> bytes:
        """`count` bytes from `position`, fewer only at the end."""
        data, end = b"", min(position + count, self.size)
        while position + len(data) < end:
            where, wanted = self._origin + position + len(data), end - position - len(data)
            if self.fileno is None:
                self._file.seek(where)
                piece = self._file.read(wanted)
            else:
                piece = os.pread(self.fileno, wanted, where)
            if not piece:
                break
            data += piece
        return data

    def tail(self, count: int) -> bytes:
        return self.at(max(self.size - count, 0), count)

    def cut(self, start: int = 0, end: int | None = None) -> "FileSlice":
        size = (self.size if end is None else end) - start
        return FileSlice(self._file, self._origin + start, size, self.fileno)

    def find(self, pattern: re.Pattern[bytes]) -> Iterator[int]:
        for position in range(0, self.size, _SCAN_BYTES):
            found = pattern.finditer(self.at(position, _SCAN_BYTES + _LONGEST_MATCH))
            yield from (position + each.start() for each in found if each.start() < _SCAN_BYTES)

    def seek(self, position: int) -> None:
        self._ahead, self._position = b"", position

    def skip(self, count: int) -> int:
        position = self._position - len(self._ahead)
        count = max(min(count, self.size - position), 0)
        self.seek(position + count)
        return count

    def descriptor(self) -> int | None:
        """A rewound descriptor of these very bytes, if there is one. Use it within a `SavedOffset`.

        A C decoder that reads it never calls back into Python, where Ctrl-C would be swallowed.
        """
        if self.fileno is None or self._origin:
            return None
        if os.fstat(self.fileno).st_size != self.size:
            return None
        os.lseek(self.fileno, 0, os.SEEK_SET)
        return self.fileno

    def _next(self, count: int) -> bytes:
        data = self.at(self._position, count)
        self._position += len(data)
        return data


def open_stream(file: BinaryIO) -> Stream:
    """The bytes of `file` from where it stands."""
    if not (hasattr(file, "seek") and getattr(file, "seekable", lambda: True)()):
        if isinstance(file, io.FileIO) and file.fileno() == 0:
            return Stream(partial(_read_wakefully, file))
        return Stream(getattr(file, "read1", file.read))
    origin = file.tell()
    size = file.seek(0, os.SEEK_END) - origin  # also empties Python's buffer, which we go around
    raw = getattr(file, "raw", file)
    return FileSlice(
        file, origin, max(size, 0), raw.fileno() if isinstance(raw, io.FileIO) else None
    )


def _read_wakefully(file: io.FileIO, count: int) -> bytes:
    """Python would sleep through a signal that came just before a read, until more input did."""
    while not select.select([file], [], [], _WAKE_S)[0]:
        pass
    return file.read(count)


class SavedOffset:
    """One reader's turn at a file that others read too: it finds the descriptor as it left it."""

    def __init__(self, stream: Stream | None) -> None:
        self._descriptor = stream.fileno if isinstance(stream, FileSlice) else None
        self._offset = 0

    def __enter__(self) -> None:
        if self._descriptor is not None:
            os.lseek(self._descriptor, self._offset, os.SEEK_SET)

    def __exit__(self, *_: object) -> None:
        if self._descriptor is not None:
            self._offset = os.lseek(self._descriptor, 0, os.SEEK_CUR)


class Callbacks:
    """A pipe for a C decoder to read, which would swallow an exception: `check` raises it."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._position = 0
        self._error: BaseException | None = None

    def read(self, count: int) -> bytes:
        try:
            data = b"" if self._error else self._stream.read(count)
        except BaseException as error:
            self._error, data = error, b""
        self._position += len(data)
        return data

    def check(self) -> None:
        if self._error:
            raise self._error


class SeekableCallbacks(Callbacks):
    """The same for a span that has no descriptor."""

    def __init__(self, span: FileSlice) -> None:
        self._span = span.cut()
        super().__init__(self._span)

    def readinto(self, buffer: memoryview) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._span.size)[whence], 0)
        self._span.seek(self._position)
        return self._position

    def tell(self) -> int:
        return self._position
