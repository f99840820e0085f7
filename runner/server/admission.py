"""Which requests are taken: bounds on their number, their bytes and their pace."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack

from starlette.requests import Request
from starlette.types import Message

from runner.server.limits import Limits
from runner.server.protocol import ApiError


class Admission:
    """`spare_descriptors` is how many the connections leave for uploads, which take one each."""

    def __init__(self, limits: Limits, spare_descriptors: Callable[[], int]) -> None:
        self._limits, self._spare_descriptors = limits, spare_descriptors
        # Both are by kind of model.
        self.requests = Counter[str]()  # arriving, waiting or running
        self.bytes = Counter[str]()  # of their bodies so far
        self._queued = Counter[str]()  # those whose bodies are whole

    def admit(self, request: Request, kind: str) -> Request:
        """The request, with its body's size and pace limited.

        It takes a place in the queue only with its last byte, so a slow one keeps nobody out.
        """
        limits, stack = self._limits, cleanup(request)
        megabytes = limits.max_upload_mb if kind == "whisper" else limits.max_json_mb
        began, received = time.monotonic(), 0

        def check(size: int) -> None:
            if size > megabytes << 20:
                message = f"the request is over the limit of {megabytes} MiB"
                raise ApiError(413, message, code="request_too_large")
            if self._queued[kind] >= limits.max_queue:
                raise _full(f"{limits.max_queue} requests")
            if self.bytes[kind] + size - received > (most := limits.queue_mb(kind)) << 20:
                raise _full(f"{most} MiB")

        async def receive() -> Message:
            nonlocal received
            earned = began + received / limits.slowest_rate - time.monotonic()
            try:
                message = await asyncio.wait_for(request.receive(), limits.stall_s + min(earned, 0))
            except asyncio.TimeoutError:
                raise ApiError(408, "the request's body is arriving too slowly") from None
            check(received + (size := len(message.get("body", b""))))
            received += size
            self.bytes[kind] += size
            if not message.get("more_body"):
                self._count(self._queued, kind, stack)
            return message

        check(int(request.headers.get("content-length", 0)))
        if kind == "whisper" and self.requests[kind] >= self._spare_descriptors():
            message = "the server has too many files open; try again shortly"
            raise ApiError(503, message, code="too_many_connections")
        self._count(self.requests, kind, stack)
        stack.callback(lambda: self.bytes.subtract({kind: received}))
        return Request(request.scope, receive)

    @staticmethod
    def _count(counter: Counter[str], kind: str, until: AsyncExitStack) -> None:
        counter[kind] += 1
        until.callback(counter.subtract, [kind])


def cleanup(request: Request) -> AsyncExitStack:
    """Unwound once the response has been sent, or has failed."""
    stack: AsyncExitStack = request.scope["runner.cleanup"]
    return stack


def _full(bound: str) -> ApiError:
    return ApiError(429, f"the queue is full, at {bound}; try again shortly", code="queue_full")
