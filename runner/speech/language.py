"""Which language a window is in."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from runner.engine.base import require_finite
from runner.engine.whisper import EncodedWindow, WhisperRequest
from runner.speech.context import Context
from runner.speech.decoding import MAX_NO_SPEECH_PROB, probability_of


class Language(NamedTuple):
    code: str
    settled: bool  # whether later windows keep it


class LanguageRequest(WhisperRequest):
    """Asks for the logits that follow sot, where the decoder names the language."""

    def __init__(
        self, window: EncodedWindow, sot: int, span: tuple[int, int] | None = None
    ) -> None:
        super().__init__(window, [sot], span=span)
        self.logits: Any = None  # (1, vocabulary), once it is done
        self.report_logits(range(1), partial(setattr, self, "logits"))


async def detect_language(context: Context, audio: EncodedWindow, confidence: float) -> Language:
    """It is settled if the window holds speech, and the model is surer than `confidence`."""
    tokenizer = context.model.tokenizer
    await context.run(request := LanguageRequest(audio, tokenizer.sot))
    logits = np.asarray(request.logits)
    require_finite([logits.sum()])
    among = logits[:, list(tokenizer.languages.values())]
    best = int(among.argmax())
    spoken = probability_of(np, logits, tokenizer.no_speech).item() <= MAX_NO_SPEECH_PROB
    sure = probability_of(np, among, best).item() > confidence
    return Language(list(tokenizer.languages)[best], spoken and sure)
