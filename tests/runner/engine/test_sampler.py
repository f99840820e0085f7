"""Both array modules, and the CPU's short cuts, against the rules written plainly in float64."""

from types import SimpleNamespace
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest

from runner.engine.sampler import Sampler, Sampling
from runner.text.options import TextOptions as Options
from runner.text.request import History
from support.text import backend_for, rwkv_of, tiny_weights

VOCABULARY = 1300
PROMPT = [5, 7, 7, 11]
UNPENALISED = list(range(0, VOCABULARY, 5))
COUNTABLE = ~np.isin(np.arange(VOCABULARY), UNPENALISED)
CASES = [
    Options(temperature=0),
    Options(top_p=1),
    Options(top_p=0.6, seed=1),
    Options(top_p=0, seed=2),
    Options(top_p=1, top_k=5, temperature=2.5),
    Options(top_p=1, min_p=0.1, temperature=0.5),
    Options(top_p=0.9, top_k=10**30, min_p=0.02, temperature=1.4, seed=10**30),
    Options(top_p=0.7, top_k=4),
    Options(temperature=0, presence_penalty=1.5),
    Options(temperature=0, frequency_penalty=0.9, penalty_decay=0.8),
    Options(temperature=0, repeat_penalty=1.6, repeat_last_n=6),
    Options(presence_penalty=-0.5, frequency_penalty=0.5, repeat_penalty=1.2),
]


def plain(logits, options, written):
    logits = logits.astype(np.float64)
    for token in set((PROMPT + written)[-options.repeat_last_n :]):
        logits[token] *= options.repeat_penalty ** (-1 if logits[token] > 0 else 1)
    logits[list(set(written))] -= options.presence_penalty
    for age, token in enumerate(reversed(written)):
        logits[token] -= options.frequency_penalty * options.penalty_decay**age * COUNTABLE[token]
    if options.temperature == 0:
        return int(logits.argmax())
    chances = np.exp(logits) / np.exp(logits).sum()
    weights, mass = np.zeros(VOCABULARY), 0
    for rank, token in enumerate(np.argsort(-chances)):
        enough = rank and (mass >= options.top_p or rank == options.top_k)
        if enough or chances[token] < options.min_p * chances.max():
            break
        mass += chances[token]
        weights[token] = chances[token] ** (1 / options.temperature)
    uniform = np.random.default_rng(options.seed).random(len(PROMPT + written) + 1)[-1]
    return int(np.searchsorted(weights.cumsum(), uniform * weights.sum()))


def check(name, cases):
    tokenizer = SimpleNamespace(unpenalised=UNPENALISED)
    with patch("runner.text.model.tokenizer_for", return_value=tokenizer):
        model = rwkv_of(tiny_weights(layers=1, vocabulary=VOCABULARY), name)._model
    backend = model.backend
    random = np.random.default_rng(0)
    favourites = random.normal(0, 2.5, VOCABULARY)
    favourites[PROMPT] = 6
    written = [[] for _ in cases]
    history = History().after(PROMPT, generated=False)
    with backend.active():
        sampler = Sampler(backend)
        sampler.extend([model.sampling(options, history) for options in cases])
        for _ in range(30):
            logits = np.float32(favourites + random.normal(0, 1, (len(cases), VOCABULARY)))
            sampled = sampler(backend.for_sampling(mx.array(logits)))
            sampler.advance(sampled.ids)
            ids = sampled.ids.tolist()
            assert ids == [plain(*row) for row in zip(logits, cases, written, strict=True)]
            for tokens, token in zip(written, ids, strict=True):
                tokens.append(token)


def test_rows_with_different_options_each_follow_the_plain_rules(backend_name):
    check(backend_name, CASES)


def test_rows_sampled_with_mlx_follow_the_plain_rules():
    check("runs-ahead", CASES)


@pytest.mark.parametrize("name", ["cpu", "runs-ahead"])
def test_each_row_alone_follows_the_plain_rules(name):
    for case in CASES:
        check(name, [case])


def test_tokens_are_drawn_as_often_as_they_are_likely():
    chances = np.array([0.1, 0.5, 0.05, 0.35])
    sampler = Sampler(backend_for("cpu"))
    sampler.extend([Sampling(1, top_p=0.9, random=np.random.default_rng(0))])
    ids = [sampler(np.log(np.float32(chances))[None])[0][0] for _ in range(2000)]
    expected = np.array([0.1, 0.5, 0, 0.35]) / 0.95
    np.testing.assert_allclose(np.bincount(ids) / 2000, expected, atol=0.03)
    assert 2 not in ids


@pytest.mark.parametrize("name", ["auto", "runs-ahead"])
def test_forced_tokens_override_the_logits_and_get_their_log_probabilities(name):
    sampler, chances = Sampler(backend_for(name)), np.float32([[0.1, 0.6, 0.3]] * 2)
    sampler.extend([Sampling(logprobs=True), Sampling(forced=iter([0, 2]))])
    for forced in (0, 2):
        sampled = sampler(np.log(chances))
        assert sampled.ids.tolist() == [1, forced]
        assert np.exp(sampled.logprobs.tolist()) == pytest.approx(chances[0, [1, forced]])
