"""How far a transcription has got, and the last step from cues to segments."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from runner.errors import InputError
from runner.models.whisper.cues import Cue
from runner.models.whisper.hearing import Reading
from runner.models.whisper.languages import LANGUAGES
from runner.models.whisper.mel import HOP, SILENCE
from runner.models.whisper.segments import Segment, Word
from runner.models.whisper.tape import SAMPLE_RATE

SHORTEST_SEGMENT = 10  # milliseconds


@dataclass
class Progress:
    """All that one window hands to the next, and so all that resuming needs."""

    position: int = 0  # samples done
    segments: int = 0  # made so far
    written_ms: int = 0  # where the last of them ends
    language: str | None = None
    settled: bool = False  # whether later windows keep that language
    # Only sequential decoding uses these: the last tokens, and the spectrogram's loudest value.
    context: list[int] = field(default_factory=list)
    loudest: float = SILENCE

    @classmethod
    def restore(cls, saved: Mapping[str, Any]) -> "Progress":
        """From `dataclasses.asdict`, perhaps by way of a file."""
        if isinstance(saved, Mapping) and set(saved) == {each.name for each in fields(cls)}:
            progress = cls(**saved)
            if progress._sound():
                return progress
        raise InputError("the saved progress is damaged; start this recording afresh")

    def _sound(self) -> bool:
        if not isinstance(self.context, list) or self.language not in [None, *LANGUAGES]:
            return False
        if not isinstance(self.loudest, float) or not math.isfinite(self.loudest):
            return False
        counts = [self.position, self.segments, self.written_ms, *self.context]
        known = self.language is not None or not self.settled
        return known and all(type(count) is int and 0 <= count < 2**53 for count in counts)

    def write(
        self, cues: Sequence[Cue], reading: Reading, start: int, end: int, words: bool
    ) -> list[Segment]:
        """Segments for cues on the recording's clock, in order and within samples `start` to `end`.

        A cue left with no time of its own joins the one before, so that no text is lost.
        """
        last_ms = end * 1000 // SAMPLE_RATE
        if last_ms <= self.written_ms:  # under a millisecond of audio
            return []
        kept: list[Cue] = []
        for cue in cues:
            first = max(round(cue.start * 1000), self.written_ms)
            if first >= last_ms and kept:
                cue.end = kept[-1].end
                kept[-1].absorb(cue)
                continue
            first = max(min(first, last_ms - SHORTEST_SEGMENT), self.written_ms)
            self.written_ms = min(max(round(cue.end * 1000), first + SHORTEST_SEGMENT), last_ms)
            cue.start, cue.end = first / 1000, self.written_ms / 1000
            kept.append(cue)
        self.segments += len(kept)
        return [
            Segment(
                id=number,
                seek=start // HOP,
                start=cue.start,
                end=cue.end,
                text=cue.text,
                tokens=tuple(cue.tokens),
                temperature=reading.temperature,
                avg_logprob=reading.avg_logprob,
                compression_ratio=reading.compression_ratio,
                no_speech_prob=reading.no_speech_prob,
                words=_words(cue) if words else None,
            )
            for number, cue in enumerate(kept, self.segments - len(kept))
        ]


def _words(cue: Cue) -> tuple[Word, ...]:
    """In order, and inside the cue."""
    words, end = [], cue.start
    for span in cue.words:
        start = min(max(round(span.start, 3), end), cue.end)
        end = min(max(round(span.end, 3), start), cue.end)
        words.append(Word(span.text, start, end, span.probability))
    return tuple(words)
