"""One recording under way: it starts a task for each window, and gives their results in order."""

import time
from collections import deque
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runner.audio import SAMPLE_RATE, open_audio
from runner.engine.whisper import WhisperEngine
from runner.speech.ahead import ReadAhead
from runner.speech.buffer import SampleBuffer
from runner.speech.channels import ChannelMerge
from runner.speech.context import Context
from runner.speech.language import Language
from runner.speech.mel import WINDOW_SAMPLES, loudest_values
from runner.speech.model import WhisperModel
from runner.speech.options import SpeechOptions
from runner.speech.pipeline import transcribe_speech
from runner.speech.progress import Progress, WindowResult, main_language
from runner.speech.readers import Order, Reader, ReaderPool, can_share
from runner.speech.sequential import transcribe_in_order
from runner.speech.skipped import warn_of_skipped
from runner.speech.speakers import Speakers
from runner.speech.tasks import Future
from runner.transcripts.segments import Segment, Skipped, Summary, Update

if TYPE_CHECKING:
    from runner.audio import Block, Source

_LOOKAHEAD = 4  # batches' worth of finished windows that may wait for an earlier, slower one


@dataclass(eq=False)
class _Channel:
    source: SampleBuffer | Reader
    tasks: Generator[Future[WindowResult] | None, None, None]
    progress: Progress
    pending: deque[Future[WindowResult]] = field(default_factory=deque)
    all_started: bool = False


class Transcriber:
    """A `Scheduler` drives it. Its client takes `updates`, until it is `done`; then see `error`.

    `resume` is that of an earlier run's update. Past `max_seconds` the recording is refused.
    """

    def __init__(
        self,
        model: WhisperModel,
        engine: WhisperEngine,
        source: "Source",
        options: SpeechOptions,
        resume: dict[str, Any] | None = None,
        max_seconds: float | None = None,
        readers: ReaderPool | None = None,
    ) -> None:
        options = model.resolved(options)
        self.updates: deque[Update] = deque()
        self.done = False
        self.error: Exception | None = None
        self.duration: float | None = None  # the header's estimate, until the end is reached
        self.problems: list[str] = []  # of the audio, if this process reads it
        self.timings = {
            "load_s": model.load_s,
            "transcribe_s": 0.0,
            "encode_s": 0.0,
            "decode_s": 0.0,
        }
        self.most_running = (
            1 if options.one_window_at_a_time else options.batch_size or engine.windows
        )
        self._model, self._options = model, options
        self._source, self._resume, self._max_seconds = source, resume, max_seconds
        origin = options.start_sample
        self._start = Progress(origin, written_ms=origin * 1000 // SAMPLE_RATE)
        self._channels: list[_Channel] = []
        self._merge: ChannelMerge | None = None
        self._name, self._from_pipe = "", False
        self._files = ExitStack()
        self.reads_ahead = model.reads_ahead and not options.one_window_at_a_time
        self._readers = readers
        self._blocks: ReadAhead[Block] | None = None
        self._speakers = Speakers(model, options, resume) if options.diarize else None
        self._opening = self._open(engine)  # only tasks keep the engine, whose caches are large
        self._rests_until = 0.0

    @property
    def position(self) -> float:
        """The second, on the recording's clock, before which all is done."""
        reached = [channel.progress.position for channel in self._channels]
        return min(reached, default=self._start.position) / SAMPLE_RATE

    @property
    def language(self) -> str | None:
        return language.code if (language := self._language()) else None

    @property
    def running(self) -> int:
        """Windows that need the engine."""
        return sum(not task.done for channel in self._channels for task in channel.pending)

    @property
    def all_started(self) -> bool:
        return bool(self._channels) and all(each.all_started for each in self._channels)

    def summary(self) -> Summary:
        language = self._language()
        return {
            "language": language and language.code,
            "language_probability": language and language.probability,
            "skipped": [asdict(each) for each in self._skipped()],
            "duration": self.duration,
            "model": self._model.name,
            "backend": self._model.backend.name,
            "precision": self._model.backend.precision,
            "timings": dict(self.timings),
            **self._speaker_summary(),
        }

    def start_window(self, engine_busy: bool) -> bool:
        """Read on to the next window and start its task, unless there is no room for one."""
        if self.done:
            return False
        if not self._channels:
            if engine_busy and time.monotonic() < self._rests_until:
                return False
            try:
                if self._go_on_opening():
                    return True
            except Exception as error:
                self._fail(error)
                return True
        channel = min(self._channels, key=lambda each: (each.all_started, _reached(each)))
        if channel.all_started or not self._has_room(channel):
            return False
        try:
            if (task := next(channel.tasks)) is None:
                return False
            channel.pending.append(task)
        except StopIteration:
            channel.all_started = True
        except Exception as error:  # it is raised in its turn, after the windows before it
            channel.pending.append(Future())
            channel.pending[-1].fail(error)
            channel.all_started = True
        return True

    def poll(self) -> None:
        """Let each task go on, and gather the results whose turn has come."""
        try:
            for index, channel in enumerate(self._channels):
                for task in channel.pending:
                    task.poll()
                while channel.pending and channel.pending[0].done:
                    result = channel.pending.popleft().result()
                    channel.progress, segments = channel.progress.after(result)
                    self._publish(index, segments)
                if self._merge and channel.all_started and not channel.pending:
                    self._merge.end(index)
        except Exception as error:
            self._fail(error)
        if not self.done and self.all_started and not any(c.pending for c in self._channels):
            self._finish()

    def close(self) -> None:
        """Stop here, and let go of the source."""
        self.done = True
        if self._blocks:
            self._blocks.close()
        for channel in self._channels:
            while channel.pending:
                channel.pending.pop().cancel()
            channel.tasks.close()
        self._opening.close()
        self._files.close()

    def _language(self) -> Language | None:
        if len(forced := self._options.languages) == 1:
            return Language(forced[0])
        return main_language(channel.progress for channel in self._channels)

    def _skipped(self) -> list[Skipped]:
        found = (each for channel in self._channels for each in channel.progress.skipped)
        return sorted(found, key=lambda each: each.start)

    def _speaker_summary(self) -> Summary:
        named: Summary = {"recording": Path(self._name).stem}
        if self._speakers:
            return named | {"turns": self._speakers.turns()}
        return named if self._merge else {}

    def _go_on_opening(self) -> bool:
        """Whether there is more to do. A step may take long, so others then get as much time."""
        began = time.monotonic()
        for update in self._opening:
            self.updates += filter(None, [update])
            self._rests_until = 2 * time.monotonic() - began
            return True
        return False

    def _open(self, engine: WhisperEngine) -> Generator[Update | None, None, None]:
        """It yields while it finds the loudest value or the speakers: each takes a whole pass."""
        options, origin = self._options, self._start.position
        audio = self._files.enter_context(open_audio(self._source, options, self._max_seconds))
        self._name, self._from_pipe = audio.name, not audio.rereadable
        self.problems = audio.problems
        known = [float(each) for each in (audio.duration, options.end) if each is not None]
        self.duration = min(known) if audio.duration is not None else None
        loudest = None
        if not options.vad and audio.rereadable:
            previews = [SampleBuffer(stream, origin) for stream in audio.streams()]
            for so_far in loudest_values(previews, self._model.network.encoder.mel_bins):
                loudest = so_far
                yield None
        if self._speakers:
            streams = [(yield from self._speakers.find(audio, origin, self.duration, self._files))]
            self._resume, self._from_pipe = self._speakers.resume, False
        else:
            streams = audio.streams()
        starts = [self._start] * len(streams)
        if options.channel == "each":
            saved = self._resume
            self._merge = (
                ChannelMerge.restore(saved, len(streams)) if saved else ChannelMerge(starts)
            )
            starts = list(self._merge.progress)
        elif self._resume is not None:
            starts = [Progress.restore(self._resume)]
        # A thread that waits on a pipe cannot be stopped, and channels share one decoder.
        ahead = self.reads_ahead and not self._from_pipe and len(streams) == 1
        if ahead and self._readers and can_share(self._source):
            self._start_reader(engine, self._readers, starts[0])
            return
        if ahead:
            self._blocks = ReadAhead(streams[0])
            streams = [self._blocks]
        for index, (stream, progress) in enumerate(zip(streams, starts, strict=True)):
            context = Context(self._model, engine, options, index, ahead)
            buffer = SampleBuffer(stream, origin)
            if options.vad:
                tasks = transcribe_speech(context, buffer, progress)
            else:
                floored = replace(progress, loudest=loudest[index]) if loudest else progress
                tasks = transcribe_in_order(context, buffer, floored)
            self._channels.append(_Channel(buffer, tasks, progress))

    def _start_reader(self, engine: WhisperEngine, pool: ReaderPool, progress: Progress) -> None:
        bins, options = self._model.network.encoder.mel_bins, self._options
        order = Order(str(self._source), options, self._max_seconds, progress.position, bins)
        reader = self._files.enter_context(closing(Reader(pool, order)))
        tasks = transcribe_speech(Context(self._model, engine, options), reader, progress)
        self._channels.append(_Channel(reader, tasks, progress))

    def _has_room(self, channel: _Channel) -> bool:
        if self._options.one_window_at_a_time:
            return not any(each.pending for each in self._channels)
        # Reading a pipe may wait for long, so in a silence the windows in hand are finished first.
        if self._from_pipe and channel.pending and channel.pending[-1].done:
            return False
        size = self.most_running
        return self.running < size and len(channel.pending) < _LOOKAHEAD * size

    def _publish(self, index: int, segments: list[Segment]) -> None:
        progress = self._channels[index].progress
        resume = asdict(progress)
        if self._merge:
            self._merge.add(index, segments, progress)
            segments, resume = self._merge.take(), self._merge.saved()
        update = Update(segments, resume, self._share())
        self.updates.append(self._speakers.labelled(update) if self._speakers else update)

    def _share(self) -> float | None:
        start = self._start.position / SAMPLE_RATE
        if self.duration is None or self.duration <= start:
            return None
        return min(max((self.position - start) / (self.duration - start), 0.0), 1.0)

    def _finish(self) -> None:
        if self._merge and (segments := self._merge.take()):
            self.updates.append(Update(segments, self._merge.saved(), 1.0))
        end = max(channel.source.length for channel in self._channels)
        self.duration = end / SAMPLE_RATE
        for channel in self._channels:
            channel.progress = replace(channel.progress, position=end)
        self.close()
        done = [channel.progress for channel in self._channels]
        sound_s, count = sum(p.sound_s for p in done), sum(p.segments for p in done)
        warn_of_skipped(self._name, self._skipped(), sound_s, count)

    def _fail(self, error: Exception) -> None:
        self.error = error
        self.close()


def _reached(channel: _Channel) -> int:
    """How far its tasks have been started."""
    return channel.progress.position + len(channel.pending) * WINDOW_SAMPLES
