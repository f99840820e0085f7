"""The file formats, against the libraries that define them and against bad files."""

import gc
import pickle
import zipfile
from pathlib import Path

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest

from runner import ModelError
from runner.weights import safetensors
from runner.weights.published import read_file
from runner.weights.rwkv import open_rwkv
from support.checkpoints import DATA, write_json, write_torch

GRID = np.arange(24, dtype=np.float32).reshape(4, 6)
ARRAYS = {
    "odd": np.arange(3, dtype=np.uint8),
    "transposed": GRID.T,
    "half": GRID.astype(np.float16),
    "scalar": np.array(7, np.int64),
    "empty": GRID[:0],
    "flags": GRID > 5,
}


def check_same(found, expected):
    assert set(found) == set(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, strict=True)


def rezip(source, target, compression, extra=()):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", compression) as new:
        for name, data in {
            **{name: old.read(name) for name in old.namelist()},
            **dict(extra),
        }.items():
            new.writestr(name, data)
    return target


def test_mlx_reads_the_safetensors_we_write(tmp_path):
    path = tmp_path / "a.safetensors"
    safetensors.write(path, ARRAYS | {"brain": GRID.astype(ml_dtypes.bfloat16)}, {"clé": "值"})
    loaded, metadata = mx.load(str(path), return_metadata=True)
    assert metadata == {"clé": "值"}
    assert loaded.pop("brain").tolist() == GRID.tolist()
    check_same({name: np.array(value) for name, value in loaded.items()}, ARRAYS)
    tensors, _ = safetensors.read(path)
    assert all(tensor.flags.aligned for tensor in tensors.values())
    assert tensors["empty"].shape == (0, 6)


def test_we_read_the_safetensors_mlx_writes(tmp_path):
    path, arrays = tmp_path / "a.safetensors", {n: a for n, a in ARRAYS.items() if a.size}
    stored = {name: mx.array(value) for name, value in arrays.items()}
    mx.save_safetensors(str(path), stored | {"brain": mx.array(GRID, mx.bfloat16)}, {"a": "b"})
    tensors, metadata = safetensors.read(path)
    assert metadata == {"a": "b"}
    check_same(tensors, arrays | {"brain": GRID.astype(ml_dtypes.bfloat16)})


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_we_read_the_npz_numpy_writes(tmp_path, save):
    save(tmp_path / "a.npz", **ARRAYS)
    check_same(read_file(tmp_path / "a.npz")[0], ARRAYS)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("compressed", [False, True])
def test_we_read_every_view_that_torch_saves(tmp_path, protocol, compressed):
    path = DATA / f"views-protocol{protocol}.pt"
    tensors, extras = read_file(
        rezip(path, tmp_path / "a.pt", zipfile.ZIP_DEFLATED) if compressed else path
    )
    assert extras["dims"] == {"n_mels": 80, "rates": [0.5, None, True]}
    views = {"whole": GRID, "transposed": GRID.T, "sliced": GRID[1:3, ::2], "empty": GRID[:0]}
    types = {"parameter": np.float16, "bfloat16": ml_dtypes.bfloat16}
    types |= {"float64": np.float64, "int64": np.int64}
    cast = {name: GRID.astype(dtype) for name, dtype in types.items()}
    check_same(tensors, views | cast | {"scalar": np.array(15, np.float32)})


def mapped_kb(path):
    lines = Path("/proc/self/smaps").read_text().split(str(path))[1].splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Rss:"))


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux's page accounting")
@pytest.mark.parametrize("write", [safetensors.write, write_torch])
def test_a_tensor_takes_memory_only_while_it_is_held_and_read(tmp_path, write):
    path = tmp_path / "big"
    write(path, {"a": np.ones((32, 1 << 18), np.float32)})  # 32 MB
    tensors, _ = read_file(path)
    rows = tensors["a"].T[:, 1:]
    assert mapped_kb(path) < 8_000
    assert rows.sum() == rows.size
    assert mapped_kb(path) > 30_000
    del rows
    gc.collect()
    assert mapped_kb(path) < 8_000


def test_tensors_outlive_the_file_being_replaced(tmp_path):
    safetensors.write(tmp_path / "a", {"x": GRID})
    tensors, _ = safetensors.read(tmp_path / "a")
    safetensors.write(tmp_path / "a", {"x": -tensors["x"]})
    check_same(tensors, {"x": GRID})


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_runs_no_code(tmp_path, protocol):
    pickled = pickle.dumps({"a": Touch(tmp_path / "ran")}, protocol)
    with pytest.raises(ModelError, match=r"runs no code|more than weights"):
        read_file(write_torch(tmp_path / "a.pth", {}, pickled))
    assert not (tmp_path / "ran").exists()


def test_an_npz_of_objects_runs_no_code(tmp_path):
    np.savez(tmp_path / "a.npz", a=np.array([Touch(tmp_path / "ran")]))
    with pytest.raises(ModelError, match="other than arrays of numbers"):
        read_file(tmp_path / "a.npz")
    assert not (tmp_path / "ran").exists()


def tensor_pickle(offset, shape, strides):
    storage = b"(X\1\0\0\0sctorch\nFloatStorage\nX\1\0\0\0000tQ"
    layout = b"".join(pickle.dumps(part, 2)[2:-1] for part in (offset, shape, strides))
    return b"}X\1\0\0\0actorch._utils\n_rebuild_tensor_v2\n(" + storage + layout + b"tRs."


@pytest.mark.parametrize(
    ("offset", "shape", "strides"),
    [(0, (2**20, 2**20), (0, 0)), (1, (4, 6), (6, 1)), (0, (4, 6), (7, 1)), (23, (4,), (-1,))],
)
def test_a_tensor_cannot_reach_beyond_its_storage(tmp_path, offset, shape, strides):
    path = write_torch(tmp_path / "a.pth", {"a": GRID}, tensor_pickle(0, (4, 6), (6, 1)))
    check_same(read_file(path)[0], {"a": GRID})
    with pytest.raises(ModelError, match=r"larger than its data|damaged"):
        read_file(
            write_torch(tmp_path / "b.pth", {"a": GRID}, tensor_pickle(offset, shape, strides))
        )


@pytest.mark.parametrize(
    "pickled",
    [
        b"Nr\xff\xff\xff\x7f.",  # a memo of two billion entries
        b"\x8e" + (2**40).to_bytes(8, "little"),  # a terabyte of bytes
        b"N" + b"q\0h\0\x86" * 200 + b"q\0}h\0Ns\x85.",  # a key that takes 2^200 steps to hash
        b"N" + b"\x85" * 200_000 + b".",  # deeper than the C stack
        b"(" + b"K\1" * 8 + b"lq\0" + b"(h\0e" * 50 + b".",
    ],
    ids=["memo", "bytes", "hash", "depth", "list"],
)
def test_a_small_pickle_cannot_take_much_time_or_memory(tmp_path, pickled):
    with pytest.raises(ModelError):
        read_file(write_torch(tmp_path / "a.pth", {}, pickled))


def test_a_zip_bomb_is_refused(tmp_path):
    bomb = {"archive/data/0": bytes(20 << 20)}
    path = rezip(
        write_torch(tmp_path / "a", {"a": GRID}), tmp_path / "b", zipfile.ZIP_DEFLATED, bomb
    )
    with pytest.raises(ModelError, match="damaged"):
        read_file(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"<!DOCTYPE html>", "not a safetensors, torch or npz"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"lmgg" + bytes(40), "whisper.cpp"),
        (b"\6\0\0\0\x0c\0WhisperSpec\0", "faster-whisper"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "torch before 1.6"),
        ((DATA / "rwkv7.pth").read_bytes()[:-500], "cut short"),
        ((DATA / "transformers-whisper/model.safetensors").read_bytes()[:-1], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    (tmp_path / "model.bin").write_bytes(content)
    with pytest.raises(ModelError, match=f"^cannot read {tmp_path}/model.bin: .*{cause}"):
        open_rwkv(tmp_path / "model.bin")


@pytest.mark.parametrize("shard", ["../outside.safetensors", "/outside.safetensors", 3])
def test_an_index_cannot_point_outside_its_folder(tmp_path, shard):
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": {"a": shard}})
    with pytest.raises(ModelError, match="weight_map"):
        open_rwkv(tmp_path)


def test_a_missing_shard_is_named(tmp_path):
    write_json(
        tmp_path / "model.safetensors.index.json", {"weight_map": {"a": "part-2.safetensors"}}
    )
    with pytest.raises(ModelError, match=r"part-2\.safetensors: No such file"):
        open_rwkv(tmp_path)
