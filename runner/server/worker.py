"""The one thread that runs models. Jobs reach it from the event loop, and take turns."""

import asyncio
import logging
import queue
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

import mlx.core as mx

from runner.audio import TooLongError
from runner.engine.prefix import CachingEngine, PrefixCache
from runner.engine.rwkv import RwkvEngine, RwkvRequest
from runner.errors import RunnerError
from runner.server.limits import Limits
from runner.server.protocol import ApiError, shutting_down
from runner.speech.model import WhisperModel
from runner.speech.options import MAX_BEAM_SIZE, SpeechOptions
from runner.speech.scheduler import Scheduler
from runner.speech.transcriber import Transcriber
from runner.text.model import RwkvModel
from runner.text.request import TextRequest

log = logging.getLogger("runner.server")

# Makes a request whose prompt is worth having in the cache, if there is nothing else to do.
IdlePrefill = Callable[[], RwkvRequest]
_IDLE_S = 0.1  # a program's next turn comes sooner, and is quicker prefilled in one piece
_FIRST_TURN_S = 60  # of a recording


class ServerJob:
    """A request's work. The worker appends to `pieces`, and then sets `ended`."""

    def __init__(self, streamed: bool) -> None:
        self.streamed = streamed
        self.pieces: deque[Any] = deque()
        self.ended = False
        self.error: ApiError | None = None
        self.loop = asyncio.get_running_loop()
        self.changed = asyncio.Event()

    def cancel(self) -> None:
        """From the event loop, when the client has gone. The worker drops it at its next turn."""
        self.end(ApiError(499, "the client closed the connection"))
        self.changed.set()

    def end(self, error: Exception | None = None) -> None:
        if not self.ended:
            self.error = ApiError.of(error) if error else None
            self.ended = True
            if self.error and self.error.status == 500:
                log.error("a request failed: %s", error, exc_info=error)

    async def results(self) -> AsyncIterator[Any]:
        while True:
            await self.changed.wait()
            self.changed.clear()
            ended = self.ended
            while self.pieces:
                yield self.pieces.popleft()
            if ended and self.error:
                raise self.error.copy()  # its traceback will hold this job
            if ended:
                return


class TextJob(ServerJob):
    """Its pieces are (choice, new tokens, finish reason)."""

    def __init__(self, requests: Sequence[TextRequest], streamed: bool) -> None:
        super().__init__(streamed)
        self.requests = requests
        for request in requests:
            request.owner = id(self)
        self._sent = dict.fromkeys(range(len(requests)), 0)  # tokens, of unfinished choices

    def collect(self) -> None:
        for index, sent in list(self._sent.items()):
            request = self.requests[index]
            if request.error:
                self.end(request.error)
                return
            tokens = request.outputs[sent:]
            if request.done or any(token.text for token in tokens):
                self._sent[index] = len(request.outputs)
                self.pieces.append((index, tokens, request.finish_reason))
            if request.done:
                del self._sent[index]
        if not self._sent:
            self.end()


class AudioJob(ServerJob):
    """Its pieces are segments. It has a `transcriber` once its turn has come."""

    def __init__(self, file: BinaryIO, options: SpeechOptions, streamed: bool) -> None:
        super().__init__(streamed)
        self.file, self.options = file, options
        self.transcriber: Transcriber | None = None

    @property
    def seconds(self) -> float:
        """Of the recording, that are done."""
        return self.transcriber.position - self.options.start_s if self.transcriber else 0

    def collect(self, limits: Limits) -> None:
        if transcriber := self.transcriber:
            while transcriber.updates:
                self.pieces.extend(transcriber.updates.popleft().segments)
            if isinstance(transcriber.error, TooLongError):  # a header may state any length
                self.end(too_long(limits))
            elif transcriber.done:
                self.end(transcriber.error)


def too_long(limits: Limits) -> ApiError:
    message = f"the audio is over the limit of {limits.max_audio_minutes:g} minutes; split it"
    return ApiError(413, message, "file", "audio_too_long")


class ModelThread:
    def __init__(self, models: Sequence[RwkvModel | WhisperModel], limits: Limits) -> None:
        self._limits = limits
        self._engine: RwkvEngine | None = None
        self._scheduler: Scheduler | None = None
        for model in models:
            if isinstance(model, RwkvModel) and limits.cache_mb:
                cache = PrefixCache(limits.cache_mb)
                self._engine = CachingEngine(
                    model.network, limits.batch_size, cache, keeps_ends=True
                )
            elif isinstance(model, RwkvModel):
                self._engine = model.engine(limits.batch_size)
            else:
                windows = model.default_batch_size
                self._scheduler = Scheduler(model, windows, max(windows, MAX_BEAM_SIZE))
        self._inbox: queue.SimpleQueue[ServerJob | IdlePrefill | None] = queue.SimpleQueue()
        self._idle_prefills: deque[IdlePrefill] = deque(maxlen=8 if limits.cache_mb else 0)
        self._texts: list[TextJob] = []
        self._audios: list[AudioJob] = []
        self._text_owed = 0.0  # seconds that transcription has had beyond its half
        self._step_began: float | None = None
        self.stopped = False

    @property
    def jobs(self) -> int:
        return len(self._texts) + len(self._audios)

    def step_s(self) -> float:
        """For how long the step under way has run."""
        began = self._step_began
        return 0 if began is None else time.perf_counter() - began

    def submit(self, job: ServerJob | IdlePrefill) -> None:
        self._inbox.put(job)

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        """Until `stop` or an interrupt, which end the jobs in hand with an error."""
        try:
            while self._receive():
                self._turn()
        finally:
            self.stopped = True
            left: list[ServerJob] = [*self._texts, *self._audios]
            while not self._inbox.empty():
                left += [job for job in [self._inbox.get()] if isinstance(job, ServerJob)]
            for job in left:
                job.end(shutting_down())
            _wake(left)

    def _receive(self) -> bool:
        while not self.jobs or not self._inbox.empty():
            try:
                job = self._inbox.get(timeout=_IDLE_S if self._idle_prefills else 1)
            except queue.Empty:
                self._idle()
                continue
            if callable(job):
                self._idle_prefills.append(job)
            elif isinstance(job, AudioJob):
                self._audios.append(job)
            elif isinstance(job, TextJob) and self._engine is not None:
                self._texts.append(job)
                for request in job.requests:
                    self._engine.submit(request)
            else:
                return False
        return True

    def _idle(self) -> None:
        """Prefill likely prompts until a job comes. What is left by then goes on beside it."""
        if not self._idle_prefills or self._engine is None:
            mx.clear_cache()  # give freed buffers back
            return
        while self._inbox.empty() and (len(self._engine) or self._idle_prefills):
            if not len(self._engine):
                with suppress(RunnerError):  # the request that needs it will be told
                    self._engine.submit(self._idle_prefills.pop()())
            self._engine.step()

    def _turn(self) -> None:
        """A step that encodes audio takes far longer than a token: they share time, not turns."""
        began = self._step_began = time.perf_counter()
        if self._audios and (self._text_owed <= 0 or not self._texts):
            self._transcribe()
            self._text_owed = time.perf_counter() - began
        else:
            self._generate()
            self._text_owed -= time.perf_counter() - began
        self._step_began = None

    def _generate(self) -> None:
        assert self._engine is not None
        self._engine.step()
        for job in self._texts:
            job.collect()
        _wake([job for job in self._texts if job.ended or (job.streamed and job.pieces)])
        for job in [job for job in self._texts if job.ended]:
            self._texts.remove(job)
            for request in job.requests:
                self._engine.cancel(request)

    def _transcribe(self) -> None:
        assert self._scheduler is not None
        self._start_recordings(self._scheduler)
        self._scheduler.step()
        jobs = [job for job in self._audios if job.transcriber]
        for job in jobs:
            job.collect(self._limits)
        _wake([job for job in jobs if job.ended or (job.streamed and job.pieces)])
        for job in [job for job in self._audios if job.ended]:
            self._audios.remove(job)
            if job.transcriber:
                job.transcriber.close()

    def _start_recordings(self, scheduler: Scheduler) -> None:
        """Short ones go in order of arrival. A long one keeps its place for its first minute."""
        most, max_seconds = self._limits.transcriptions, 60 * self._limits.max_audio_minutes
        going = [job for job in self._audios if job.transcriber]
        room = most - sum(job.seconds < _FIRST_TURN_S for job in going)
        waiting = [job for job in self._audios if not (job.transcriber or job.ended)]
        for place, job in enumerate(waiting[: max(room, 0)], len(going)):
            job.transcriber = scheduler.add(job.file, job.options, max_seconds=max_seconds)
            job.transcriber.reads_ahead &= place < most  # which takes threads and memory


def _wake(jobs: Sequence[ServerJob]) -> None:
    """One message to the event loop, however many jobs have news."""

    def wake() -> None:
        for job in jobs:
            job.changed.set()

    if jobs:
        with suppress(RuntimeError):  # the loop has closed
            jobs[0].loop.call_soon_threadsafe(wake)
