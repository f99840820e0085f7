"""Finding the files that were joined into one, by `cat` or as the links of a chained Ogg.

A decoder that is given them all stops after the first, or decodes the next by the first's header.
"""

import re
import zlib
from collections.abc import Iterator
from itertools import pairwise

from runner.audio.headers import ASF_START, MAX_OGG_PAGE, OGG_START, mp4_boxes, xing
from runner.audio.stream import FileSlice, Stream

# A larger file is not searched, which would cost more than seeking in it. Ogg always is.
MAX_SEARCHED_BYTES = 32 << 20
_STARTS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        rb"RIFF....WAVE(?:fmt |LIST|JUNK|bext)",
        rb"RIFF....AVI LIST",
        rb"FORM....AIF[FC]",
        rb"fLaC[\0\x80]\0\0\x22",
        rb"caff\0\x01\0\0desc",
        rb"FLV\x01.\0\0\0\x09",
        rb"\x1aE\xdf\xa3.{1,40}?(?:webm|matroska)",
        re.escape(ASF_START),
    )
]
_OGG_START = re.compile(re.escape(OGG_START))
_MAX_OGG_TRACKS = 32
_TS_PACKET, _TS_END_BYTES = 188, 1 << 20
# A packet that starts a programme's table of tracks, and the table's first bytes.
_TS_TABLE = re.compile(rb"G[\x40-\x5f].[\x10-\x1f]\0\x02(\xb0.{14})", re.DOTALL)
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def split_file(span: FileSlice) -> list[FileSlice]:
    return [span.cut(*ends) for ends in pairwise([0, *_joins(span), span.size])]


def _joins(span: FileSlice) -> Iterator[int]:
    head = span.at(0, 64)
    if head.startswith(OGG_START):
        for before, start in pairwise(span.find(_OGG_START)):
            # The tracks of one link have their first pages side by side.
            if start != before + _page_size(span.at(before, 282)):
                yield start
    elif head[4:8] == b"ftyp":
        yield from (start for kind, start, _ in mp4_boxes(span) if kind == b"ftyp" and start)
    elif pattern := next((each for each in _STARTS if each.match(head)), None):
        if span.size <= MAX_SEARCHED_BYTES:
            yield from filter(None, span.find(pattern))
    elif span.at(0, 3 * _TS_PACKET)[::_TS_PACKET] == b"GGG":
        yield from _ts_joins(span)
    else:
        yield from _mp3_joins(span)


def _ts_joins(span: FileSlice) -> Iterator[int]:
    """Where the table of tracks changes under the same version, so that a demuxer ignores it.

    Joins of like files need no cut: their clock is reset or leaps, and that is warned of.
    """
    if span.size > MAX_SEARCHED_BYTES:
        ends = (span.at(0, _TS_END_BYTES), span.tail(_TS_END_BYTES))
        first, last = (set(_TS_TABLE.findall(end)) for end in ends)
        if first & last:
            return
    known: dict[bytes, bytes] = {}
    for start in span.find(_TS_TABLE):
        packet = span.at(start, _TS_PACKET)
        name, table = packet[1:3] + packet[8:11], packet[5 : 8 + packet[7]]
        if _is_intact(table) and known.setdefault(name, table) != table:
            known = {name: table}
            yield max(start - _TS_PACKET, 0)  # with the table of programmes before it


def _is_intact(table: bytes) -> bool:
    """By MPEG's CRC-32, which is zlib's with the bits of each byte reversed."""
    return zlib.crc32(table.translate(_REVERSED_BITS)) == 0xFFFFFFFF


def _mp3_joins(span: FileSlice) -> Iterator[int]:
    start = 0
    while (header := xing(span.cut(start))) and header.end:
        start += header.end
        start += 128 * (span.at(start, 3) == b"TAG")
        rest = span.cut(min(start, span.size))
        tagged = rest.peek(3) == b"ID3" and rest.tail(10)[:3] != b"3DI"  # not a tag at the end
        if not (tagged or xing(rest)):
            return
        yield start


def _page_size(head: bytes) -> int:
    segments = sum(head[26:27])
    return 27 + segments + sum(head[27 : 27 + segments])


def split_pipe(pipe: Stream) -> Iterator[Stream]:
    """Each lasts until the next is asked for. WAVs are told apart by their own decoder."""
    head = pipe.peek(64)
    found = next(filter(None, (each.match(head) for each in [_OGG_START, *_STARTS])), None)
    if not found or head.startswith(b"RIFF"):
        yield pipe
        return
    while pipe.peek(1):
        yield (link := Link(pipe, found[0]))
        link.skip(2**63)


class Link(Stream):
    """A pipe that stands at `mark`, up to where that comes again."""

    def __init__(self, pipe: Stream, mark: bytes) -> None:
        super().__init__(self._next)
        self._pipe, self._mark = pipe, mark
        self._tail = b""  # enough of what was read to hold an Ogg page
        self._opening = 0 if mark == OGG_START else len(mark)  # bytes in which the mark is its own
        for _ in range(_MAX_OGG_TRACKS):
            if pipe.peek(self._opening + len(OGG_START))[self._opening :] == OGG_START:
                self._opening += _page_size(pipe.peek(self._opening + 282)[self._opening :])

    def tail(self, count: int) -> bytes:
        return self._tail[-count:]

    def _next(self, count: int) -> bytes:
        count = min(count, self._opening or self._before_mark())
        data = self._pipe.read(count) if count else b""
        self._opening = max(self._opening - len(data), 0)
        self._tail = (self._tail + data)[-MAX_OGG_PAGE:]
        return data

    def _before_mark(self) -> int:
        """How many bytes can be given now. It waits for more only where a mark may be starting."""
        data = self._pipe.arrived(1)
        if self._mark.startswith(data):
            data = self._pipe.arrived(len(self._mark))
        if (found := data.find(self._mark)) >= 0:
            return found
        sizes = range(min(len(self._mark), len(data)) - 1, 0, -1)
        return len(data) - next((size for size in sizes if data.endswith(self._mark[:size])), 0)
