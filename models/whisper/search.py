"""Choosing tokens one at a time, greedily or by sampling, for a batch of windows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import numpy as np

from runner.errors import BackendError
from runner.models.picking import pick_rows
from runner.models.softmax import log_softmax_at, shift_and_total
from runner.models.whisper.loops import looping_tokens
from runner.models.whisper.rows import DecoderRows
from runner.models.whisper.rules import History, Rules


@dataclass(frozen=True)
class Hypothesis:
    """One way to read a window."""

    tokens: tuple[int, ...] = ()  # without the end token
    text: tuple[int, ...] = ()  # those of them that are text
    logprob: float = 0.0  # the sum over every choice made
    ended: bool = False  # by the model's choice
    looped: int = 0  # if it was stopped in a loop: how many of the last text tokens are repeats

    @property
    def finished(self) -> bool:
        return self.ended or self.looped > 0


@dataclass(frozen=True)
class Search:
    """What every way of choosing tokens shares."""

    rows: DecoderRows  # one for each window, with its prompt read
    rules: Rules
    history: History  # before the first token
    limit: int  # the most tokens to choose
    cut_loops: bool

    def scores(self, stream: mx.array) -> Any:
        """(rows, vocabulary) logits after the last position of `stream`."""
        decoder = self.rows.decoder
        last = stream if stream.shape[1] == 1 else stream[:, -1:]
        return decoder.backend.for_sampling(decoder.logits(last))[:, 0]

    def extend(self, hypothesis: Hypothesis, token: int, logprob: float) -> Hypothesis:
        total = hypothesis.logprob + logprob
        if token == self.rules.end:
            return replace(hypothesis, logprob=total, ended=True)
        tokens = (*hypothesis.tokens, token)
        if token > self.rules.end:
            return Hypothesis(tokens, hypothesis.text, total)
        text = (*hypothesis.text, token)
        return Hypothesis(tokens, text, total, looped=looping_tokens(text) if self.cut_loops else 0)


def sample(
    search: Search,
    stream: mx.array,
    temperature: float,
    seeds: Sequence[Sequence[int]],
) -> list[Hypothesis]:
    """Each row's tokens after the prompt that gave `stream`. Each row has its own seed."""
    rows, rules, xp = search.rows, search.rules, search.rules.xp
    runs_ahead = rows.decoder.backend.runs_ahead
    generators = [np.random.default_rng(seed) for seed in seeds if temperature]
    found = [Hypothesis() for _ in seeds]
    active = list(range(len(found)))
    logits = search.scores(stream)
    history = search.history
    for step in range(search.limit):
        last = step == search.limit - 1
        allowed = rules.apply(logits, history, first=step == 0)
        if temperature:
            uniforms = np.array([[generators[row].random()] for row in active], np.float32)
            tokens = _draw(xp, allowed, temperature, xp.array(uniforms))
            logprobs = log_softmax_at(xp, allowed, tokens[:, None])[:, 0]
        else:
            tokens, logprobs = xp.argmax(allowed, axis=-1), -shift_and_total(xp, allowed)[1][:, 0]
        history = rules.advance(history, tokens)
        if runs_ahead and not last:  # the device starts on the next step while this one is read
            mx.async_eval(tokens, logprobs)  # type: ignore[no-untyped-call]
            logits = search.scores(rows.feed(tokens[:, None], sampled=True))
            mx.async_eval(logits)  # type: ignore[no-untyped-call]
        for row, token, logprob in zip(active, tokens.tolist(), logprobs.tolist(), strict=True):
            require_finite([logprob])
            found[row] = search.extend(found[row], token, logprob)
        going = [at for at, row in enumerate(active) if not found[row].finished]
        if last or not going:
            break
        if len(going) < len(active):
            rows.select(going)
            active, history = [active[at] for at in going], rules.select(history, going)
            tokens, logits = pick_rows(xp, tokens, going), pick_rows(xp, logits, going)
        if not runs_ahead:
            logits = search.scores(rows.feed(tokens[:, None], sampled=True))
    return found


def require_finite(values: Iterable[float]) -> None:
    if not all(map(math.isfinite, values)):
        raise BackendError(
            "Whisper's logits are not finite (NaN or infinity). "
            "Try precision float32 or another backend; if they agree, the weights are damaged."
        )


def _draw(xp: Any, logits: Any, temperature: float, uniforms: Any) -> Any:
    weights = xp.exp((logits - logits.max(axis=-1, keepdims=True)) / temperature)
    # A GPU's running sum need not be monotonic, so ruled-out tokens are struck from it.
    reached = xp.where(weights > 0, xp.cumsum(weights, axis=-1), -1)
    return xp.argmax(reached >= uniforms * reached.max(axis=-1, keepdims=True), axis=-1)
