"""A window's tokens: greedily or by beams, and with the fallback to higher temperatures."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.backends.sampling import log_softmax_at
from runner.engine.base import require_finite
from runner.engine.sampler import Sampling
from runner.engine.whisper import DecodingRequest, EncodedWindow
from runner.speech.context import Context

# OpenAI's thresholds.
TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
MAX_COMPRESSION_RATIO = 2.4
MIN_AVG_LOGPROB = -1.0
MAX_NO_SPEECH_PROB = 0.6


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

    @property
    def repetitive(self) -> bool:
        return self.looped or self.compression_ratio > MAX_COMPRESSION_RATIO

    @property
    def silent(self) -> bool:
        return self.no_speech_prob > MAX_NO_SPEECH_PROB and self.avg_logprob < MIN_AVG_LOGPROB

    @property
    def needs_fallback(self) -> bool:
        return not self.silent and (self.repetitive or self.avg_logprob < MIN_AVG_LOGPROB)


async def decode_with_fallback(
    context: Context, audio: EncodedWindow, prompt: Sequence[int], speech_until: float = 0
) -> DecodingResult:
    """The first attempt that passes, or else the most probable of those that do not repeat.

    `speech_until` is the second before which more speech is known to follow.
    """
    attempts = []
    for attempt in range(len(TEMPERATURES) if context.options.fallback else 1):
        attempts.append(await decode(context, audio, prompt, speech_until, attempt))
        if not attempts[-1].needs_fallback:
            return attempts[-1]
    return max(attempts, key=lambda result: (not result.repetitive, result.avg_logprob))


async def decode(
    context: Context,
    audio: EncodedWindow,
    prompt: Sequence[int],
    speech_until: float,
    attempt: int = 0,
) -> DecodingResult:
    """One attempt. Its draws depend on the seed and the window's place alone."""
    model, options = context.model, context.options
    tokenizer, xp, temperature = model.tokenizer, model.backend.xp, TEMPERATURES[attempt]
    start = audio.origin.spans[0][0]
    sampling = Sampling(
        temperature,
        random=np.random.default_rng((options.seed, start, attempt)) if temperature else None,
        processors={model.timestamp_rules: speech_until},
        logprobs=True,
    )
    room = model.network.decoder.context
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
    no_speech: list[Any] = []
    request.report_logits(
        range(sot, sot + 1),
        lambda logits: no_speech.append(probability_of(xp, logits, tokenizer.no_speech)),
    )
    await context.run(request)

    found, no_speech_prob = context.engine.snapshot(request), no_speech[0].item()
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
    )


def probability_of(xp: Any, logits: Any, token: int) -> Any:
    """Under (1, vocabulary) logits, as an `xp` array."""
    return xp.exp(log_softmax_at(xp, logits, xp.array([[token]])))
