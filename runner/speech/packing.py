"""Packing speech into as few windows as can be, each of which costs a whole encoder pass.

Lengths are in chunks of 32 ms. Other sound that is worth decoding is packed as speech is.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from runner.audio import SAMPLE_RATE
from runner.speech.mel import WINDOW_SAMPLES
from runner.speech.silero import CHUNK
from runner.speech.vad import Chunk, Chunks
from runner.speech.windows import Window


def chunks_in(seconds: float) -> int:
    return int(seconds * SAMPLE_RATE) // CHUNK


# Audio this near to speech is kept, as it may be speech too faint to detect. So a silence is long
# when it is over twice this. No more, since Whisper's first timestamp comes within 1 s.
MARGIN = chunks_in(1.0)
IDLE = chunks_in(30)  # how often a silence is reported


@dataclass(frozen=True)
class Packing:
    longest: int  # of a window
    reach: int  # how far back from there to look for a pause to cut at
    patience: int  # the silence that ends a window before it is full
    stride: int  # how many chunks are judged at a time


RECORDED = Packing(WINDOW_SAMPLES // CHUNK, reach=chunks_in(7), patience=IDLE, stride=256)
LIVE = Packing(chunks_in(15), reach=chunks_in(3), patience=chunks_in(0.5), stride=2)


def pack(chunks: Iterable[Chunk], packing: Packing) -> Iterator[Window | int]:
    """Windows; and now and then in a long silence, the sample before which there are no more."""
    kept: list[Chunk] = []  # the window so far, up to its last speech
    pause: list[Chunk] = []  # what has come since, less the middle of a long silence
    quiet = 0
    for chunk in chunks:
        if chunk.wanted:
            kept += [*pause, chunk]
            pause, quiet = [], 0
            if len(kept) > packing.longest:
                cut = _best_cut(kept, packing)
                yield from _window(kept[:cut])
                kept = _trim(kept[cut:])
            continue
        pause.append(chunk)
        quiet += 1
        del pause[MARGIN if kept else 0 : -MARGIN]
        if kept and quiet == packing.patience:
            yield from _window((kept + pause[:MARGIN])[: packing.longest])
            kept, pause = [], pause[MARGIN:]
        if quiet % IDLE == 0:
            yield pause[0].start
    yield from _window((kept + pause[:MARGIN])[: packing.longest])


def _best_cut(chunks: list[Chunk], packing: Packing) -> int:
    """The middle of the clearest pause within reach, and the latest among equals."""
    probabilities = np.array([chunk.probability for chunk in chunks])
    # A gap between words scores over the short span; one between sentences, over both.
    spans = (np.hanning(length + 2)[1:-1] for length in (7, 25))
    padded = np.pad(probabilities, (0, MARGIN), constant_values=1)  # speech may well go on
    busy = sum(np.convolve(padded, span / span.sum(), "same") for span in spans)
    cuts = np.arange(packing.longest - packing.reach, packing.longest + 1)
    return int(cuts[(np.asarray(busy)[cuts] + np.linspace(0.25, 0, len(cuts))).argmin()])


def _trim(chunks: list[Chunk]) -> list[Chunk]:
    """Without the ends that are further than the margin from any speech among them."""
    speech = [at for at, chunk in enumerate(chunks) if chunk.wanted]
    return chunks[max(speech[0] - MARGIN, 0) : speech[-1] + 1 + MARGIN] if speech else []


def _window(chunks: list[Chunk]) -> Iterator[Window]:
    if trimmed := _trim(chunks):
        yield Window(Chunks.of(trimmed))
