"""Reading a recording as blocks, each at its time on the recording's own clock."""

import math
import threading
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import NamedTuple

import numpy as np

from runner.audio.convert import SETTLING, Converter
from runner.audio.decoded import BLOCK_SAMPLES, DecodedAudio, Decoder, Samples, Undecodable
from runner.audio.joins import split_file, split_pipe
from runner.audio.notes import Fault, Notes, clock_time
from runner.audio.options import SAMPLE_RATE, AudioOptions
from runner.audio.sources import Part, Source, name_of, open_decoder, open_source
from runner.audio.stream import FileSlice, SavedOffset, Stream
from runner.errors import InputError

__all__ = ["Audio", "Block", "Samples", "Source", "TooLongError", "open_audio"]

_MAX_MEASURED_PARTS = 256  # with more joined files than this, the duration is not looked up
_MAX_NAMED_TRACKS = 8


class Block(NamedTuple):
    start: int  # samples at 16 kHz, on the recording's clock
    samples: Samples  # mono, never empty


class TooLongError(InputError):
    """The recording's clock runs past the caller's limit."""


def open_audio(
    source: Source, options: AudioOptions | None = None, max_seconds: float | None = None
) -> "Audio":
    """Open a path, a binary file object, or an array of samples at 16 kHz.

    The format is told from the content. No other file or URL is ever opened. Reading past
    `max_seconds` on the recording's clock raises TooLongError.
    """
    return Audio(source, options or AudioOptions(), max_seconds)


class Audio:
    """An open recording, whose header has been read and checked against the options."""

    name: str
    duration: float | None  # seconds in the whole recording, as far as its header tells
    rereadable: bool  # whether `streams` can be called again

    def __init__(self, source: Source, options: AudioOptions, max_seconds: float | None) -> None:
        self.name = name_of(source)
        self._options = options
        self._max_seconds = math.inf if max_seconds is None else max_seconds
        self.problems: list[str] = []  # that it has warned of, each to follow its name
        self._closed = False
        self._lock = threading.RLock()  # held while any read moves on
        with _explained(self.name), ExitStack() as files:
            self._files = files
            self._source = whole = open_source(source, options, files)
            self.rereadable = not isinstance(whole, Stream) or isinstance(whole, FileSlice)
            self._parts: list[Part] = [whole]
            if isinstance(whole, FileSlice) and options.raw_rate is None:
                self._parts = [*split_file(whole)]
            self._unused: _Read | None = self._begin()
            self.duration, channels = self._measure(self._unused.decoder)
            self._channels = _wanted_channels(options, channels)
            self._files = files.pop_all()

    def __enter__(self) -> "Audio":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close what was opened here. A caller's file object stays open."""
        self._closed = True
        # A thread that is still waiting on a live pipe keeps it, as closing would wait too.
        if self._lock.acquire(blocking=self.rereadable):
            try:
                self._files.close()
            finally:
                self._lock.release()

    def streams(self) -> list[Iterator[Block]]:
        """Start a read: one stream, or one for each channel, which should be read in step.

        Blocks come in order, each as soon as it has arrived. A long gap is a jump in `start`.
        """
        with _explained(self.name), self._lock:
            if self._closed:
                raise Undecodable("it has been closed")
            if self._unused is None and not self.rereadable:
                raise Undecodable("a pipe can be read only once")
            read, self._unused = self._unused or self._begin(), None
            blocks = self._files.enter_context(closing(self._blocks(read)))
        return _Fork(blocks, len(self._channels or [0]), self._lock).streams()

    def __iter__(self) -> Iterator[Samples]:
        """The first stream's samples from time 0, with silence for its gaps."""
        done = 0
        for start, samples in self.streams()[0]:
            for at in range(done, start, BLOCK_SAMPLES):
                yield np.zeros(min(BLOCK_SAMPLES, start - at), np.float32)
            yield samples
            done = start + len(samples)

    def _begin(self) -> "_Read":
        source = self._source
        is_split = self.rereadable or self._options.raw_rate is not None
        parts = split_pipe(source) if isinstance(source, Stream) and not is_split else self._parts
        turn = SavedOffset(source if isinstance(source, Stream) else None)
        return self._files.enter_context(closing(_Read(iter(parts), self._options, turn)))

    def _measure(self, first: Decoder) -> tuple[float | None, int]:
        """The duration and the most channels, over all the joined files."""
        durations, channels = [first.duration], first.channels
        for part in self._parts[1:_MAX_MEASURED_PARTS]:
            with suppress(Undecodable), closing(open_decoder(part, self._options)) as decoder:
                durations.append(decoder.duration)
                channels = max(channels, decoder.channels)
        known = None not in durations and len(self._parts) <= _MAX_MEASURED_PARTS
        return sum(filter(None, durations), 0.0) if known else None, channels

    def _blocks(self, read: "_Read") -> Generator[list[Block], None, None]:
        """A block for each stream at a time."""
        start, end = self._options.start_s, float(self._options.end or math.inf)
        notes = Notes(self.name, self.problems, start, end)
        if self._options.track is None and len(read.decoder.tracks) > 1:
            notes.say(_other_tracks(read.decoder))
        converter = Converter(self._channels, self._options.channel == "each", notes)
        chunks = read.chunks(max(start - SETTLING, 0), notes)
        done, last = round(start * SAMPLE_RATE), round(min(end * SAMPLE_RATE, 2**62))
        with _explained(self.name):
            for at, streams in converter.convert(chunks, start):
                first, stop = max(at, done), min(at + len(streams[0]), last)
                notes.reach(stop / SAMPLE_RATE)
                if first < stop:
                    if stop > self._max_seconds * SAMPLE_RATE:
                        limit = clock_time(self._max_seconds)
                        raise TooLongError(f"{self.name} runs past the limit of {limit}; split it")
                    yield [Block(first, samples[first - at : stop - at]) for samples in streams]
                    done = stop
                if stop == last:
                    break
            if start and read.end is not None and start >= read.end:
                raise Undecodable(
                    f"the start, {clock_time(start)}, is past its end at {clock_time(read.end)}"
                )
        read.close()
        converter.hint()
        notes.finish()


class _Read:
    """One pass through the files that a source holds, each on the clock after the one before."""

    def __init__(self, parts: Iterator[Part], options: AudioOptions, turn: SavedOffset) -> None:
        self._parts, self._options, self._turn = parts, options, turn
        self.end: float | None = None  # seconds, once it has been reached
        with turn:
            self.decoder = open_decoder(next(parts), options)

    def chunks(self, start: float, notes: Notes) -> Iterator[DecodedAudio]:
        yield from self._decode(start, notes)
        for part in self._parts:
            self.close()
            notes.join()
            try:
                self.decoder = open_decoder(part, self._options)
                yield from self._decode(start, notes)
            except Undecodable:
                notes.note(Fault.LOSS, 0)
        self.end = notes.offset

    def close(self) -> None:
        self.decoder.close()

    def _decode(self, start: float, notes: Notes) -> Iterator[DecodedAudio]:
        chunks = self.decoder.chunks(max(start - notes.offset, 0), notes)
        while True:
            try:
                with self._turn:
                    chunk = next(chunks)
            except StopIteration as stop:
                notes.offset += stop.value
                return
            yield chunk._replace(start=chunk.start + round(notes.offset * chunk.rate))


class _Fork:
    """Hands one read's blocks to its streams, and holds them for those that are behind."""

    def __init__(self, blocks: Iterator[list[Block]], count: int, lock: threading.RLock) -> None:
        self._blocks, self._lock = blocks, lock
        self._queues: list[deque[Block]] = [deque() for _ in range(count)]
        self._error: BaseException | None = None

    def streams(self) -> list[Iterator[Block]]:
        return [self._stream(queue) for queue in self._queues]

    def _stream(self, queue: deque[Block]) -> Iterator[Block]:
        while queue or self._fill(queue):
            yield queue.popleft()

    def _fill(self, queue: deque[Block]) -> bool:
        with self._lock:
            if queue:  # another thread was filling it
                return True
            if self._error:
                raise self._error
            try:
                blocks = next(self._blocks, [])
            except BaseException as error:
                self._error = error  # or the other streams would seem to have ended
                raise
            for each, block in zip(self._queues, blocks, strict=False):
                each.append(block)
            return bool(blocks)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (Undecodable, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {name}: {reason}") from error


def _wanted_channels(options: AudioOptions, channels: int) -> list[int] | None:
    if options.channel is None:
        return None
    if options.channel == "each":
        return list(range(channels))
    if options.channel > channels:
        raise Undecodable(f"it has no channel {options.channel}; it has {channels}")
    return [options.channel - 1]


def _other_tracks(decoder: Decoder) -> str:
    names = [f"{at} ({label})" if label else str(at) for at, label in enumerate(decoder.tracks, 1)]
    heard = names.pop(decoder.track - 1)
    others = ", ".join(names[:_MAX_NAMED_TRACKS]) + " and more" * (len(names) > _MAX_NAMED_TRACKS)
    return (
        f"has {len(decoder.tracks)} audio tracks: using track {heard}, and not {others}; "
        "choose with `track=N`"
    )
