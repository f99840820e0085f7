import json

from runner.weights.names import DEMO
from support.text import write_model

REPO, FILE = "BlinkDL/rwkv7-g1", "rwkv7-g1d-0.1b-20260129-ctx8192.pth"


def cached(cli):
    listed = json.loads(cli("models", "--format", "json").out)
    return {each["model"]: each["size"] for each in listed[1:] if each["size"] is not None}


def test_with_no_cache_it_lists_the_names_and_asks_the_hub_nothing(cli, hub):
    code, out, _ = cli("models")
    assert code == 0 and "large-v3-turbo, turbo" in out and "rwkv7-13.3b" in out
    assert cached(cli) == {} and not hub.requests


def test_a_pulled_model_runs_offline_and_one_file_is_removed_alone(cli, hub, tmp_path):
    other = write_model(tmp_path / "other")
    hub.publish(REPO, {FILE: DEMO, "other.pth": other, "unwanted.pth": b"big"})
    assert cli("models", "pull", "rwkv7-g1d-0.1b", f"{REPO}:other.pth").code == 0
    sizes = {f"{REPO}:{FILE}": DEMO.stat().st_size, f"{REPO}:other.pth": other.stat().st_size}
    assert cached(cli) == sizes
    assert cli("rwkv", "-m", "rwkv7-g1d-0.1b", "--offline", "--chat", "-n", 1, "Hi").code == 0
    assert cli("models", "rm", "rwkv7-g1d-0.1b").code == 0
    assert list(cached(cli)) == [f"{REPO}:other.pth"]
    assert cli("models", "rm", REPO).code == 0 and cached(cli) == {}


def test_pull_fetches_whispers_tokenizer_too(cli, hub, random_folder):
    hub.publish("acme/whisper-nl", {path.name: path for path in random_folder.iterdir()})
    assert cli("models", "pull", "acme/whisper-nl").code == 0
    assert hub.downloads() == {"model.safetensors", "tokenizer.json"}
    assert list(cached(cli)) == ["acme/whisper-nl"]


def test_rm_touches_nothing_outside_the_cache(cli, hub, tmp_path):
    path = write_model(tmp_path / "model.safetensors")
    for name in ("demo", "tiny", path, tmp_path):
        result = cli("models", "rm", name)
        assert result.code == 1 and "not in the cache" in result.err
    assert path.exists() and DEMO.exists()


def test_variables_set_the_default_models(cli, monkeypatch):
    monkeypatch.setenv("RUNNER_RWKV_MODEL", "demo")
    monkeypatch.setenv("RUNNER_WHISPER_MODEL", "./absent.pt")
    assert json.loads(cli("rwkv", "a", "-n", 1, "-f", "json").out)["model"] == "demo"
    assert "./absent.pt" in cli("whisper", __file__).err
