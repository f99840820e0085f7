"""The one thread that runs models. Jobs reach it from the event loop, and take turns."""

import asyncio
import logging
import queue
import time
from collections import deque
from collections.abc import AsyncIterator, Generator, Sequence
from contextlib import suppress
from typing import Any

import mlx.core as mx

from runner import Generation, Rwkv, Transcription
from runner.server.limits import Limits
from runner.server.protocol import ApiError

log = logging.getLogger("runner.server")


class Job:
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
                raise self.error
            if ended:
                return


class TextJob(Job):
    """Its pieces are (choice, new text, finish reason)."""

    def __init__(self, generations: Sequence[Generation], streamed: bool) -> None:
        super().__init__(streamed)
        self.generations = generations
        self._sent = dict.fromkeys(range(len(generations)), 0)  # tokens, of unfinished choices

    def collect(self) -> None:
        for index, sent in list(self._sent.items()):
            row = self.generations[index]._row
            if row.error:
                self.end(row.error)
                return
            text = "".join(token.text for token in row.events[sent:])
            self._sent[index] = len(row.events)
            if text or row.done:
                self.pieces.append((index, text, row.finish_reason))
            if row.done:
                del self._sent[index]
        if not self._sent:
            self.end()


class AudioJob(Job):
    """Its pieces are segments."""

    def __init__(self, transcription: Transcription, streamed: bool, limits: Limits) -> None:
        super().__init__(streamed)
        self.steps = self._steps(transcription, limits)

    def _steps(self, transcription: Transcription, limits: Limits) -> Generator[None, None, None]:
        try:
            for segments, _ in transcription._windows():
                check_length(transcription.position, limits)  # a header may state any length
                self.pieces.extend(segments)
                yield
            check_length(transcription.position, limits)
        except Exception as error:
            self.end(error)
        self.end()


def check_length(seconds: float, limits: Limits) -> None:
    if seconds > 60 * limits.max_audio_minutes:
        message = f"the audio is over the limit of {limits.max_audio_minutes:g} minutes; split it"
        raise ApiError(413, message, "file", "audio_too_long")


class Worker:
    def __init__(self, rwkv: Rwkv | None, limits: Limits) -> None:
        self._limits = limits
        self._engine = rwkv._new_engine(limits.batch_size) if rwkv else None
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._texts: list[TextJob] = []
        self._audios: list[AudioJob] = []
        self._text_owed = 0.0  # seconds that transcription has had beyond its half

    def submit(self, job: Job) -> None:
        self._inbox.put(job)

    def stop(self) -> None:
        self._inbox.put(None)

    def run(self) -> None:
        """Until `stop` or an interrupt, which end the jobs in hand with an error."""
        try:
            while self._receive():
                self._turn()
        finally:
            left: list[Job] = [*self._texts, *self._audios]
            while not self._inbox.empty():
                left += filter(None, [self._inbox.get()])
            for job in left:
                job.end(ApiError(503, "the server is shutting down"))
            _wake(left)

    def _receive(self) -> bool:
        while not (self._texts or self._audios) or not self._inbox.empty():
            try:
                job = self._inbox.get(timeout=1)
            except queue.Empty:
                mx.clear_cache()  # idle: give freed buffers back
                continue
            if isinstance(job, AudioJob):
                self._audios.append(job)
            elif isinstance(job, TextJob) and self._engine is not None:
                self._texts.append(job)
                for generation in job.generations:
                    generation._join(self._engine)
            else:
                return False
        return True

    def _turn(self) -> None:
        """A window of audio takes far longer than a token, so the two share time, not turns."""
        began = time.perf_counter()
        if self._audios and (self._text_owed <= 0 or not self._texts):
            self._transcribe()
            self._text_owed = time.perf_counter() - began
        else:
            self._generate()
            self._text_owed -= time.perf_counter() - began

    def _generate(self) -> None:
        assert self._engine is not None
        self._engine.step()
        for job in self._texts:
            job.collect()
        _wake([job for job in self._texts if job.ended or (job.streamed and job.pieces)])
        for job in [job for job in self._texts if job.ended]:
            self._texts.remove(job)
            for generation in job.generations:
                generation.close()

    def _transcribe(self) -> None:
        job = self._audios[0]
        if not job.ended:
            next(job.steps, None)
        _wake([job])
        del self._audios[0]
        if job.ended:
            job.steps.close()
        else:
            self._audios.insert(self._limits.transcriptions - 1, job)


def _wake(jobs: Sequence[Job]) -> None:
    """One message to the event loop, however many jobs have news."""

    def wake() -> None:
        for job in jobs:
            job.changed.set()

    if jobs:
        with suppress(RuntimeError):  # the loop has closed
            jobs[0].loop.call_soon_threadsafe(wake)
