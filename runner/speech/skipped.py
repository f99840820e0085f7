"""Sound that gave no text: finding it in a window, and warning of it at the end."""

import warnings
from collections.abc import Sequence

import numpy as np

from runner.audio import SAMPLE_RATE
from runner.errors import RunnerWarning
from runner.speech import thresholds
from runner.speech.silero import CHUNK_SECONDS
from runner.speech.windows import Window
from runner.transcripts.segments import Segment, Skipped

UNCLEAR_SPEECH, NO_SPEECH = "unclear speech", "no speech"


def find_skipped(window: Window, segments: Sequence[Segment]) -> list[Skipped]:
    chunks, slack = window.chunks, thresholds.TIMESTAMP_SLACK_S
    times, covered = chunks.starts / SAMPLE_RATE, np.zeros(len(chunks), bool)
    for each in segments:
        covered |= (each.start - slack <= times) & (times < each.end + slack)
    # Text or a silence ends a run of chunks that have none.
    bare = np.flatnonzero(chunks.wanted & ~covered)
    silences = np.diff(chunks.starts[bare]) > thresholds.LEAST_SILENCE_S * SAMPLE_RATE
    ends = np.flatnonzero(silences | (np.diff(covered.cumsum()[bare]) > 0)) + 1
    found = []
    for run in np.split(bare, ends):
        if len(run) * CHUNK_SECONDS >= thresholds.LEAST_SKIPPED_S:
            spoken = chunks.speech[run].sum() * CHUNK_SECONDS
            reason = UNCLEAR_SPEECH if spoken >= thresholds.LEAST_SKIPPED_S else NO_SPEECH
            edges = int(chunks.starts[run[0]]), chunks.end_of(run[-1])
            start, end = (round(sample / SAMPLE_RATE, 3) for sample in edges)
            found.append(Skipped(start, end, reason))
    return found


def joined(earlier: Sequence[Skipped], later: Sequence[Skipped]) -> tuple[Skipped, ...]:
    """A stretch that goes on from one window into the next is one."""
    if earlier and later and earlier[-1].reason == later[0].reason:
        last, first = earlier[-1], later[0]
        if first.start - last.end < thresholds.LEAST_PAUSE_S:
            return (*earlier[:-1], Skipped(last.start, first.end, last.reason), *later[1:])
    return (*earlier, *later)


def warn_of_skipped(name: str, skipped: Sequence[Skipped], sound_s: float, segments: int) -> None:
    """`sound_s` is all the sound that was decoded, speech or not."""
    seconds = sum(each.end - each.start for each in skipped)
    if not segments:
        found = "no words were made out in its sound" if sound_s else "no speech was found in it"
        text = f"{name} gave no text: {found}"
    elif seconds >= max(thresholds.WARN_SKIPPED_S, thresholds.WARN_SKIPPED_SHARE * sound_s):
        longest = max(skipped, key=lambda each: each.end - each.start)
        text = (
            f"{seconds:.0f} s of the sound in {name} gave no text, the longest stretch from "
            f"{longest.start:.1f} to {longest.end:.1f} s ({longest.reason})"
        )
    else:
        return
    warnings.warn(text, RunnerWarning, stacklevel=1)
