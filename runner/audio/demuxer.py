"""One audio track of a container as frames, through PyAV, stepping over whatever is damaged."""

import io
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import av
from av.container import InputContainer

from runner.audio.clock import FrameTiming
from runner.audio.decoded import Undecodable
from runner.audio.notes import Fault
from runner.audio.options import MAX_CHANNELS, MAX_RATE, MIN_RATE
from runner.audio.stream import Callbacks, FileSlice, SeekableCallbacks, Stream

# Only formats that hold their own audio. Playlists, concat lists and the like name other files
# and URLs, so they are not here; nor is any protocol with which one could be opened.
_DEMUXERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dhav,dsf,dss,dts,dtshd,dv,eac3,flac,flv,iff,ilbc,loas,"
    "matroska,mlp,mov,mp3,mpc,mpc8,mpeg,mpegts,mxf,nistsphere,nut,ogg,oma,qcp,rm,shn,sox,tak,"
    "truehd,tta,voc,w64,wav,wtv,wv,xwma"
)
_OPTIONS = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
UNPARSED = {"fflags": "+noparse"}
# PyAV 18 raises on a tag that is not UTF-8 unless told otherwise; 19 dropped the argument.
_LENIENT_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
)
# These store timestamps. For the rest FFmpeg makes them up, with rounding errors that add up.
_STAMPED = {"ape", "asf", "avi", "dhav", "dv", "flac", "flv", "matroska", "mov", "mpeg", "mpegts"}
_STAMPED |= {"mxf", "nut", "ogg", "rm", "tta", "wtv", "wv"}
# Errors in a row after which a demuxer is stuck. Ogg and MPEG-TS pass 64 KiB of damage with each.
_MAX_ERRORS = 10_000
_MAX_AMR_PAUSE_BYTES = 6  # a frame that says "nobody speaks", which FFmpeg does not decode
# The first byte of a frame, in the formats whose decoders take junk without a word.
_OPENERS = {"mp3": b"\xff", "amr": bytes(range(4, 128, 4))}
_MAX_PIPED_TAG_BYTES = 256  # a pipe cannot look back at what was skipped; HLS puts in 73
_MAX_INTERLEAVE = 2.0  # seconds by which the tracks of a broadcast lie apart
_TAG = re.compile(rb"\0*(ID3|TAG|APETAGEX|LYRICSBEGIN)")
_PADDING = re.compile(rb"\0{1,4096}\Z")

Frames = Iterator[tuple[FrameTiming, av.AudioFrame]]


class Demuxer:
    def __init__(self, stream: Stream, track: int | None, options: dict[str, str]) -> None:
        self._stream = stream
        source: Any
        if isinstance(stream, FileSlice):
            self._callbacks: Callbacks = SeekableCallbacks(stream)
            descriptor = stream.descriptor()
            source = self._callbacks if descriptor is None else io.FileIO(descriptor, closefd=False)
        else:
            source = self._callbacks = Callbacks(stream)
        self.container = self._open(source, options)
        try:
            self._callbacks.check()
            self.track = _choose(self.container, track)
        except BaseException:
            self.container.close()
            raise
        self.format = self.container.format.name.partition(",")[0]
        self.stamped = self.format in _STAMPED
        self._codec = self.track.codec_context
        if self._codec.name == "flac":  # it would play a damaged frame as loud noise
            self._codec.options = {"err_detect": "crccheck+explode"}
        self._openers = _OPENERS.get(self.format)
        self._tick = float(self.track.time_base or 0)
        self.first_byte: int | None = None  # where the first packet of any track lies
        self.last_byte = 0  # about where the last one ends
        self.last_packet: Any = b""
        self.others_end = 0.0  # the timestamp at which the other tracks end
        self.fault: Fault | None = None  # what has been passed over since the last frame
        self.failures = 0  # in how many packets
        self._pause = 0.0  # their seconds
        self._is_contiguous = options == UNPARSED  # only tags should lie between its packets
        self.strays = 0  # other tracks' packets since this one's last, stamped long before it
        self._packets = self._demux()
        # FFmpeg times these by the page before, which is wrong after a loss or a seek.
        self.is_paged = self.format == "ogg" and self._codec.name not in ("opus", "vorbis")
        if self.is_paged:
            self._packets = self._timed_by_page(self._packets)

    def _open(self, source: Any, options: dict[str, str]) -> InputContainer:
        try:
            container: InputContainer = av.open(
                source, "r", container_options=_OPTIONS | options, **_LENIENT_TAGS
            )
        except (av.FFmpegError, OSError, ValueError) as error:
            self._callbacks.check()
            raise Undecodable(
                "it is not audio or video in a known format, or its header is damaged"
                + ("; headerless PCM needs `raw_rate=HZ`" if self._stream.size is None else "")
            ) from error
        return container

    def seek(self, stamp: float) -> bool:
        """Go to about `stamp`, and say whether that worked."""
        try:
            self.container.seek(int(stamp * av.time_base))
        except av.FFmpegError:
            self._callbacks.check()
            return False
        self._packets = self._demux()
        self.fault, self.failures = None, 0
        return True

    def undecoded(self) -> Iterator[FrameTiming]:
        """A piece for each packet, at a fraction of the cost. `frames` goes on from the last."""
        self._codec.flush_buffers()
        for packet in (packets := self._packets):
            self._packets = chain([packet], packets)
            if not packet.duration:
                return
            if self._openers and memoryview(packet)[0] not in self._openers:
                self._fail(packet, 0)
            stamp = packet.pts * self._tick if self.stamped and packet.pts is not None else None
            yield FrameTiming(stamp, packet.duration * self._tick, self._pause, self.fault)
            self.fault, self.failures, self._pause = None, 0, 0.0

    def frames(self) -> Frames:
        decode, tick, stamped = self._codec.decode, self._tick, self.stamped
        openers = self._openers
        for packet in self._packets:
            try:
                frames = decode(packet)
            except av.FFmpegError:
                self._fail(packet, (packet.duration or 0) * tick)
                continue
            if openers and packet.size and memoryview(packet)[0] not in openers:
                self._fail(packet, 0)
            for frame in frames:
                rate, pts = frame.sample_rate, frame.pts
                if not (MIN_RATE <= rate <= MAX_RATE and frame.layout.nb_channels <= MAX_CHANNELS):
                    self._fail(packet, 0)
                    continue
                stamp = pts * tick if stamped and pts is not None else None
                yield FrameTiming(stamp, frame.samples / rate, self._pause, self.fault), frame
                self.fault, self.failures, self._pause = None, 0, 0.0

    def _fail(self, packet: Any, seconds: float) -> None:
        self._pause += seconds
        if self._codec.name.startswith("amr") and packet.size <= _MAX_AMR_PAUSE_BYTES:
            return
        if not self.fault:
            is_tag = not self.stamped and (_TAG.match(packet) or _PADDING.match(packet))
            self.fault = Fault.JOIN if is_tag else self._damage()
        self.failures += 1

    def _damage(self) -> Fault:
        return Fault.DAMAGE if self.stamped else Fault.LOSS

    def _demux(self) -> Iterator[Any]:
        """The track's packets, and an empty one that drains the decoder."""
        index, errors = self.track.index, 0
        own: Any = None  # the track's last packet
        while errors < _MAX_ERRORS:
            try:
                for packet in self.container.demux():  # all, as a stated length is the longest's
                    self._callbacks.check()
                    if not packet.size:
                        continue
                    errors, self.last_packet = 0, packet
                    position = packet.pos
                    if position is not None and (position > self.last_byte or not position):
                        self._skipped_to(position)
                    self.last_byte += packet.size
                    if packet.stream_index == index:
                        own, self.strays = packet, 0
                        yield packet
                    elif packet.pts is not None and (base := packet.time_base):
                        end = (packet.pts + (packet.duration or 0)) * float(base)
                        self.others_end = max(self.others_end, end)
                        if own is not None and own.pts is not None:
                            self.strays += end < own.pts * self._tick - _MAX_INTERLEAVE
                break
            except IndexError:  # PyAV's answer to a track that appears midway
                errors += 1
            except av.FFmpegError:
                self._callbacks.check()
                self.fault, self.failures, errors = self._damage(), self.failures + 1, errors + 1
        self._callbacks.check()
        drain = av.Packet()
        drain.time_base = self.track.time_base  # type: ignore[assignment]
        yield drain

    def _timed_by_page(self, packets: Iterator[Any]) -> Iterator[Any]:
        """Moves each Ogg page's packets so that they end where the next page starts."""
        page: list[Any] = []
        fault = None  # that came before the page
        for packet in packets:
            if page and packet.pos != page[0].pos:
                last = page[-1]
                if packet.pts is not None and last.pts is not None and last.duration:
                    shift = packet.pts - last.pts - last.duration
                    for each in page:
                        each.pts = None if each.pts is None else each.pts + shift
                self.fault, fault = fault, self.fault
                yield from page
                page = []
            page.append(packet)
        self.fault = self.fault or fault
        yield from page

    def _skipped_to(self, position: int) -> None:
        if self.first_byte is None:
            self.first_byte = position
        elif self._is_contiguous and not self._is_tag(self.last_byte, position):
            self.fault = self._damage()
        self.last_byte = max(position, self.last_byte)

    def _is_tag(self, start: int, end: int) -> bool:
        if isinstance(self._stream, FileSlice):
            return _TAG.match(self._stream.at(start, 16)) is not None
        return end - start <= _MAX_PIPED_TAG_BYTES


def _choose(container: InputContainer, number: int | None) -> av.AudioStream:
    tracks = container.streams.audio
    if number is None:
        known = [track for track in tracks if track.codec_context]
        if not known:
            raise Undecodable("it has no audio track that can be decoded")
        return max(known, key=lambda track: bool(track.disposition & track.disposition.default))
    if number > len(tracks):
        raise Undecodable(f"it has no audio track {number}; it has {len(tracks) or 'none'}")
    if not tracks[number - 1].codec_context:
        raise Undecodable(f"its audio track {number} is in a format that cannot be decoded")
    return tracks[number - 1]
