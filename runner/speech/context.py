"""What every stage needs in order to put a question to the model."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from runner.engine.whisper import EncodedWindow, WhisperEngine, WhisperRequest
from runner.speech.buffer import Floats
from runner.speech.model import WhisperModel
from runner.speech.options import SpeechOptions
from runner.speech.tasks import until
from runner.speech.windows import Window

Spans = tuple[tuple[int, int], ...]  # from which sample to which, on the recording's clock


class Origin(NamedTuple):
    """Where a window's audio is from."""

    channel: int  # from 0; a downmix is the only channel
    spans: Spans


@dataclass(frozen=True)
class Context:
    """For one channel of one recording."""

    model: WhisperModel
    engine: WhisperEngine
    options: SpeechOptions
    channel: int = 0
    ahead: bool = False  # whether the stages before the model run in threads of their own

    @contextmanager
    def encoded(self, mel: Floats, spans: Spans) -> Iterator[EncodedWindow]:
        """A window for requests to attend to. A task holds one at a time, so none deadlocks."""
        window = EncodedWindow(mel, Origin(self.channel, spans))
        try:
            yield window
        finally:
            self.engine.release(window)

    def encode(self, window: Window) -> AbstractContextManager[EncodedWindow]:
        return self.encoded(window.mel(self.model.network.encoder.mel_bins), window.spans)

    def without_prompt(self) -> "Context":
        return replace(self, options=replace(self.options, initial_prompt=None))

    async def run(self, *requests: WhisperRequest) -> None:
        """Wait until the engine has answered them all."""
        try:
            for request in requests:
                self.engine.submit(request)
            await until(lambda: all(request.done for request in requests))
        finally:
            for request in requests:
                self.engine.cancel(request)
        for request in requests:
            if request.error:
                raise request.error
