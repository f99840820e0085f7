"""Recordings made on the spot, with no need for an ffmpeg program."""

import io
import os
import struct
import threading
from contextlib import contextmanager, suppress

import av
import numpy as np

from support import ROOT

HELLO = ROOT / "samples" / "hello.wav"
UNKNOWN = 0xFFFFFFFF


def chirp(seconds=2.0, rate=16000):
    """A rising tone, known in closed form at every rate. A shift or a gap in it shows."""
    time = np.arange(round(seconds * rate)) / rate
    return 0.5 * np.sin(2 * np.pi * (200 * time + 40 * time**2))


def pcm(samples):
    return np.round(np.asarray(samples) * 32767).astype("<i2").tobytes()


def wav(samples, rate=16000, size=None):
    """16-bit WAV bytes. `size` replaces both sizes in the header, as a writer to a pipe does."""
    data, channels = pcm(samples), np.shape(samples)[1] if np.ndim(samples) == 2 else 1
    layout = struct.pack("<IHHIIHH", 16, 1, channels, rate, 0, 2 * channels, 16)
    sizes = (36 + len(data), len(data)) if size is None else (size, size)
    total, length = (struct.pack("<I", each) for each in sizes)
    return b"RIFF" + total + b"WAVEfmt " + layout + b"data" + length + data


def encoded(samples, container, codec, rate=48000, video=0, delay=0, options=None):
    """Mono samples in a container, after `delay` seconds, beside `video` seconds of picture."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container) as output:
        pictures = output.add_stream("mpeg4", rate=5, width=32, height=32) if video else None
        sound = codec and output.add_stream(codec, rate=rate, layout="mono", options=options)
        for _ in range(5 * video):
            black = av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), format="rgb24")
            output.mux(pictures.encode(black))
        if pictures:
            output.mux(pictures.encode())
        if sound:
            planes = np.asarray(samples, np.float32)[None]
            frame = av.AudioFrame.from_ndarray(planes, format="fltp", layout="mono")
            frame.sample_rate, frame.pts = rate, delay * rate
            output.mux(sound.encode(frame))
            output.mux(sound.encode())
    return buffer.getvalue()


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
