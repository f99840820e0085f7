"""Merging the transcripts of a recording's channels by time, with a speaker for each."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from runner.audio import SAMPLE_RATE
from runner.errors import InputError
from runner.speech.progress import DAMAGED, Progress
from runner.transcripts.segments import Segment, speaker_name


class ChannelMerge:
    """Holds each channel's segments until no other channel can give an earlier one."""

    def __init__(self, progress: Sequence[Progress], given: Sequence[int] | None = None) -> None:
        self.progress = list(progress)  # each channel's
        self._given = list(given or [0] * len(progress))  # each channel's segments so far
        self._ended = [False] * len(progress)
        # Each segment that waits, with the progress from which it can be made again.
        self._held: list[deque[tuple[Segment, Progress]]] = [deque() for _ in progress]

    @classmethod
    def restore(cls, saved: Mapping[str, Any], channels: int) -> "ChannelMerge":
        progress, given = saved.get("channels"), saved.get("given")
        whole = isinstance(progress, list) and len(progress) == channels
        counted = isinstance(given, list) and [type(count) for count in given] == [int] * channels
        if not (whole and counted):
            raise InputError(DAMAGED)
        return cls([Progress.restore(each) for each in saved["channels"]], given)

    def saved(self) -> dict[str, Any]:
        pairs = zip(self._held, self.progress, strict=True)
        starts = [held[0][1] if held else progress for held, progress in pairs]
        return {"channels": [asdict(each) for each in starts], "given": list(self._given)}

    def add(self, channel: int, segments: Sequence[Segment], progress: Progress) -> None:
        before, self.progress[channel] = self.progress[channel], progress
        new = (segment for segment in segments if segment.id >= self._given[channel])
        self._held[channel] += ((segment, before) for segment in new)

    def end(self, channel: int) -> None:
        self._ended[channel] = True

    def take(self) -> list[Segment]:
        """The segments whose turn has come."""
        going = (each for each, ended in zip(self.progress, self._ended, strict=True) if not ended)
        # A segment's start is rounded to the millisecond.
        horizon = min((each.position / SAMPLE_RATE - 0.001 for each in going), default=math.inf)
        merged = []
        while heads := [(held[0][0].start, at) for at, held in enumerate(self._held) if held]:
            start, channel = min(heads)
            if start >= horizon:
                break
            merged.append(_spoken_by(self._held[channel].popleft()[0], channel, sum(self._given)))
            self._given[channel] += 1
        return merged


def _spoken_by(segment: Segment, channel: int, number: int) -> Segment:
    speaker = speaker_name(channel)
    words = segment.words and tuple(replace(word, speaker=speaker) for word in segment.words)
    return replace(segment, id=number, speaker=speaker, words=words)
