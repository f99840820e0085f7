"""A batch of windows that the encoder has heard, and the questions put to the decoder about it."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from runner.models.softmax import shift_and_total
from runner.models.whisper.beams import beam_search
from runner.models.whisper.network import WhisperNetwork
from runner.models.whisper.options import Options
from runner.models.whisper.rows import DecoderRows
from runner.models.whisper.rules import Rules
from runner.models.whisper.search import Hypothesis, Search, require_finite, sample
from runner.models.whisper.tape import Floats
from runner.models.whisper.vocabulary import Vocabulary

# OpenAI's thresholds.
TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
MAX_COMPRESSION_RATIO = 2.4
MIN_AVG_LOGPROB = -1.0
MAX_NO_SPEECH_PROB = 0.6


class Request(NamedTuple):
    """How to decode one window."""

    prompt: list[int]  # equally long for all the windows of a batch
    start: int  # the sample it starts at, which seeds its draws
    speech_until: float  # seconds before which more speech is known to follow; 0 if unknown


class Guess(NamedTuple):
    language: str
    probability: float
    no_speech_prob: float


@dataclass(frozen=True)
class Reading:
    """A window's tokens, and how far to trust them."""

    tokens: tuple[int, ...]  # a loop is cut back to its first round
    ended: bool  # by the model's choice, not by a loop or the token limit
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
    def doubtful(self) -> bool:
        return not self.silent and (self.repetitive or self.avg_logprob < MIN_AVG_LOGPROB)


class Hearing:
    """Runs the encoder once on (windows, frames, bins), for all that is then asked of it."""

    def __init__(self, network: WhisperNetwork, vocabulary: Vocabulary, mel: Floats) -> None:
        self.decoder, self.vocabulary = network.decoder, vocabulary
        self.features = network.encoder(mel)
        self._audio = self.decoder.listen(self.features)

    def rows(self, windows: Sequence[int], capacity: int = 0) -> DecoderRows:
        return DecoderRows(self.decoder, self._audio, windows, capacity)

    def guess_language(self, window: int) -> Guess:
        vocabulary = self.vocabulary
        stream = self.rows([window]).feed([[vocabulary.start]])
        logits = np.asarray(self.decoder.logits(stream))[:, 0]
        require_finite([logits.sum()])
        among = logits[:, list(vocabulary.languages.values())]
        return Guess(
            list(vocabulary.languages)[among.argmax()],
            np.exp(-shift_and_total(np, among)[1]).item(),
            self._no_speech(np, logits).item(),
        )

    def _no_speech(self, xp: Any, logits: Any) -> Any:
        """(rows,) probabilities, from the logits that follow the start token."""
        shifted, total = shift_and_total(xp, logits)
        return xp.exp(shifted[:, self.vocabulary.no_speech] - total[:, 0])

    def read(self, requests: Sequence[Request], options: Options) -> list[Reading]:
        """Decode each window, trying the doubtful ones again at higher temperatures."""
        attempts: list[list[Reading]] = [[] for _ in requests]
        pending = dict(enumerate(requests))
        for attempt in range(len(TEMPERATURES) if options.fallback else 1):
            # Logits may hold NaN, which is reported once it reaches a probability.
            with self.decoder.backend.active(), np.errstate(all="ignore"):
                readings = self._attempt(pending, attempt, options)
            for window, reading in zip(list(pending), readings, strict=True):
                attempts[window].append(reading)
                if not reading.doubtful:
                    del pending[window]
            if not pending:
                break
        return [_choose(readings) for readings in attempts]

    def _attempt(
        self, requests: Mapping[int, Request], attempt: int, options: Options
    ) -> list[Reading]:
        vocabulary, xp = self.vocabulary, self.decoder.backend.xp
        prompts, starts, speech_until = zip(*requests.values(), strict=True)
        temperature = TEMPERATURES[attempt]
        width = 1 if temperature else options.beam_size or 1
        rows = self.rows(list(requests), len(requests) * width)
        stream = rows.feed(prompts)
        rules, context = Rules(vocabulary, xp), len(self.decoder.positions)
        search = Search(
            rows,
            rules,
            rules.begin(speech_until),
            limit=min(context // 2, context + 1 - rows.length),  # the last one is never fed
            cut_loops=options.vad or options.fallback,
        )
        after_start = prompts[0].index(vocabulary.start) + 1
        no_speech = self._no_speech(xp, search.scores(stream[:, :after_start]))
        if width > 1:
            found = beam_search(search, stream, width)
        else:
            seeds = [(options.seed, start, attempt) for start in starts]
            found = sample(search, stream, temperature, seeds)
        chances = no_speech.tolist()
        require_finite(chances)
        return [self._judge(*pair, temperature) for pair in zip(found, chances, strict=True)]

    def _judge(self, found: Hypothesis, no_speech_prob: float, temperature: float) -> Reading:
        text = self.vocabulary.decode(found.tokens).strip().encode()
        tokens = found.tokens
        if found.looped:
            spoken = [at for at, token in enumerate(tokens) if token < self.vocabulary.end]
            tokens = tokens[: spoken[-found.looped]]
        return Reading(
            tokens,
            found.ended,
            found.looped > 0,
            temperature,
            avg_logprob=found.logprob / (len(found.tokens) + 1),
            compression_ratio=len(text) / len(zlib.compress(text)),
            no_speech_prob=no_speech_prob,
        )


def _choose(attempts: Sequence[Reading]) -> Reading:
    """The one that passed, or else the most probable of those that do not repeat themselves."""
    if not attempts[-1].doubtful:
        return attempts[-1]
    return max(attempts, key=lambda reading: (not reading.repetitive, reading.avg_logprob))
