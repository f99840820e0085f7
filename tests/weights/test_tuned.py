"""State-tuned RWKV, and models whose layers have different numbers of bits."""

import json

import numpy as np
import pytest

import runner
from runner.weights import safetensors
from runner.weights.quantize import dense, quantize
from runner.weights.rwkv import open_rwkv
from support import ROOT
from support.checkpoints import write_torch
from support.random_weights import PROMPT, random_rwkv, random_time_states

# Greedy tokens after PROMPT from the `rwkv` package; scripts/make_tuned_tokens.py writes them.
EXPECTED = json.loads((ROOT / "tests/data/checkpoints/tuned.json").read_text())
GREEDY = {"max_tokens": 12, "temperature": 0}


def tokens(model, **options):
    return [token.id for token in model.generate(PROMPT, **GREEDY, **options)]


@pytest.mark.parametrize("version", EXPECTED)
def test_a_tuned_state_gives_the_rwkv_packages_tokens_apart_or_merged(version, tmp_path, cli):
    weights, tuned = random_rwkv(version), random_time_states()
    model = runner.load_rwkv(write_torch(tmp_path / "base.pth", weights))
    state = model.load_state(write_torch(tmp_path / "state.pth", tuned))
    assert tokens(model, state=state) == EXPECTED[version] != tokens(model)
    merged = write_torch(tmp_path / "merged.pth", weights | tuned)
    for path in (merged, runner.convert(merged, tmp_path / "converted")):
        assert tokens(runner.load_rwkv(path)) == EXPECTED[version]
    for mode in ([], ["--chat"], ["--score"], ["--prompt", ""]):
        apart = ["-m", model.model, "--load-state", tmp_path / "state.pth"]
        runs = [cli("rwkv", *how, *mode, "-n", 4, stdin=b"Hi") for how in (apart, ["-m", merged])]
        assert runs[0] == runs[1] and runs[0].code == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"blocks.2.att.time_state": np.ones((2, 64, 64), np.float32)}, "another size"),
        ({"blocks.5.att.time_state": np.ones((2, 64, 64), np.float32)}, "each block"),
        ({"blocks.1.att.time_state": np.full((2, 64, 64), np.nan, np.float32)}, "finite"),
        ({"blocks.0.att.time_offset": np.ones(2, np.float32)}, "time_offset"),
    ],
)
def test_a_tuned_state_that_does_not_fit_is_refused(change, cause, tmp_path):
    model = runner.load_rwkv(write_torch(tmp_path / "base.pth", random_rwkv()))
    with pytest.raises(runner.InputError, match=cause):
        model.load_state(write_torch(tmp_path / "state.pth", random_time_states() | change))


def test_the_large_matrices_decide_the_precision_and_finer_ones_lose_nothing(tmp_path):
    arrays, settings = random_rwkv(), {"bits": 4, "group_size": 64}
    for name in [name for name in arrays if name.endswith(".weight") and arrays[name].ndim == 2]:
        layer, bits = name.removesuffix(".weight"), 8 if name[:4] in ("head", "emb.") else 4
        packed, settings[layer] = quantize(arrays[name], bits), {"bits": bits, "group_size": 64}
        arrays |= {name: packed.words, f"{layer}.scales": packed.scales}
        arrays[f"{layer}.biases"] = packed.biases
    safetensors.write(tmp_path / "model.safetensors", arrays)
    (tmp_path / "config.json").write_text(json.dumps({"quantization": settings}))
    model = runner.load_rwkv(tmp_path, backend="cpu")
    head = open_rwkv(tmp_path).tensors["head.weight"]
    assert model.precision == "int4"
    assert np.array_equal(model._model.backend.pack(head).arrays[0], dense(head))
