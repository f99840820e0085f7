"""A recording's pauses, and keeping words out of them. Whisper tends to start a word early."""

import warnings
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from runner.audio import SAMPLE_RATE, Source, open_audio
from runner.errors import RunnerWarning
from runner.speech.buffer import SampleBuffer
from runner.speech.options import SpeechOptions
from runner.speech.packing import RECORDED
from runner.speech.vad import detect_speech
from runner.transcripts.segments import Word

# Seconds.
LEAST_PAUSE = 0.15
_LEAD = 0.02  # by which the voice detector is late
_DOUBT = 0.3  # by which a word's edge may be off
_FURTHEST = 0.7  # that a word is moved; one deeper in a pause is speech that the detector missed
_LEAST_WORD = 0.06


class Pause(NamedTuple):
    start: float
    end: float


def find_pauses(source: Source, options: SpeechOptions) -> list[Pause]:
    """By a second reading of the recording, whose faults the first has already reported."""
    mixed = replace(options, channel=None) if options.channel == "each" else options
    reached, pauses = options.start_s, []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RunnerWarning)
        with open_audio(source, mixed) as audio:
            buffer = SampleBuffer(audio.streams()[0], options.start_sample)
            for chunk in detect_speech(buffer, RECORDED.stride, options.vad_threshold):
                if chunk.speech:
                    if chunk.start / SAMPLE_RATE - reached >= LEAST_PAUSE:
                        pauses.append(Pause(reached, chunk.start / SAMPLE_RATE - _LEAD))
                    reached = (chunk.start + len(chunk.samples)) / SAMPLE_RATE
    return pauses


def clear_of_pauses(words: Sequence[Word], pauses: Sequence[Pause]) -> list[Word]:
    """Each word on one side of any pause that it reaches into. They stay in order."""
    ends = [pause.end for pause in pauses]
    moved = [_cleared(word, pauses, bisect_right(ends, word.start)) for word in words]
    for at, (before, word) in enumerate(pairwise(words), 1):
        if before.end <= word.start and moved[at].start < (start := moved[at - 1].end):
            moved[at] = replace(moved[at], start=start, end=max(moved[at].end, start + _LEAST_WORD))
    return moved


def _cleared(word: Word, pauses: Sequence[Pause], following: int) -> Word:
    start, end = word.start, word.end
    for pause in pauses[following : following + 4]:
        if pause.start >= end:
            break
        before, after = pause.start - start, end - pause.end  # negative if that edge is inside it
        if after > max(before, 0) or (before <= 0 and pause.end - start < _FURTHEST):
            if before < _DOUBT:
                start, end = pause.end, max(end, pause.end + _LEAST_WORD)
        elif before > _LEAST_WORD and after < _DOUBT:
            end = pause.start
    return replace(word, start=start, end=end)
