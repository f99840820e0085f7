"""Whether text came from the audio, or is what the model would have written over silence."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from runner.backends.sampling import log_softmax_at
from runner.engine.base import require_finite
from runner.engine.whisper import WhisperRequest
from runner.speech import thresholds
from runner.speech.context import Context
from runner.speech.drafts import Draft
from runner.speech.mel import WINDOW_SAMPLES, log_mel


async def likely_over_silence(
    context: Context, drafts: Sequence[Draft], language: str
) -> list[Draft]:
    """Those whose tokens are hardly less probable when the audio is taken away."""
    model, tokenizer = context.model, context.model.tokenizer
    silence = log_mel(np.zeros(WINDOW_SAMPLES, np.float32), model.network.encoder.mel_bins)
    prompt = [*tokenizer.sot_sequence(language, context.options.task), tokenizer.timestamp_begin]
    habits = []
    with context.encoded(silence, spans=()) as audio:
        for draft in drafts:
            text = [token for token in draft.tokens if token < tokenizer.eot]
            request = WhisperRequest(audio, [*prompt, *text[:-1]])
            reported: list[Any] = []
            request.report_logits(range(len(prompt) - 1, len(request.prompt)), reported.append)
            await context.run(request)
            logits = np.concatenate([np.asarray(part) for part in reported])
            with np.errstate(all="ignore"):
                logprobs = log_softmax_at(np, logits, np.array(text)[:, None])[:, 0].tolist()
            require_finite(logprobs)
            if draft.logprob - fmean(logprobs) < thresholds.LEAST_EVIDENCE:
                habits.append(draft)
    return habits
