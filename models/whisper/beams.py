"""Beam search for a batch of windows, each of which is searched as if it were alone."""

import math

import mlx.core as mx
import numpy as np

from runner.models.softmax import log_softmax_at
from runner.models.whisper.search import Hypothesis, Search, require_finite

Choice = tuple[float, int, int, float]  # the total, the row, a token, and its log-probability


class _Beams:
    """One window's search. It is over once `width` hypotheses have finished."""

    def __init__(self, search: Search, width: int) -> None:
        self.search, self.width = search, width
        self.open = [Hypothesis()]
        self.finished: list[Hypothesis] = []

    def step(self, tokens: list[list[int]], logprobs: list[list[float]]) -> list[int]:
        """Take each open hypothesis's best next tokens; return the parent of each new one."""
        choices: list[Choice] = [
            (hypothesis.logprob + logprob, parent, token, logprob)
            for parent, hypothesis in enumerate(self.open)
            for token, logprob in zip(tokens[parent], logprobs[parent], strict=True)
            if logprob > -math.inf
        ]
        parents, grown = [], []
        for _, parent, token, logprob in sorted(choices, key=lambda c: (-c[0], c[1], c[2])):
            hypothesis = self.search.extend(self.open[parent], token, logprob)
            if not hypothesis.finished:
                parents.append(parent)
                grown.append(hypothesis)
            elif len(self.finished) < self.width:
                self.finished.append(hypothesis)
            if len(grown) == self.width:
                break
        if len(self.finished) == self.width:
            parents, grown = [], []
        self.open = grown
        return parents

    def best(self) -> Hypothesis:
        """By log-probability a token. A loop is probable, so it wins only if all are loops."""
        candidates = (self.finished + self.open)[: self.width]
        return max(candidates, key=lambda one: (not one.looped, one.logprob / len(one.tokens)))


def beam_search(search: Search, stream: mx.array, width: int) -> list[Hypothesis]:
    """Each row's best tokens after the prompt that gave `stream`."""
    rows, rules, xp = search.rows, search.rules, search.rules.xp
    windows = [_Beams(search, width) for _ in range(stream.shape[0])]
    history = search.history
    for step in range(search.limit):
        allowed = rules.apply(search.scores(stream), history, first=step == 0)
        # One more than the width, since one of them may be the end token.
        best = xp.argpartition(-allowed, width, axis=-1)[:, : width + 1]
        logprobs, tokens = log_softmax_at(xp, allowed, best).tolist(), best.tolist()
        require_finite(map(max, logprobs))
        parents: list[int] = []
        first = 0
        for beams in windows:
            own = slice(first, first + len(beams.open))
            parents += [first + parent for parent in beams.step(tokens[own], logprobs[own])]
            first = own.stop
        if not parents or step == search.limit - 1:
            break
        chosen = np.array([one.tokens[-1] for beams in windows for one in beams.open], np.int32)
        history = rules.advance(rules.select(history, parents), xp.array(chosen))
        rows.select(parents)
        stream = rows.feed(chosen[:, None])
    return [beams.best() for beams in windows]
