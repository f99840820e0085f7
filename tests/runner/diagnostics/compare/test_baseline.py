import json
import random
from dataclasses import replace

import numpy as np
import pytest

import runner
from runner.diagnostics.compare import baseline
from runner.diagnostics.compare.baseline import read_baseline
from runner.diagnostics.compare.reports import REPORTS
from support import ROOT
from support.checkpoints import write_torch
from support.faults import compared, only, writing
from support.fuzz import mutated
from support.text import tiny_weights, write_model

SAMPLE = ROOT / "tests" / "data" / "baselines" / "version-1.json"  # of the `model` fixture


def against_sample(workload, backends="auto:float32"):
    return compared(workload, backends, against=read_baseline(SAMPLE))


def test_a_baseline_of_version_1_still_passes(model, backend_name):
    result = against_sample(writing(model), f"{backend_name}:float32")
    [verdict] = result.verdicts
    assert (verdict.status, verdict.tokens, result.notes) == ("same", 6, [])
    assert len(verdict.modules) > 100


def test_a_baseline_of_version_2_still_passes(model, backend_name):
    stored = read_baseline(SAMPLE.with_name("version-2.json"))
    [verdict] = compared(writing(model), f"{backend_name}:float32", against=stored).verdicts
    assert (verdict.status, verdict.tokens) == ("same", 6) and only(stored).text


@pytest.mark.parametrize(
    ("made_by", "run_on", "tolerance"),
    [
        ("cpu:int8", "cpu:int8", 1e-4),
        ("accelerate:int8", "auto:int8", 0.3),
        ("cpu:float32", "cpu:int4", 1.5),
    ],
)
def test_version_1_keeps_its_tolerances_where_its_arithmetic_is_gone(
    made_by, run_on, tolerance, model, tmp_path
):
    document = json.loads(SAMPLE.read_text())
    document["setup"] |= dict(zip(("backend", "precision"), made_by.split(":"), strict=True))
    (tmp_path / "old.json").write_text(json.dumps(document))
    [verdict] = compared(
        writing(model), run_on, against=read_baseline(tmp_path / "old.json")
    ).verdicts
    assert verdict.tolerance.logits == tolerance


def test_a_saved_baseline_loses_nothing(model, tmp_path):
    compared(writing(model), "cpu").reference.save(tmp_path / "saved.json")
    stored = read_baseline(tmp_path / "saved.json")
    assert compared(writing(model), "cpu", against=stored, tolerance=0).passed


def test_a_baseline_grows_with_the_prompt_by_its_text_alone(model, tmp_path):
    for name, repeats in (("short", 1), ("long", 500)):
        compared(writing(model, "sentence " * repeats), "auto").reference.save(tmp_path / name)
    assert (tmp_path / "long").stat().st_size < (tmp_path / "short").stat().st_size + 5500 < 60_000


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"text": "A full prompt"}, "another prompt"),
        ({"max_tokens": 7}, "max_tokens 6"),
        ({"top_k": 3}, "top_k left out"),
    ],
)
def test_a_different_input_is_refused_by_name(changes, named, model):
    with pytest.raises(runner.UsageError, match=f"different input .*{named}"):
        against_sample(writing(model, **changes))


def test_the_same_weights_in_another_format_are_the_same_weights(weights, tmp_path):
    halved = {name: tensor.astype(np.float16) for name, tensor in weights.items()}
    result = against_sample(writing(write_torch(tmp_path / "model.pth", halved)))
    assert result.passed and not result.notes


def test_a_conversion_is_noted_and_checked(model, tmp_path):
    runner.convert(str(model), tmp_path / "int8", precision="int8")
    result = against_sample(writing(tmp_path / "int8"), "auto")
    assert result.passed and "weights (int8) differ" in result.notes[0]


def test_changed_weights_are_noted_and_placed(weights, tmp_path):
    name = "blocks.2.ffn.key.weight"
    changed = write_model(tmp_path / "changed.safetensors", weights | {name: weights[name] * 1.01})
    result = against_sample(writing(changed))
    assert "differ from the baseline's" in result.notes[0]
    assert result.verdicts[0].culprit.module == "blocks.2.ffn.key"


def test_another_architecture_is_a_difference(tmp_path):
    result = against_sample(writing(write_model(tmp_path / "4.safetensors", tiny_weights("4"))))
    assert not result.passed and "in one run only" in result.notes[1]


def test_another_tokenizer_is_a_finding(model):
    stored = read_baseline(SAMPLE)
    only(stored).sequences[0] = replace(only(stored).sequences[0], given="other ids")
    [verdict] = compared(writing(model), "auto", against=stored).verdicts
    assert "the tokenizer" in verdict.record.failure


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace('"version": 1', '"version": 3'), "version 3.*upgrade"),
        (lambda text: text[: len(text) // 2], "not a whole one"),
        (lambda text: "[" * 100_000, "not a baseline"),
        (lambda text: text.replace('"vocabulary": 256', '"vocabulary": 9'), "damaged"),
    ],
)
def test_a_bad_file_is_refused_clearly(change, message, tmp_path):
    (tmp_path / "bad.json").write_text(change(SAMPLE.read_text()))
    with pytest.raises(runner.InputError, match=message):
        read_baseline(tmp_path / "bad.json")


def test_a_baseline_over_the_limit_is_neither_read_nor_written(tmp_path, monkeypatch):
    stored = read_baseline(SAMPLE)
    monkeypatch.setattr(baseline, "MAX_BYTES", 1000)
    with pytest.raises(runner.InputError):
        read_baseline(SAMPLE)
    with pytest.raises(runner.OutputError, match="at most"):
        stored.save(tmp_path / "large.json")


@pytest.mark.parametrize("sample", [SAMPLE, SAMPLE.with_name("version-2.json")], ids=["1", "2"])
def test_a_fuzzed_baseline_is_refused_or_ends_in_a_report(sample, model, tmp_path):
    chance, data, path = random.Random(0), sample.read_bytes(), tmp_path / "fuzzed.json"
    document, refused, reported = json.loads(data), 0, 0
    for round_ in range(600):
        at = chance.randrange(len(data))
        flipped = data[:at] + chance.randbytes(1) + data[at + chance.randrange(3) :]
        path.write_bytes(flipped if round_ % 4 == 0 else mutated(document, chance))
        try:
            stored = read_baseline(path)
            if reported < 25:
                result = compared(writing(model), "auto", against=stored)
                reported += all(report(result) for report in REPORTS.values())
        except (runner.InputError, runner.UsageError):
            refused += 1
    assert refused > 200 and reported == 25
