"""Seven checkpoints against what BlinkDL's package computes from them."""

import json
from functools import cache

import numpy as np
import pytest

import runner

NAMES = ["rwkv4-660k", "rwkv4-random", "rwkv5.1-730k", "rwkv5.2-730k", "rwkv6-1m"]
NAMES += ["rwkv7-834k", "rwkv7-reverse"]
pytestmark = pytest.mark.parametrize("name", NAMES)


@cache
def load(path, backend):
    return runner.load_rwkv(path, backend=backend, precision="float32")


def check(folder, name, backend, length):
    model = load(folder / f"{name}.pth", backend)
    cases = json.loads((folder / f"{name}.json").read_text())["cases"]
    for case in (case for key, case in cases.items() if (key == "long") == (length == "long")):
        network = model._model.network
        features, _ = network(np.array([case["prompt_ids"]]), network.new_state())
        logits = np.array(network.logits(features[:, -1:]))[0, 0]
        np.testing.assert_allclose(logits, case["last_logits"], atol=1e-3, rtol=0)
        generation = model.generate(case["prompt"], temperature=0, max_tokens=64)
        generation.read()
        assert generation.tokens == case["greedy_ids"]
        assert model.score(case["prompt"]).mean_nll == pytest.approx(case["mean_nll"], abs=1e-4)


def test_short_prompts_give_the_reference_logits_tokens_and_nll(name, backend_name, rwkv_fixtures):
    check(rwkv_fixtures, name, backend_name, "short")


@pytest.mark.slow
def test_prompts_longer_than_a_prefill_chunk_give_the_reference_results(
    name, backend_name, rwkv_fixtures
):
    check(rwkv_fixtures, name, backend_name, "long")
