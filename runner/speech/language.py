"""Which language each phrase is in: one decoder step that sees only the phrase's own audio."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from runner.engine.base import require_finite
from runner.engine.whisper import EncodedWindow, WhisperRequest
from runner.models.whisper.network import AUDIO_POSITIONS
from runner.models.whisper.tokenizer import TIMESTAMPS_PER_SECOND
from runner.speech import thresholds
from runner.speech.context import Context
from runner.speech.decoding import NO_SPEECH_THRESHOLD, probability_of
from runner.speech.windows import Span, Window

Languages = tuple[str, ...]  # the languages of a recording so far, the latest last


class Language(NamedTuple):
    code: str
    probability: float = 1.0  # 1 if it was not left to the model


class Detection(NamedTuple):
    probabilities: dict[str, float]  # among the languages allowed
    no_speech_prob: float

    def choose(self, heard: Sequence[str] = ()) -> Language:
        """The likeliest, where those already heard are favoured."""
        probabilities = self.probabilities
        best = max(probabilities, key=probabilities.__getitem__)
        known = max(probabilities.keys() & heard, key=probabilities.__getitem__, default=best)
        odds = probabilities[best] / max(probabilities[known], 1e-30)
        sure = probabilities[best] > thresholds.SURE_OF_LANGUAGE
        code = best if sure and odds > thresholds.NEW_LANGUAGE_ODDS else known
        return Language(code, probabilities[code])

    @property
    def candidates(self) -> Languages:
        """The languages that it may hold, the likeliest last."""
        ranked = sorted(self.probabilities, key=self.probabilities.__getitem__)
        mixed = (code for code in ranked[:-1] if self.probabilities[code] >= thresholds.MIXED_SHARE)
        return (*mixed, ranked[-1])

    @property
    def spoken(self) -> bool:
        return self.no_speech_prob <= NO_SPEECH_THRESHOLD


class LanguageRequest(WhisperRequest):
    """Asks for the logits that follow sot, where the decoder names the language."""

    def __init__(self, window: EncodedWindow, sot: int, span: Span | None = None) -> None:
        super().__init__(window, [sot], span=span and _audio_positions(span))
        self.logits: Any = None  # (1, vocabulary), once it is done
        self.report_logits(range(1), partial(setattr, self, "logits"))


def _audio_positions(span: Span) -> tuple[int, int]:
    edges = (
        max(span.start - thresholds.LANGUAGE_MARGIN_S, 0),
        span.end + thresholds.LANGUAGE_MARGIN_S,
    )
    first, stop = (round(seconds * TIMESTAMPS_PER_SECOND) for seconds in edges)
    return min(first, AUDIO_POSITIONS - 1), min(max(stop, first + 1), AUDIO_POSITIONS)


async def detect_language(
    context: Context, audio: EncodedWindow, spans: Sequence[Span] = ()
) -> list[Detection]:
    """Of the whole window, and then of each span."""
    tokenizer = context.model.tokenizer
    requests = [LanguageRequest(audio, tokenizer.sot, span) for span in (None, *spans)]
    await context.run(*requests)
    codes, found = context.options.languages or list(tokenizer.languages), []
    for request in requests:
        logits = np.asarray(request.logits)
        require_finite([logits.sum()])
        among = logits[0, [tokenizer.languages[code] for code in codes]].astype(np.float64)
        weights = np.exp(among - among.max())
        probabilities = dict(zip(codes, (weights / weights.sum()).tolist(), strict=True))
        no_speech_prob = probability_of(tokenizer.no_speech, logits)
        found.append(Detection(probabilities, no_speech_prob))
    return found


def spans_to_detect(window: Window) -> list[Span]:
    """Its phrases, each short one joined to its nearer neighbour; none if that leaves just one."""
    spans = list(window.phrases)
    while len(spans) > 1:
        at = min(range(len(spans)), key=lambda at: window.speech_in(*spans[at]))
        if window.speech_in(*spans[at]) >= thresholds.LEAST_LANGUAGE_S:
            return spans
        joins = [first for first in (at - 1, at) if 0 <= first < len(spans) - 1]
        first = min(joins, key=lambda first: spans[first + 1].start - spans[first].end)
        spans[first : first + 2] = [Span(spans[first].start, spans[first + 1].end)]
    return []


def language_runs(
    spans: Sequence[Span], detections: Sequence[Detection], heard: Languages, usual: str
) -> list[Span]:
    """The spans joined into runs of one language each, if any is not in the window's `usual` one.

    Spans that the model is unsure of make runs of their own, to be asked about again.
    """
    chosen = [detection.choose((*heard, usual)) for detection in detections]
    codes = [code if chance > thresholds.SURE_OF_LANGUAGE else None for code, chance in chosen]
    if set(codes) <= {usual, None}:
        return []
    clear = [chance > thresholds.CLEAR_OF_NEIGHBOURS for _, chance in chosen]
    runs = groupby(zip(codes, clear, spans, strict=True), lambda each: each[:2])
    members = ([span for *_, span in run] for _, run in runs)
    return [Span(run[0].start, run[-1].end) for run in members]


def choose_for(
    window: Window, detection: Detection, heard: Languages, expected: Languages = ()
) -> tuple[Language, Languages]:
    """A window's language, and what has been heard after it. A few words bring in no new one.

    The `expected` languages are favoured too.
    """
    known = (*expected, *heard)
    language = detection.choose(known)
    if known and language.code not in known and window.sound_in() < thresholds.LEAST_LANGUAGE_S:
        language = Language(known[-1], detection.probabilities.get(known[-1], 0.0))
    sure = detection.spoken and language.probability > thresholds.SURE_OF_LANGUAGE
    if not (sure and window.speech_in()):
        return language, heard
    return language, (*(code for code in heard if code != language.code), language.code)
