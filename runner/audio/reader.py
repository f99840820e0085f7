"""Opening a recording: which decoder reads it, and what happens to its samples."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.audio import mono, pcm
from runner.audio.decoded import (
    BLOCK_SAMPLES,
    Chunk,
    Decoded,
    Samples,
    Undecodable,
    full_scale,
)
from runner.audio.options import MAX_CHANNELS, SAMPLE_RATE, AudioOptions
from runner.audio.stream import Stream
from runner.errors import InputError, RunnerWarning, UsageError

__all__ = ["Audio", "Block", "Samples", "Source", "TooLongError", "open_audio"]

Source = str | os.PathLike[str] | BinaryIO | NDArray[Any]

# MP4, CAF, AIFF and WavPack cannot always be read front to back, so a pipe is first copied.
_NEEDS_SEEKING = re.compile(rb"....(ftyp|moov|mdat|wide|free)|caff|FORM|wvpk", re.DOTALL)
# libsndfile opens these, but drops audio unannounced: the end of a variable-rate MP3 with no
# length header, and every link of a chained Ogg but the first.
_MP3_OR_OGG = re.compile(rb"ID3|\xff[\xe0-\xff]|OggS")
_HAS_HEADER = re.compile(rb"RIFF|fLaC|OggS|ID3[\2-\4]|FORM|caff|\x1aE\xdf\xa3|....ftyp", re.DOTALL)
_TOO_LOUD = 100.0  # times full scale: such floats hold an integer type's range
_LOUDEST = 32768.0  # times full scale; keeps every later square and sum finite


class Block(NamedTuple):
    start: int  # samples at 16 kHz, on the recording's clock
    samples: Samples  # mono, never empty


class TooLongError(InputError):
    """The recording's clock runs past the caller's limit."""


def open_audio(
    source: Source, options: AudioOptions | None = None, max_seconds: float | None = None
) -> "Audio":
    """Open a path, a binary file object, or an array of samples at 16 kHz.

    The format is told from the content. No other file or URL is ever opened.
    """
    return Audio(source, options or AudioOptions(), max_seconds)


class Audio:
    """Iterates mono float32 blocks at 16 kHz, none empty, each as soon as it has arrived."""

    name: str
    duration: float | None  # seconds, as far as the header tells
    rereadable: bool  # whether it can be iterated again; a new iteration ends the one before

    def __init__(self, source: Source, options: AudioOptions, max_seconds: float | None) -> None:
        raw_rate, self._max_seconds = options.raw_rate, max_seconds
        self.name = _name_of(source)
        self._warned: set[str] = set()
        self._start: Callable[[], Decoded]
        with self._explained(), ExitStack() as files:
            if isinstance(source, np.ndarray):
                _check_array(source, raw_rate)
                self._start, self.rereadable = partial(_decode_array, source), True
            else:
                stream = _open_stream(source, raw_rate, files)
                self._start = partial(self._decode, stream, raw_rate)
                self.rereadable = stream.size is not None
            self.duration, self._blocks = self._start()
            self._files = files.pop_all()
        self._begun = False

    def __enter__(self) -> "Audio":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close what was opened here. A caller's file object stays open."""
        # A thread that is still waiting on a live pipe keeps it, as closing would wait too.
        if not self._blocks.gi_running:  # type: ignore[attr-defined]
            self._blocks.close()
            self._files.close()

    def streams(self) -> list[Iterator[Block]]:
        return [self._placed()]

    def _placed(self) -> Iterator[Block]:
        start = 0
        for samples in self._samples():
            if self._max_seconds and start + len(samples) > self._max_seconds * SAMPLE_RATE:
                raise TooLongError(f"{self.name} is over {self._max_seconds:g} s long")
            yield Block(start, samples)
            start += len(samples)

    def __iter__(self) -> Iterator[Samples]:
        """The first stream's samples from time 0, with silence for its gaps."""
        done = 0
        for start, samples in self.streams()[0]:
            for at in range(done, start, BLOCK_SAMPLES):
                yield np.zeros(min(BLOCK_SAMPLES, start - at), np.float32)
            yield samples
            done = start + len(samples)

    def _samples(self) -> Iterator[Samples]:
        with self._explained():
            if self._begun:
                if not self.rereadable:
                    raise Undecodable("a pipe can be read only once")
                self._blocks.close()
                self._blocks = self._start().blocks
            self._begun = True
            with closing(self._blocks) as blocks:
                # A broadcast or a chained file may change its layout midway.
                runs = groupby(blocks, lambda block: (block.rate, block.frames.shape[1]))
                for (rate, channels), run in runs:
                    mended = (self._mend(block.frames) for block in run)
                    yield from filter(
                        len, mono.resample(mono.downmix(mended, rate, channels), rate)
                    )

    def _decode(self, stream: Stream, raw_rate: int | None) -> Decoded:
        if stream.size is not None:
            stream.seek(0)
        layout = pcm.wav_layout(stream)
        if raw_rate is not None:
            if layout or _HAS_HEADER.match(stream.peek(8)):
                raise Undecodable("it has its own header; leave out --raw-rate")
            layout = pcm.Layout(raw_rate)
        if layout:
            return pcm.decode(stream, layout, self._warn)
        if not stream.peek(1):
            raise Undecodable("it is empty")
        if stream.size is not None and not _MP3_OR_OGG.match(stream.peek(4)):
            from runner.audio import sndfile

            if decoded := sndfile.decode(stream, self._warn):
                return decoded
        from runner.audio import ffmpeg

        return ffmpeg.decode(stream, self._warn)

    def _mend(self, frames: Samples) -> Samples:
        peak = np.maximum(-frames.min(), frames.max()) if frames.size else 0
        if peak <= _LOUDEST:
            if peak > _TOO_LOUD:
                self._warn("is far above full scale, which garbles it; floats should be -1 to 1")
            return frames
        self._warn("holds samples that are not finite or far out of range; using silence for them")
        return np.where(np.abs(frames) <= _LOUDEST, frames, np.float32(0))

    def _warn(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            warnings.warn(f"{self.name} {problem}", RunnerWarning, stacklevel=2)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (Undecodable, OSError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"cannot read {self.name}: {reason}") from error


def _name_of(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    name = getattr(source, "name", None)
    return name if isinstance(name, str) else "the audio"


def _open_stream(
    source: str | os.PathLike[str] | BinaryIO, raw_rate: int | None, files: ExitStack
) -> Stream:
    if isinstance(source, str | os.PathLike):
        if "://" in os.fspath(source) and not Path(source).exists():
            raise Undecodable("URLs are not fetched; download it, or pipe it in")
        source = files.enter_context(Path(source).open("rb", buffering=0))  # noqa: SIM115
    elif not hasattr(source, "read") or not isinstance(source.read(0), bytes):
        raise UsageError(
            "audio must be a path, a binary file object or a NumPy array, "
            f"not {type(source).__name__}"
        )
    stream = Stream(source)
    if stream.size is None and raw_rate is None and _NEEDS_SEEKING.match(stream.peek(8)):
        import tempfile

        copy = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        while data := stream.read(1 << 20):
            copy.write(data)
        copy.seek(0)
        return Stream(copy)
    return stream


def _check_array(samples: NDArray[Any], raw_rate: int | None) -> None:
    if raw_rate is not None:
        raise UsageError("an array of samples must be at 16 kHz; the raw rate is for bytes")
    shaped = samples.ndim == 1 or (samples.ndim == 2 and 1 <= samples.shape[1] <= MAX_CHANNELS)
    if not shaped or not (samples.dtype.kind == "f" or samples.dtype in (np.int16, np.int32)):
        raise UsageError(
            "samples must be floats, int16 or int32, shaped (time,) or (time, channels), "
            f"not {samples.dtype} {samples.shape}"
        )


def _decode_array(samples: NDArray[Any]) -> Decoded:
    frames = samples[:, None] if samples.ndim == 1 else samples
    step = BLOCK_SAMPLES // frames.shape[1]
    pieces = (frames[at : at + step] for at in range(0, len(frames), step))
    blocks = (Chunk(SAMPLE_RATE, full_scale(piece)) for piece in pieces)
    return Decoded(len(frames) / SAMPLE_RATE, blocks)
