"""Each RWKV layout, fetched by repo id, gives the logits that another implementation computed."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

from runner import ModelError, RunnerWarning
from runner.backends import open_backend
from runner.weights import safetensors
from runner.weights.rwkv import neox_tokenizer, open_rwkv
from support.checkpoints import (
    DATA,
    expected_logits,
    rwkv_logits,
    write_json,
    write_torch,
    write_whisper,
)
from support.random_weights import RWKV_VERSIONS, random_rwkv

WORLD = "rwkv_vocab_v20230424.txt"
LONG = {"k": "key", "v": "value", "r": "receptance", "g": "gate"}


def check(checkpoint, name, backend=None):
    found = rwkv_logits(checkpoint.tensors, backend)
    np.testing.assert_allclose(found, expected_logits(name), atol=1e-4, rtol=0)


def as_transformers(native, mixes=("time_mix",)):
    parts = {"emb": "embeddings", "ln0": "pre_ln", "att": "attention", "ffn": "feed_forward"}
    for mix in mixes:
        parts |= {f"{mix}_{short}": f"time_mix_{long}" for short, long in LONG.items()}
    if "time_maa" in mixes:
        parts |= {f"time_maa_{end}": f"time_mix_{end}" for end in ("x", "w", "w1", "w2")}
    return {
        "rwkv." * (name != "head.weight")
        + ".".join(parts.get(p, p) for p in name.split(".")): value
        for name, value in native.items()
    }


def as_candle_v6(native):
    return as_transformers(native, ["time_maa"])


def as_official(native):
    return {"rwkv7." * (name != "head.weight") + name: value for name, value in native.items()}


def as_fla(native):
    parts = {
        **{"emb": "model.embeddings", "ln_out": "model.norm", "head": "lm_head"},
        **{"blocks": "model.layers", "ln0": "pre_norm", "ln1": "attn_norm", "ln2": "ffn_norm"},
        **{"att": "attn", "ln_x": "g_norm"},
    }
    renamed = {}
    for name, value in native.items():
        if re.fullmatch(r"blocks\.0\.att\.v\d", name):
            continue
        if match := re.fullmatch(r"(.*att\.[wavg])(\d)", name):
            name = f"{match[1]}_lora.lora.{('2.bias', '0.weight', '2.weight')[int(match[2])]}"
            value = value.reshape(-1) if match[2] == "0" else value.T
        elif name.endswith(("k_k", "k_a", "ffn.x_k")):
            value = value.reshape(-1)
        name = re.sub(r"att\.(\w)\w+\.weight", r"att.\1_proj.weight", name.replace("ln_x", "ln-x"))
        renamed[".".join(parts.get(p, p) for p in name.replace("-", "_").split("."))] = value
    return renamed


def as_older_fla(native):
    renamed = as_fla(native)
    for attn in ("model.layers.0.attn", "model.layers.1.attn"):
        mixes = [renamed.pop(f"{attn}.x_{letter}").reshape(-1) for letter in "rwkvag"]
        renamed[f"{attn}.x_x"] = np.stack(mixes)
    return renamed


def store(path, tensors, dtype=np.float32):
    tensors = {name: value.astype(dtype) for name, value in tensors.items()}
    (safetensors.write if path.suffix in (".safetensors", ".st") else write_torch)(path, tensors)
    return path


@pytest.mark.parametrize("version", RWKV_VERSIONS)
def test_every_version_matches_the_rwkv_package(version, backend_name, tmp_path):
    # The name is misleading on purpose: only the tensors may decide.
    path = store(tmp_path / "RWKV-x070-World.pth", random_rwkv(version), ml_dtypes.bfloat16)
    check(open_rwkv(path), f"rwkv{version}", open_backend(backend_name, "float32"))


@pytest.mark.parametrize(
    ("version", "layout", "file", "dtype", "model_type"),
    [
        ("5.2", as_transformers, "pytorch_model.bin", ml_dtypes.bfloat16, "rwkv5"),
        ("6", as_transformers, "pytorch_model.bin", ml_dtypes.bfloat16, "rwkv6"),
        ("6", as_candle_v6, "rwkv-6-world-1b6.safetensors", ml_dtypes.bfloat16, None),
        ("7", dict, "rwkv7-g1d.safetensors", ml_dtypes.bfloat16, None),
        ("7", as_fla, "model.safetensors", np.float32, "rwkv7"),
        ("7", as_older_fla, "model.safetensors", ml_dtypes.bfloat16, "rwkv7"),
        ("7", as_fla, "model.safetensors", np.float16, "rwkv7_native"),
        ("7", as_official, "model.safetensors", ml_dtypes.bfloat16, "rwkv7"),
    ],
)
def test_each_layout_loads_by_repo_id(hub, tmp_path, version, layout, file, dtype, model_type):
    store(tmp_path / file, layout(random_rwkv(version)), dtype)
    if model_type:
        traps = {"num_heads": 32, "num_attention_heads": 64, "intermediate_size": None}
        write_json(tmp_path / "config.json", {"model_type": model_type, **traps})
    hub.publish("acme/model", tmp_path)
    check(open_rwkv("acme/model"), f"rwkv{version}")


def test_a_pth_that_torch_saved_loads_as_repo_and_file(hub):
    hub.publish("acme/many", {"a.pth": DATA / "rwkv7.pth", "b.pth": b"unwanted"})
    check(open_rwkv("acme/many:a.pth"), "rwkv7.pth")
    assert hub.downloads() == {"a.pth"}


def test_shards_that_transformers_saved_give_its_logits(hub):
    hub.publish("acme/model", DATA / "transformers-rwkv4")
    check(open_rwkv("acme/model"), "transformers-rwkv4")


def test_a_transformers_bin_gives_its_logits_and_brings_its_tokenizer(hub):
    files = {"pytorch_model.bin": DATA / "transformers-rwkv4.bin", "tokenizer.json": b"{}"}
    hub.publish("acme/model", files)
    checkpoint = open_rwkv("acme/model")
    check(checkpoint, "transformers-rwkv4")
    assert checkpoint.tokenizer.name == "tokenizer.json"


def test_sharded_bins_load(hub, tmp_path):
    tensors = as_transformers(random_rwkv("6"))
    shards = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for shard in set(shards.values()):
        store(tmp_path / shard, {name: tensors[name] for name in tensors if shards[name] == shard})
    write_json(tmp_path / "pytorch_model.bin.index.json", {"weight_map": shards})
    hub.publish("acme/model", tmp_path)
    check(open_rwkv("acme/model"), "rwkv6")


def test_a_pull_request_revision_loads_and_never_stands_in_for_main(hub, tmp_path):
    path = store(tmp_path / "model.safetensors", as_transformers(random_rwkv("5.2")))
    hub.publish("acme/model", {"pytorch_model.bin": DATA / "transformers-rwkv4.bin"})
    hub.publish("acme/model", {"model.safetensors": path}, "refs/pr/2")
    check(open_rwkv("acme/model", "refs/pr/2"), "rwkv5.2")
    check(open_rwkv("acme/model"), "transformers-rwkv4")
    check(open_rwkv("acme/model", "refs/pr/2", offline=True), "rwkv5.2")


def test_block_zero_may_lack_its_unused_value_mix(tmp_path):
    tensors = {n: v for n, v in random_rwkv().items() if not re.match(r"blocks.0.att.v\d", n)}
    check(open_rwkv(store(tmp_path / "a.pth", tensors)), "rwkv7")


def test_the_world_vocabulary_is_preferred_to_the_slow_tokenizer_json(hub):
    files = {"a.pth": DATA / "rwkv7.pth", "tokenizer.json": b"{}", WORLD: b"1 'a' 1"}
    hub.publish("acme/model", files)
    assert open_rwkv("acme/model").tokenizer.name == WORLD
    assert "tokenizer.json" not in hub.downloads()


def test_a_lone_file_ignores_another_models_files_beside_it(tmp_path):
    path = store(tmp_path / "a.pth", random_rwkv())
    (tmp_path / "tokenizer.json").write_text("{}")
    (tmp_path / "config.json").write_text("not JSON")
    assert open_rwkv(path).tokenizer is None
    (tmp_path / WORLD).touch()
    assert open_rwkv(path).tokenizer == tmp_path / WORLD


def test_the_neox_tokenizer_is_fetched_alone_and_once(hub):
    with pytest.raises(ModelError, match="`tokenizer=PATH`"):
        neox_tokenizer(offline=True)
    hub.publish("RWKV/rwkv-4-169m-pile", {"tokenizer.json": b"{}", "pytorch_model.bin": b"big"})
    assert neox_tokenizer() == neox_tokenizer(offline=True)
    assert hub.downloads() == {"tokenizer.json"}


def web_rwkv(version):
    tensors = random_rwkv(version)
    return {
        name.replace("faaaa", "first"): value.T if name.endswith(("w1", "w2")) else value
        for name, value in tensors.items()
    }


ONE = np.ones((2, 2), np.float32)


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        (random_rwkv() | {"blocks.0.ffn.s_emb.weight": ONE}, "RWKV-7a"),
        (random_rwkv() | {"blocks.0.ffn.s_emb.weight": ONE, "blocks.0.qkv.qq.weight": ONE}, "7b"),
        (random_rwkv() | {"blocks.0.ffn.enn.weight": ONE}, "RWKV-8"),
        (random_rwkv("4") | {"head_q.weight": ONE}, "head_q.weight"),
        (random_rwkv() | {"blocks.1.att.time_offset": ONE}, "time_offset"),
        ({"blocks.0.att.time_state": ONE}, "initial state"),
        (random_rwkv("4") | {"_strategy": "cpu fp32"}, "_strategy"),
        ({"model.layers.0.self_attn.time_maa_x": ONE}, "Qwen"),
        (web_rwkv("5.2"), "web-rwkv"),
        (web_rwkv("7"), "web-rwkv"),
        ({"transformer.wte.weight": ONE}, "not a checkpoint of RWKV"),
    ],
)
def test_unsupported_rwkv_variants_are_refused_by_name(tmp_path, tensors, named):
    with pytest.raises(ModelError, match=named):
        open_rwkv(write_torch(tmp_path / "model.pth", tensors))


def test_tensors_outside_the_network_are_warned_of(tmp_path):
    path = store(tmp_path / "a.pth", random_rwkv("4") | {"v_head.weight": ONE})
    with pytest.warns(RunnerWarning, match="v_head.weight"):
        open_rwkv(path)


def test_weights_in_integers_are_refused(tmp_path):
    tensors = random_rwkv() | {"head.weight": np.ones((256, 128), np.int8)}
    safetensors.write(tmp_path / "model.safetensors", tensors)
    with pytest.raises(ModelError, match=r"head\.weight is int8"):
        open_rwkv(tmp_path)


@pytest.mark.parametrize(("kind", "advice"), [("whisper", "runner whisper"), ("llama", "'llama'")])
def test_another_kind_of_model_is_refused_before_its_weights_are_fetched(hub, kind, advice):
    config = json.dumps({"model_type": kind}).encode()
    hub.publish("acme/model", {"config.json": config, "model.safetensors": b"big"})
    with pytest.raises(ModelError, match=advice):
        open_rwkv("acme/model")
    assert hub.downloads() == {"config.json"}


def test_opening_whisper_as_rwkv_names_the_right_command(hub, tmp_path):
    for model in (write_whisper(tmp_path), DATA / "transformers-whisper", "tiny"):
        with pytest.raises(ModelError, match="use `runner whisper`"):
            open_rwkv(model)
    assert not hub.requests
