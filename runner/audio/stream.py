"""One way to read bytes from a file, a pipe or any binary file object."""

import io
import os
from typing import BinaryIO


class Stream:
    """The bytes of `file` from where it stands. It has no name, so no decoder goes by one."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._read = getattr(file, "read1", file.read)
        self._ahead = b""
        self._origin = 0
        self.size: int | None = None  # None for a pipe
        if hasattr(file, "seek") and getattr(file, "seekable", lambda: True)():
            self._origin = file.tell()
            self.size = file.seek(0, os.SEEK_END) - self._origin
            file.seek(self._origin)

    def read(self, count: int) -> bytes:
        """Up to `count` bytes, as soon as there are any."""
        if not self._ahead:
            return bytes(self._read(count))
        data, self._ahead = self._ahead[:count], self._ahead[count:]
        return data

    def peek(self, count: int) -> bytes:
        """The next `count` bytes, fewer only at the end, which stay to be read."""
        while len(self._ahead) < count and (data := self._read(max(count, 4096))):
            self._ahead += data
        return self._ahead[:count]

    def seek(self, position: int) -> None:
        self._ahead = b""
        self._file.seek(self._origin + position)

    def descriptor(self) -> int | None:
        """A rewound descriptor of these very bytes, if there is one.

        A C decoder that reads it never calls back into Python, where Ctrl-C would be swallowed.
        """
        raw = getattr(self._file, "raw", self._file)
        if self.size is None or self._origin or not isinstance(raw, io.FileIO):
            return None
        self._ahead = b""
        self._file.seek(0, os.SEEK_END)  # empties Python's buffer, which is about to be wrong
        raw.seek(0)
        return raw.fileno()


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
    """The same for a file object that has no descriptor."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        stream.seek(0)

    def readinto(self, buffer: memoryview) -> int:
        filled = 0
        while filled < len(buffer) and (data := self.read(len(buffer) - filled)):
            buffer[filled : filled + len(data)] = data
            filled += len(data)
        return filled

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        size = self._stream.size or 0
        self._position = max(offset + (0, self._position, size)[whence], 0)
        self._stream.seek(min(self._position, size))
        return self._position

    def tell(self) -> int:
        return self._position
