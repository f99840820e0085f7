"""Finding a model, and what happens when the Hub misbehaves."""

import shutil
import signal
import socket
import subprocess
import sys
import threading

import huggingface_hub
import pytest
from huggingface_hub import constants

from runner import ModelError, UsageError
from runner.weights import hub_client
from runner.weights.names import DEFAULT_RWKV, SHORT_NAMES
from runner.weights.rwkv import open_rwkv
from runner.weights.sources import locate
from support import RUNNER
from support.checkpoints import DATA, write_whisper

PTH = DATA / "rwkv7.pth"
REPO = "acme/model"
STAGES = {"listing": "GET /api/models", "metadata": "HEAD .*pth", "download": "GET .*pth"}


@pytest.fixture
def waits(hub, monkeypatch):
    """Records each sleep, and skips it."""
    asked = []
    monkeypatch.setattr("time.sleep", asked.append)
    hub.publish(REPO, {"a.pth": PTH})
    return asked


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(hub_client, "LISTING_TIMEOUT_S", 0.5)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.5)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)  # must not matter


def fetched(model=REPO, revision=None, offline=False):
    source = locate(model, revision, offline, "rwkv")
    return source.get(source.weights).read_bytes()


def check_cache_recovers(hub):
    with pytest.raises(ModelError, match="not downloaded"):
        fetched(offline=True)
    assert not list(hub.cache.rglob("*.incomplete"))
    hub.faults.clear()
    assert fetched() == PTH.read_bytes()


def test_a_cached_model_makes_no_request_and_imports_no_http_client(hub, tmp_path):
    hub.publish(REPO, write_whisper(tmp_path))
    code = (
        "import sys; from runner.weights.whisper import open_whisper; open_whisper('acme/model');"
        "print(any(name.startswith(('httpx', 'requests')) for name in sys.modules))"
    )
    command = [sys.executable, "-c", code]
    assert subprocess.check_output(command, text=True, timeout=100) == "True\n"
    hub.requests.clear()
    hub.fail("stall")
    assert subprocess.check_output(command, text=True, timeout=100) == "False\n"
    assert not hub.requests


@pytest.mark.parametrize("model", [REPO, f"{REPO}:a.pth"])
@pytest.mark.parametrize("pinned", [False, True])
def test_every_spelling_of_a_cached_model_needs_no_request(hub, model, pinned):
    commit = hub.publish(REPO, {"a.pth": PTH, "config.json": b"{}", "vocab.txt": b""})
    revision = commit if pinned else None
    open_rwkv(model, revision)
    hub.requests.clear()
    assert open_rwkv(model, revision).tokenizer.name == "vocab.txt"
    assert not hub.requests


def test_the_cache_is_shared_with_other_tools(hub):
    hub.publish("acme/theirs", {"pytorch_model.bin": PTH, "model.safetensors": b"not fetched"})
    hub.publish("acme/ours", {"a.pth": PTH})
    huggingface_hub.hf_hub_download("acme/theirs", "pytorch_model.bin")
    fetched("acme/ours")
    hub.requests.clear()
    assert fetched("acme/theirs") == PTH.read_bytes()
    assert huggingface_hub.hf_hub_download("acme/ours", "a.pth", local_files_only=True)
    assert not hub.requests
    assert not huggingface_hub.scan_cache_dir(hub.cache).warnings


def test_a_cold_cache_offline_is_a_one_line_error(hub, monkeypatch):
    with pytest.raises(ModelError, match=r"^acme/model is not downloaded yet; .* `offline=True`$"):
        open_rwkv(REPO, offline=True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        open_rwkv(REPO)
    assert not hub.requests


def test_a_repo_of_many_checkpoints_lists_them_even_once_one_is_cached(hub):
    hub.publish(REPO, {"a.pth": PTH, "old/b.pth": PTH, "README.md": b""})
    listing = r"2 checkpoints.*\n  acme/model:a\.pth\n  acme/model:old/b\.pth$"
    for file in ("a.pth", "old"):
        with pytest.raises(ModelError, match=listing):
            open_rwkv(REPO)
        assert fetched(f"{REPO}:{file}") == PTH.read_bytes()
    with pytest.raises(ModelError, match=r"has no file c\.pth. It has:\n  acme/model:a\.pth"):
        open_rwkv(f"{REPO}:c.pth")


def test_a_cached_file_outlives_its_removal_from_the_repo(hub):
    hub.publish(REPO, {"old.pth": b"old"})
    fetched(f"{REPO}:old.pth")
    hub.publish(REPO, {"new.pth": b"new"})
    assert fetched(f"{REPO}:new.pth") == b"new"
    assert fetched(f"{REPO}:old.pth", offline=True) == b"old"


def test_another_tools_file_still_loads_after_we_fetch_a_sibling_from_a_later_commit(hub):
    hub.publish(REPO, {"a.pth": b"a", "b.pth": b"b"})
    huggingface_hub.hf_hub_download(REPO, "a.pth")
    hub.publish(REPO, {"a.pth": b"a", "b.pth": b"b", "README.md": b""})
    assert fetched(f"{REPO}:b.pth") == b"b"
    assert fetched(f"{REPO}:a.pth", offline=True) == b"a"
    assert not list(hub.cache.rglob("runner*"))


def test_a_branch_at_a_cached_commit_loads_offline_once_it_has_been_asked_for(hub):
    for revision in "main", "dev":
        hub.publish(REPO, {"a.pth": b"a"}, revision)
        fetched(revision=revision)
    assert fetched(revision="dev", offline=True) == b"a"


def test_the_first_releases_notes_still_spare_a_request(hub):
    commit = hub.publish(REPO, {"a.pth": b"a"})
    huggingface_hub.hf_hub_download(REPO, "a.pth")
    (notes := hub.cache / "models--acme--model/runner-listings-v1").mkdir()
    (notes / commit).write_text("a.pth")
    hub.requests.clear()
    assert (fetched(), hub.requests) == (b"a", [])


@pytest.mark.parametrize(
    ("link", "content"),
    [
        ("https://huggingface.co/acme/model", b"usual"),
        ("https://hf.co/acme/model/tree/main/sub", b"main"),
        ("https://huggingface.co/acme/model/blob/main/sub/a%20b.pth", b"main"),
        ("https://huggingface.co/acme/model/resolve/refs%2Fpr%2F1/a.pth?download=true", b"pr"),
        ("hf://acme/model/sub/a b.pth", b"main"),
        ("hf://acme/model@refs/pr/1/a.pth", b"pr"),
        ("acme/model/sub/a b.pth", b"main"),
    ],
)
def test_a_model_may_be_named_by_its_address(hub, link, content):
    hub.publish(REPO, {"model.safetensors": b"usual", "sub/a b.pth": b"main"})
    hub.publish(REPO, {"a.pth": b"pr"}, "refs/pr/1")
    assert fetched(link) == content


def test_a_run_that_stopped_between_files_is_finished_by_the_next(hub):
    hub.publish(REPO, {"pytorch_model.bin": PTH, "vocab.txt": b""})
    hub.fail(403, "vocab.txt", times=1)
    with pytest.raises(ModelError, match=r"vocab\.txt"):
        open_rwkv(REPO)
    assert open_rwkv(REPO).tokenizer.name == "vocab.txt"


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("status", "message"),
    [(401, "HF_TOKEN"), (403, "HTTP 403"), (404, "HTTP 404"), (429, "HTTP 429"), (500, "HTTP 500")],
)
def test_a_persistent_http_error_is_reported_in_one_line_after_few_retries(
    hub, waits, stage, status, message
):
    hub.fail(status, STAGES[stage])
    with pytest.raises(ModelError, match=f"^cannot fetch acme/model.*{message}.*$"):
        fetched()
    assert sum(waits) <= 7
    check_cache_recovers(hub)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_transient_failure_is_retried(hub, waits, stage, status):
    hub.fail(status, STAGES[stage], times=2)
    assert fetched() == PTH.read_bytes()
    assert waits


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("headers", [{"Retry-After": 8}, {"RateLimit": '"api";r=0;t=8'}])
def test_a_rate_limit_is_waited_out(hub, waits, stage, headers):
    hub.fail(429, STAGES[stage], times=2, headers=headers)
    assert fetched() == PTH.read_bytes()
    assert min(waits) >= 8


def test_an_expired_token_gets_the_hubs_reason(hub):
    hub.fail(401, headers={"X-Error-Message": 'User Access Token "ci" is expired'})
    with pytest.raises(ModelError, match=r"HTTP 401.*is expired.*HF_TOKEN"):
        fetched()


def test_a_long_rate_limit_is_reported_without_waiting(hub, waits):
    hub.fail(429, STAGES["download"], headers={"Retry-After": 3600})
    with pytest.raises(ModelError, match="Try again in 3600 s"):
        fetched()
    assert not waits


@pytest.mark.parametrize(
    ("fault", "stage"),
    [*(("stall", stage) for stage in STAGES), ("freeze", "download"), ("cut", "download")],
)
def test_a_stalled_or_dropped_connection_fails_after_two_tries_at_most(
    hub, waits, short_timeouts, fault, stage
):
    hub.fail(fault, STAGES[stage])
    with pytest.raises(ModelError, match=r"^cannot fetch acme/model.*Check the connection.*$"):
        fetched()
    assert hub.faults[0][2] >= 998
    check_cache_recovers(hub)


def test_an_interrupted_download_resumes(hub, waits, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
    hub.fail("cut", STAGES["download"], times=4)
    assert fetched() == PTH.read_bytes()


def test_an_unreachable_hub_is_named(hub, short_timeouts, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(ModelError, match=f"no usable answer from {constants.ENDPOINT}"):
            fetched()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_download_stopped_by_a_signal_leaves_the_cache_usable(hub, number):
    hub.publish(REPO, {"a.pth": PTH})
    hub.fail("freeze", STAGES["download"])
    command = [RUNNER, "rwkv", "--model", REPO, "--prompt", "a"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdin=subprocess.DEVNULL) as process:
        while hub.faults[0][2] == 1000 and process.poll() is None:
            threading.Event().wait(0.02)
        process.send_signal(number)
        assert b"Traceback" not in process.communicate()[1]
    assert process.returncode in (128 + number, -signal.SIGKILL)
    hub.faults.clear()
    assert fetched() == PTH.read_bytes()


def test_a_cache_that_cannot_be_written_is_named(hub, waits):
    hub.cache.write_text("a file where the folder should be")
    with pytest.raises(ModelError, match=f"cannot write to {hub.cache}"):
        fetched()


def test_a_missing_repo_a_missing_revision_and_a_gated_repo_have_different_errors(hub, waits):
    with pytest.raises(ModelError, match="no such repo"):
        fetched("acme/absent")
    with pytest.raises(ModelError, match="no such revision"):
        fetched(REPO, "v9")
    hub.fail(403, "HEAD", headers={"X-Error-Code": "GatedRepo"})
    with pytest.raises(ModelError, match="gated"):
        fetched()


@pytest.mark.parametrize("model", [DEFAULT_RWKV, "rwkv7-0.4b"])
def test_when_the_default_cannot_be_fetched_the_error_gives_the_cause_and_mentions_demo(hub, model):
    hub.fail(403)
    with pytest.raises(ModelError, match=r"HTTP 403.*\nThat is the default model.*model='demo'"):
        open_rwkv(model)


@pytest.mark.parametrize("family", SHORT_NAMES)
def test_every_short_name_leads_to_its_repo(hub, family):
    for name, target in SHORT_NAMES[family].items():
        if name != "demo":
            repo, _, file = target.partition(":")
            hub.publish(repo, {file or "model.safetensors": name.encode()})
            source = locate(name, None, False, family)
            assert (source.name, source.weights) == (target, file or "model.safetensors")


def test_a_short_name_comes_before_a_folder_and_a_folder_before_a_repo(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("rwkv4-169m", REPO):
        (tmp_path / name).mkdir(parents=True)
        shutil.copy(PTH, tmp_path / name)
    hub.publish("RWKV/rwkv-4-169m-pile", {"pytorch_model.bin": b"remote"})
    assert fetched("rwkv4-169m") == b"remote"
    assert fetched("./rwkv4-169m") == fetched(REPO) == PTH.read_bytes()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("bsae", "did you mean base"),
        ("", "unknown model"),
        ("absent.pt", "no such file"),
        ("models/absent.pt", "no such file"),
        ("./absent", "no such file"),
        ("a/b/c", "no such file"),
        ("./a/b.pth", "no such file"),
        ("/absent/a/b.pth", "no such file"),
        ("a\0b/c", "no such file"),
        ("x" * 5000, "unknown model"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_name_that_is_no_model_is_refused_with_no_request(hub, model, message):
    with pytest.raises(ModelError, match=message):
        locate(model, None, False, "whisper")
    assert not hub.requests


def test_a_local_folder_with_no_checkpoint_or_with_many_says_so(tmp_path):
    with pytest.raises(ModelError, match="holds no checkpoint"):
        open_rwkv(tmp_path)
    for name in ("a.pth", "b.pth"):
        (tmp_path / name).touch()
    with pytest.raises(ModelError, match=f"2 checkpoints.*\n  {tmp_path}/a.pth"):
        open_rwkv(tmp_path)


def test_a_revision_that_cannot_be_honoured_is_bad_usage(hub):
    for model, revision in ((PTH, "main"), (REPO, "../other"), (REPO, "")):
        with pytest.raises(UsageError):
            open_rwkv(model, revision)
