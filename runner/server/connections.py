"""A client's connection: the deadlines that uvicorn lacks, and the descriptors that it takes."""

import asyncio
import errno
import logging
import resource
from contextlib import suppress
from pathlib import Path
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from runner.server.limits import Limits

_WANTED_DESCRIPTORS = 10_240  # macOS grants no more


def with_deadlines(limits: Limits) -> type[H11Protocol]:
    class Connection(H11Protocol):
        """Closed if a request's headers are late, or if the client stops reading its answer."""

        _headers_due: asyncio.TimerHandle | None = None
        _reading_due: asyncio.TimerHandle | None = None

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._await_headers()

        def on_response_complete(self) -> None:
            self._await_headers()
            super().on_response_complete()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._await_reading()

        def resume_writing(self) -> None:
            super().resume_writing()
            _cancel(self._reading_due)

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            _cancel(self._headers_due, self._reading_due)

        def _await_headers(self) -> None:
            def expire() -> None:
                if self.cycle is None or self.cycle.response_complete:
                    self.transport.close()  # which waits for the last answer to be read
                    self._await_reading()

            _cancel(self._headers_due)
            self._headers_due = self.loop.call_later(limits.headers_s, expire)

        def _await_reading(self, before: int | None = None) -> None:
            """`before` is how many bytes were unsent at the last look."""
            _cancel(self._reading_due)
            unsent = self.transport.get_write_buffer_size()
            if before is not None and before - unsent < limits.slowest_rate * limits.stall_s:
                self.transport.abort()
            elif unsent:
                look = self._await_reading
                self._reading_due = self.loop.call_later(limits.stall_s, look, unsent)

    return Connection


def free_descriptors() -> int:
    """How many more the process can open, beside those that a GPU's driver and the like hold."""
    return _raise_descriptor_limit() - len(list(Path("/dev/fd").iterdir()))


def _raise_descriptor_limit() -> int:
    """As far as is allowed and useful. Returns the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _WANTED_DESCRIPTORS
    most = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else hard
    with suppress(OSError, ValueError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft, min(most, _WANTED_DESCRIPTORS)), hard)
        )
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def is_worth_logging(record: logging.LogRecord) -> bool:
    """asyncio reports each write to a client that has left, and each that waits to connect."""
    error = record.exc_info[1] if record.exc_info else None
    waiting = isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)
    return record.levelno >= logging.ERROR and not waiting


def _cancel(*timers: asyncio.TimerHandle | None) -> None:
    for timer in filter(None, timers):
        timer.cancel()
