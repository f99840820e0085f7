"""Plain WAV and headerless PCM.

Read here because the libraries wait to fill a buffer, which delays a live pipe, and believe the
sizes that a writer who cannot seek leaves in the header, which ends a long stream early.
"""

import re
import struct
from collections.abc import Generator
from typing import NamedTuple

import numpy as np

from runner.audio.decoded import (
    BLOCK_SAMPLES,
    CUT_SHORT,
    Chunk,
    Decoded,
    Undecodable,
    Warn,
    check_layout,
    full_scale,
)
from runner.audio.stream import Stream

_INTEGER, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
# By format code and bytes a sample. Three bytes are widened to four.
_TYPES = {
    (_INTEGER, 1): "u1",
    (_INTEGER, 2): "<i2",
    (_INTEGER, 3): "<i4",
    (_INTEGER, 4): "<i4",
    (_FLOAT, 4): "<f4",
    (_FLOAT, 8): "<f8",
}
# A header with more than this before its samples is left to the libraries.
_MAX_CHUNKS, _MAX_HEADER_BYTES = 256, 1 << 20
_MAX_TRAILER_BYTES = 4096  # of tags between one WAV's samples and the next one's header
_NEXT_WAV = re.compile(rb"RIFF....WAVE", re.DOTALL)


class Layout(NamedTuple):
    """The defaults describe raw 16-bit mono."""

    rate: int
    channels: int = 1
    code: int = _INTEGER
    width: int = 2  # bytes a sample
    start: int = 0  # bytes before the first sample
    size: int | None = None  # bytes of samples; None means to the end


def is_placeholder(size: int) -> bool:
    """Whether a 32-bit size means "unknown": ffmpeg writes 4 GiB, sox and arecord about 2."""
    return min(abs(size - 2**31), abs(size - 2**32)) <= 2**16


def wav_layout(stream: Stream) -> Layout | None:
    """The layout of an uncompressed WAV, or None for anything else. Consumes nothing."""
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
            return layout._replace(start=start, size=size) if layout else None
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
    if code == _EXTENSIBLE:
        code = int.from_bytes(body[24:26], "little")
    check_layout(rate, channels)
    width = (bits + 7) // 8
    if (code, width) not in _TYPES or frame_bytes != width * channels:
        return None
    return Layout(rate, channels, code, width)


def decode(stream: Stream, layout: Layout, warn: Warn) -> Decoded:
    size = layout.size
    if stream.size is not None:
        there = stream.size - layout.start
        if size is not None and there - size >= 2**32:  # the 32-bit size wrapped round
            layout = layout._replace(size=None)
        size = there if layout.size is None else min(layout.size, there)
    duration = None if size is None else size // (layout.width * layout.channels) / layout.rate
    return Decoded(duration, _joined(stream, layout, warn))


def _blocks(stream: Stream, layout: Layout, warn: Warn) -> Generator[Chunk, None, None]:
    if layout.start:
        stream.read(layout.start)  # all of it has been peeked at
    left = 2**63 if layout.size is None else layout.size
    pending = b""
    while left and (data := stream.read(min(left, BLOCK_SAMPLES * layout.width))):
        left -= len(data)
        pending += data
        whole = len(pending) - len(pending) % (layout.width * layout.channels)
        octets, pending = np.frombuffer(pending, np.uint8, whole), pending[whole:]
        if layout.width == 3:
            octets = np.pad(octets.reshape(-1, 3), ((0, 0), (1, 0)))
        samples = full_scale(octets.view(_TYPES[layout.code, layout.width]))
        yield Chunk(layout.rate, samples.reshape(-1, layout.channels))
    if left and layout.size is not None:
        warn(CUT_SHORT)


def _joined(stream: Stream, first: Layout, warn: Warn) -> Generator[Chunk, None, None]:
    """Goes on through any WAVs that follow, as `cat` leaves them."""
    layout: Layout | None = first
    while layout:
        yield from _blocks(stream, layout, warn)
        if layout.size is None:
            return
        if found := _NEXT_WAV.search(stream.peek(_MAX_TRAILER_BYTES)):
            stream.read(found.start())
        layout = wav_layout(stream) if found else None
