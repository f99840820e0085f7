"""From a path, a file object or an array to the decoders that read it."""

import os
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from runner.audio import pcm
from runner.audio.decoded import Decoder, Undecodable
from runner.audio.headers import flac_is_whole
from runner.audio.options import MAX_CHANNELS, AudioOptions
from runner.audio.stream import FileSlice, Stream, open_stream
from runner.errors import UsageError

Source = str | os.PathLike[str] | BinaryIO | NDArray[Any]
Part = Stream | NDArray[Any]  # one of the files that a source holds

# MP4, CAF, AIFF, DSDIFF and WavPack cannot always be read front to back, so a pipe is first copied.
_NEEDS_SEEKING = re.compile(rb"....(ftyp|moov|mdat|wide|free)|caff|FORM|FRM8|wvpk", re.DOTALL)
# libsndfile opens these, but drops audio unannounced: the end of a variable-rate MP3 with no
# length header, and whatever follows damage in an Ogg.
_MP3_OR_OGG = re.compile(rb"ID3|\xff[\xe0-\xff]|OggS")
_HAS_HEADER = re.compile(rb"RIFF|fLaC|OggS|ID3[\2-\4]|FORM|caff|\x1aE\xdf\xa3|....ftyp", re.DOTALL)


def name_of(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    name = getattr(source, "name", None)
    return name if isinstance(name, str) else "the audio"


def open_source(source: Source, options: AudioOptions, files: ExitStack) -> Part:
    """Whatever is opened here is left to `files` to close."""
    if isinstance(source, np.ndarray):
        _check_array(source, options)
        return source
    if isinstance(source, str | os.PathLike):
        if "://" in os.fspath(source) and not Path(source).exists():
            raise Undecodable("URLs are not fetched; download it, or pipe it in")
        source = files.enter_context(Path(source).open("rb", buffering=0))  # noqa: SIM115
    elif not hasattr(source, "read") or not isinstance(source.read(0), bytes):
        raise UsageError(
            "audio must be a path, a binary file object or a NumPy array, "
            f"not {type(source).__name__}"
        )
    stream = open_stream(source)
    if stream.size is None and options.raw_rate is None and _NEEDS_SEEKING.match(stream.peek(8)):
        import tempfile

        copy = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        while data := stream.read(1 << 20):
            copy.write(data)
        copy.seek(0)
        return open_stream(copy)
    return stream


def _check_array(samples: NDArray[Any], options: AudioOptions) -> None:
    if options.raw_rate is not None:
        raise UsageError("an array of samples must be at 16 kHz; the raw rate is for bytes")
    shaped = samples.ndim == 1 or (samples.ndim == 2 and 1 <= samples.shape[1] <= MAX_CHANNELS)
    if not shaped or not (samples.dtype.kind == "f" or samples.dtype in (np.int16, np.int32)):
        raise UsageError(
            "samples must be floats, int16 or int32, shaped (time,) or (time, channels), "
            f"not {samples.dtype} {samples.shape}"
        )


def open_decoder(part: Part, options: AudioOptions) -> Decoder:
    """The lightest decoder that reads all of `part`, which is told from its content."""
    decoder = _choose(part.cut() if isinstance(part, FileSlice) else part, options)
    if options.track not in (None, decoder.track):
        decoder.close()
        raise Undecodable(f"it has no audio track {options.track}; it has 1")
    return decoder


def _choose(part: Part, options: AudioOptions) -> Decoder:
    if isinstance(part, np.ndarray):
        return pcm.ArrayDecoder(part)
    layout = pcm.wav_layout(part)
    if options.raw_rate is not None:
        if layout or _HAS_HEADER.match(part.peek(8)):
            raise Undecodable("it has its own header; leave out `raw_rate=`")
        layout = pcm.Layout(options.raw_rate)
    if layout and layout.is_plain:
        return pcm.PcmDecoder(part, layout)
    if not part.peek(1):
        raise Undecodable("it is empty")
    stale = False
    if isinstance(part, FileSlice):
        stale = layout is not None and pcm.is_stale(part, layout)
        # libsndfile believes a header's length.
        doubtful = stale or (part.peek(4) == b"fLaC" and not flac_is_whole(part))
        if not doubtful and not _MP3_OR_OGG.match(part.peek(4)):
            from runner.audio.sndfile import open_sndfile

            if decoder := open_sndfile(part):
                return decoder
    from runner.audio.ffmpeg import FfmpegDecoder

    return FfmpegDecoder(part, options.track, stale)
