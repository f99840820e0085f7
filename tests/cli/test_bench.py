import json

import numpy as np
import pytest

from runner.diagnostics import bench
from support import ROOT
from support.checkpoints import write_whisper
from support.faults import offer_killed
from support.text import tiny_weights, write_model

SMALL = ("--prompt-tokens", 8, "-n", 4)


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model.safetensors", tiny_weights("4"))


@pytest.fixture
def here(monkeypatch):
    monkeypatch.setattr(bench, "isolated", lambda function: function())


def test_figures_have_their_spread_and_bandwidth_counts_every_matrix(cli, model, here):
    options = ("--backends", "cpu", "--runs", 3, "--batch-size", 2, "--format", "json")
    [run] = json.loads(cli("bench", "rwkv", "-m", model, *SMALL, *options).out)["backends"]
    decode = run["decode_tokens_per_s"]
    assert sorted(decode["runs"]) == [decode["min"], decode["median"], decode["max"]]
    matrices = [t for name, t in tiny_weights("4").items() if t.ndim == 2 and "emb" not in name]
    bytes_a_step = run["bandwidth_gb_per_s"]["median"] * 1e9 / (decode["median"] / 2)
    assert bytes_a_step == pytest.approx(sum(matrix.nbytes for matrix in matrices))


def test_warm_up_runs_are_not_counted(cli, model, here, monkeypatch):
    counts = iter(range(1, 9))
    monkeypatch.setattr(bench.RwkvBench, "_run", lambda *_: {"decode_tokens_per_s": next(counts)})
    result = cli("bench", "rwkv", "-m", model, "--backend", "cpu", "--warmup", 2, "--runs", 3)
    assert result.out.splitlines()[-1].split()[2:4] == ["4", "±25%"]


def test_each_backend_has_a_process_of_its_own(cli, model, tmp_path, monkeypatch):
    offer_killed(tmp_path, monkeypatch)
    ballast = np.ones(500 << 20, np.uint8)
    result = cli(
        "bench", "rwkv", "-m", model, *SMALL, "--backends", "killed,cpu", "--format", "json"
    )
    killed, sound = json.loads(result.out)["backends"]
    assert result.code == 1 and killed["failure"] in result.err
    assert sound["failure"] is None and sound["peak_memory_bytes"] > 20e6
    assert sound["peak_memory_bytes"] < bench._peak_resident_bytes() - ballast.nbytes / 2


def test_whispers_real_time_factor_adds_up(cli, tmp_path, here):
    options = ("--backends", "auto", "-n", 5, "--runs", 1, "--warmup", 0, "--format", "json")
    model = write_whisper(tmp_path, width=64, layers=1)
    [run] = json.loads(cli("bench", "whisper", "-m", model, *options).out)["backends"]
    seconds = run["encode_s_per_window"]["median"] + 5 / run["decode_tokens_per_s"]["median"]
    assert run["real_time_factor"]["median"] == pytest.approx(seconds / 30)


def test_with_a_recording_the_real_time_factor_is_its_transcriptions(
    cli, whisper_tiny, here, monkeypatch
):
    monkeypatch.setattr("runner.Transcription.timings", {"transcribe_s": 9.04})
    options = ("--backends", "auto", "-n", 1, "--runs", 1, "--warmup", 0, "--format", "json")
    result = cli("bench", "whisper", "-m", whisper_tiny, ROOT / "samples" / "hello.wav", *options)
    [run] = json.loads(result.out)["backends"]
    assert run["real_time_factor"]["median"] == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize("extra", [("--runs", 0), ("--backends", "tpu"), ("-n", -1)])
def test_bad_sizes_and_backends_are_refused_before_any_download(extra, cli, hub):
    assert (cli("bench", "rwkv", *extra).code, hub.requests) == (2, [])
