"""The last stage: a window's segments in order and numbered, and all that resuming needs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from runner.audio import SAMPLE_RATE
from runner.errors import InputError
from runner.models.whisper.languages import LANGUAGES
from runner.speech.decoding import DecodingResult
from runner.speech.drafts import Draft
from runner.speech.language import Language
from runner.speech.mel import HOP, SILENCE
from runner.transcripts.segments import Segment, Word

SHORTEST_SEGMENT = 10  # milliseconds
_FIRST_RELEASE = {"position", "segments", "written_ms", "language", "settled", "context", "loudest"}


class Decoded(NamedTuple):
    """What one decoding gave. Its segments have no numbers yet, and may overlap."""

    segments: Sequence[Segment]
    end: int  # the sample that they come before


@dataclass(frozen=True)
class WindowResult:
    position: int  # the sample before which all is done
    decoded: Sequence[Decoded] = ()
    language: Language | None = None  # None if it tells nothing new
    context: tuple[int, ...] = ()
    loudest: float = SILENCE


def to_segment(
    draft: Draft,
    result: DecodingResult,
    seek: int,
    on_recording: Callable[[float], float],
    words: bool,
) -> Segment:
    """`seek` is the sample at which its window starts."""
    timed = tuple(
        Word(word.text, on_recording(word.start), on_recording(word.end), word.probability)
        for word in draft.words
    )
    return Segment(
        id=0,
        seek=seek // HOP,
        start=on_recording(draft.start),
        end=on_recording(draft.end),
        text=draft.text,
        tokens=draft.tokens,
        temperature=result.temperature,
        avg_logprob=result.avg_logprob,
        compression_ratio=result.compression_ratio,
        no_speech_prob=result.no_speech_prob,
        words=timed if words else None,
    )


@dataclass(frozen=True)
class Progress:
    """All that one window hands to the next."""

    position: int = 0  # samples done
    segments: int = 0  # made so far
    written_ms: int = 0  # where the last of them ends
    language: str | None = None
    settled: bool = False  # whether later windows keep that language
    # Only sequential decoding uses these: the last tokens, and the spectrogram's loudest value.
    context: tuple[int, ...] = ()
    loudest: float = SILENCE

    @classmethod
    def restore(cls, saved: Mapping[str, Any]) -> "Progress":
        """From `dataclasses.asdict`, perhaps by way of a file that an earlier release wrote."""
        known = {each.name for each in fields(cls)}
        if isinstance(saved, Mapping) and _FIRST_RELEASE <= set(saved) <= known:
            progress = cls(**saved)
            if _is_sound(progress):
                return replace(progress, context=tuple(progress.context))
        raise InputError("the saved progress is damaged; start this recording afresh")

    def after(self, result: WindowResult) -> tuple["Progress", list[Segment]]:
        """The progress after one more window, and that window's finished segments."""
        segments: list[Segment] = []
        written_ms = self.written_ms
        for decoded in result.decoded:
            segments += _in_order(decoded, written_ms)
            written_ms = round(segments[-1].end * 1000) if segments else written_ms
        language, settled = self.language, self.settled
        if result.language and (segments or result.language.settled):
            language, settled = result.language
        count = self.segments + len(segments)
        progress = Progress(
            result.position, count, written_ms, language, settled, result.context, result.loudest
        )
        numbered = enumerate(segments, self.segments)
        return progress, [_words_in_order(replace(each, id=number)) for number, each in numbered]


def _is_sound(progress: Progress) -> bool:
    if not isinstance(progress.context, list | tuple):
        return False
    if progress.language not in [None, *LANGUAGES] or (progress.settled and not progress.language):
        return False
    if not isinstance(progress.loudest, float) or not math.isfinite(progress.loudest):
        return False
    counts = [progress.position, progress.segments, progress.written_ms, *progress.context]
    return all(type(count) is int and 0 <= count < 2**53 for count in counts)


def _in_order(decoded: Decoded, written_ms: int) -> list[Segment]:
    """After `written_ms`, and not overlapping. One left with no time joins the one before."""
    last_ms = decoded.end * 1000 // SAMPLE_RATE
    if last_ms <= written_ms:  # under a millisecond of audio
        return []
    kept: list[Segment] = []
    for segment in decoded.segments:
        first = max(round(segment.start * 1000), written_ms)
        if first >= last_ms and kept:
            kept[-1] = _joined(kept[-1], segment)
            continue
        first = max(min(first, last_ms - SHORTEST_SEGMENT), written_ms)
        written_ms = min(max(round(segment.end * 1000), first + SHORTEST_SEGMENT), last_ms)
        kept.append(replace(segment, start=first / 1000, end=written_ms / 1000))
    return kept


def _joined(first: Segment, second: Segment) -> Segment:
    words = None if first.words is None else first.words + (second.words or ())
    text, tokens = first.text + second.text, first.tokens + second.tokens
    return replace(first, text=text, tokens=tokens, words=words)


def _words_in_order(segment: Segment) -> Segment:
    """And inside the segment."""
    if segment.words is None:
        return segment
    words, end = [], segment.start
    for word in segment.words:
        start = min(max(round(word.start, 3), end), segment.end)
        end = min(max(round(word.end, 3), start), segment.end)
        words.append(replace(word, start=start, end=end))
    return replace(segment, words=tuple(words))
