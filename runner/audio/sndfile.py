"""Seekable files that libsndfile reads: FLAC, AIFF, CAF, companded WAV and the like."""

import os
import re
from collections.abc import Generator

import soundfile

from runner.audio.decoded import (
    BLOCK_SAMPLES,
    CUT_SHORT,
    DAMAGED,
    Chunk,
    Decoded,
    Warn,
    check_layout,
)
from runner.audio.pcm import is_placeholder
from runner.audio.stream import SeekableCallbacks, Stream

# libsndfile trims a size that overruns the file, and says so only in its log.
_TRIMMED = re.compile(r"^ *(?:data|SSND|Data Size|riff) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_UNKNOWN_FRAMES = 2**62


class _Forward(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        # soundfile otherwise seeks after each read, which fails in a FLAC of unknown length.
        return False


def decode(stream: Stream, warn: Warn) -> Decoded | None:
    """None if libsndfile is not the one to read it."""
    callbacks = SeekableCallbacks(stream)
    descriptor = stream.descriptor()
    try:
        # libsndfile closes a descriptor that it cannot make sense of, so it gets its own.
        sound = _Forward(callbacks if descriptor is None else os.dup(descriptor))
    except soundfile.SoundFileError:
        callbacks.check()
        return None
    if sound.subtype.startswith("MPEG"):  # in a WAV; it would guess the length, and stop there
        sound.close()
        return None
    check_layout(sound.samplerate, sound.channels)
    duration = sound.frames / sound.samplerate if sound.frames < _UNKNOWN_FRAMES else None
    return Decoded(duration, _blocks(sound, stream, callbacks, warn))


def _blocks(
    sound: _Forward, stream: Stream, callbacks: SeekableCallbacks, warn: Warn
) -> Generator[Chunk, None, None]:
    done = 0
    with sound:
        try:
            while len(frames := sound.read(BLOCK_SAMPLES // sound.channels, "float32", True)):
                done += len(frames)
                yield Chunk(sound.samplerate, frames)
        except soundfile.SoundFileError:
            callbacks.check()
            yield from _salvage(stream, done, warn)
            return
        callbacks.check()
        sizes = [(int(said), int(real)) for said, real in _TRIMMED.findall(sound.extra_info)]
        trimmed = any(said > real + 1 and not is_placeholder(said) for said, real in sizes)
        if trimmed or done < sound.frames < _UNKNOWN_FRAMES:
            warn(CUT_SHORT)


def _salvage(stream: Stream, done: int, warn: Warn) -> Generator[Chunk, None, None]:
    """What follows the first `done` frames. libsndfile stops at damage; FFmpeg steps over it."""
    from runner.audio import ffmpeg

    problems: list[str] = []
    for rate, frames in ffmpeg.decode(stream, problems.append).blocks:
        if done < len(frames):
            yield Chunk(rate, frames[done:])
        done = max(done - len(frames), 0)
    warn(problems[0] if problems else DAMAGED)
