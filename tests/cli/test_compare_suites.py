"""Suites: a verdict for each case, and baselines that hold their inputs."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support.faults import in_this_process
from support.media import HELLO
from support.text import tiny_weights, write_model

WEIGHTS = tiny_weights()
LINES = [{"id": "plain", "prompt": "One"}, {"id": "odd <&>", "prompt": "Two ~", "temperature": 1}]


def write_batch(*lines):
    Path("suite.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.fixture
def compare(cli, tmp_path, monkeypatch):
    """`runner compare rwkv` against a baseline of LINES."""
    in_this_process(monkeypatch)
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "model.safetensors", WEIGHTS)
    write_batch(*LINES)
    start = "compare", "rwkv", "--backends", "auto"
    assert cli(*start, *BATCH, "--precision", "int8", "--save", "base.json").code == 0
    return lambda *extra: cli(*start, "--against", "base.json", *extra)


BATCH = "-m", "model.safetensors", "-n", 6, "--batch", "suite.jsonl"


def statuses(result):
    return {case["id"]: case["backends"][0]["status"] for case in json.loads(result.out)["cases"]}


def test_a_baseline_alone_replays_its_model_precision_prompts_and_options(compare):
    Path("suite.jsonl").unlink()
    result = compare("-f", "json")
    [run] = json.loads(result.out)["backends"]
    assert (result.code, run["precision"], run["logit_error"]) == (0, "int8", 0)
    assert statuses(result) == {"plain": "same", "odd <&>": "same"}
    assert compare("-n", 7).code == 2


def test_a_fault_that_one_case_meets_is_that_cases_alone(compare):
    table = WEIGHTS["emb.weight"].copy()
    table[ord("~")] *= -1
    write_model(Path("model.safetensors"), WEIGHTS | {"emb.weight": table})
    result = compare("-f", "json")
    assert (result.code, statuses(result)) == (3, {"plain": "same", "odd <&>": "different"})
    [found] = json.loads(result.out)["cases"][1]["backends"]
    assert found["first_module"]["module"] == "emb" and "{+" in found["diff"][0]
    cases = ElementTree.fromstring(compare("-f", "junit").out).findall("testsuite/testcase")
    assert [
        (case.get("name").split(" on ")[0], case.findtext("failure", "").count("[-") > 0)
        for case in cases
    ] == [("plain", False), ("odd <&>", True)]


def test_a_case_can_be_run_alone(compare):
    result = compare("--case", "odd <&>", "-f", "json")
    assert (result.code, list(statuses(result))) == (0, ["odd <&>"])
    assert json.loads(result.out)["notes"] == ["1 of the baseline's 2 cases were not run"]
    assert "no case 'absent'" in compare("--case", "absent").err


def test_cases_are_added_changed_and_approved_one_by_one(compare):
    write_batch({"id": 7, "prompt": "Three"}, LINES[0], LINES[1] | {"seed": 5})
    run = *BATCH, "--precision", "int8", "-f", "json"
    assert statuses(compare(*run)) == {"7": "new", "plain": "same", "odd <&>": "changed"}
    assert compare(*run, "--approve", 7).code == 0
    result = compare(*run)
    assert (result.code, [*statuses(result).values()]) == (3, ["same", "same", "changed"])
    compare(*run, "--approve", "odd <&>")
    assert (compare(*run).code, len(statuses(compare("-f", "json")))) == (0, 3)
    assert compare(*run, "--chat", "--approve", 7).code == 2


def test_cases_with_no_id_or_the_same_one_are_known_by_their_input(compare):
    write_batch(LINES[1] | {"id": "a"}, LINES[0] | {"id": "a"}, "One")
    result = compare(*BATCH, "--precision", "int8", "-f", "json")
    assert statuses(result) == {"a": "same", "a (2)": "same", "line 3": "same"}


def test_a_folder_of_recordings_moves_with_its_baseline(cli, random_folder, tmp_path, monkeypatch):
    in_this_process(monkeypatch)
    (clips := tmp_path / "old/clips/inner").mkdir(parents=True)
    shutil.copy(HELLO, clips / "a.wav")
    (clips.parent / "b.wav").write_bytes(HELLO.read_bytes()[:40_000])
    start = "compare", "whisper", "--backends", "auto", "-f", "json"
    given = "-m", random_folder, "--no-vad", "--no-fallback", "--no-timestamps", "--language", "en"
    assert cli(*start, clips.parent, *given, "--save", tmp_path / "old/base.json").code == 0
    (tmp_path / "old").rename(tmp_path / "new")
    result = cli(*start, "--against", tmp_path / "new/base.json", "--case", "inner/a.wav")
    assert (result.code, statuses(result)) == (0, {"inner/a.wav": "same"})


def test_the_help_gives_the_defaults_that_are_used(cli):
    text = " ".join(cli("compare", "rwkv", "--help").out.split())
    assert "Default: 64." in text and "0 is greedy. Default: 0." in text and "256" not in text
