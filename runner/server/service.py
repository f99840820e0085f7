"""What a route needs: the models by name, the limits, and a way to the worker."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from starlette.requests import Request
from starlette.types import Message

from runner.server.limits import Limits
from runner.server.protocol import ApiError
from runner.server.worker import Job, Worker
from runner.speech.model import WhisperModel
from runner.text.model import RwkvModel
from runner.text.state import RwkvState


@dataclass(frozen=True)
class Served:
    name: str  # as given on the command line
    model: RwkvModel | WhisperModel
    speaker_model: str | None = None  # the server's to name, never a request's


@dataclass
class Service:
    models: dict[str, Served]  # by kind: "rwkv" and "whisper"
    limits: Limits
    worker: Worker
    seed: int | Literal["random"]
    state: RwkvState | None = None  # that every text starts from
    queued: Counter[str] = field(default_factory=Counter)

    def names(self, kind: str) -> set[str]:
        """What a request may call a model. A name is only ever compared, never opened."""
        if (served := self.models.get(kind)) is None:
            return set()
        path = Path(served.name)
        usual = {"whisper-1"} if kind == "whisper" else set()
        return {kind, served.name, served.model.name, path.name, path.stem, *usual}

    def find(self, kind: str, name: str | None) -> Any:
        if kind not in self.models:
            message = f"no {kind} model is being served; start the server with --{kind} MODEL"
            raise ApiError(404, message, "model", "model_not_found")
        if name is not None and name not in self.names(kind):
            message = f"the model {name!r:.80} is not served here; use {self.models[kind].name!r}"
            raise ApiError(404, message, "model", "model_not_found")
        return self.models[kind].model

    def admit(self, request: Request, kind: str, megabytes: int) -> Request:
        """Take a place in the queue. Returns the request with its body's size and pace limited."""
        self.find(kind, None)
        too_large = ApiError(
            413, f"the request is over the limit of {megabytes} MiB", code="request_too_large"
        )
        left = megabytes << 20
        if int(request.headers.get("content-length", 0)) > left:
            raise too_large
        if self.queued[kind] >= self.limits.max_queue:
            message = f"the queue is full, at {self.limits.max_queue} requests; try again shortly"
            raise ApiError(429, message, code="queue_full")
        self.queued[kind] += 1
        cleanup(request).callback(self.queued.subtract, [kind])

        async def receive() -> Message:
            nonlocal left
            try:
                message = await asyncio.wait_for(request.receive(), self.limits.stall_s)
            except asyncio.TimeoutError:
                raise ApiError(408, "the request's body stopped arriving") from None
            if (left := left - len(message.get("body", b""))) < 0:
                raise too_large
            return message

        return Request(request.scope, receive)

    def start(self, request: Request, job: Job) -> AsyncIterator[Any]:
        """The job's pieces. It is cancelled when the client leaves or the response ends."""

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            job.cancel()

        cleanup(request).callback(asyncio.create_task(watch()).cancel)
        cleanup(request).callback(job.cancel)
        self.worker.submit(job)
        return job.results()


def cleanup(request: Request) -> AsyncExitStack:
    """Unwound once the response has been sent, or has failed."""
    stack: AsyncExitStack = request.scope["runner.cleanup"]
    return stack
