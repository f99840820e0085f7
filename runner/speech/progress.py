"""The last stage: a window's segments in order and numbered, and all that resuming needs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from runner.audio import SAMPLE_RATE
from runner.errors import InputError
from runner.models.whisper.languages import LANGUAGES
from runner.speech import thresholds
from runner.speech.decoding import DecodingResult
from runner.speech.drafts import Draft
from runner.speech.language import Language, Languages
from runner.speech.mel import HOP, SILENCE
from runner.speech.skipped import joined
from runner.transcripts.segments import Segment, Skipped, Word

DAMAGED = "the saved progress is damaged; start this recording afresh"


@dataclass(frozen=True)
class WindowResult:
    position: int  # the sample before which all is done
    segments: Sequence[Segment] = ()  # they have no numbers yet, and may overlap
    spoken: Sequence[tuple[Language, float]] = ()  # their languages, with the seconds of each
    heard: Languages | None = None  # None if it tells nothing new
    skipped: Sequence[Skipped] = ()
    sound_s: float = 0.0  # that was decoded, speech or not
    context: tuple[int, ...] = ()
    loudest: float = SILENCE


def to_segment(
    draft: Draft,
    result: DecodingResult,
    language: str,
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
        language=language,
    )


@dataclass(frozen=True)
class Progress:
    """All that one window hands to the next."""

    position: int = 0  # samples done
    segments: int = 0  # made so far
    written_ms: int = 0  # where the last of them ends
    heard: Languages = ()  # the languages that later windows favour
    # For each language: the seconds of text in it, and those weighted by its probability.
    spoken: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    skipped: tuple[Skipped, ...] = ()
    sound_s: float = 0.0
    # Only sequential decoding uses these: the last tokens, and the spectrogram's loudest value.
    context: tuple[int, ...] = ()
    loudest: float = SILENCE

    @classmethod
    def restore(cls, saved: Mapping[str, Any]) -> "Progress":
        """From `dataclasses.asdict`, perhaps by way of a file that an earlier release wrote."""
        try:
            return _checked(_upgraded(dict(saved)))
        except (TypeError, ValueError, KeyError, AttributeError, OverflowError):
            raise InputError(DAMAGED) from None

    def after(self, result: WindowResult) -> tuple["Progress", list[Segment]]:
        """The progress after one more window, and that window's finished segments."""
        ordered = _in_order(result.segments, self.written_ms, result.position * 1000 // SAMPLE_RATE)
        segments = [replace(each, id=number) for number, each in enumerate(ordered, self.segments)]
        spoken = dict(self.spoken)
        for (code, probability), seconds in result.spoken:
            if seconds > 0:
                total, weighted = spoken.get(code, (0.0, 0.0))
                spoken[code] = total + seconds, weighted + seconds * probability
        progress = Progress(
            result.position,
            self.segments + len(segments),
            round(segments[-1].end * 1000) if segments else self.written_ms,
            self.heard if result.heard is None else result.heard,
            spoken,
            joined(self.skipped, result.skipped),
            self.sound_s + result.sound_s,
            result.context,
            result.loudest,
        )
        return progress, segments


def main_language(channels: Iterable[Progress]) -> Language | None:
    """The one that most of the text is in, with its mean probability."""
    totals: dict[str, tuple[float, float]] = {}
    for progress in channels:
        for code, (seconds, weighted) in progress.spoken.items():
            before = totals.get(code, (0.0, 0.0))
            totals[code] = before[0] + seconds, before[1] + weighted
    if not totals:
        return None
    code = max(totals, key=totals.__getitem__)
    return Language(code, min(totals[code][1] / totals[code][0], 1.0))


def _upgraded(saved: dict[str, Any]) -> dict[str, Any]:
    """Version 0.1 kept one `language`, and whether it was `settled`."""
    if "settled" in saved:
        code, seconds = saved.pop("language"), saved["written_ms"] / 1000
        heard = [code] if saved.pop("settled") else []
        spoken = {code: (seconds, seconds)} if code and seconds else {}
        saved |= {"heard": heard, "spoken": spoken, "skipped": [], "sound_s": seconds}
    return saved


def _checked(saved: dict[str, Any]) -> Progress:
    if set(saved) != {each.name for each in fields(Progress)}:
        raise ValueError
    tuples: dict[str, Any] = {name: tuple(saved[name]) for name in ("heard", "context")}
    spoken = {code: (float(a), float(b)) for code, (a, b) in saved["spoken"].items()}
    skipped = tuple(Skipped(**each) for each in saved["skipped"])
    progress = replace(Progress(**saved | tuples), spoken=spoken, skipped=skipped)
    counts = [progress.position, progress.segments, progress.written_ms, *progress.context]
    numbers = [progress.loudest, progress.sound_s, *(x for pair in spoken.values() for x in pair)]
    numbers += [time for each in skipped for time in (each.start, each.end)]
    if not (
        all(type(count) is int and 0 <= count < 2**53 for count in counts)
        and all(map(math.isfinite, numbers))
        and all(seconds > 0 for seconds, _ in spoken.values())
        and all(isinstance(each.reason, str) for each in skipped)
        and {*progress.heard, *spoken} <= LANGUAGES.keys()
    ):
        raise ValueError
    return progress


def _in_order(segments: Sequence[Segment], first_ms: int, last_ms: int) -> list[Segment]:
    """Between those times, and not overlapping. One left with no time joins the one before."""
    if last_ms <= first_ms:  # under a millisecond of audio
        return []
    kept: list[Segment] = []
    for segment in segments:
        start = max(round(segment.start * 1000), first_ms)
        least = max(len(segment.words or ()), 1) * thresholds.SHORTEST_WORD_MS
        if start + least > last_ms and kept:
            last = kept.pop()
            start, segment = round(last.start * 1000), _joined(last, segment)
            first_ms, least = start, max(len(segment.words or ()), 1) * thresholds.SHORTEST_WORD_MS
        start = max(min(start, last_ms - least), first_ms)
        first_ms = min(max(round(segment.end * 1000), start + least), last_ms)
        kept.append(replace(segment, start=start / 1000, end=first_ms / 1000))
    return [_with_words_in_order(segment) for segment in kept]


def _joined(first: Segment, second: Segment) -> Segment:
    words = None if first.words is None else first.words + (second.words or ())
    text, tokens = first.text + second.text, first.tokens + second.tokens
    return replace(first, end=max(first.end, second.end), text=text, tokens=tokens, words=words)


def _with_words_in_order(segment: Segment) -> Segment:
    """And inside the segment, each with some time of its own, which its neighbours give up."""
    if not segment.words:
        return segment
    reached, last = round(segment.start * 1000), round(segment.end * 1000)
    least = min(thresholds.SHORTEST_WORD_MS, (last - reached) // len(segment.words))
    words = []
    for following, word in zip(reversed(range(len(segment.words))), segment.words, strict=True):
        latest = last - following * least
        start = min(max(round(word.start * 1000), reached), latest - least)
        reached = min(max(round(word.end * 1000), start + least), latest)
        words.append(replace(word, start=start / 1000, end=reached / 1000))
    return replace(segment, words=tuple(words))
