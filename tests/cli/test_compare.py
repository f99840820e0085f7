import json
import os
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import runner
from support import ROOT, RUNNER
from support.faults import altering, in_this_process, offer_killed, plant, with_nan
from support.text import tiny_weights, write_model

WEIGHTS = tiny_weights()
HELLO = ROOT / "samples" / "hello.wav"


@pytest.fixture
def isolated(cli, tmp_path):
    model = write_model(tmp_path / "model.safetensors", WEIGHTS)
    return lambda *extra, **keywords: cli(
        "compare", "rwkv", "-m", model, "-n", 4, *extra, **keywords
    )


@pytest.fixture
def compare(isolated, monkeypatch):
    in_this_process(monkeypatch)
    return isolated


@pytest.fixture
def faulty(compare, monkeypatch):
    def run(change, *extra, backends="cpu,faulty"):
        plant(monkeypatch, pack=altering(WEIGHTS["blocks.1.att.value.weight"], change))
        return compare("-p", "Hello", "--backends", backends, *extra)

    return run


def test_by_default_every_backend_present_is_held_to_cpu(isolated):
    present = [status.name for status in runner.list_backends() if status.available]
    if len(present) < 2:
        pytest.skip("there is one backend")
    result = isolated("--format", "json", stdin=b"An empty prompt")
    report = json.loads(result.out)
    assert (result.code, result.err, report["passed"]) == (0, "", True)
    assert [run["backend"] for run in (report["reference"], *report["backends"])] == present
    assert all(run["speed"]["decode_tokens_per_s"] > 0 for run in report["backends"])


def test_a_backend_whose_process_dies_is_a_finding_and_the_rest_run(
    isolated, tmp_path, monkeypatch
):
    offer_killed(tmp_path, monkeypatch)
    result = isolated("-p", "Hello", "--backends", "cpu,killed,cpu:int8", "--format", "json")
    killed, sound = json.loads(result.out)["backends"]
    assert (result.code, killed["status"], sound["passed"]) == (3, "failed", True)
    assert "signal 9" in killed["failure"]


def test_an_error_that_is_not_the_backends_is_no_finding(isolated):
    result = isolated("-p", "Hello", "--backends", "cpu,cpu", "--tokenizer", "world")
    assert (result.code, result.out) == (1, "")
    assert result.err.startswith("error: the tokenizer world has")


def test_the_text_report_names_the_module_and_charts_the_layers(faulty):
    result = faulty(np.transpose)
    assert result.code == 3
    assert "First module out of tolerance: blocks.1.att.value (linear), in prefill" in result.out
    marks = {line.split()[0]: line.count("!") for line in result.out.splitlines() if line}
    assert (marks["emb"], marks["blocks.0"], marks["blocks.1"], marks["head"]) == (0, 0, 2, 2)


def test_the_json_report_stays_json_after_a_nan(faulty):
    [run] = json.loads(faulty(with_nan, "--format", "json").out, parse_constant=int)["backends"]
    assert (run["status"], run["logit_error"]) == ("failed", None)
    assert run["first_module"]["module"] == "blocks.1.att.value"


@pytest.mark.parametrize(("change", "kind"), [(np.transpose, "failure"), (with_nan, "error")])
def test_the_junit_report_has_a_case_a_backend(change, kind, faulty):
    result = faulty(change, "--format", "junit", backends="cpu,faulty,cpu:int8")
    suite = ElementTree.fromstring(result.out).find("testsuite")
    assert (result.code, suite.get("tests"), suite.get(f"{kind}s")) == (3, "3", "1")
    [case] = suite.findall(f"testcase[{kind}]")
    assert case.get("name") == "faulty:float32" and "blocks.1.att.value" in case.findtext(kind)


def test_the_tolerance_can_be_set(compare):
    run = ("-p", "Hello", "--backends", "cpu,cpu:int8")
    assert (compare(*run).code, compare(*run, "--tolerance", 1e-4).code) == (0, 3)


def test_a_baseline_is_saved_and_checked(compare, tmp_path):
    path = tmp_path / "baseline.json"
    assert compare("-p", "Hello", "--backends", "cpu", "--save", path).code == 0
    assert compare("--against", path, "--seed", 0, stdin=b"Hello").code == 0
    refused = compare("-p", "Goodbye", "--against", path)
    assert (refused.code, refused.out) == (2, "") and "another prompt" in refused.err


def test_a_reference_that_fails_leaves_the_old_baseline(faulty, tmp_path):
    (path := tmp_path / "baseline.json").write_text("old")
    result = faulty(with_nan, "--save", path, backends="faulty,cpu")
    assert (result.code, path.read_text()) == (3, "old") and "not written" in result.err


def test_chat_batches_and_saved_states_are_compared(compare, cli, tmp_path):
    state = tmp_path / "state.safetensors"
    cli("rwkv", "-m", tmp_path / "model.safetensors", "-p", "Hi", "-n", 2, "--save-state", state)
    lines = b'"One"\n{"prompt": "Two", "max_tokens": 2, "id": 7}\n'
    options = ("--batch", "-", "--chat", "--load-state", state, "--backends", "cpu,auto:float32")
    report = json.loads(compare(*options, "--format", "json", stdin=lines).out)
    assert report["passed"] and len(report["reference"]["tokens"]) == 6


@pytest.mark.parametrize(
    ("extra", "code", "message"),
    [
        (["--backends", "cpu"], 2, "nothing to compare"),
        (["--backends", "cpu,,cpu"], 2, "not a list of backends"),
        (["--backends", "cpu,tpu"], 2, "unknown backend"),
        (["--backends", "cpu,cpu:float16"], 2, "cannot compute in float16"),
        (["--backends", "metal,cuda"], 1, "is missing"),
        (["--backends", "cpu,cpu", "--tolerance", "nan"], 2, "tolerance"),
        (["--backends", "cpu,cpu", "--top-p", 2], 2, "top_p"),
        (["--save", "a", "--against", "b"], 2, "not both"),
        (["--save", "no/such/folder.json"], 1, "cannot write"),
        (["--against", "missing.json"], 1, "cannot read missing.json"),
    ],
)
def test_bad_usage_is_refused_before_any_download(extra, code, message, cli, hub):
    result = cli("compare", "rwkv", "-p", "Hello", *extra)
    assert (result.code, result.out, hub.requests) == (code, "", []) and message in result.err


@pytest.mark.slow
def test_a_recording_is_known_by_its_bytes_even_from_a_pipe(
    cli, whisper_tiny, tmp_path, monkeypatch
):
    in_this_process(monkeypatch)
    path, data = tmp_path / "baseline.json", HELLO.read_bytes()
    start = ("compare", "whisper", "-m", whisper_tiny, "--backends", "auto")
    assert cli(*start, HELLO, "--save", path).code == 0
    assert cli(*start, "-", "--against", path, stdin=data).code == 0
    assert "another audio" in cli(*start, "-", "--against", path, stdin=data[:-2] + b"ab").err
    assert "compare whisper" in cli("compare", "rwkv", "-p", "a", "--against", path).err


def test_an_unreadable_recording_is_refused_before_any_download(cli, hub):
    result = cli("compare", "whisper", "--backends", "cpu,cpu", __file__)
    assert (result.code, hub.requests) == (1, [])


@pytest.mark.parametrize(("difference", "code"), [("rwkv", 3), ("neither", 0)])
def test_the_regression_script_runs_both_models_and_keeps_the_exit_code(difference, code, tmp_path):
    (tmp_path / "runner").write_text(f'#!/bin/sh\necho "$2"\n[ "$2" != {difference} ] || exit 3\n')
    (tmp_path / "runner").chmod(0o755)
    done = run_regression(tmp_path)
    assert (done.returncode, done.stdout.split()[-3:]) == (code, ["rwkv", "rwkv", "whisper"])


@pytest.mark.slow
def test_every_backend_passes_against_the_committed_baselines(whisper_tiny):
    if whisper_tiny != "tiny":
        pytest.skip("the baseline is of the published Whisper tiny")
    done = run_regression(Path(RUNNER).parent)
    assert done.returncode == 0 and "note:" not in done.stdout, done.stdout


def run_regression(folder):
    environment = os.environ | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    script = ROOT / "scripts" / "regression.sh"
    return subprocess.run([script], env=environment, capture_output=True, text=True, check=False)


def test_a_baseline_never_replaces_the_recording(cli, tmp_path):
    recording = tmp_path / "a.wav"
    recording.write_bytes(HELLO.read_bytes())
    assert cli("compare", "whisper", recording, "--backends", "cpu", "--save", recording).code == 2
    assert recording.read_bytes() == HELLO.read_bytes()


def test_a_quantised_backend_is_held_to_the_same_weights(compare, monkeypatch):
    fastest = [status.name for status in runner.list_backends() if status.available][-1]
    if fastest == "cpu":
        pytest.skip("this machine has no other backend")
    result = compare("-p", "a", "--backend", fastest, "--precision", "int4", "--format", "json")
    assert json.loads(result.out)["reference"]["precision"] == "int4"
