"""What a transcription is made of. Times are seconds on the recording's clock."""

from dataclasses import dataclass
from typing import Any

Summary = dict[str, Any]  # what is known of a transcript once it is whole


@dataclass(frozen=True)
class Word:
    """A word with its punctuation and the space before it, if its script has spaces."""

    word: str
    start: float
    end: float
    probability: float
    speaker: str | None = None  # as its segment has it


@dataclass(frozen=True)
class Segment:
    """A stretch of speech, with openai-whisper's fields. It has text, and ends after it starts.

    The four scores belong to the window of up to 30 s that it was decoded in.
    """

    id: int  # from 0
    seek: int  # where that window starts, in hundredths of a second
    start: float
    end: float
    text: str  # with its leading space, so that segments join into the transcript
    tokens: tuple[int, ...]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    words: tuple[Word, ...] | None = None  # if word timestamps were asked for
    speaker: str | None = None  # SPEAKER_00 and so on, if speakers were asked for
    language: str | None = None  # the code that it was decoded in


@dataclass(frozen=True)
class Skipped:
    """A stretch of sound that gave no text."""

    start: float
    end: float
    reason: str  # "unclear speech", or "no speech" for music and noise


def speaker_name(number: int) -> str:
    return f"SPEAKER_{number:02}"


@dataclass(frozen=True)
class Update:
    """A step of a transcription, after which it can be taken up again."""

    segments: list[Segment]
    resume: dict[str, Any]
    share: float | None  # of the recording that is now done, if its length is known
