import mlx.core as mx
import numpy as np
import pytest

from runner.models.whisper.loops import looping_tokens
from runner.models.whisper.rules import Rules


def plainly_allowed(logits, tokens, vocabulary):
    """The rules for one row, in order, from its whole history."""
    zero, ids = vocabulary.time_zero, np.arange(len(logits))
    if not tokens:
        return (zero <= ids) & (ids <= zero + 50)
    allowed = ~np.isin(ids, vocabulary.suppressed)
    latest = max(tokens)
    if tokens[-1] < zero:
        allowed &= (ids < zero) | (ids > latest)
    elif len(tokens) == 1 or tokens[-2] >= zero:
        allowed &= ids < zero
    else:
        allowed &= (ids >= vocabulary.end) & ((ids < zero) | (ids >= latest))
    weights = np.exp(logits.astype(float)) * allowed
    return allowed & (ids >= zero) if weights[zero:].sum() > weights[:zero].max() else allowed


@pytest.mark.parametrize("xp", [np, mx], ids=["numpy", "mlx"])
def test_batched_rules_equal_the_plain_ones(vocabulary, xp):
    rules, draw, rows = Rules(vocabulary, xp), np.random.default_rng(0), 12
    history, tokens = rules.begin([0] * rows), [[] for _ in range(rows)]
    for step in range(40):
        logits = draw.normal(0, 2, (rows, vocabulary.size)).astype(np.float32)
        logits[:, vocabulary.time_zero :] -= 6
        for row, past in enumerate(tokens):  # favour times just before and after the latest
            latest = max([vocabulary.time_zero, *past])
            logits[row, latest - 20 : latest + 40] += 6
        found = np.array(rules.apply(xp.array(logits), history, first=step == 0))
        for row in range(rows):
            allowed = plainly_allowed(logits[row], tokens[row], vocabulary)
            np.testing.assert_array_equal(found[row], np.where(allowed, logits[row], -np.inf))
            tokens[row].append(int(found[row].argmax()))
        history = rules.advance(history, xp.array([row[-1] for row in tokens]))
    assert 0.1 < np.mean(np.array(tokens) >= vocabulary.time_zero) < 0.9


def test_a_segment_opened_before_the_speech_ends_must_be_written(vocabulary):
    rules, zero = Rules(vocabulary, np), vocabulary.time_zero
    history = rules.begin([0, 10.0, 10.01])
    for token in (zero, 40, zero + 500, zero + 500):
        history = rules.advance(history, np.full(3, token))
    found = rules.apply(np.zeros((3, vocabulary.size), np.float32), history)
    assert found[:, vocabulary.end].tolist() == [0, 0, -np.inf]


@pytest.mark.parametrize(
    ("text", "repeats"),
    [
        ([7] * 31, 0),
        ([1, 2, *[7] * 32], 31),
        ([1, 2, 3] * 10, 0),
        ([1, 2, 3] * 11, 30),
        ([*range(20)] * 3, 0),
        ([99, *[*range(20)] * 4], 60),
        ([*range(200)], 0),
    ],
)
def test_a_loop_takes_four_rounds_and_32_tokens(text, repeats):
    assert looping_tokens(text) == repeats
