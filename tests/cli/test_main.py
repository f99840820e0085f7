import errno
import json
import os
import sys
import warnings

import pytest

import runner
from runner.backends import host
from runner.cli import memory, terminal
from support import run_process

MISSING = [status for status in runner.list_backends() if not status.available]
DEMO = ("rwkv", "--model", "demo", "--prompt", "a", "-n", 1, "--format", "json")


def test_version(cli):
    assert cli("--version") == (0, f"runner, version {runner.__version__}\n", "")


def test_an_unknown_command_is_bad_usage(cli):
    code, out, err = cli("wisper")
    assert (code, out) == (2, "")
    assert "wisper" in err


def test_backends_gives_each_a_device_or_a_reason(cli):
    rows = json.loads(cli("backends", "--format", "json").out)
    assert [row["name"] for row in rows] == ["cpu", "accelerate", "metal", "cuda"]
    text = cli("backends").out
    for row in rows:
        assert bool(row["device"]) == row["available"] != bool(row["reason"])
        assert (row["device"] or row["reason"]) in text


@pytest.mark.parametrize("status", MISSING, ids=lambda status: status.name)
@pytest.mark.parametrize("command", [("whisper", "-"), ("rwkv", "--prompt", "a")])
def test_a_missing_backend_fails_before_any_download(cli, hub, status, command):
    code, out, err = cli(*command, "--backend", status.name)
    assert (code, out, hub.requests) == (1, "", [])
    assert status.reason in err
    assert "This machine has: cpu" in err


def test_the_nearest_choice_of_backend_wins(cli, monkeypatch):
    missing = MISSING[0].name
    monkeypatch.setenv("RUNNER_BACKEND", "cpu")
    assert json.loads(cli(*DEMO).out)["backend"] == "cpu"
    monkeypatch.setenv("RUNNER_BACKEND", missing)
    assert json.loads(cli("--backend", "cpu", *DEMO).out)["backend"] == "cpu"
    assert json.loads(cli("--backend", missing, *DEMO, "--backend", "cpu").out)["backend"] == "cpu"


@pytest.mark.parametrize(
    ("options", "cause"),
    [(("--precision", "float16"), "cannot compute in float16"), (("--threads", 0), "threads")],
)
def test_what_a_backend_cannot_honour_is_refused(cli, options, cause):
    code, out, err = cli(*DEMO, "--backend", "cpu", *options)
    assert (code, out) == (2, "")
    assert cause in err


@pytest.mark.parametrize(
    ("keyword", "flag"),
    [
        ("`raw_rate=HZ`", "--raw-rate HZ"),
        ("`channel='each'`", "--channel each"),
        ("`revision=`", "--revision"),
        ("`offline=True`", "--offline"),
        ("`vad=False`", "--no-vad"),
        ("`runner models`", "`runner models`"),
    ],
)
def test_a_keyword_in_an_error_or_a_warning_is_shown_as_its_flag(cli, monkeypatch, keyword, flag):
    def complain():
        warnings.warn(f"try {keyword}", runner.RunnerWarning, stacklevel=1)
        raise runner.InputError(f"give {keyword}.")

    monkeypatch.setattr(runner, "list_backends", complain)
    assert cli("backends").err == f"warning: try {flag}\nerror: give {flag}.\n"


def test_a_traceback_shows_only_when_asked_for(cli, monkeypatch):
    monkeypatch.setattr(runner, "list_backends", lambda: 1 / 0)
    code, _, err = cli("backends")
    assert code == 1
    assert "ZeroDivisionError" in err
    assert "Traceback" not in err
    monkeypatch.setenv("RUNNER_DEBUG", "1")
    assert "Traceback" in cli("backends").err


@pytest.mark.parametrize(
    ("error", "capped", "blamed"),
    [
        (MemoryError(), False, True),
        (RuntimeError("cudaMallocAsync(&data, size, stream) failed: out of memory"), False, True),
        (OSError(errno.ENOMEM, "Cannot allocate memory"), True, True),
        (OSError(errno.ENOENT, "No such file or directory"), True, False),
        (RuntimeError("can't start new thread"), True, True),
        (RuntimeError("can't start new thread"), False, False),
    ],
)
def test_a_failure_for_want_of_memory_says_so(cli, monkeypatch, error, capped, blamed):
    def fail():
        raise error

    monkeypatch.setattr(runner, "list_backends", fail)
    monkeypatch.setattr(host, "memory_cap", lambda: 1 << 30 if capped else None)
    monkeypatch.setattr(memory, "_is_at_cap", lambda: True)
    code, _, err = cli("backends")
    assert (code, err.startswith("error: out of memory; try")) == (1, blamed)


@pytest.mark.parametrize(
    ("typed", "offered"), [("runner wh", "whisper"), ("runner rwkv --backend ac", "accelerate")]
)
def test_the_shell_completes_commands_and_choices(typed, offered):
    request = {"COMP_WORDS": typed, "COMP_CWORD": str(typed.count(" "))}
    done = run_process(env=os.environ | request | {"_RUNNER_COMPLETE": "bash_complete"}, text=True)
    assert (done.returncode, done.stdout) == (0, f"plain,{offered}\n")


@pytest.mark.parametrize(
    ("run", "watched", "hinted"),
    [
        (("accelerate", "float32", 60), True, True),
        (("accelerate", "float32", 60), False, False),
        (("accelerate", "float32", 2), True, False),
        (("accelerate", "int4", 60), True, False),
        (("cuda", "float32", 60), True, False),
    ],
)
def test_int8_is_suggested_to_a_person_whom_it_would_help(
    capsys, monkeypatch, run, watched, hinted
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: watched)
    terminal.suggest_int8(*run, quiet=False)
    assert ("--precision int8" in capsys.readouterr().err) == hinted
