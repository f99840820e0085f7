import numpy as np
import pytest

from runner.engine.hypothesis import looping_tokens
from runner.engine.sampler import Sampler, Sampling
from runner.engine.timestamps import TimestampRules
from support.text import backend_for


def sampler_for(name, tokenizer, speech_until):
    backend = backend_for(name)
    rules, sampler = TimestampRules(backend, tokenizer), Sampler(backend)
    sampler.extend([Sampling(processors={rules: seconds}) for seconds in speech_until])
    return sampler


def plainly_allowed(logits, tokens, tokenizer):
    """The rules for one row, in order, from its whole history."""
    zero, ids = tokenizer.timestamp_begin, np.arange(len(logits))
    if not tokens:
        return (zero <= ids) & (ids <= zero + 50)
    allowed = ~np.isin(ids, tokenizer.suppressed)
    latest = max(tokens)
    if tokens[-1] < zero:
        allowed &= (ids < zero) | (ids > latest)
    elif len(tokens) == 1 or tokens[-2] >= zero:
        allowed &= ids < zero
    else:
        allowed &= (ids >= tokenizer.eot) & ((ids < zero) | (ids >= latest))
    weights = np.exp(logits.astype(float)) * allowed
    return allowed & (ids >= zero) if weights[zero:].sum() > weights[:zero].max() else allowed


@pytest.mark.parametrize("name", ["auto", "runs-ahead"])
def test_batched_rules_equal_the_plain_ones(tokenizer, name):
    draw, rows = np.random.default_rng(0), 12
    sampler, tokens = sampler_for(name, tokenizer, [0] * rows), [[] for _ in range(rows)]
    for _ in range(40):
        logits = draw.normal(0, 2, (rows, tokenizer.size)).astype(np.float32)
        logits[:, tokenizer.timestamp_begin :] -= 6
        for row, past in enumerate(tokens):  # favour times just before and after the latest
            latest = max([tokenizer.timestamp_begin, *past])
            logits[row, latest - 20 : latest + 40] += 6
        found = np.array(sampler(logits).logits[:])
        for row in range(rows):
            allowed = plainly_allowed(logits[row], tokens[row], tokenizer)
            np.testing.assert_array_equal(found[row], np.where(allowed, logits[row], -np.inf))
            tokens[row].append(int(found[row].argmax()))
        sampler.advance(np.array([row[-1] for row in tokens], np.int32))
    assert 0.1 < np.mean(np.array(tokens) >= tokenizer.timestamp_begin) < 0.9


def test_a_segment_opened_before_the_speech_ends_must_be_written(tokenizer):
    sampler, zero = sampler_for("cpu", tokenizer, [0, 10.0, 10.01]), tokenizer.timestamp_begin
    for token in (zero, 40, zero + 500, zero + 500):
        sampler.advance(np.full(3, token))
    found = sampler(np.zeros((3, tokenizer.size), np.float32)).logits
    assert found[:, tokenizer.eot].tolist() == [0, 0, -np.inf]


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
