"""A window's tokens: greedily or by beams, and with the fallback to higher temperatures."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.backends.sampling import log_softmax_at
from runner.engine.base import require_finite
from runner.engine.sampler import LogitProcessor, Sampling
from runner.engine.whisper import DecodingRequest, EncodedWindow
from runner.speech.context import Context
from runner.speech.options import SpeechOptions

# OpenAI's thresholds.
TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
COMPRESSION_RATIO_THRESHOLD = 2.4
LOGPROB_THRESHOLD = -1.0
NO_SPEECH_THRESHOLD = 0.6


@dataclass(frozen=True)
class DecodingResult:
    """A window's tokens, and how far to trust them."""

    tokens: tuple[int, ...]  # a loop is cut back to its first round
    ended: bool  # by eot, not by a loop or the token limit
    looped: bool
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    logprobs: tuple[float, ...] = ()  # each token's

    @property
    def repetitive(self) -> bool:
        return self.looped or self.compression_ratio > COMPRESSION_RATIO_THRESHOLD

    @property
    def silent(self) -> bool:
        return self.no_speech_prob > NO_SPEECH_THRESHOLD and self.avg_logprob < LOGPROB_THRESHOLD

    @property
    def needs_fallback(self) -> bool:
        return not self.silent and (self.repetitive or self.avg_logprob < LOGPROB_THRESHOLD)


def temperatures(options: SpeechOptions) -> list[float]:
    """Those to try in turn."""
    higher = [each for each in TEMPERATURES if each > options.temperature]
    return [options.temperature, *(higher if options.fallback else ())]


async def decode_with_fallback(
    context: Context,
    audio: EncodedWindow,
    prompt: Sequence[int],
    speech_until: float = 0,
    first: DecodingResult | None = None,
) -> DecodingResult:
    """The first attempt that passes, or else the most probable of those that do not repeat.

    `speech_until` is the second before which more speech is known to follow. `first` is the
    first attempt, if it has been made.
    """
    attempts = [first or await decode(context, audio, prompt, speech_until)]
    for attempt in range(1, len(temperatures(context.options))):
        if not attempts[-1].needs_fallback:
            break
        attempts.append(await decode(context, audio, prompt, speech_until, attempt))
    # A draw can be improbable enough to pass as silence. That is no reason to drop the text.
    if not attempts[-1].needs_fallback and not (attempts[-1].silent and len(attempts) > 1):
        return attempts[-1]
    return max(attempts, key=lambda one: (not one.silent, not one.repetitive, one.avg_logprob))


async def decode(
    context: Context,
    audio: EncodedWindow,
    prompt: Sequence[int],
    speech_until: float,
    attempt: int = 0,
) -> DecodingResult:
    """One attempt. Its draws depend on the seed and the window's place alone."""
    model, options = context.model, context.options
    tokenizer, temperature = model.tokenizer, temperatures(options)[attempt]
    start = audio.origin.spans[0][0]
    rules: dict[LogitProcessor[Any, Any], Any] = (
        {model.timestamp_rules: speech_until}
        if options.timestamps
        else {model.text_only_rules: True}
    )
    sampling = Sampling(
        temperature,
        random=np.random.default_rng((options.seed, start, attempt)) if temperature else None,
        processors=rules,
        logprobs=True,
    )
    room = model.network.decoder.n_text_ctx
    request = DecodingRequest(
        audio,
        prompt,
        min(room // 2, room + 1 - len(prompt)),  # the last token is never fed back
        sampling,
        tokenizer.eot,
        beam_size=1 if temperature else options.beam_size or 1,
        cut_loops=options.vad or options.fallback,
    )
    sot = prompt.index(tokenizer.sot)
    reported: list[Any] = []
    request.report_logits(range(sot, sot + 1), reported.append)
    await context.run(request)

    found = context.engine.snapshot(request)
    no_speech_prob = probability_of(tokenizer.no_speech, reported[0])
    require_finite([no_speech_prob, found.logprob])
    text, tokens = tokenizer.decode(found.tokens).strip().encode(), found.tokens
    if found.looped:
        spoken = [at for at, token in enumerate(tokens) if token < tokenizer.eot]
        tokens = tokens[: spoken[-found.looped]]
    return DecodingResult(
        tokens,
        found.ended,
        found.looped > 0,
        temperature,
        avg_logprob=found.logprob / (len(found.tokens) + 1),
        compression_ratio=len(text) / len(zlib.compress(text)),
        no_speech_prob=no_speech_prob,
        logprobs=found.logprobs[: len(tokens)],
    )


def probability_of(token: int, logits: Any) -> float:
    """Under (1, vocabulary) logits. For one row, NumPy is quicker than launches on a GPU."""
    with np.errstate(all="ignore"):
        return float(np.exp(log_softmax_at(np, np.asarray(logits), np.array([[token]]))).item())
