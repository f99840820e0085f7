import json

from support.checkpoints import write_torch
from support.random_weights import random_rwkv


def test_a_converted_repo_generates_as_the_original_does_in_that_precision(cli, hub, tmp_path):
    hub.publish("acme/model", {"a.pth": write_torch(tmp_path / "a.pth", random_rwkv())})
    folder = tmp_path / "out"
    done = cli("convert", "--model", "acme/model", "--precision", "int4", "--output", folder)
    assert (done.code, done.out) == (0, "")
    generate = ("rwkv", "--prompt", "a", "-n", 16, "--format", "json", "--offline")
    stored = json.loads(cli(*generate, "--model", folder).out)
    applied = json.loads(cli(*generate, "--model", "acme/model", "--precision", "int4").out)
    assert (stored["tokens"], stored["precision"]) == (applied["tokens"], "int4")


def test_a_folder_in_use_is_refused_before_any_download(cli, hub, tmp_path):
    (tmp_path / "notes.txt").touch()
    result = cli("convert", "--model", "tiny", "--output", tmp_path)
    assert (result.code, hub.requests) == (1, [])
    assert result.err == f"error: {tmp_path} already exists; remove it, or name a new folder\n"


def test_the_model_and_the_output_must_be_given(cli, tmp_path):
    assert cli("convert", "--model", "demo").code == 2
    assert cli("convert", "--output", tmp_path).code == 2
