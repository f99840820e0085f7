"""What a route needs: the models by name, the limits, and a way to the worker."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from runner.server.admission import Admission, cleanup
from runner.server.limits import Limits
from runner.server.monitoring import Monitor
from runner.server.protocol import ApiError
from runner.server.worker import ModelThread, ServerJob
from runner.speech.model import WhisperModel
from runner.text.model import RwkvModel
from runner.text.state import RwkvState

Result = TypeVar("Result")
_SMALL_BYTES = 16 << 10


@dataclass(frozen=True)
class Served:
    name: str  # as given on the command line
    model: RwkvModel | WhisperModel
    speaker_model: str | None = None  # the server's to name, never a request's


@dataclass
class Service:
    models: dict[str, Served]  # by kind: "rwkv" and "whisper"
    limits: Limits
    worker: ModelThread
    admission: Admission
    monitor: Monitor
    seed: int | Literal["random"]
    state: RwkvState | None = None  # that every text starts from
    _large: asyncio.Lock = field(default_factory=asyncio.Lock)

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

    def admit(self, request: Request, kind: str) -> Request:
        self.find(kind, None)
        return self.admission.admit(request, kind)

    async def prepare(
        self, request: Request, work: Callable[..., Result], *arguments: Any
    ) -> Result:
        """Off the event loop. Large requests go one at a time, since they hold Python's lock."""
        small = int(request.headers.get("content-length", _SMALL_BYTES)) < _SMALL_BYTES
        async with nullcontext() if small else self._large:
            return await run_in_threadpool(work, *arguments)

    def start(self, request: Request, job: ServerJob) -> AsyncIterator[Any]:
        """The job's pieces. It is cancelled when the client leaves or the response ends."""

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            job.cancel()

        def end() -> None:
            job.cancel()
            if job.error:
                request.scope["runner.status"] = job.error.status

        cleanup(request).callback(asyncio.create_task(watch()).cancel)
        cleanup(request).callback(end)
        self.worker.submit(job)
        return job.results()
