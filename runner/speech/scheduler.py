"""Several recordings on one engine, so that their windows share a batch."""

import time
from typing import TYPE_CHECKING, Any

from runner.engine.whisper import WhisperEngine
from runner.speech.model import WhisperModel
from runner.speech.options import SpeechOptions
from runner.speech.readers import ReaderPool
from runner.speech.transcriber import Transcriber

if TYPE_CHECKING:
    from runner.audio import Source

_MOST_READERS = 4  # recordings read at once in threads
_NAP_S = 0.001  # when all are waiting to be read


class Scheduler:
    """`add` recordings at any time, and call `step` until each is done.

    It decodes up to `windows` at once in up to `rows`, of which each beam takes one. Every
    recording gets the transcript that it would get alone.
    """

    def __init__(
        self, model: WhisperModel, windows: int, rows: int, readers: ReaderPool | None = None
    ) -> None:
        self.engine = WhisperEngine(model.network, windows, rows)
        self._model, self._readers = model, readers
        self._transcribers: list[Transcriber] = []

    @classmethod
    def suited_to(
        cls,
        model: WhisperModel,
        options: SpeechOptions,
        alone: bool,
        readers: ReaderPool | None = None,
    ) -> "Scheduler":
        """For recordings that all have these options. One that is `alone` may need less room."""
        single = alone and options.one_window_at_a_time
        windows = 1 if single else options.batch_size or model.default_batch_size
        return cls(model, windows, windows * (options.beam_size or 1), readers)

    def add(
        self,
        source: "Source",
        options: SpeechOptions,
        resume: dict[str, Any] | None = None,
        max_seconds: float | None = None,
    ) -> Transcriber:
        """The options are checked now, and the source is opened at the next step."""
        transcriber = Transcriber(
            self._model, self.engine, source, options, resume, max_seconds, self._readers
        )
        self._transcribers.append(transcriber)
        return transcriber

    @property
    def has_room(self) -> bool:
        """Whether the recordings in hand leave room in the batch for another."""
        going = [each for each in self._transcribers if not each.done]
        reading = [each for each in going if not each.all_started]
        most = self._readers.size if self._readers else _MOST_READERS
        if 0 < len(reading) < most and all(each.reads_ahead for each in reading):
            return sum(each.running for each in going) < self.engine.windows
        wanted = (each.running if each.all_started else each.most_running for each in going)
        return sum(wanted) < self.engine.windows

    def step(self) -> None:
        """Start as many windows as the encoder takes at once, then take one step of the engine."""
        began, engine = time.perf_counter(), self.engine
        going = self._transcribers = [each for each in self._transcribers if not each.done]
        idle = not len(engine)
        for _ in range(engine.backend.encoder_batch_size):
            if sum(each.running for each in going) >= engine.windows:
                break
            # The recording with the least in the batch goes first; among equals, they take turns.
            turns = sorted(going, key=lambda each: each.running)
            busy = len(engine) > 0
            if started := next((each for each in turns if each.start_window(busy)), None):
                going.append(going.pop(going.index(started)))
                idle = False
        if idle and any(each.reads_ahead for each in going):
            time.sleep(_NAP_S)
        read, encoded = time.perf_counter(), engine.encode_s
        engine.step()
        stepped = time.perf_counter()
        for transcriber in going:
            transcriber.poll()
        encode_s = engine.encode_s - encoded
        spent = {
            "transcribe_s": time.perf_counter() - began,
            "encode_s": encode_s,
            "decode_s": stepped - read - encode_s,
        }
        for transcriber in going:  # each is charged an equal share
            for stage, seconds in spent.items():
                transcriber.timings[stage] += seconds / len(going)
