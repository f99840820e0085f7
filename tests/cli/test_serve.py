import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

import openai
import pytest

import runner
from runner.server.limits import Limits
from runner.server.running import Server, listen, warn_if_open
from runner.server.service import Served
from support import RUNNER, python_path
from support.random_weights import random_time_states
from support.server import FORM, answer, client_for, form, get, send, wait_for_requests
from support.text import write_model


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_the_server_listens_on_loopback_with_the_environments_key_until_stopped(
    stop, code, tmp_path
):
    path = write_model(tmp_path / "tiny.safetensors")
    process = subprocess.Popen(
        [RUNNER, "serve", "--rwkv", path, "--port", "0", "--seed", "4"],
        env=os.environ | {"RUNNER_API_KEY": "secret"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        url = process.stdout.readline().split()[-1]
        assert url.startswith("http://127.0.0.1:")
        with client_for(url, "secret") as client:
            reply = client.completions.create(model="tiny", prompt="a", max_tokens=5)
        with client_for(url) as client, pytest.raises(openai.AuthenticationError):
            client.models.list()
        process.send_signal(stop)
        out, log = process.communicate(timeout=60)
    finally:
        process.kill()
    assert (out, process.returncode) == ("", code)
    assert [line.split()[1:5] for line in log.strip().splitlines()] == [
        ["127.0.0.1", "POST", "/v1/completions", "200"],
        ["127.0.0.1", "GET", "/v1/models", "401"],
    ]
    assert (
        reply.choices[0].text == runner.load_rwkv(path).generate("a", max_tokens=5, seed=4).read()
    )


@contextmanager
def started(folder, limit="true"):
    """A quiet server of that Whisper model, which must write no traceback."""
    script = f'{limit} && exec "$0" serve --whisper "$1" --port 0 --quiet'
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(["sh", "-c", script, RUNNER, folder], text=True, **pipes) as process:
        try:
            port = urlsplit(process.stdout.readline().split()[-1]).port
            yield SimpleNamespace(address=("127.0.0.1", port), process=process)
        finally:
            process.terminate()
        log = process.communicate(timeout=60)[1]
    assert "Traceback" not in log and "POST" not in log


def begin_upload(server):
    """Enough of one that it goes to a file."""
    begun = form(bytes(1 << 20) + bytes(99))[:-20]
    return send(server, "/v1/audio/transcriptions", begun, len(begun) + 20, FORM)


def test_an_upload_that_sigterm_cuts_short_is_told_so(random_folder):
    with started(random_folder) as server:
        upload = begin_upload(server)
        wait_for_requests(server, 1)
        server.process.terminate()
        status, reply = answer(upload)
        assert server.process.wait(60) == 143
    assert (status, reply["error"]["message"]) == (503, "the server is shutting down")


def test_an_upload_is_told_of_an_interrupt_that_comes_during_start_up(random_folder, monkeypatch):
    served = Served("tiny", runner.load_whisper(random_folder)._model)
    server, uploads = Server({"whisper": served}, Limits(stall_s=20)), []

    def start_slowly(thread):
        monkeypatch.undo()
        thread.start()
        own = SimpleNamespace(address=listener.getsockname())
        uploads.append(begin_upload(own))
        wait_for_requests(own, 1)
        raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start_slowly)
    with listen("127.0.0.1", 0, None) as listener:
        with pytest.raises(KeyboardInterrupt):
            server.run(listener)
        assert answer(*uploads)[0] == 503


@pytest.mark.parametrize(("limit", "refused"), [("ulimit -Sn 100", False), ("ulimit -n 100", True)])
def test_a_low_limit_on_descriptors_is_raised_or_kept_to(random_folder, limit, refused):
    with started(random_folder, limit) as server:
        uploads = [begin_upload(server) for _ in range(50)]
        for upload in uploads:
            upload.sendall(form(bytes(99))[-20:])
        statuses = {answer(upload)[0] for upload in uploads}
    assert statuses == ({400, 503} if refused else {400})  # zeros are no recording


def test_an_installed_uvloop_is_not_used(random_folder, tmp_path, monkeypatch):
    (tmp_path / "uvloop.py").write_text("new_event_loop = None")
    monkeypatch.setenv("PYTHONPATH", python_path(tmp_path))
    with started(random_folder) as server:
        assert get(server, "/v1/models")[0] == 200


def test_a_taken_port_is_reported_before_a_model_is_looked_for(cli):
    with socket.create_server(("127.0.0.1", 0)) as ours:
        result = cli("serve", "--rwkv", "./absent.pth", "--port", ours.getsockname()[1])
    assert result.code == 1 and "cannot listen on 127.0.0.1" in result.err


def test_a_missing_extra_says_how_to_install_it(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "runner.server.running")
    monkeypatch.delattr(runner.server, "running")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    result = cli("serve", "--rwkv", "demo", "--port", 0)
    assert result.code == 1 and "pip install '.[serve]'" in result.err


@pytest.mark.parametrize("flags", [[], ["--rwkv", "demo", "--port", 0, "--api-key", ""]])
def test_no_model_or_an_empty_key_is_bad_usage(cli, flags):
    assert cli("serve", *flags).code == 2


def test_only_an_open_address_without_a_key_is_warned_of(recwarn):
    for address, key in [("127.0.0.1", None), ("::1", None), ("0.0.0.0", "key"), ("0.0.0.0", None)]:
        warn_if_open(address, key)
    assert [str(warning.message) for warning in recwarn] == [
        "anyone who can reach 0.0.0.0 can use this server; set --api-key"
    ]


def test_the_commands_text_options_reach_the_server(tmp_path):
    path, tuned = write_model(tmp_path / "tiny.safetensors"), tmp_path / "tuned.safetensors"
    write_model(tuned, random_time_states(heads=1))
    flags = ["--seed", "random", "--cache-mb", "0", "--allow-origin", "https://ours.example"]
    command = [RUNNER, "serve", "--rwkv", path, "--port", "0", "--load-state", tuned, *flags]
    request = {"model": "tiny", "prompt": "a" * 40, "max_tokens": 12}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            with client_for(process.stdout.readline().split()[-1]) as client:
                page = client.with_options(default_headers={"Origin": "https://ours.example"})
                replies = [page.completions.create(**request, seed=s) for s in (1, None, None)]
        finally:
            process.kill()
    model = runner.load_rwkv(path)
    expected = model.generate("a" * 40, max_tokens=12, seed=1, state=model.load_state(tuned))
    seeded, first, second = (reply.choices[0].text for reply in replies)
    assert seeded == expected.read() and first != second
    assert replies[2].usage.prompt_tokens_details.cached_tokens == 0
