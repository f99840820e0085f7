"""What a file's own structure says about its length, where the libraries do not tell."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from runner.audio.stream import FileSlice, Stream

OGG_START = b"OggS\0\2" + bytes(8)  # the first page of a logical stream
ASF_START = bytes.fromhex("3026b2758e66cf11a6d900aa0062ce6c")
MAX_OGG_PAGE = 65_307  # bytes

_MAX_OGG_TRAILER = 256  # bytes after the last packet: empty closing pages, an ID3v1 tag
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MAX_ID3_TAGS, _MAX_FLAC_BLOCKS, _MAX_TAG_BYTES = 8, 64, 1 << 24
_XING = re.compile(
    rb"\xff[\xe0-\xff].{11,36}?(?:Xing|Info)\0\0\0[\3\7\x0b\x0f](....)(....)", re.DOTALL
)
_ID3 = re.compile(rb"ID3[\2-\4]")
_BOX = re.compile(rb"....[\xa9\w ][\w ]{3}", re.DOTALL)


class Xing(NamedTuple):
    """The first frame of an MP3 that states its length."""

    frames: int
    end: int  # bytes from the start of the file to the end of its last frame


def id3_size(stream: Stream) -> int:
    """Bytes of ID3v2 tags at the start."""
    size = 0
    for _ in range(_MAX_ID3_TAGS):
        if size >= _MAX_TAG_BYTES or not _ID3.match(head := stream.peek(size + 10)[size:]):
            break
        size += 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:])))
    return size


def is_adts(stream: Stream) -> bool:
    tags = min(id3_size(stream), _MAX_TAG_BYTES)
    return re.match(rb"\xff[\xf0\xf1\xf8\xf9]", stream.peek(tags + 2)[tags:]) is not None


def xing(stream: Stream) -> Xing | None:
    tags = id3_size(stream)
    found = _XING.match(stream.peek(tags + 64), tags) if tags < _MAX_TAG_BYTES else None
    if not found:
        return None
    return Xing(int.from_bytes(found[1], "big"), tags + int.from_bytes(found[2], "big"))


def asf_duration(head: bytes) -> float | None:
    """The stated seconds. FFmpeg guesses instead, once the file's size is not the stated one."""
    fields = head.partition(_ASF_PROPERTIES)[2][48:76]
    if len(fields) < 28:
        return None
    ticks, _, preroll_ms, flags = struct.unpack("<QQQI", fields)
    return None if flags & 1 else ticks / 1e7 - preroll_ms / 1e3  # the flag marks a broadcast


def flac_header_size(stream: Stream) -> int:
    """Bytes before a FLAC's first frame; 0 for anything else."""
    if stream.peek(4) != b"fLaC":
        return 0
    size = 4
    for _ in range(_MAX_FLAC_BLOCKS):
        head = stream.peek(size + 4)[size:]
        size += 4 + int.from_bytes(head[1:], "big")
        if size >= _MAX_TAG_BYTES or not head or head[0] & 0x80:  # the flag marks the last block
            break
    return size


def flac_is_whole(span: FileSlice) -> bool:
    """Whether a FLAC starts with frame 0, and ends with the one that its length calls for."""
    if not re.match(rb"\xff\xf8..\0", span.at(flac_header_size(span), 5), re.DOTALL):
        return False
    info = span.at(8, 18)
    block_size, largest_frame = int.from_bytes(info[2:4], "big"), int.from_bytes(info[7:10], "big")
    length = int.from_bytes(info[13:18], "big") % 2**36
    if not block_size or not 0 <= (last := (length - 1) // block_size) < 0x110000:
        return False
    number = chr(last).encode(errors="surrogatepass")  # frames are numbered in UTF-8
    tail = span.tail(largest_frame + 128)  # with room for an ID3v1 tag
    return re.search(rb"\xff\xf8.." + re.escape(number), tail, re.DOTALL) is not None


def ogg_is_whole(tail: bytes, last_packet: bytes) -> bool:
    """Whether the last page is all there, and was read. Segmenters leave it unmarked."""
    unread = tail.rpartition(last_packet[-16:] or b"OggS")[2].partition(b"OggS\0")[2]
    if len(unread) > _MAX_OGG_TRAILER:
        return False
    page = tail.rpartition(b"OggS\0")[2]
    if len(page) < 22:
        return False
    body = 22 + page[21]
    spare = len(page) - body - sum(page[22:body])
    return spare == 0 or (spare > 0 and bool(page[0] & 4))


def ogg_last_sample(tail: bytes) -> int:
    """The last page's granule position, which for audio counts samples."""
    return int.from_bytes(tail.rpartition(b"OggS\0")[2][1:9], "little", signed=True)


def mp4_boxes(span: FileSlice) -> Iterator[tuple[bytes, int, int]]:
    """The type, start and end of each top-level box, until something that is not one."""
    start = 0
    while _BOX.match(head := span.at(start, 16)):
        size = int.from_bytes(head[:4], "big") or span.size - start
        if size == 1:
            size = int.from_bytes(head[8:], "big")
        if size < 8:
            return
        yield head[4:8], start, start + size
        start += size
