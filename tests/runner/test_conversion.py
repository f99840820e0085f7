import errno
import json
import os
import shutil

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest

import runner
from runner.loading import prepare
from runner.weights import safetensors
from runner.weights.quantize import Quantized, dense
from runner.weights.rwkv import open_rwkv
from runner.weights.whisper import open_whisper
from support import ROOT
from support.checkpoints import (
    DATA,
    expected_logits,
    rwkv_logits,
    whisper_logits,
    write_json,
    write_torch,
    write_whisper,
)
from support.random_weights import random_rwkv

PTH = DATA / "rwkv7.pth"
SAMPLE = ROOT / "tests" / "data" / "converted-v1"
HEAD, EMBEDDING = "decoder.head.weight", "decoder.token_embedding.weight"


def logits(model, kind, backend, precision):
    read, run = (open_whisper, whisper_logits) if kind == "whisper" else (open_rwkv, rwkv_logits)
    checkpoint, opened = prepare(lambda: read(model), backend, precision, None)
    return run(checkpoint.tensors, opened), opened.precision


def quantised(checkpoint):
    return {name for name, tensor in checkpoint.tensors.items() if isinstance(tensor, Quantized)}


@pytest.mark.parametrize("precision", ["auto", "int8", "int4"])
@pytest.mark.parametrize("kind", ["4", "5.0", "6", "7", "whisper"])
def test_a_converted_model_equals_that_precision_at_load(tmp_path, backend_name, kind, precision):
    if kind == "whisper":
        source = write_whisper(tmp_path / "source", layers=1)
    else:
        source = write_torch(tmp_path / "a.pth", random_rwkv(kind))
    folder = runner.convert(source, tmp_path / "out", precision=precision, backend=backend_name)
    expected, applied = logits(source, kind, backend_name, precision)
    found, chosen = logits(folder, kind, backend_name, "auto")
    assert chosen == applied
    np.testing.assert_array_equal(found, expected)


def test_only_the_large_matrices_of_rwkv_are_quantised(tmp_path):
    stored = open_rwkv(runner.convert(PTH, tmp_path / "out", precision="int8"))
    layers = [f"att.{name}" for name in ("receptance", "key", "value", "output")]
    layers += ["ffn.key", "ffn.value"]
    blocks = {f"blocks.{block}.{layer}.weight" for block in (0, 1) for layer in layers}
    assert quantised(stored) == blocks | {"head.weight"}
    assert stored.tensors["emb.weight"].dtype == ml_dtypes.bfloat16


def test_whisper_keeps_its_embedding_tokenizer_and_settings(tmp_path):
    source = write_whisper(tmp_path / "source")
    write_json(source / "generation_config.json", {"alignment_heads": [[1, 0]]})
    folder = runner.convert(source, tmp_path / "out", precision="int4")
    tokenizer = (source / "tokenizer.json").read_bytes()
    shutil.rmtree(source)
    stored = open_whisper(folder, offline=True)
    assert HEAD in quantised(stored)
    assert stored.tensors[EMBEDDING].dtype == np.float16
    assert stored.tokenizer.read_bytes() == tokenizer
    assert stored.settings == {"alignment_heads": [[1, 0]]}


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("auto", np.float32), ("float16", np.float16), ("bfloat16", ml_dtypes.bfloat16)],
)
def test_a_float_precision_rounds_the_matrices_and_nothing_else(tmp_path, precision, dtype):
    source = write_whisper(tmp_path / "source", layers=1)
    original = {
        name: value * np.float32(1.001) for name, value in open_whisper(source).tensors.items()
    }
    safetensors.write(source / "model.safetensors", original)
    stored = open_whisper(runner.convert(source, tmp_path / "out", precision=precision)).tensors
    matrix = "encoder.blocks.0.mlp1.weight"
    np.testing.assert_array_equal(stored[matrix], original[matrix].astype(dtype), strict=True)
    for name in (EMBEDDING, "encoder.conv1.weight", "decoder.ln.bias"):
        np.testing.assert_array_equal(stored[name], original[name], strict=True)
    assert (HEAD in stored) == (precision != "auto")


def test_a_bare_pile_model_gets_its_tokenizer_or_a_warning(hub, tmp_path):
    path = write_torch(tmp_path / "a.pth", random_rwkv("4", width=8, vocabulary=50277))
    with pytest.warns(runner.RunnerWarning, match="gets no tokenizer"):
        runner.convert(path, tmp_path / "a")
    hub.publish("RWKV/rwkv-4-169m-pile", {"tokenizer.json": b"{}"})
    assert (runner.convert(path, tmp_path / "b") / "tokenizer.json").read_bytes() == b"{}"


def test_values_too_large_for_float16_are_refused(tmp_path):
    tensors = random_rwkv()
    tensors["head.weight"][0, 0] = 1e6
    with pytest.raises(runner.ModelError, match="too large for float16"):
        runner.convert(
            write_torch(tmp_path / "a.pth", tensors), tmp_path / "out", precision="float16"
        )


def test_converting_again_changes_nothing(tmp_path):
    first = runner.convert(write_whisper(tmp_path / "source"), tmp_path / "a", precision="int4")
    second = runner.convert(first, tmp_path / "b")
    for file in first.iterdir():
        assert file.read_bytes() == (second / file.name).read_bytes()


def test_mlx_reads_the_folder(tmp_path):
    folder = runner.convert(PTH, tmp_path / "out", precision="int4")
    arrays = mx.load(str(folder / "model.safetensors"))
    settings = json.loads((folder / "config.json").read_text())["quantization"]
    scales, biases = (arrays[f"head.{part}"].astype(mx.float32) for part in ("scales", "biases"))
    values = mx.dequantize(arrays["head.weight"], scales, biases, **settings)
    np.testing.assert_allclose(values, dense(open_rwkv(folder).tensors["head.weight"]), atol=1e-6)


def test_the_committed_sample_of_the_format_still_loads():
    """It is `runner convert --model tests/data/checkpoints/rwkv7.pth --precision int8`."""
    found, precision = logits(SAMPLE, "7", "cpu", "auto")
    expected = expected_logits("rwkv7.pth")
    assert precision == "int8"
    assert (found - expected).std() < 0.02 * expected.std()


def test_a_newer_format_is_refused(tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "newer")
    write_json(folder / "config.json", {"runner_format": 2})
    with pytest.raises(runner.ModelError, match=r"format 2 .* upgrade runner"):
        open_rwkv(folder)


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for output in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(runner.OutputError, match="already exists"):
            runner.convert(PTH, output)
    with pytest.raises(runner.OutputError, match="cannot write"):
        runner.convert(PTH, tmp_path / "notes.txt" / "out")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("output", [".", "new/parents"])
def test_the_current_empty_folder_and_new_parents_are_fine(tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    files = {file.name for file in runner.convert(PTH, output).iterdir()}
    assert files == {"config.json", "model.safetensors"}


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_full_disk_or_an_interruption_leaves_nothing_behind(tmp_path, monkeypatch, failure):
    def fail(_):
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises((runner.OutputError, KeyboardInterrupt)) as caught:
        runner.convert(PTH, tmp_path / "out")
    assert str(caught.value) in ("", f"cannot write {tmp_path}/out: No space left")
    assert not list(tmp_path.iterdir())


def test_a_broken_checkpoint_is_not_converted(tmp_path):
    tensors = random_rwkv()
    del tensors["blocks.1.att.k_k"]
    with pytest.raises(runner.ModelError, match=r"blocks\.1\.att\.k_k"):
        runner.convert(write_torch(tmp_path / "a.pth", tensors), tmp_path / "out")
    assert list(tmp_path.iterdir()) == [tmp_path / "a.pth"]
