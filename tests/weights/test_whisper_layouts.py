"""Each Whisper layout, fetched by repo id, gives the logits that its own library computed."""

import shutil

import mlx.core as mx
import numpy as np
import pytest

from runner import ModelError
from runner.backends import open_backend
from runner.loading import prepare
from runner.weights import safetensors
from runner.weights.whisper import open_whisper
from support.checkpoints import (
    DATA,
    expected_logits,
    whisper_logits,
    whisper_tokenizer,
    write_json,
    write_torch,
    write_whisper,
)
from support.random_weights import in_mlx_layout, random_whisper

STANDARD = {51864: "tiny.en", 51865: "tiny", 51866: "large-v3-turbo"}
EMBEDDING = "model.decoder.embed_tokens.weight"


def check(checkpoint, name, backend=None):
    found = whisper_logits(checkpoint.tensors, backend)[:, :256]
    np.testing.assert_allclose(found, expected_logits(name), atol=1e-4, rtol=0)


@pytest.fixture
def folder(tmp_path):
    """What transformers saved, with a tokenizer."""
    folder = shutil.copytree(DATA / "transformers-whisper", tmp_path / "model")
    write_json(
        folder / "tokenizer.json", {"added_tokens": [{"id": 9, "content": "<|notimestamps|>"}]}
    )
    return folder


def edit(folder, change):
    tensors = dict(safetensors.read(folder / "model.safetensors")[0])
    safetensors.write(folder / "model.safetensors", change(tensors))


def with_vocabulary(size):
    """Rows of zeros make a standard vocabulary, and leave the first logits as they were."""
    tensors = random_whisper()
    table = tensors["decoder.token_embedding.weight"]
    tensors["decoder.token_embedding.weight"] = np.pad(table, ((0, size - len(table)), (0, 0)))
    return {name: value.astype(np.float16) for name, value in tensors.items()}


def as_mlx(tensors):
    return {name: mx.array(value) for name, value in in_mlx_layout(tensors).items()}


@pytest.mark.parametrize("mel_bins", [80, 128])
def test_the_network_matches_openai_whisper(mel_bins, backend_name, tmp_path):
    checkpoint = open_whisper(write_whisper(tmp_path, mel_bins=mel_bins))
    check(checkpoint, f"whisper{mel_bins}", open_backend(backend_name, "float32"))


def test_a_distilled_model_that_transformers_saved_gives_its_logits(hub, folder):
    (folder / "pytorch_model.bin").write_bytes(b"unwanted")
    (folder / "model.fp32.safetensors").write_bytes(b"unwanted")
    hub.publish("acme/model", folder)
    check(open_whisper("acme/model"), "transformers-whisper")
    needed = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert hub.downloads() == needed


def test_a_fine_tune_needs_no_config_files(hub, folder):
    (folder / "generation_config.json").unlink()
    (folder / "config.json").unlink()
    hub.publish("acme/model", folder)
    checkpoint = open_whisper("acme/model")
    check(checkpoint, "transformers-whisper")
    assert checkpoint.settings == {}


def test_the_head_may_be_stored_in_place_of_the_embedding(folder):
    edit(folder, lambda tensors: {"proj_out.weight": tensors.pop(EMBEDDING), **tensors})
    check(open_whisper(folder), "transformers-whisper")


def test_an_untied_head_is_used(folder):
    edit(folder, lambda tensors: tensors | {"proj_out.weight": -tensors[EMBEDDING]})
    write_json(folder / "config.json", {"tie_word_embeddings": False})
    found = whisper_logits(open_whisper(folder).tensors)
    np.testing.assert_allclose(-found, expected_logits("transformers-whisper"), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("heads", "kept"),
    [([[0, 0]], True), ([[0, 0], [7, 0]], False), ([[0, 1]], False), ("0", False), ([[0]], False)],
)
def test_alignment_heads_are_kept_only_if_the_model_has_them(folder, heads, kept):
    write_json(folder / "generation_config.json", {"alignment_heads": heads})
    assert open_whisper(folder).settings == ({"alignment_heads": heads} if kept else {})


def test_heads_of_another_size_are_refused(folder):
    write_json(folder / "config.json", {"encoder_attention_heads": 2})
    with pytest.raises(ModelError, match="heads of another size"):
        open_whisper(folder)


def test_an_openai_pt_loads_and_finds_its_tokenizer(hub, tmp_path):
    dims = {"n_mels": 80, "n_audio_head": 2, "n_text_head": 2}
    path = write_torch(
        tmp_path / "a.pt", {"dims": dims, "model_state_dict": with_vocabulary(51865)}
    )
    hub.publish("acme/model", {"tiny.pt": path})
    hub.publish("openai/whisper-tiny", {"tokenizer.json": b"{}", "model.safetensors": b"big"})
    check(open_whisper("acme/model"), "whisper80")
    assert hub.downloads() == {"tiny.pt", "tokenizer.json"}


@pytest.mark.parametrize(
    ("file", "dtype"),
    [
        ("weights.npz", mx.float16),
        ("weights.npz", mx.bfloat16),
        ("weights.safetensors", mx.float16),
    ],
)
def test_a_checkpoint_that_mlx_saved_loads(hub, tmp_path, backend_name, file, dtype):
    tensors = {name: value.astype(dtype) for name, value in as_mlx(random_whisper()).items()}
    tensors["alignment_heads"] = mx.array([[1, 0], [1, 1]])
    if file.endswith(".npz"):
        mx.savez(str(tmp_path / file), **tensors)
    else:
        mx.save_safetensors(str(tmp_path / file), tensors)
    write_json(tmp_path / "config.json", {"n_mels": 80, "n_text_head": 2, "model_type": "whisper"})
    (tmp_path / "tokenizer.json").write_bytes(whisper_tokenizer())
    hub.publish("acme/model", tmp_path)
    checkpoint = open_whisper("acme/model")
    check(checkpoint, "whisper80", open_backend(backend_name, "float32"))
    assert checkpoint.settings == {"alignment_heads": [[1, 0], [1, 1]]}


def write_quantized(folder, bits, group):
    """Quantise as mlx-whisper does, embedding included. Returns the values that MLX reads back."""
    stored, plain = as_mlx(random_whisper()), {}
    for name, value in list(stored.items()):
        if value.ndim == 2 and name.endswith(".weight"):
            parts = mx.quantize(value, group, bits)
            layer = name.removesuffix("weight")
            stored |= zip((name, f"{layer}scales", f"{layer}biases"), parts, strict=True)
            value = mx.dequantize(*parts, group, bits)
        plain[name] = np.array(value)
    mx.save_safetensors(str(folder / "weights.safetensors"), stored)
    write_json(folder / "config.json", {"quantization": {"bits": bits, "group_size": group}})
    (folder / "tokenizer.json").write_bytes(whisper_tokenizer())
    return plain


@pytest.mark.parametrize(("bits", "group"), [(4, 64), (8, 32), (4, 128), (3, 64)])
def test_a_quantised_mlx_model_computes_with_the_weights_mlx_would(
    hub, tmp_path, backend_name, bits, group
):
    expected = whisper_logits(write_quantized(tmp_path, bits, group))
    hub.publish("acme/model", tmp_path)
    checkpoint, backend = prepare(lambda: open_whisper("acme/model"), backend_name, "auto", None)
    assert backend.bits == (bits if bits in (4, 8) else None)
    exact = whisper_logits(checkpoint.tensors, open_backend(backend_name, "float32"))
    np.testing.assert_allclose(exact, expected, atol=1e-4, rtol=0)
    # A fast path may round the activations too: to 8 bits, a few percent of a logit's spread.
    assert (whisper_logits(checkpoint.tensors, backend) - expected).std() < 0.03 * expected.std()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "no config.json beside it says how"),
        ({"quantization": {"bits": 8, "group_size": 64}}, "not quantised as config.json says"),
        ({"quantization": {"bits": 0, "group_size": 64}}, "not quantised as config.json says"),
        ({"quantization": {"bits": 4, "group_size": 32, "mode": "mxfp4"}}, "affine"),
    ],
)
def test_unsupported_quantisation_is_refused(tmp_path, config, message):
    write_quantized(tmp_path, 4, 64)
    write_json(tmp_path / "config.json", config)
    with pytest.raises(ModelError, match=message):
        open_whisper(tmp_path)


@pytest.mark.parametrize("size", STANDARD)
def test_a_missing_or_mismatched_tokenizer_is_replaced_by_the_right_one(hub, tmp_path, size):
    for vocabulary, name in STANDARD.items():
        hub.publish(f"openai/whisper-{name}", {"tokenizer.json": b"%d" % vocabulary})
    safetensors.write(tmp_path / "model.safetensors", with_vocabulary(size))
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        open_whisper(tmp_path, offline=True)
    assert open_whisper(tmp_path).tokenizer.read_text() == str(size)
    (tmp_path / "tokenizer.json").write_bytes(whisper_tokenizer(size - 1))
    assert open_whisper(tmp_path, offline=True).tokenizer.read_text() == str(size)
    (tmp_path / "tokenizer.json").write_bytes(whisper_tokenizer(size))
    assert open_whisper(tmp_path).tokenizer == tmp_path / "tokenizer.json"


def test_an_unusual_vocabulary_with_no_tokenizer_fails_at_load_naming_the_file(hub):
    with pytest.raises(ModelError, match=r"has no tokenizer\.json, and its 256 tokens"):
        open_whisper(DATA / "transformers-whisper")
    assert not hub.requests


def test_a_faster_whisper_repo_is_refused_before_its_weights_are_fetched(hub):
    hub.publish("acme/model", {"config.json": b'{"suppress_ids": []}', "model.bin": b"big"})
    with pytest.raises(ModelError, match="faster-whisper"):
        open_whisper("acme/model")
    assert hub.downloads() == {"config.json"}


def test_an_adapter_is_refused_by_name(tmp_path):
    name = "base_model.model.model.decoder.layers.0.fc1.lora_A.weight"
    safetensors.write(tmp_path / "adapter_model.safetensors", {name: np.ones((2, 2))})
    (tmp_path / "training_args.bin").touch()
    with pytest.raises(ModelError, match="LoRA adapter"):
        open_whisper(tmp_path)


@pytest.mark.parametrize("model", [DATA / "rwkv7.pth", DATA / "transformers-rwkv4", "demo"])
def test_opening_rwkv_as_whisper_names_the_right_command(model):
    with pytest.raises(ModelError, match="use `runner rwkv`"):
        open_whisper(model)
