"""Recordings made on the spot, with no need for an ffmpeg program."""

import io
import os
import struct
import threading
import warnings
from contextlib import contextmanager, suppress
from itertools import pairwise

import av
import numpy as np
import soundfile

from runner import RunnerWarning
from runner.audio import AudioOptions, open_audio
from support import ROOT

HELLO = ROOT / "samples" / "hello.wav"
UNKNOWN = 0xFFFFFFFF
CONTAINERS = [
    ("mp4", "aac"),
    ("adts", "aac"),
    ("mp3", "libmp3lame"),
    ("ogg", "libopus"),
    ("webm", "libopus"),
    ("matroska", "flac"),
    ("mpegts", "mp2"),
    ("flac", "flac"),
    ("wav", "libmp3lame"),
]


def chirp(seconds=2.0, rate=16000):
    """A rising tone, known in closed form at every rate. A shift or a gap in it shows."""
    time = np.arange(round(seconds * rate)) / rate
    return 0.5 * np.sin(2 * np.pi * (200 * time + 40 * time**2))


def murmur(seconds, rate=16000, seed=0):
    """Noise in the band of speech, in syllables. No stretch of it is like another."""
    random, count = np.random.default_rng(seed), round(seconds * rate)
    spectrum = np.fft.rfft(random.normal(size=count))
    spectrum[np.abs(np.fft.rfftfreq(count, 1 / rate) - 1300) > 1100] = 0
    noise = np.fft.irfft(spectrum, count)
    syllables = np.sin(2 * np.pi * (1.5 + random.random()) * np.arange(count) / rate) ** 2
    return 0.15 * noise / noise.std() * (0.05 + syllables)


def pcm(samples):
    return np.round(np.asarray(samples) * 32767).astype("<i2").tobytes()


def wav(samples, rate=16000, size=None):
    """16-bit WAV bytes. `size` replaces both sizes in the header, as a writer to a pipe does."""
    data, channels = pcm(samples), np.shape(samples)[1] if np.ndim(samples) == 2 else 1
    layout = struct.pack("<IHHIIHH", 16, 1, channels, rate, 0, 2 * channels, 16)
    sizes = (36 + len(data), len(data)) if size is None else (size, size)
    total, length = (struct.pack("<I", each) for each in sizes)
    return b"RIFF" + total + b"WAVEfmt " + layout + b"data" + length + data


def sound_file(samples, rate, container, subtype=None):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, subtype, format=container)
    return buffer.getvalue()


def encoded(
    samples,
    container,
    codec,
    rate=48000,
    video=0,
    delay=0,
    options=None,
    layout="mono",
    retime=None,
    muxer=None,
):
    """Samples in a container, after `delay` seconds, beside `video` seconds of picture.

    `retime` takes a packet's time and gives its new one, or None to lose the packet.
    """
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container, container_options=muxer or {}) as output:
        pictures = output.add_stream("mpeg4", rate=5, width=32, height=32) if video else None
        sound = codec and output.add_stream(codec, rate=rate, layout=layout, options=options)
        packets = []
        for _ in range(5 * video):
            black = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), format="rgb24")
            packets += pictures.encode(black)
        if pictures:
            packets += pictures.encode()
        for packet in _packets(sound, samples, rate, layout, delay) if sound else []:
            time = retime(float(packet.pts * packet.time_base)) if retime else None
            if time is not None:
                packet.pts = packet.dts = round(time / packet.time_base)
            if time is not None or not retime:
                packets.append(packet)
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return buffer.getvalue()


def tracks(languages, default=0):
    """A Matroska file with a track of the samples for each language."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="matroska") as output:
        streams = [output.add_stream("flac", rate=16000, layout="mono") for _ in languages]
        for index, (stream, language) in enumerate(zip(streams, languages, strict=True)):
            stream.metadata["language"] = language
            stream.disposition = av.stream.Disposition.default.value * (index == default)
        for stream, samples in zip(streams, languages.values(), strict=True):
            output.mux(_packets(stream, samples, 16000, "mono"))
    return buffer.getvalue()


def _packets(stream, samples, rate, layout, delay=0):
    planes = np.ascontiguousarray(np.atleast_2d(np.asarray(samples, np.float32).T))
    packets = []
    for at in range(0, planes.shape[1], rate // 50):
        part = np.ascontiguousarray(planes[:, at : at + rate // 50])
        frame = av.AudioFrame.from_ndarray(part, format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, round(delay * rate) + at
        packets += stream.encode(frame)
    return packets + stream.encode()


def holed(data, start=0.4, end=0.5):
    """`data` with zeros between two shares of its length."""
    start, end = int(start * len(data)), int(end * len(data))
    return data[:start] + bytes(end - start) + data[end:]


def blocks(source, **options):
    """The blocks of the only stream, checked to be in order."""
    with open_audio(source, AudioOptions(**options)) as audio:
        (stream,) = audio.streams()
        found = list(stream)
    for _, samples in found:
        assert samples.dtype == np.float32 and samples.ndim == 1 and len(samples)
    assert all(one.start + len(one.samples) <= other.start for one, other in pairwise(found))
    return found


def read(source, **options):
    """The samples from time 0, with zeros where there is no block."""
    found = blocks(source, **options)
    whole = np.zeros(found[-1].start + len(found[-1].samples) if found else 0, np.float32)
    for start, samples in found:
        whole[start : start + len(samples)] = samples
    return whole


def warned(function, *arguments, **options):
    """A function's result, and the text of its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RunnerWarning)
        result = function(*arguments, **options)
    return result, [str(each.message) for each in caught if each.category is RunnerWarning]


def likeness(samples, wanted, most_lag=1200):
    """The best correlation within a codec's delay."""
    part = wanted[: len(wanted) - most_lag]
    lag = np.argmax(np.correlate(samples[: 8000 + most_lag], part[:8000]))
    return np.corrcoef(samples[lag : lag + len(part)], part)[0, 1]


class Counted(io.BytesIO):
    """A file that counts the bytes read from it."""

    taken = 0

    def read(self, count=-1):
        data = super().read(count)
        self.taken += len(data)
        return data


class Trickle(io.RawIOBase):
    """A pipe that gives its bytes in pieces of random sizes."""

    def __init__(self, data, most=3000, seed=0):
        self.data, self.taken = data, 0
        self._most, self._random = most, np.random.default_rng(seed)

    def read(self, count):
        count = min(count, int(self._random.integers(1, self._most + 1)))
        piece = self.data[self.taken : self.taken + count]
        self.taken += len(piece)
        return piece


@contextmanager
def fed(data, fifo=None):
    """The path of a pipe that is being fed `data`: a named one, or else as `<(...)` gives."""
    if fifo:
        os.mkfifo(fifo)
    reading, writing = (None, fifo) if fifo else os.pipe()

    def feed():
        with suppress(BrokenPipeError), open(writing, "wb") as pipe:  # noqa: PTH123
            pipe.write(data)

    threading.Thread(target=feed, daemon=True).start()
    try:
        yield fifo or f"/dev/fd/{reading}"
    finally:
        if reading is not None:
            os.close(reading)
