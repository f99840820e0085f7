"""Seekable files that libsndfile reads: FLAC, AIFF, CAF, companded WAV and the like.

FFmpeg reads them too, but takes a tenth of a second longer to load.
"""

import os
import re
from collections.abc import Sequence
from contextlib import closing, suppress

import soundfile

from runner.audio.decoded import (
    BLOCK_SAMPLES,
    DecodedAudio,
    Decoding,
    centre_of,
    check_layout,
    full_scale,
)
from runner.audio.notes import Fault, Notes
from runner.audio.pcm import is_placeholder
from runner.audio.stream import FileSlice, SeekableCallbacks

# libsndfile mends a size that disagrees with the file's, and says so only in its log.
_SIZES = r"^ *(?:{}) *: (\d+) \(should be (\d+)\)"
_DATA_SIZE = re.compile(_SIZES.format("data|SSND|Data Size|riff"), re.MULTILINE)
_FILE_SIZE = re.compile(_SIZES.format("FORM|RIFF|riff|Data Size"), re.MULTILINE)
_MAX_TAG_BYTES = 4096  # that a tagger may have added without telling the header
_UNKNOWN_FRAMES = 2**62


class _Forward(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        # soundfile otherwise seeks after each read, which makes a FLAC search for its place.
        return False


def open_sndfile(span: FileSlice) -> "SndfileDecoder | None":
    """None if libsndfile is not the one to read it."""
    callbacks = SeekableCallbacks(span)
    descriptor = span.descriptor()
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
    return SndfileDecoder(sound, span, callbacks)


class SndfileDecoder:
    tracks: Sequence[str] = ()
    track = 1

    def __init__(self, sound: _Forward, span: FileSlice, callbacks: SeekableCallbacks) -> None:
        self._sound, self._span, self._callbacks = sound, span, callbacks
        self.channels: int = sound.channels
        known = sound.frames < _UNKNOWN_FRAMES
        self.duration: float | None = sound.frames / sound.samplerate if known else None

    def chunks(self, start: float, notes: Notes) -> Decoding:
        sound, rate, done = self._sound, int(self._sound.samplerate), 0
        # FLAC fixes the order of its channels, and from five on the third is the centre.
        centre = centre_of(self.channels, ("FL", "FR", "FC") if sound.format == "FLAC" else ())
        with suppress(soundfile.SoundFileError):
            if start and self.duration and soundfile.SoundFile.seekable(sound):
                done = min(int(start * rate), sound.frames - 1)
                sound.seek(done)
            while len(frames := sound.read(BLOCK_SAMPLES // self.channels, "float32", True)):
                self._callbacks.check()
                yield DecodedAudio(done, rate, full_scale(frames.T), centre)
                done += len(frames)
        self._callbacks.check()
        if done < sound.frames and sound.format == "FLAC":
            return (yield from self._salvage(done, notes))
        if done < sound.frames < _UNKNOWN_FRAMES or any(
            over > 1 for over in self._over(_DATA_SIZE)
        ):
            notes.note(Fault.CUT, done / rate)
        elif self._has_more():
            notes.note(Fault.UNREAD, done / rate)
        return done / rate

    def close(self) -> None:
        self._sound.close()

    def _has_more(self) -> bool:
        """Whether the file goes on past what its header accounts for."""
        if self._sound.format != "FLAC":
            return any(over < -_MAX_TAG_BYTES for over in self._over(_FILE_SIZE))
        read = self._callbacks.tell() or os.lseek(self._sound.name, 0, os.SEEK_CUR)
        return self._span.size - read > _MAX_TAG_BYTES

    def _over(self, pattern: re.Pattern[str]) -> list[int]:
        """By how many bytes each stated size is too large."""
        sizes = [(int(said), int(real)) for said, real in pattern.findall(self._sound.extra_info)]
        return [said - real for said, real in sizes if not is_placeholder(said)]

    def _salvage(self, done: int, notes: Notes) -> Decoding:
        """What follows `done` frames. libsndfile stops at damage; FFmpeg steps over it."""
        from runner.audio.ffmpeg import FfmpegDecoder

        with closing(FfmpegDecoder(self._span)) as decoder:
            end = done
            for chunk in decoder.chunks(done / self._sound.samplerate, notes):
                stale = max(done - chunk.start, 0)
                if stale < chunk.planes.shape[1]:
                    yield chunk._replace(start=chunk.start + stale, planes=chunk.planes[:, stale:])
                    end = chunk.start + chunk.planes.shape[1]
        return end / int(self._sound.samplerate)
