"""`runner bench --save` and `--against`, on made-up speeds."""

import json
import random
from itertools import cycle

import pytest

from runner.diagnostics import bench
from support import ROOT
from support.fuzz import mutated


@pytest.fixture
def timed(cli, tmp_path, monkeypatch):
    """Runs `runner bench`, whose runs then give these tokens a second in turn."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "isolated", lambda function: function())
    monkeypatch.setattr(
        bench.RwkvBench, "load", lambda *_: lambda: {"decode_tokens_per_s": next(speeds[0])}
    )
    speeds = []

    def run(given, *flags):
        speeds[:] = [cycle(given)]
        return cli("bench", "rwkv", "--warmup", 0, *flags)

    assert (
        run([100, 90, 110], "-m", "demo", "-n", 5, "--backend", "cpu", "--save", "speed.json").code
        == 0
    )
    return run


@pytest.mark.parametrize(
    ("speeds", "flags", "code"),
    [
        ([100], [], 0),
        ([80], [], 0),  # within 15% of the baseline's slowest
        ([70], [], 3),
        ([70], ["--max-slowdown", "30%"], 0),
        ([85], ["--max-slowdown", 0], 3),
        ([40] * 9 + [100], [], 0),  # a busy spell, which passes
    ],
)
def test_a_slowdown_beyond_the_noise_exits_with_3(timed, speeds, flags, code):
    result = timed(speeds, "--against", "speed.json", *flags)
    assert (result.code, "SLOWER" in result.out) == (code, code == 3)
    assert result.out.startswith("rwkv demo: prompt tokens 256, max tokens 5")


def test_another_machine_or_backend_is_noted_and_not_judged(timed, monkeypatch):
    result = timed([1], "--against", "speed.json", "--backends", "cpu:int8")
    assert result.code == 0 and "has no cpu:int8" in result.err
    monkeypatch.setattr(bench.host, "processor_name", lambda: "Another")
    result = timed([1], "--against", "speed.json")
    assert result.code == 0 and "another machine" in result.err


def test_other_work_is_refused(timed, cli):
    assert "other work (max tokens)" in timed([1], "--against", "speed.json", "-n", 6).err
    assert "`runner bench rwkv`" in cli("bench", "whisper", "--against", "speed.json").err


def test_a_stored_baseline_still_opens(timed):
    result = timed([1e9], "--against", ROOT / "tests/data/baselines/speed-version-1.json")
    assert result.code == 0 and result.out.startswith("rwkv demo: prompt tokens 16")


def test_a_fuzzed_baseline_is_refused_or_judged(timed, tmp_path):
    path, chance, codes = tmp_path / "speed.json", random.Random(0), set()
    document = json.loads(path.read_text())
    for _ in range(150):
        path.write_bytes(mutated(document, chance))
        result = timed([100], "--against", path, "--offline")
        assert "RUNNER_DEBUG" not in result.err, path.read_text()
        codes.add(result.code)
    assert codes >= {0, 1}
