"""Logit processors that discourage a text from repeating itself, or from using some tokens."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from runner.engine.sampler import LogitProcessor, column

_NEVER = -1e9  # the step at which an unseen token was last seen


class Repetition(NamedTuple):
    penalty: float
    last_n: int
    history: Sequence[int]  # the tokens so far, the prompt's included


class _Recency(NamedTuple):
    last_seen: Any  # (rows, vocabulary): the step, which is negative for the history
    step: Any  # the rest are (rows, 1)
    penalty: Any
    last_n: Any


class RepetitionPenalty(LogitProcessor[Repetition, _Recency]):
    """Divides the logits of the last few tokens, as llama.cpp's does."""

    def __init__(self, xp: Any, vocabulary: int) -> None:
        self._xp = xp
        self._tokens = xp.array(np.arange(vocabulary, dtype=np.int32))

    def start(self, settings: Repetition | None) -> _Recency:
        penalty, last_n, history = settings or Repetition(1, 0, ())
        last_seen = np.full((1, len(self._tokens)), _NEVER, np.float32)
        for step, token in enumerate(history, -len(history)):
            last_seen[0, token] = step
        scalars = map(column, (0, penalty, last_n))
        return _Recency(last_seen, *scalars)

    def apply(self, logits: Any, state: _Recency) -> Any:
        scaled = self._xp.where(logits > 0, logits / state.penalty, logits * state.penalty)
        return self._xp.where(state.last_seen >= state.step - state.last_n, scaled, logits)

    def advance(self, state: _Recency, ids: Any) -> _Recency:
        chosen = self._tokens == ids.astype(self._xp.int32)[:, None]
        last_seen = self._xp.where(chosen, state.step, state.last_seen)
        return state._replace(last_seen=last_seen, step=state.step + 1)


class Frequency(NamedTuple):
    presence: float
    frequency: float
    decay: float  # each step multiplies the counts by this
    generated: Sequence[int]  # the tokens so far, without the prompt's


class _Counts(NamedTuple):
    seen: Any  # (rows, vocabulary), booleans
    counts: Any  # the same shape, decayed
    presence: Any  # the rest are (rows, 1)
    frequency: Any
    decay: Any


class FrequencyPenalty(LogitProcessor[Frequency, _Counts]):
    """Subtracts for each token already generated, and for each time, as BlinkDL's package does."""

    order = 1

    def __init__(self, xp: Any, vocabulary: int, uncounted: Sequence[int]) -> None:
        self._xp = xp
        self._tokens = xp.array(np.arange(vocabulary, dtype=np.int32))
        self._host_mask = np.ones(vocabulary, np.float32)
        self._host_mask[list(uncounted)] = 0
        self._mask = xp.array(self._host_mask)

    def start(self, settings: Frequency | None) -> _Counts:
        presence, frequency, decay, generated = settings or Frequency(0, 0, 1, ())
        seen = np.zeros((1, len(self._tokens)), bool)
        counts = np.zeros(seen.shape, np.float32)
        for token in generated:
            seen[0, token] = True
            counts *= np.float32(decay)
            counts[0, token] += self._host_mask[token]
        scalars = map(column, (presence, frequency, decay))
        return _Counts(seen, counts, *scalars)

    def apply(self, logits: Any, state: _Counts) -> Any:
        return logits - (state.seen * state.presence + state.counts * state.frequency)

    def advance(self, state: _Counts, ids: Any) -> _Counts:
        chosen = self._tokens == ids.astype(self._xp.int32)[:, None]
        counts = state.counts * state.decay + chosen * self._mask
        return state._replace(seen=state.seen | chosen, counts=counts)


class _Bias(NamedTuple):
    values: Any  # (rows, vocabulary)


class LogitBias(LogitProcessor[Mapping[int, float], _Bias]):
    """Adds a number to the logits of some token ids, as OpenAI's `logit_bias` does."""

    order = 2

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary = vocabulary

    def start(self, settings: Mapping[int, float] | None) -> _Bias:
        values = np.zeros((1, self._vocabulary), np.float32)
        for token, bias in (settings or {}).items():
            values[0, token] = bias
        return _Bias(values)

    def apply(self, logits: Any, state: _Bias) -> Any:
        return logits + state.values

    def advance(self, state: _Bias, ids: Any) -> _Bias:
        return state
