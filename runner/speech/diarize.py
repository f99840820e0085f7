"""Speaker diarisation: who spoke when.

Overlapping windows are segmented into local speakers, whose speech is embedded in short pieces.
Clustering the pieces gives the people, and the windows then vote on who talks in each frame.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from runner.audio import SAMPLE_RATE
from runner.backends.host import blas_threads
from runner.speech import fbank
from runner.speech.ahead import mapped
from runner.speech.buffer import Floats, SampleBuffer
from runner.speech.clustering import centroids
from runner.speech.speaker_models import FRAME_CENTRE, FRAME_HOP, FRAMES, WINDOW, SpeakerModels

Frames = NDArray[np.int16]

FRAME_SECONDS = FRAME_HOP / SAMPLE_RATE
STEP = 197  # frames between windows: 3.3 s, so that three windows see each frame
MAX_CLUSTERED = 3000  # pieces, spread over the recording; the distances take 36 MB

# Seconds.
PIECE = 2.0
LEAST_CLEAN = 0.5  # of a piece outside overlap; with less, the overlap is embedded too
LEAST_CLUSTERED = 1.2  # of clean speech in a piece that helps to find the people
LEAST_PERSON = 2.0, 10.0  # of speech: in a short recording, and in one with an hour of it
LONGEST_PAUSE = 0.1  # inside a turn
SHORTEST_TURN = 0.1

_TRUST = np.hamming(FRAMES).astype(np.float32)  # a window knows its middle best
_STEADY = np.hanning(45)  # over 0.75 s, so that a close vote does not flicker
_SILENT = np.zeros((FRAMES, 2), np.float16)


class Turn(NamedTuple):
    start: int  # milliseconds, on the recording's clock
    end: int
    speaker: int  # from 0, in order of first speaking


class Excerpt(NamedTuple):
    """About two seconds of one local speaker."""

    frames: Frames  # of its window
    clean: float  # seconds in which nobody else talks; 0 if the embedding is a neighbour's
    embedding: NDArray[np.float16]


class EmbeddedWindow(NamedTuple):
    step: int  # it starts this many STEPs after the origin
    pieces: Sequence[Excerpt]
    voices: NDArray[np.float16]  # (FRAMES, 2): the probabilities that at least one and two talk


def embed_windows(models: SpeakerModels, buffer: SampleBuffer) -> Iterator[EmbeddedWindow]:
    """In order, with one under way on each thread."""
    # Not in those threads: the BLAS thread count, which `fbank` sets, is the whole process's.
    inputs = (
        (step, samples, fbank.fbank(np.pad(samples, (0, WINDOW - len(samples)))))
        for step, samples in _windows(buffer)
    )
    return mapped(lambda each: _embedded(models, *each), inputs, models.threads)


def _windows(buffer: SampleBuffer) -> Iterator[tuple[int, Floats]]:
    """Each step and its samples, but for the middle of a gap. The last is short."""
    stride, step = STEP * FRAME_HOP, 0
    while True:
        start = buffer.origin + step * stride
        step += max(buffer.gap_at(start).stop - WINDOW - start, 0) // stride
        start = buffer.origin + step * stride
        yield step, (samples := buffer.read(start, start + WINDOW))
        if len(samples) < WINDOW:
            return
        step += 1


def _embedded(
    models: SpeakerModels, step: int, samples: Floats, features: Floats
) -> EmbeddedWindow:
    if not samples.any():
        return EmbeddedWindow(step, [], _SILENT)
    # Embedding is the costly part, so each stretch is left to the window that it is central in.
    stop = FRAMES if len(samples) < WINDOW else (FRAMES + STEP) // 2
    own = range((FRAMES - STEP) // 2 if step else 0, stop)
    active, voices = models.segment(np.pad(samples, (0, WINDOW - len(samples))))
    active[np.arange(FRAMES) * FRAME_HOP + FRAME_CENTRE >= len(samples)] = False
    alone = active.sum(axis=1) == 1
    centres = np.arange(len(features)) * fbank.HOP + fbank.LENGTH // 2
    frame_of = np.round((centres - FRAME_CENTRE) / FRAME_HOP).clip(0, FRAMES - 1)

    def embed(frames: Frames) -> Excerpt:
        clean = frames[alone[frames]]
        seconds = len(clean) * FRAME_SECONDS
        chosen = np.isin(frame_of, clean if seconds >= LEAST_CLEAN else frames)
        return Excerpt(frames, seconds, models.embed(features[chosen]).astype(np.float16))

    pieces = []
    for talks in active.T:
        parts = list(_cut(np.flatnonzero(talks).astype(np.int16)))
        middles = np.array([part[len(part) // 2] for part in parts])
        central = [at for at, middle in enumerate(middles.tolist()) if middle in own]
        if not central and talks[own.start : own.stop].any():
            central = [int(np.abs(middles - FRAMES // 2).argmin())]
        made = {at: embed(parts[at]) for at in central}
        for at, part in enumerate(parts if made else ()):
            nearest = made[min(max(at, central[0]), central[-1])]
            pieces.append(made.get(at) or Excerpt(part, 0.0, nearest.embedding))
    return EmbeddedWindow(step, pieces, voices.astype(np.float16))


def _cut(frames: Frames) -> Iterator[Frames]:
    """At pauses where enough is left on both sides, and then evenly."""
    least, first = LEAST_CLUSTERED / FRAME_SECONDS, 0
    for stop in [*(np.flatnonzero(np.diff(frames) > 1) + 1), len(frames)]:
        if first < stop == len(frames) or min(stop - first, len(frames) - stop) >= least:
            parts = max(round((stop - first) * FRAME_SECONDS / PIECE), 1)
            yield from np.array_split(frames[first:stop], parts)
            first = stop


def find_turns(
    windows: Sequence[EmbeddedWindow], speakers: tuple[int, int], origin: int, end: int
) -> list[Turn]:
    """In order of their starts. They overlap where people do. `origin` and `end` are samples."""
    if not any(window.pieces for window in windows):
        return []
    people = _people([piece for window in windows for piece in window.pieces], speakers)
    spans = _spans(windows, people)
    # A cluster may lose most of its frames in the vote, and then it was no person either.
    seconds = np.array([sum(b - a for a, b in own) for own in spans]) * FRAME_SECONDS
    real = seconds >= _least_person(float(seconds.sum()))
    if speakers[0] <= real.sum() < len(people):
        spans = _spans(windows, people[real])

    def milliseconds(frame: int) -> int:
        sample = origin + frame * FRAME_HOP + FRAME_CENTRE - FRAME_HOP // 2
        return min(sample, end) * 1000 // SAMPLE_RATE

    kept = sorted(
        (start, stop, person)
        for person, own in enumerate(spans)
        for start, stop in own
        if (stop - start) * FRAME_SECONDS >= SHORTEST_TURN
    )
    numbers = dict(zip(dict.fromkeys(person for *_, person in kept), count()))
    return [Turn(milliseconds(a), milliseconds(b), numbers[person]) for a, b, person in kept]


def _people(pieces: list[Excerpt], speakers: tuple[int, int]) -> Floats:
    clear = [piece for piece in pieces if piece.clean >= LEAST_CLUSTERED]
    if len(clear) < 2 * speakers[0]:
        clear = [piece for piece in pieces if piece.clean] or pieces
    pieces = clear
    total = sum(len(piece.frames) for piece in pieces) * FRAME_SECONDS
    chosen = np.linspace(0, len(pieces) - 1, min(len(pieces), MAX_CLUSTERED)).round().astype(int)
    vectors = np.array([pieces[at].embedding for at in chosen], np.float32)
    lengths = np.array([len(pieces[at].frames) for at in chosen], np.float32)
    return centroids(vectors, lengths * (total / lengths.sum()), _least_person(total), speakers)


def _least_person(speech_seconds: float) -> float:
    return float(np.interp(speech_seconds, (0, 3600), LEAST_PERSON))


def _spans(windows: Sequence[EmbeddedWindow], people: Floats) -> list[list[list[int]]]:
    """For each person, from which frame to which they talk."""
    spans: list[list[list[int]]] = [[] for _ in people]
    for first, talking in _votes(windows, people):
        for own, talks in zip(spans, talking.T, strict=True):
            edges = first + np.flatnonzero(np.diff(talks, prepend=False, append=False))
            for start, stop in edges.reshape(-1, 2).tolist():
                if own and (start - own[-1][1]) * FRAME_SECONDS <= LONGEST_PAUSE:
                    own[-1][1] = stop
                else:
                    own.append([start, stop])
    return spans


def _votes(
    windows: Sequence[EmbeddedWindow], people: Floats
) -> Iterator[tuple[int, NDArray[np.bool_]]]:
    """Blocks of frames: the first one's number, and who talks in each, as (frames, people)."""
    votes = np.zeros((FRAMES, len(people)), np.float32)
    voices, trust = np.zeros((FRAMES, 2), np.float32), np.zeros((FRAMES, 1), np.float32)
    for window, following in zip(windows, [*windows[1:], None], strict=True):
        trust += _TRUST[:, None]
        voices += _TRUST[:, None] * window.voices
        for piece in window.pieces:
            with blas_threads(1):
                person = (people @ piece.embedding.astype(np.float32)).argmax()
            # A short piece's embedding is the less sure.
            sureness = min(max(piece.clean / PIECE, 0.1), 1)
            votes[piece.frames, person] += _TRUST[piece.frames] * sureness
        done = STEP if following and following.step == window.step + 1 else FRAMES
        steady = np.apply_along_axis(np.convolve, 0, votes, _STEADY, "same") * (votes > 0)
        ranks = (-steady[:done]).argsort(axis=1, kind="stable").argsort(axis=1)
        talkers = (voices[:done] > trust[:done] / 2).sum(axis=1)
        yield window.step * STEP, (ranks < talkers[:, None]) & (votes[:done] > 0)
        for sums in (votes, voices, trust):
            sums[:] = np.concatenate([sums[done:], np.zeros_like(sums[:done])])
