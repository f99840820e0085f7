import random

import ml_dtypes
import numpy as np
import pytest

import runner
from runner.weights import safetensors
from runner.weights.quantize import quantize
from support import ROOT
from support.text import rwkv_of, tiny_model, tiny_weights

SAMPLE = ROOT / "tests/data/states/version-1.safetensors"  # "Once upon a time", by `sample_model`
OPTIONS = {"seed": 5, "presence_penalty": 1, "frequency_penalty": 0.5, "repeat_penalty": 1.2}


def sample_model(backend="auto", **changes):
    return tiny_model(backend, head_size=16, **changes)


def run(model, prompt, count, state=None):
    generation = model.generate(prompt, max_tokens=count, state=state, **OPTIONS)
    generation.read()
    return generation


@pytest.mark.parametrize("version", ["4", "5.2", "6", "7"])
def test_save_load_and_continue_equals_one_run_across_backends(version, backend_name, tmp_path):
    here, there = tiny_model("runs-ahead", version), tiny_model(backend_name, version)
    whole = run(there, "Once upon a time", 10).tokens
    for prompt, count, rest in [("Once up", 0, "on a time"), ("Once upon a time", 4, "")]:
        for saving, loading in [(here, there), (there, here)]:
            first = run(saving, prompt, count)
            first.state.save(tmp_path / "state")
            second = run(loading, rest, 10 - count, loading.load_state(tmp_path / "state"))
            assert first.tokens + second.tokens == whole


def test_a_state_can_be_continued_many_times(backend_name):
    model = tiny_model(backend_name)
    state = run(model, "A document.", 0).state
    for question in (" Who?", " Why?", "", " Who?"):
        expected = run(model, "A document." + question, 4).tokens
        assert run(model, question, 4, state).tokens == expected


@pytest.mark.parametrize("backend", ["cpu", "runs-ahead"])
def test_the_state_of_an_interrupted_generation_goes_on_from_there(backend):
    model = tiny_model(backend)
    generation = model.generate("a", max_tokens=12, **OPTIONS)
    next(generation)
    generation.close()
    rest = run(model, "", 12 - len(generation.tokens), generation.state)
    assert generation.tokens + rest.tokens == run(model, "a", 12).tokens


def test_the_committed_sample_still_loads_and_continues(backend_name):
    model = sample_model(backend_name)
    state = model.load_state(SAMPLE)
    assert state.position == 16
    assert run(model, "", 8, state).tokens == run(model, "Once upon a time", 8).tokens


def fine_tuned():
    weights = tiny_weights(head_size=16)
    weights["blocks.1.att.key.weight"] += np.float32(0.003)
    return rwkv_of(weights, "cpu", "tuned")


@pytest.mark.parametrize(
    "other",
    [lambda: sample_model(seed=1), lambda: sample_model(layers=3), tiny_model, fine_tuned],
)
def test_another_models_state_is_refused(other):
    with pytest.raises(runner.InputError, match=r"another model \(tiny\)"):
        other().load_state(SAMPLE)
    with pytest.raises(runner.InputError, match="another model"):
        other().generate("a", state=sample_model().load_state(SAMPLE))


@pytest.mark.parametrize("stored", [np.float16, ml_dtypes.bfloat16, 8, 4])
def test_the_same_model_in_another_precision_takes_its_state(stored):
    noise = np.random.default_rng(0)
    exact = {
        name: np.float32(values * noise.uniform(0.9, 1.1, values.shape))
        for name, values in tiny_weights().items()
    }
    if stored in (8, 4):
        matrices = [name for name in exact if name.endswith("weight") and exact[name].ndim == 2]
        copy = exact | {name: quantize(exact[name], stored) for name in matrices}
    else:
        copy = {name: values.astype(stored) for name, values in exact.items()}
    models = [rwkv_of(each, "cpu", "x") for each in (exact, copy)]
    for saving, loading in (models, models[::-1]):
        assert run(loading, "b", 1, run(saving, "a", 0).state).state.position == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": "2"}, "version 2.*upgrade"),
        ({"format": "pt"}, "not a saved state"),
        ({"position": "3"}, "damaged"),
        ({"history": np.array([], np.int32)}, "damaged"),
        ({"history": np.array([999], np.int32)}, "another model"),
        ({"blocks.0.wkv": np.full((4, 16, 16), np.nan, np.float32)}, "damaged"),
    ],
)
def test_a_newer_or_damaged_state_is_refused_with_the_cause(change, cause, tmp_path):
    parts = [dict(part) for part in safetensors.read(SAMPLE)]
    parts[isinstance(next(iter(change.values())), str)].update(change)
    safetensors.write(tmp_path / "state", *parts)
    with pytest.raises(runner.InputError, match=cause):
        sample_model().load_state(tmp_path / "state")


def test_a_fuzzed_state_is_refused_or_runs(tmp_path):
    model, whole, draw, refused = sample_model(), SAMPLE.read_bytes(), random.Random(0), 0
    header = 8 + int.from_bytes(whole[:8], "little")
    for _ in range(300):
        data = bytearray(whole[: draw.choice([None, None, None, draw.randrange(9, len(whole))])])
        for _ in range(draw.randint(1, 3)):
            place = draw.randrange(min(len(data), draw.choice([header, header, len(data)])))
            data[place] = draw.choice(b"0123456789-,[]\x7f\xff")
        (tmp_path / "state").write_bytes(data)
        try:
            assert len(run(model, "", 1, model.load_state(tmp_path / "state")).tokens) == 1
        except runner.RunnerError:
            refused += 1
    assert 100 < refused < 300
