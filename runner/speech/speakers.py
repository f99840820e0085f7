"""Speakers for one transcription: a pass that finds the turns, then a speaker for each word."""

import struct
import tempfile
import warnings
from bisect import bisect_left
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import IO, Any

import numpy as np

from runner.audio import SAMPLE_RATE, Audio, Block
from runner.errors import InputError, RunnerWarning
from runner.speech.buffer import SampleBuffer
from runner.speech.diarize import STEP, Turn, embed_windows, find_turns
from runner.speech.model import WhisperModel
from runner.speech.options import SpeechOptions
from runner.speech.progress import DAMAGED
from runner.speech.speaker_models import FRAME_HOP, speaker_models
from runner.transcripts.segments import Segment, Update, Word, speaker_name
from runner.transcripts.wrapping import ends_clause, ends_sentence

SHARE = 0.3  # of the progress that finding the turns counts for
_REPORT_EVERY = 4  # windows
_HEADER = struct.Struct("qq")  # of a block on disk: its start and length

# What a change of speaker costs, where giving a word to someone who is silent then costs 1.
_AFTER_SENTENCE, _AFTER_CLAUSE, _AFTER_WORD = 0.1, 0.5, 1.1
_NEAR = 500  # milliseconds; a turn further from a word than this has no claim on it
_REACH = 30_000  # milliseconds around a segment in which turns are looked for


class Speakers:
    """`find` the turns, then pass each update of the transcription through `labelled`.

    `saved` is the `resume` of one of its updates. Its `transcription` is the wrapped update's.
    """

    def __init__(
        self, whisper: WhisperModel, options: SpeechOptions, saved: dict[str, Any] | None
    ) -> None:
        self._models, self._count = speaker_models(whisper, options), options.speaker_range
        self._tokenizer = whisper.tokenizer
        self._turns: list[Turn] | None = None
        self._given = 0  # segments
        self.resume: dict[str, Any] | None = None  # for the transcription
        if saved and saved.get("turns") is not None:
            self._restore(saved)

    def find(
        self, audio: Audio, origin: int, duration: float | None, files: ExitStack
    ) -> Generator[Update | None, None, Iterator[Block]]:
        """Yields after each window, now and then its progress. Returns the audio, to read again."""
        blocks = audio.streams()[0]
        if self._turns is not None:
            return blocks
        copy = None if audio.rereadable else files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        buffer, windows = SampleBuffer(_copied(blocks, copy) if copy else blocks, origin), []
        length = (duration or 0) * SAMPLE_RATE - origin
        for window in embed_windows(self._models, buffer):
            windows.append(window)
            share = SHARE * min(window.step * STEP * FRAME_HOP / length, 1) if length > 0 else None
            yield Update([], self._saved(), share) if len(windows) % _REPORT_EVERY == 1 else None
        self._turns = find_turns(windows, self._count, origin, buffer.length)
        if 0 < (found := len({turn.speaker for turn in self._turns})) < self._count[0]:
            text = f"{audio.name}: only {found} of {self._count[0]} speakers could be told apart"
            warnings.warn(text, RunnerWarning, stacklevel=1)
        yield Update([], self._saved(), SHARE if length > 0 else None)
        return _replayed(copy) if copy else audio.streams()[0]

    def labelled(self, update: Update) -> Update:
        """With a speaker on every word, and its segments split where that changes."""
        parts = [part for segment in update.segments for part in self._split(segment)]
        segments = [replace(part, id=number) for number, part in enumerate(parts, self._given)]
        self._given, self.resume = self._given + len(segments), update.resume
        share = None if update.share is None else SHARE + (1 - SHARE) * update.share
        return Update(segments, self._saved(), share)

    def turns(self) -> list[dict[str, Any]]:
        """As the JSON transcript has them."""
        return [
            {"start": start / 1000, "end": end / 1000, "speaker": speaker_name(speaker)}
            for start, end, speaker in self._turns or ()
        ]

    @cached_property
    def _timeline(self) -> "Timeline":
        return Timeline(self._turns or [])

    def _saved(self) -> dict[str, Any]:
        return {"turns": self._turns, "given": self._given, "transcription": self.resume}

    def _restore(self, saved: dict[str, Any]) -> None:
        try:
            self._turns = [Turn(*turn) for turn in saved["turns"]]
            self._given, self.resume = saved["given"], saved["transcription"]
            numbers = [self._given, *(number for turn in self._turns for number in turn)]
            if not all(type(number) is int and 0 <= number < 2**53 for number in numbers):
                raise TypeError
        except (KeyError, TypeError):
            raise InputError(DAMAGED) from None

    def _split(self, segment: Segment) -> Iterator[Segment]:
        words = segment.words or (Word(segment.text, segment.start, segment.end, 1.0),)
        chosen = speakers_of(words, self._timeline.around(segment))
        named = (replace(w, speaker=speaker_name(at)) for w, at in zip(words, chosen, strict=True))
        runs = [tuple(run) for _, run in groupby(named, lambda word: word.speaker)]
        texts = ["".join(word.word for word in run) for run in runs]
        starts = [segment.start, *(run[0].start for run in runs[1:])]
        ends = [*(run[-1].end for run in runs[:-1]), segment.end]
        # A token goes with the part in which its text ends.
        spelt = list(accumulate(map(len, self._tokenizer.pieces(segment.tokens))))
        cuts = [_count_up_to(spelt, length) for length in accumulate(map(len, texts[:-1]))]
        tokens = map(slice, [0, *cuts], [*cuts, None])
        for run, text, start, end, own in zip(runs, texts, starts, ends, tokens, strict=True):
            part = replace(segment, start=start, end=end, text=text, tokens=segment.tokens[own])
            yield replace(part, words=run, speaker=run[0].speaker)


class Timeline:
    """Turns in order of their starts, searched by time."""

    def __init__(self, turns: Sequence[Turn]) -> None:
        self._turns = turns
        self._reached = list(accumulate((turn.end for turn in turns), max))  # as turns overlap

    def around(self, segment: Segment) -> Sequence[Turn]:
        """Those near it, and the nearest beyond them on each side."""
        first = bisect_left(self._reached, segment.start * 1000 - _REACH)
        first = first and bisect_left(self._reached, self._reached[first - 1])
        stop = bisect_left(self._turns, segment.end * 1000 + _REACH, key=lambda turn: turn.start)
        return self._turns[first : stop + 1]


def _count_up_to(totals: list[int], length: int) -> int:
    """How many tokens it takes to spell `length` characters."""
    return min(int(np.searchsorted(totals, length)) + 1, len(totals))


def speakers_of(words: Sequence[Word], turns: Sequence[Turn]) -> list[int]:
    """Who said each word of a segment, by the Viterbi algorithm.

    Word times and turns are both a little off, so a change comes most easily between sentences.
    """
    if not turns:
        return [0] * len(words)
    starts, ends, owners = np.array(turns).T
    people = np.unique(owners)
    costs, choices = np.zeros(len(people)), []
    for before, word in zip([None, *words], words, strict=False):
        if before:
            # A run of words with no length cannot be a segment.
            change = _change_cost(before) if min(map(_length, (before, word))) > 0 else np.inf
            stays = costs <= costs.min() + change
            choices.append(np.where(stays, np.arange(len(people)), costs.argmin()))
            costs = np.minimum(costs, costs.min() + change)
        # Negative for a turn that is apart from the word.
        overlaps = np.minimum(ends, word.end * 1000) - np.maximum(starts, word.start * 1000)
        best = np.array([overlaps[owners == person].max() for person in people])
        behind = (best.max() - best) / max(min(_length(word) * 1000, _NEAR), 100)
        costs += np.minimum(behind, 1) + 1e-6 * behind
    path = [int(costs.argmin())]
    for choice in reversed(choices):
        path.append(int(choice[path[-1]]))
    return [int(people[at]) for at in reversed(path)]


def _length(word: Word) -> float:
    return word.end - word.start


def _change_cost(after: Word) -> float:
    if ends_sentence(after.word):
        return _AFTER_SENTENCE
    return _AFTER_CLAUSE if ends_clause(after.word) else _AFTER_WORD


def _copied(blocks: Iterable[Block], file: IO[bytes]) -> Iterator[Block]:
    """A pipe can be read only once, so its samples wait on disk."""
    for block in blocks:
        file.write(_HEADER.pack(block.start, len(block.samples)) + block.samples.tobytes())
        yield block


def _replayed(file: IO[bytes]) -> Iterator[Block]:
    file.seek(0)
    while header := file.read(_HEADER.size):
        start, length = _HEADER.unpack(header)
        yield Block(start, np.frombuffer(file.read(4 * length), np.float32))
