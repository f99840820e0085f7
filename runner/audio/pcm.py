"""Plain WAV, headerless PCM and arrays.

Read here because the libraries wait to fill a buffer, which delays a live pipe, and believe the
sizes that a writer who cannot seek leaves in the header, which ends a long stream early.
"""

import re
import struct
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.audio.decoded import (
    BLOCK_SAMPLES,
    DecodedAudio,
    Decoding,
    Samples,
    Undecodable,
    centre_of,
    check_layout,
    full_scale,
)
from runner.audio.headers import id3_size
from runner.audio.notes import Fault, Notes
from runner.audio.options import SAMPLE_RATE
from runner.audio.stream import FileSlice, Stream

_INTEGER, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
# By format code and bytes a sample. Three bytes are widened to four.
_TYPES = {
    (_INTEGER, 1): "u1",
    (_INTEGER, 2): "<i2",
    (_INTEGER, 3): "<i4",
    (_INTEGER, 4): "<i4",
    (_INTEGER, 8): "<i8",
    (_FLOAT, 4): "<f4",
    (_FLOAT, 8): "<f8",
}
# A header with more than this before its samples is left to the libraries.
_MAX_CHUNKS, _MAX_HEADER_BYTES = 256, 1 << 20
_MAX_TRAILER_BYTES = 4096  # of tags between one WAV's samples and the next one's header
_NEXT_WAV = re.compile(rb"(?:RIFF|RF64)....WAVE", re.DOTALL)
_MIN_STALE_BYTES = 512  # fewer after the samples are stray bytes: 32 ms of a telephone call
# What may follow the samples, perhaps after a byte of padding. Taggers and `cat` add the known
# ones without telling the header.
_KNOWN_CHUNK = re.compile(
    rb".?(RIFF|RF64|LIST|id3 |ID3|TAG|APETAGEX|JUNK|PAD |cue |bext|iXML|_PMX|smpl)", re.DOTALL
)
_ANY_CHUNK = re.compile(rb"\0?[\w ]{4}...\0", re.DOTALL)
_SPEAKERS = ("FL", "FR", "FC")  # the lowest bits of a channel mask


class Layout(NamedTuple):
    """The defaults describe raw 16-bit mono."""

    rate: int
    channels: int = 1
    code: int = _INTEGER
    width: int = 2  # bytes a sample
    start: int = 0  # bytes before the first sample
    size: int | None = None  # bytes of samples; None means to the end
    trailer: bool = False  # whether the header counts other chunks after the samples
    centre: int | None = None

    @property
    def frame_bytes(self) -> int:
        return self.width * self.channels

    @property
    def is_plain(self) -> bool:
        """Whether it is read here. The libraries read the rest."""
        return (self.code, self.width) in _TYPES


def is_placeholder(size: int) -> bool:
    """Whether a 32-bit size means "unknown": ffmpeg writes 4 GiB, sox and arecord about 2."""
    return min(abs(size - 2**31), abs(size - 2**32)) <= 2**16


def wav_layout(stream: Stream) -> Layout | None:
    """The layout of a WAV, or None for anything else. Consumes nothing."""
    head = stream.peek(12)
    if head[:4] not in (b"RIFF", b"RF64", b"BW64") or head[8:] != b"WAVE":
        return None
    total = int.from_bytes(head[4:8], "little")
    layout, long_size, end = None, 0, 12
    for _ in range(_MAX_CHUNKS):
        start = end + 8
        tag, size = struct.unpack_from("<4sI", _header(stream, start), end)
        if tag == b"data":
            # A size of 0 is true only where the file's own size says that other chunks follow.
            unknown = is_placeholder(size or total) or (size == 0 and total + 8 <= start)
            size = long_size if unknown and 0 < long_size < 2**62 else None if unknown else size
            trailer = size is not None and total > start + size
            return layout._replace(start=start, size=size, trailer=trailer) if layout else None
        end = start + size + size % 2
        if end > _MAX_HEADER_BYTES or not tag.isascii() or not tag.decode().isprintable():
            return None
        body = _header(stream, end)[start:]
        if tag == b"ds64":
            long_size = int.from_bytes(body[8:16], "little")
        elif tag == b"fmt " and not (layout := _format(body)):
            return None
    return None


def _header(stream: Stream, count: int) -> bytes:
    if len(head := stream.peek(count)) < count:
        raise Undecodable("it ends inside its WAV header")
    return head


def _format(body: bytes) -> Layout | None:
    if len(body) < 16:
        return None
    code, channels, rate, _, frame_bytes, bits = struct.unpack_from("<HHIIHH", body)
    mask = 0
    if code == _EXTENSIBLE:
        mask, code = (int.from_bytes(part, "little") for part in (body[20:24], body[24:26]))
    check_layout(rate, channels)
    width = (bits + 7) // 8
    if frame_bytes != width * channels:
        width = 0  # compressed, or padded in a way that the header does not describe
    names = [name for bit, name in enumerate(_SPEAKERS) if mask >> bit & 1]
    return Layout(rate, channels, code, width, centre=centre_of(channels, names))


def is_stale(span: FileSlice, layout: Layout) -> bool:
    """Whether samples go on past the size in the header, as when a recorder died."""
    if layout.size is None:
        return False
    end = layout.start + layout.size
    wrapped = span.size - end >= 2**32
    return wrapped or _are_samples(span.at(end, _MAX_TRAILER_BYTES), layout)


def _are_samples(following: bytes, layout: Layout) -> bool:
    """Whether the bytes after a WAV's stated samples are more of them, and no chunk or padding."""
    if len(following) < _MAX_TRAILER_BYTES and len(following.strip(b"\0")) < _MIN_STALE_BYTES:
        return False
    return not (_KNOWN_CHUNK.match(following) or (layout.trailer and _ANY_CHUNK.match(following)))


class PcmDecoder:
    tracks: Sequence[str] = ()
    track = 1

    def __init__(self, stream: Stream, layout: Layout) -> None:
        self._stream = stream
        self.channels = layout.channels
        size = layout.size
        if isinstance(stream, FileSlice):
            if is_stale(stream, layout):
                layout = layout._replace(size=None)
            there = stream.size - layout.start
            size = there if layout.size is None else min(layout.size, there)
        self._layout = layout
        self.duration = None if size is None else size // layout.frame_bytes / layout.rate

    def chunks(self, start: float, notes: Notes) -> Decoding:
        """Goes on through any WAVs that follow, as `cat` leaves them."""
        stream, time = self._stream, 0.0
        layout: Layout | None = self._layout
        while layout:
            stream.skip(layout.start)
            first = round(time * layout.rate)
            skipped = max(int(start * layout.rate) - first, 0)
            size = yield from _chunks(stream, layout, first, skipped)
            time += size // layout.frame_bytes / layout.rate
            if size < (layout.size or 0):
                notes.note(Fault.CUT, time)
            try:
                layout = _next_wav(stream)
            except Undecodable:
                notes.note(Fault.UNREAD, time)
                break
        return time

    def close(self) -> None:
        pass


def _next_wav(stream: Stream) -> Layout | None:
    """The WAV that follows the chunks after one's samples. Raises if something else does."""
    for _ in range(_MAX_CHUNKS):
        following = stream.peek(_MAX_TRAILER_BYTES)
        if found := _NEXT_WAV.search(following):
            stream.skip(found.start())
            if (layout := wav_layout(stream)) and layout.is_plain:
                return layout
            break
        if len(following) < _MAX_TRAILER_BYTES or following.lstrip(b"\0").startswith(b"APETAGEX"):
            return None
        if not following[0]:
            stream.skip(len(following) - len(following.lstrip(b"\0")))
        elif tags := id3_size(stream):
            stream.skip(tags)
        elif _ANY_CHUNK.match(following):
            stream.skip(8 + int.from_bytes(following[4:8], "little"))
        else:
            break
    else:
        return None
    raise Undecodable("it goes on in another format")


def _chunks(
    stream: Stream, layout: Layout, first: int, skipped: int
) -> Generator[DecodedAudio, None, int]:
    """One WAV from its frame `skipped`, with its frame 0 at `first`. Returns its size in bytes."""
    frame_bytes, wanted = layout.frame_bytes, skipped * layout.frame_bytes
    size = 2**63 if layout.size is None else layout.size
    done, pending = 0, b""
    while True:
        if done == size:
            if not _are_samples(stream.peek(_MAX_TRAILER_BYTES), layout):
                return done
            size = 2**63
        if done < wanted:
            count = stream.skip(min(wanted, size) - done)
        else:
            data = stream.read(min(size - done, BLOCK_SAMPLES * layout.width))
            position = first + done // frame_bytes
            count, pending = len(data), pending + data
            if whole := len(pending) - len(pending) % frame_bytes:
                octets, pending = np.frombuffer(pending, np.uint8, whole), pending[whole:]
                yield DecodedAudio(position, layout.rate, _planes(octets, layout), layout.centre)
        if not count:
            return done
        done += count


def _planes(octets: NDArray[np.uint8], layout: Layout) -> Samples:
    if layout.width == 3:
        octets = np.pad(octets.reshape(-1, 3), ((0, 0), (1, 0)))
    samples = octets.view(_TYPES[layout.code, layout.width])
    return full_scale(samples.reshape(-1, layout.channels).T)


class ArrayDecoder:
    """Samples at 16 kHz, shaped (time,) or (time, channels)."""

    tracks: Sequence[str] = ()
    track = 1

    def __init__(self, samples: NDArray[Any]) -> None:
        self._planes = samples[None] if samples.ndim == 1 else samples.T
        self.channels = len(self._planes)
        self.duration: float | None = len(samples) / SAMPLE_RATE

    def chunks(self, start: float, notes: Notes) -> Decoding:
        step, length = BLOCK_SAMPLES // self.channels, self._planes.shape[1]
        for at in range(int(start * SAMPLE_RATE), length, step):
            planes = full_scale(self._planes[:, at : at + step])
            yield DecodedAudio(at, SAMPLE_RATE, planes, centre_of(self.channels))
        return int(length) / SAMPLE_RATE

    def close(self) -> None:
        pass
