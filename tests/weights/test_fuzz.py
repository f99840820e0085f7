"""Damaged files either load or raise ModelError, with no large allocation."""

import json
import random
import tracemalloc
import zipfile
from contextlib import suppress

import numpy as np
import pytest

import runner
from runner.backends import open_backend
from runner.models.builder import Builder
from runner.models.rwkv.network import RwkvNetwork
from runner.models.whisper.network import WhisperNetwork
from runner.weights import safetensors
from runner.weights.published import read_file
from runner.weights.rwkv import open_rwkv
from runner.weights.whisper import open_whisper
from support.checkpoints import DATA, write_json, write_whisper
from support.fuzz import ROUNDS, damage_bytes, damage_json
from support.random_weights import RWKV_VERSIONS, random_rwkv, random_whisper

ARRAYS = {"a": np.ones((3, 4), np.float32), "b": np.ones(5, np.float16).T}


def fuzz(attempt, rounds=ROUNDS):
    """Both outcomes must occur, or the damage is missing what it aims at."""
    refused = 0
    tracemalloc.start()
    try:
        for seed in range(rounds):
            try:
                attempt(random.Random(seed))
            except runner.ModelError:
                refused += 1
            assert tracemalloc.get_traced_memory()[1] < 50e6, seed
    finally:
        tracemalloc.stop()
    assert 0 < refused < rounds


def read_whole(path):
    for tensor in read_file(path)[0].values():
        tensor.copy()


@pytest.fixture(params=["torch2", "torch4", "npz", "compressed", "safetensors"])
def sample(request, tmp_path):
    path = tmp_path / "sample.npz"
    if request.param.startswith("torch"):
        return DATA / f"views-protocol{request.param[-1]}.pt"
    if request.param == "safetensors":
        safetensors.write(path, ARRAYS, {"a": "b"})
    else:
        (np.savez if request.param == "npz" else np.savez_compressed)(path, **ARRAYS)
    return path


def test_a_file_with_damaged_bytes_loads_or_is_refused(sample, tmp_path):
    def attempt(draw):
        (tmp_path / "damaged").write_bytes(damage_bytes(sample.read_bytes(), draw))
        read_whole(tmp_path / "damaged")

    fuzz(attempt)


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_damaged_pickle_in_a_valid_archive_loads_or_is_refused(tmp_path, protocol):
    with zipfile.ZipFile(DATA / f"views-protocol{protocol}.pt") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    def attempt(draw):
        with zipfile.ZipFile(tmp_path / "damaged", "w") as archive:
            for name, data in members.items():
                archive.writestr(name, damage_bytes(data, draw) if name.endswith(".pkl") else data)
        read_whole(tmp_path / "damaged")

    fuzz(attempt)


def test_a_safetensors_header_with_odd_values_loads_or_is_refused(tmp_path):
    entry = {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}
    header = {"__metadata__": {"a": "b"}, "a": entry, "b": entry}

    def attempt(draw):
        text = json.dumps(damage_json(header, draw)).encode()
        (tmp_path / "damaged").write_bytes(len(text).to_bytes(8, "little") + text + bytes(24))
        read_whole(tmp_path / "damaged")

    fuzz(attempt)


def test_a_folder_with_odd_json_values_loads_or_is_refused(tmp_path):
    source = write_whisper(tmp_path / "source", width=64, layers=1)
    folder = runner.convert(source, tmp_path / "model", precision="int4", backend="cpu")
    (folder / "model.safetensors").rename(folder / "part")
    config = json.loads((folder / "config.json").read_text())
    config["quantization"]["decoder.head"] = dict(config["quantization"])
    files = {
        "config.json": config | {"dims": {"n_text_head": 1}},
        "generation_config.json": {"alignment_heads": [[0, 0]]},
        "tokenizer.json": {"added_tokens": [{"id": 362, "content": "<|notimestamps|>"}]},
        "model.safetensors.index.json": {"weight_map": {"a": "part"}},
    }

    def attempt(draw):
        chosen = draw.choice(list(files))
        for name, value in files.items():
            write_json(folder / name, damage_json(value, draw) if name == chosen else value)
        open_whisper(folder, offline=True)

    fuzz(attempt, ROUNDS // 2)


@pytest.mark.filterwarnings("ignore::runner.RunnerWarning")
@pytest.mark.parametrize("kind", [*RWKV_VERSIONS, "whisper"])
def test_a_model_with_missing_or_misshapen_tensors_loads_or_is_refused(tmp_path, kind):
    backend = open_backend("cpu")
    if kind == "whisper":
        write_whisper(tmp_path, width=64, layers=1)
        tensors, read, network = random_whisper(width=64, layers=1), open_whisper, WhisperNetwork
    else:
        tensors, read, network = random_rwkv(kind, width=16, head_size=8), open_rwkv, RwkvNetwork

    def attempt(draw):
        damaged = dict(tensors)
        name = draw.choice(list(damaged))
        value = damaged.pop(name)
        forms = (value.T, value[None], value[:1], value[:0], value.ravel(), value.ravel()[0, ...])
        with suppress(IndexError):  # or else it stays missing
            damaged[name] = forms[draw.randrange(len(forms) + 1)]
        safetensors.write(tmp_path / "model.safetensors", damaged)
        network(Builder(read(tmp_path, offline=True).tensors, backend))

    fuzz(attempt, ROUNDS // 15)
