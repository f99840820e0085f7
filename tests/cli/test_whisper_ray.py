"""`--ray`, on a real Ray started for the test."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest

from runner.jobs.cluster import RemoteWorker
from runner.jobs.journal import journal_path
from support import RUNNER, python_path
from support.media import HELLO
from support.scripted_whisper import record, written

# Loaded by every Python process that Ray starts. It stops a call before it leaves the machine.
LOOPBACK_ONLY = """
import os, sys

def note(line):
    with open(os.environ["TRAFFIC_LOG"], "a") as log:
        print(line, file=log)

def check(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        note(f"stopped {host}")
        raise OSError(f"{host} is not loopback")

sys.addaudithook(check)
note(" ".join(["started", *sys.orig_argv]))
"""

# Two raylets of one core each, under the settings of `--ray local`. A line of input kills one.
TWO_NODES = """
import os, sys
from unittest.mock import patch

os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
os.environ["RAY_TMPDIR"] = sys.argv[1]
from ray._private.node import Node
from ray.cluster_utils import Cluster

node = {"num_cpus": 1, "resources": {"TPU": 0}, "object_store_memory": 100 << 20}
checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
with patch.object(Node, "start_api_server"):
    head = node | {"include_dashboard": False, "_system_config": checks}
    cluster = Cluster(initialize_head=True, head_node_args=head)
    second = cluster.add_node(**node)
print(cluster.address, second.all_processes["raylet"][0].process.pid, flush=True)
if sys.stdin.readline():
    cluster.remove_node(second, allow_graceful=False)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture
def on_ray(whisper_tiny, tmp_path, monkeypatch):
    """Starts the command with two workers, and checks that they kept to this machine."""
    pytest.importorskip("ray")
    monkeypatch.chdir(tmp_path)
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(LOOPBACK_ONLY)
    log = tmp_path / "traffic.log"
    environment = os.environ | {
        "PYTHONPATH": python_path(tmp_path / "site"),
        "TRAFFIC_LOG": str(log),
    }

    @contextmanager
    def start(*arguments, address="local"):
        command = [RUNNER, "whisper", "--model", whisper_tiny, "--offline", *map(str, arguments)]
        command += ["--ray", address, "--ray-workers", "2"]
        options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        with subprocess.Popen(command, env=environment, **options) as process:
            try:
                yield process
            finally:
                process.terminate()

    start.environment = environment
    yield start
    traffic = log.read_text()
    assert "default_worker.py" in traffic
    assert "stopped" not in traffic and "dashboard.py" not in traffic


def wait_for_windows(process, output):
    journal = journal_path(output)
    while not (journal.exists() and journal.read_bytes().count(b"\n") > 1):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    return psutil.Process(process.pid).children(recursive=True)


def reading(family, name):
    """The process that has this file open."""
    for member in family:
        with suppress(psutil.Error):
            if any(file.path.endswith(name) for file in member.open_files()):
                return member
    raise AssertionError(f"no worker is reading {name}")


def listening(family):
    for member in family:
        with suppress(psutil.Error):
            for each in member.net_connections():
                if each.status == psutil.CONN_LISTEN:
                    address = ip_address(each.laddr.ip)
                    yield getattr(address, "ipv4_mapped", None) or address


@pytest.mark.slow
def test_two_workers_give_a_local_runs_files_though_one_is_killed(
    cli, on_ray, whisper_tiny, speech_fixtures
):
    arguments = *(speech_fixtures / name for name in ("long", "short", "languages")), "-f", "jsonl"
    arguments += ("--batch-size", 2)
    assert cli("whisper", "--model", whisper_tiny, *arguments, "--output-dir", "here").code == 0
    with on_ray(*arguments, "--output-dir", "ray") as process:
        reading(wait_for_windows(process, "ray/two-chapters.jsonl"), "two-chapters.flac").kill()
        assert (process.communicate()[1], process.returncode) == ("", 0)
    assert len(written("here")) == 39
    assert written("ray") == written("here")


@pytest.mark.slow
def test_two_nodes_give_a_local_runs_files_though_one_is_lost(
    cli, on_ray, whisper_tiny, speech_fixtures
):
    Path("in").mkdir()
    for name in "ab":
        shutil.copy(speech_fixtures / "long/two-chapters.flac", f"in/{name}.flac")
    arguments = "in", HELLO, "--batch-size", 1, "-f", "jsonl", "--output-dir"
    assert cli("whisper", "--model", whisper_tiny, *arguments, "here").code == 0
    on_ray.environment.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as logs,
        subprocess.Popen(
            [sys.executable, "-c", TWO_NODES, logs], env=on_ray.environment, **pipes
        ) as nodes,
    ):
        address, raylet = nodes.stdout.readline().split()
        with on_ray(*arguments, "ray", address=address) as process:
            for name in "ab":
                wait_for_windows(process, f"ray/{name}.jsonl")
            lost = reading(psutil.Process(int(raylet)).children(recursive=True), ".flac")
            print(file=nodes.stdin, flush=True)
            assert (process.communicate(timeout=300)[1], process.returncode) == ("", 0)
        assert not lost.is_running() or lost.status() == psutil.STATUS_ZOMBIE
    assert len(written("here")) == 3 and written("ray") == written("here")


@pytest.mark.slow
def test_ray_keeps_to_loopback_stops_cleanly_and_resumes(cli, on_ray, whisper_tiny):
    Path("in").mkdir()
    header, samples = HELLO.read_bytes()[:40], HELLO.read_bytes()[44:]
    Path("in/a.wav").write_bytes(header + b"\xff" * 4 + (samples + bytes(960_000)) * 8)
    Path("in/b.wav").write_bytes(HELLO.read_bytes()[:-9001])
    Path("in/c.wav").write_text("<html>")
    shutil.copy(HELLO, "in/d.wav")
    arguments = "in", "--batch-size", 1, "--format", "srt", "--output-dir"
    local = cli("whisper", "--model", whisper_tiny, *arguments, "here")
    with on_ray(*arguments, "ray") as process:
        family = wait_for_windows(process, "ray/a.srt")
        addresses = set(listening([psutil.Process(process.pid), *family]))
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert addresses and all(address.is_loopback for address in addresses)
    left = psutil.wait_procs(family, timeout=10)[1]
    assert [member for member in left if member.status() != psutil.STATUS_ZOMBIE] == []
    Path("ray/b.srt").unlink(missing_ok=True)
    with on_ray(*arguments, "ray", "--resume") as process:
        assert sorted(process.communicate()[1].splitlines()) == sorted(local.err.splitlines())
    assert (process.returncode, local.code, written("ray")) == (1, 1, written("here"))


def test_a_restarted_worker_goes_on_from_the_window_it_is_asked_for(scripted):
    def worker():
        return RemoteWorker({}, {"word_timestamps": False}, ".")

    record("a.wav", 1, 2, 3)
    survivor = worker()
    first, _ = survivor.step("a.wav", None)
    assert worker().step("a.wav", first.resume) == survivor.step("a.wav", first.resume)
    assert (scripted.heard, scripted.loads) == ([1, 2, 2], 2)


def test_a_missing_extra_says_how_to_install_it(cli, scripted, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    code, _, err = cli("whisper", record("a.wav", 1), "--output-dir", "out", "--ray", "local")
    assert (code, "pip install '.[ray]'" in err, "Python 3.11 to 3.14" in err) == (1, True, True)


def test_a_wrong_address_fails_at_once(cli, scripted):
    pytest.importorskip("ray")
    arguments = "whisper", record("a.wav", 1), "--output-dir", "out", "--ray"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        code, _, err = cli(*arguments, f"127.0.0.1:{deaf.getsockname()[1]}")
    assert (code, "no Ray answers" in err) == (1, True)
    assert cli(*arguments, "no port").code == 2
