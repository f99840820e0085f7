"""Compressed audio and video containers, through PyAV."""

import io
from collections.abc import Generator, Iterator
from typing import Any

import av
import numpy as np
from av.container import InputContainer

from runner.audio.decoded import (
    BLOCK_SAMPLES,
    CUT_SHORT,
    DAMAGED,
    Chunk,
    Decoded,
    Undecodable,
    Warn,
    check_layout,
    full_scale,
)
from runner.audio.stream import Callbacks, SeekableCallbacks, Stream

# Only formats that hold their own audio. Playlists, concat lists and the like name other files
# and URLs, so they are not here; nor is any protocol with which one could be opened.
_DEMUXERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dsf,dss,dts,dv,eac3,flac,flv,loas,matroska,mov,mp3,mpc,"
    "mpc8,mpeg,mpegts,mxf,nistsphere,nut,ogg,oma,rm,shn,tak,truehd,tta,voc,w64,wav,wtv,wv"
)
_OPTIONS = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
# PyAV 18 raises on a tag that is not UTF-8 unless told otherwise; 19 dropped the argument.
_LENIENT_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
)
# These state their length; for the rest FFmpeg guesses it from the bit rate.
_STATE_LENGTH = {"aiff", "asf", "avi", "flac", "flv", "matroska", "mov"}
_SLACK = 0.5  # seconds by which a whole file may fall short of its stated length
_MIN_GAP, _MAX_GAP = 0.1, 600.0  # seconds; less is jitter, and more is a clock that was reset
_MAX_OGG_PAGE = 65_307  # bytes


def decode(stream: Stream, warn: Warn) -> Decoded:
    source: Any
    if stream.size is None:
        source = callbacks = Callbacks(stream)
    else:
        if _is_unfinished_ogg(stream, stream.size):
            warn(CUT_SHORT)
        callbacks = SeekableCallbacks(stream)
        descriptor = stream.descriptor()
        source = callbacks if descriptor is None else io.FileIO(descriptor, closefd=False)
    try:
        container = av.open(source, "r", container_options=_OPTIONS, **_LENIENT_TAGS)
    except (av.FFmpegError, OSError, ValueError) as error:
        callbacks.check()
        raise Undecodable(
            "it is not audio or video in a known format, or its header is damaged"
            + ("; headerless PCM needs --raw-rate" if stream.size is None else "")
        ) from error
    tracks = [track for track in container.streams.audio if track.codec_context]
    if not tracks:
        container.close()
        callbacks.check()
        raise Undecodable("it has no audio track that can be decoded")
    track = max(tracks, key=lambda track: bool(track.disposition & track.disposition.default))
    duration = container.duration / av.time_base if (container.duration or 0) > 0 else None
    return Decoded(duration, _blocks(container, track, duration, callbacks, warn))


def _is_unfinished_ogg(stream: Stream, size: int) -> bool:
    """Ogg states no length, but marks its last page."""
    stream.seek(0)
    if stream.peek(4) != b"OggS":
        return False
    stream.seek(max(size - _MAX_OGG_PAGE, 0))
    page = stream.peek(_MAX_OGG_PAGE).rpartition(b"OggS\0")[2]
    if len(page) < 22 or not page[0] & 4:
        return True
    body = 22 + page[21]
    return len(page) < body + sum(page[22:body])


def _blocks(
    container: InputContainer,
    track: av.AudioStream,
    duration: float | None,
    callbacks: Callbacks,
    warn: Warn,
) -> Generator[Chunk, None, None]:
    """The track on the container's clock, so that subtitles fit a video whose sound has gaps."""
    with container:
        name = container.format.name.partition(",")[0]
        # An MP3 states its length in the same header that gives the encoder's delay.
        stated = duration if name in _STATE_LENGTH or (name == "mp3" and track.start_time) else None
        due = (container.start_time or 0) / av.time_base
        heard = False
        for frame in _frames(container, track, stated, callbacks, warn):
            rate, channels = frame.sample_rate, frame.layout.nb_channels
            check_layout(rate, channels)
            start = due if frame.time is None else frame.time
            if _MIN_GAP < start - due < _MAX_GAP:
                gap, step = round((start - due) * rate), BLOCK_SAMPLES // channels
                for done in range(0, gap, step):
                    yield Chunk(rate, np.zeros((min(step, gap - done), channels), np.float32))
            due, heard = start + frame.samples / rate, True
            samples = full_scale(frame.to_ndarray())
            yield Chunk(
                rate, samples.T if frame.format.is_planar else samples.reshape(-1, channels)
            )
        if not heard:
            raise Undecodable("none of its audio can be decoded")


def _frames(
    container: InputContainer,
    track: av.AudioStream,
    stated: float | None,
    callbacks: Callbacks,
    warn: Warn,
) -> Iterator[av.AudioFrame]:
    reached, damaged = 0.0, False
    try:
        for packet in container.demux():  # every track, since the stated length is the longest's
            callbacks.check()
            if packet.pts is not None and packet.time_base:
                end = (packet.pts + (packet.duration or 0)) * float(packet.time_base)
                reached = max(reached, end)
            if packet.stream.index == track.index:
                try:
                    yield from track.decode(packet)
                except av.FFmpegError:
                    damaged = True
    except (av.FFmpegError, IndexError):  # PyAV's answer to a track that appears midway
        damaged = True
    callbacks.check()
    if stated and reached < stated - _SLACK:
        warn(CUT_SHORT)
    elif damaged:
        warn(DAMAGED)
