"""A step's logits in 400 bytes, and what can be measured between two such steps."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runner.diagnostics.compare.sketch import SUMS, Floats, channel_signs, relative_error

TOP = 32
NEAR_TIE = 0.2  # the widest margin between two logits that is called one
# Logits are centred first: adding the same to all of them changes no probability.
STEP = np.dtype(
    [
        ("ids", "<i4", TOP),  # the reference's likeliest tokens
        ("top", "<f4", TOP),  # their logits
        ("rest", "<f4"),  # the logit of all other tokens together
        ("sums", "<f4", SUMS),  # a sketch of every logit
        ("scale", "<f4"),
    ]
)
Steps = NDArray[np.void]
# How a run picks a step's token from its logits: penalties, cuts, the seeded draw and all.
Rule = Callable[[Floats], int]

_NEVER = -1e4  # a logit, for filling up a vocabulary of TOP tokens or fewer
_SHAKES = 128


def summarise(logits: Floats, ids: NDArray[np.int32] | None = None) -> np.void:
    """One STEP, at the reference's `ids`, or else at these logits' own likeliest."""
    with np.errstate(all="ignore"):
        values = logits - logits.mean(dtype=np.float64).astype(np.float32)
        root = len(values) ** 0.5
        sums, scale = values @ channel_signs(len(values)) / root, np.linalg.norm(values) / root
        values = np.append(values, np.full(max(TOP + 1 - len(values), 0), _NEVER, np.float32))
        if ids is None:
            ids = np.sort(np.argpartition(-values, TOP)[:TOP]).astype(np.int32)
        top = values[ids]
        values[ids] = -np.inf
        most = values.max()
        rest = most + np.log(np.exp(values - most).sum())
    step: np.void = np.array([(ids, top, rest, sums, scale)], STEP)[0]
    return step


def errors(steps: Steps, expected: Steps) -> NDArray[np.float64]:
    """Each step's error over the whole vocabulary, relative to the logits' spread."""
    return relative_error(steps["sums"], expected["sums"], expected["scale"])


def pooled(errors: NDArray[np.float64]) -> float:
    """Their root mean square, or a tenth of the worst. The odd step magnifies any rounding."""
    mean = np.sqrt(np.square(errors).sum() / max(len(errors), 1))
    return float(max(mean, errors.max(initial=0) / 10))


def divergences(steps: Steps, expected: Steps) -> NDArray[np.float64]:
    """Each step's KL divergence from the reference, in nats, with the rest as one outcome."""
    with np.errstate(all="ignore"):
        own, wanted = _log_probabilities(steps), _log_probabilities(expected)
        found = np.maximum((np.exp(wanted) * (wanted - own)).sum(axis=-1), 0)
    return np.where(np.isfinite(found), found, np.inf)


def _log_probabilities(steps: Steps) -> Any:
    logits = np.column_stack([steps["top"], steps["rest"]]).astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def margin(step: np.void, token: int, rival: int) -> float | None:
    """How far `token`'s logit is above `rival`'s; None if either is not among the likeliest."""
    top = dict(zip(step["ids"].tolist(), step["top"].tolist(), strict=True))
    return float(top[token] - top[rival]) if token in top and rival in top else None


def top_errors(steps: Steps, expected: Steps) -> NDArray[np.float64]:
    """Each step's largest error in a logit, among the reference's likeliest."""
    with np.errstate(all="ignore"):
        return np.asarray(np.abs(steps["top"] - expected["top"]).max(axis=-1), np.float64)


def can_flip(logits: Floats, rule: Rule, wanted: int, found: int, size: float) -> bool:
    """Whether errors of this size in the logits can decide between picking `found` and `wanted`.

    A margin would tell only for a plain argmax. So the logits are shaken: they can, if the rule
    then picks `found`, but not every time.
    """
    picks = set()
    for shake in _perturbations(len(logits), wanted, found):
        picks.add(rule(logits + shake * np.float32(size)))
        if found in picks and len(picks) > 1:
            return True
    return False


def _perturbations(size: int, wanted: int, found: int) -> Iterator[Floats]:
    """None; for each of the two tokens against all others; then at random."""
    yield np.zeros(size, np.float32)
    for token in (wanted, found):
        yield np.where(np.arange(size) == token, np.float32(1), np.float32(-1))
    random = np.random.default_rng(0)
    for _ in range(_SHAKES):
        yield random.standard_normal(size, np.float32)
