"""Compressed audio and video containers: a track's frames as chunks, from any time on."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import av
import numpy as np

from runner.audio import headers
from runner.audio.clock import MAX_JITTER, Clock, FrameTiming
from runner.audio.decoded import (
    BLOCK_SAMPLES,
    DecodedAudio,
    Decoding,
    Undecodable,
    centre_of,
    check_layout,
    full_scale,
)
from runner.audio.demuxer import UNPARSED, Demuxer, Frames
from runner.audio.joins import MAX_SEARCHED_BYTES, Link
from runner.audio.notes import Fault, Notes
from runner.audio.options import MAX_SECONDS
from runner.audio.stream import FileSlice, Stream

# These state their length; for the rest FFmpeg measures or guesses it.
_STATE_LENGTH = {"aiff", "ape", "avi", "flac", "flv", "matroska", "mov", "tta", "wv"}
_SLACK = 0.5  # seconds by which a whole file may fall short of its stated length
# A timestamp in these is found by an index or by bisection, and means the same throughout.
_SEEKABLE = {"ape", "asf", "flac", "flv", "matroska", "mov", "ogg", "tta", "wv"}
_WARM_UP = 1.0  # seconds decoded before the start, since a frame depends on those before it
_SEEK_MARGINS = (0.0, 5.0, 60.0)  # seconds; a seek may land late, and is then tried further back
_LIVE_SECONDS = 0.1  # of a pipe's sound in a chunk
_MAX_HEADER_BYTES = 1536  # before the first packet, beside tags and the codec's own header
_MAX_JUNK_BYTES = 4096  # before a first frame: padding, or the frame in which a capture began
_MAX_TRAILER_BYTES = 8192  # after the last one, in a format that keeps no index there
_MANY_FAILURES = 8  # at the end; fewer are what a cut leaves
_TYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}


class FfmpegDecoder:
    def __init__(self, stream: Stream, track: int | None = None, stale: bool = False) -> None:
        """`stale` says that a WAV's samples go on past the size in its header."""
        self._stream = stream
        self._options = {"ignore_length": "1"} if stale else {}
        self._tag_bytes = headers.id3_size(stream) or headers.flac_header_size(stream)
        xing = headers.xing(stream)
        is_streamed_avi = stream.peek(12) == b"RIFF\xff\xff\xff\xffAVI "  # its length is made up
        asf = stream.peek(4096) if stream.peek(16) == headers.ASF_START else b""
        # Only without the parser do ADTS packets say where they lie, which shows a loss. A file
        # is first opened with it, for a guess at its duration.
        if stream.size is None and headers.is_adts(stream):
            self._options = UNPARSED
        self._demuxer = demuxer = Demuxer(stream, track, self._options)
        container = demuxer.container
        length = container.duration or 0
        self.duration = length / av.time_base if length > 0 else None
        self.channels = max(demuxer.track.codec_context.layout.nb_channels, 1)
        self.tracks: Sequence[str] = [_label(each) for each in container.streams.audio]
        self.track = container.streams.audio.index(demuxer.track) + 1
        if rate := demuxer.track.codec_context.sample_rate:
            check_layout(rate, self.channels)

        self._stated: float | None = None  # seconds that the file says it has
        if asf:
            self._stated = headers.asf_duration(asf)
        elif demuxer.format == "mp3" and xing and rate:
            self._stated = xing.frames * (1152 if rate >= 32_000 else 576) / rate
        elif demuxer.format in _STATE_LENGTH and not (is_streamed_avi or self._is_guessed()):
            self._stated = self.duration
        if demuxer.format == "aac" and isinstance(stream, FileSlice):
            self._options = UNPARSED
            self._reopen()

    def chunks(self, start: float, notes: Notes) -> Decoding:
        frames = self._demuxer.frames()
        if (first := next(frames, None)) is None:
            raise Undecodable("none of its audio can be decoded")
        clock: Clock[av.AudioFrame] = Clock(self._origin(first[0], notes), first[0].stamp, notes)
        frames = chain([first], frames)
        if start > clock.due + first[0].seconds + 2 * _WARM_UP:
            clock.pass_over(first[0])
            frames = self._frames_from(start, clock)
        live = not isinstance(self._stream, FileSlice)
        yield from _gathered(clock.place(frames), live)
        if fault := self._fault_at_end(clock):
            notes.note(fault, clock.due)
        others_end = min(self._demuxer.others_end + clock.offset, self.duration or MAX_SECONDS)
        return clock.end if clock.was_reset else max(clock.end, others_end)

    def close(self) -> None:
        self._demuxer.container.close()

    def _reopen(self) -> None:
        self.close()
        self._demuxer = Demuxer(self._stream, self.track, self._options)

    def _is_guessed(self) -> bool:
        """Whether the duration is just the size over the bit rate, for want of a stated one."""
        container = self._demuxer.container
        codecs = filter(None, (each.codec_context for each in container.streams))
        bit_rate = sum(filter(None, (codec.bit_rate for codec in codecs)))
        return self._demuxer.format != "mov" and 0 <= container.bit_rate - bit_rate < bit_rate / 500

    def _origin(self, first: FrameTiming, notes: Notes) -> float:
        """The timestamp of time 0: where the earliest track starts, as players have it."""
        demuxer, container = self._demuxer, self._demuxer.container
        junk = (demuxer.first_byte or 0) - self._tag_bytes
        if demuxer.format in ("aac", "mp3") and junk > _MAX_JUNK_BYTES:
            notes.note(Fault.LOSS, 0)
        if first.stamp is None:
            return 0.0
        if demuxer.format == "flac":  # whose frames keep their numbers when a part is copied out
            if not first.stamp or (junk <= 0 and not first.fault):
                return first.stamp
            notes.note(Fault.DAMAGE, 0, first.stamp)
            return 0.0
        start = container.start_time
        origin = first.stamp if start is None else start / av.time_base
        if len(container.streams) > 1:
            return origin
        tags = sum(map(len, [*container.metadata.values(), *demuxer.track.metadata.values()]))
        header = (demuxer.first_byte or 0) - tags - len(demuxer.track.codec_context.extradata or "")
        if origin > MAX_JITTER and header > _MAX_HEADER_BYTES and demuxer.format != "mov":
            notes.note(Fault.LOSS, 0)  # a late start after bytes that nothing explains
        # Sound alone is not late: that is its codec's delay.
        return first.stamp if first.stamp - origin <= MAX_JITTER and not first.fault else origin

    def _frames_from(self, start: float, clock: Clock[av.AudioFrame]) -> Frames:
        """The frames that end after `start`, with `clock` set for the first of them."""
        # The last frames of a file are always decoded, since they may be trimmed.
        target = min(start, self._stated or self.duration or start) - _WARM_UP
        frames = self._seek(start, target, clock)
        if frames is None:
            if self._demuxer.stamped or self._demuxer.format == "mp3":
                until = min(start, self._stated or start) - _WARM_UP
                for piece in self._demuxer.undecoded():
                    if max(clock.due, clock.time_of(piece)) + piece.seconds > until:
                        break
                    clock.pass_over(piece)
            frames = self._demuxer.frames()
        for count, (piece, frame) in enumerate(frames):
            if clock.time_of(piece) + piece.seconds > start:
                return chain([(piece, frame)], frames)
            clock.pass_over(piece, settle=count > 0)
        return frames

    def _seek(self, start: float, target: float, clock: Clock[av.AudioFrame]) -> Frames | None:
        """The frames from `target` or a little before. None leaves the demuxer near the start."""
        seekable = self._demuxer.format in _SEEKABLE and not self._demuxer.is_paged
        if not seekable or not isinstance(self._stream, FileSlice):
            return None
        for margin in _SEEK_MARGINS:
            if target - margin < clock.due or not self._demuxer.seek(
                target - margin - clock.offset
            ):
                break
            first = next(frames := self._demuxer.frames(), None)
            if first is None or first[0].stamp is None:
                continue
            if clock.due <= clock.time_of(first[0]) <= start - _WARM_UP / 2:
                return chain([first], frames)
        self._reopen()
        next(self._demuxer.frames(), None)
        return None

    def _fault_at_end(self, clock: Clock[av.AudioFrame]) -> Fault | None:
        demuxer, stream = self._demuxer, self._stream
        reached = max(clock.due - min(clock.offset, 0), demuxer.others_end)
        is_short = bool(self._stated and reached < self._stated - _SLACK and not clock.was_reset)
        if is_short and (not demuxer.stamped or demuxer.format == "avi"):  # AVI counts its packets
            return None if clock.has_lost else Fault.SHORT
        if demuxer.format == "ogg" and isinstance(stream, FileSlice | Link):
            tail = stream.tail(headers.MAX_OGG_PAGE)
            is_short |= not headers.ogg_is_whole(tail, bytes(demuxer.last_packet))
            if len(demuxer.container.streams) == 1 and not clock.was_reset:
                end = headers.ogg_last_sample(tail) * float(demuxer.track.time_base or 0)
                is_short |= reached < end - _SLACK
        if is_short:
            return Fault.UNREAD if demuxer.failures >= _MANY_FAILURES else Fault.CUT
        if demuxer.fault not in (None, Fault.JOIN) and (demuxer.stamped or not self._stated):
            return Fault.UNREAD if demuxer.failures >= _MANY_FAILURES else Fault.CUT
        if demuxer.format == "mpegts" and demuxer.strays >= _MANY_FAILURES:
            return Fault.UNREAD  # another file was joined on, with its sound under another number
        return Fault.UNREAD if isinstance(stream, FileSlice) and self._left_unread(stream) else None

    def _left_unread(self, span: FileSlice) -> bool:
        """Whether more bytes follow the last packet than an index or tags would take."""
        name = self._demuxer.format
        if name == "mov":
            end = max((end for _, _, end in headers.mp4_boxes(span)), default=0)
            # An index at the start accounts for all the sound, but fragments list themselves.
            fragments = any(kind == b"moof" for kind, _, _ in headers.mp4_boxes(span))
            return fragments and span.size - end > 8
        left = span.size - self._demuxer.last_byte
        if name in ("mpeg", "mpegts") or (name in ("flv", "matroska") and not self._stated):
            return left > _MAX_TRAILER_BYTES + span.size / 100
        if name == "aac":
            return left > _MAX_TRAILER_BYTES and b"APETAGEX" not in span.tail(160)
        return span.size > MAX_SEARCHED_BYTES and left > span.size / 10


def _label(track: av.AudioStream) -> str:
    """What tells a track from the others, fit to be printed."""
    names = (track.language if track.language != "und" else None, track.metadata.get("title"))
    return "".join(filter(str.isprintable, ", ".join(filter(None, names))))[:40]


def _gathered(
    placed: Iterator[tuple[float, bool, av.AudioFrame]], live: bool
) -> Iterator[DecodedAudio]:
    """Frames that follow each other, joined in C: NumPy takes longer over one than the codec."""
    queue, start, full = av.AudioFifo(), 0, 0
    for time, jumped, frame in placed:
        frame.pts = None
        if full and not jumped:
            try:
                queue.write(frame)
            except ValueError:  # the rate, the channels or the sample type has changed
                jumped = True
        if jumped or not full:
            yield from _drained(queue, start)
            queue, start = av.AudioFifo(), round(time * frame.sample_rate)
            queue.write(frame)
            full = BLOCK_SAMPLES // frame.layout.nb_channels
            full = int(_LIVE_SECONDS * frame.sample_rate) if live else full
        if (count := queue.samples) >= full:
            yield from _drained(queue, start)
            start += count
    yield from _drained(queue, start)


def _drained(queue: av.AudioFifo, start: int) -> Iterator[DecodedAudio]:
    if frame := queue.read():
        channels, dtype = frame.layout.nb_channels, _TYPES[frame.format.packed.name]
        planes: Sequence[Any] = frame.planes[:channels]
        if frame.format.is_planar:
            samples = np.stack([np.frombuffer(plane, dtype, frame.samples) for plane in planes])
        else:
            samples = np.frombuffer(planes[0], dtype, frame.samples * channels)
            samples = samples.reshape(-1, channels).T
        names = [channel.name for channel in frame.layout.channels] if channels > 2 else []
        if frame.format.name != "fltp":  # which most codecs give, and which is ready
            samples = full_scale(samples)
        yield DecodedAudio(start, frame.sample_rate, samples, centre_of(channels, names))
