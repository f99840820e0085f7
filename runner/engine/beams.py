"""Beam search for one window."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from runner.backends.sampling import log_softmax_at
from runner.engine.hypothesis import Hypothesis


class BeamSearch:
    """It is over once `width` hypotheses have finished."""

    def __init__(self, width: int, extend: Callable[[Hypothesis, int, float], Hypothesis]) -> None:
        self.open = [Hypothesis()]
        self._closest = math.inf
        self._width, self._extend = width, extend
        self._finished: list[Hypothesis] = []

    def step(self, xp: Any, logits: Any) -> list[int]:
        """Extend the open hypotheses from a row of logits each; return each new one's parent."""
        logits = logits[: len(self.open)]
        # One more than the width, since one of them may be eot.
        best = xp.argpartition(-logits, self._width, axis=-1)[:, : self._width + 1]
        with np.errstate(all="ignore"):
            tokens, logprobs = best.tolist(), log_softmax_at(xp, logits, best).tolist()
        choices = sorted(
            (-(hypothesis.logprob + logprob), parent, token, logprob)
            for parent, hypothesis in enumerate(self.open)
            for token, logprob in zip(tokens[parent], logprobs[parent], strict=True)
            if logprob > -math.inf
        )
        parents, grown = [], []
        for rank, (_, parent, token, logprob) in enumerate(choices):
            hypothesis = self._extend(self.open[parent], token, logprob)
            if not hypothesis.finished:
                parents.append(parent)
                grown.append(hypothesis)
            elif len(self._finished) < self._width:
                self._finished.append(hypothesis)
            if len(grown) == self._width:
                near = [cost for cost, *_ in choices[max(rank - 1, 0) : rank + 2]]
                self._closest = min([self._closest, *(b - a for a, b in pairwise(near))])
                break
        if len(self._finished) == self._width:
            parents, grown = [], []
        self.open = grown
        return parents

    def best(self) -> Hypothesis:
        """By log-probability a token. A loop is probable, so it wins only if all are loops."""
        return max(self._candidates(), key=lambda one: (not one.looped, _mean_logprob(one)))

    def closest_call(self) -> float:
        """The least change in a hypothesis's log-probability that could have altered the search."""
        means = sorted(map(_mean_logprob, self._candidates()))
        return min([self._closest, *(b - a for a, b in pairwise(means[-2:]))])

    def _candidates(self) -> list[Hypothesis]:
        return (self._finished + self.open)[: self._width]


def _mean_logprob(hypothesis: Hypothesis) -> float:
    return hypothesis.logprob / max(len(hypothesis.tokens), 1)
