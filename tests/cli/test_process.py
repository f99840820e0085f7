"""The command as a process: signals, caps on memory, and outputs that cannot be written."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, RUNNER
from support.scripted_whisper import record

DEMO = "rwkv", "--model", "demo", "--prompt", "a", "-n", "2"
SIGNALS = [signal.SIGINT, signal.SIGTERM]

# `runner backends`, with `work` in place of its own.
COMMAND = """
import os, signal, sys, time
import runner, runner.cli

def interrupt():
    signal.raise_signal({number})

def work():
    try:
        {body}
        time.sleep(60)
    finally:
        time.sleep(0.12)  # a few turns of the timer, which must leave this alone
        print("cleaned up", flush=True)

class Destructor:
    def __del__(self):
        interrupt()

def swallow(then=lambda: None):
    try:
        interrupt()
    except BaseException:
        then()

runner.list_backends, sys.argv[1:] = work, ["backends"]
runner.cli.main()
"""
WAYS_TO_LOSE_A_SIGNAL = {
    "plainly": "interrupt()",
    "in a destructor": "Destructor()",
    "swallowed": "swallow()",
    "as another error": "swallow(lambda: 1 / 0)",
    "twice at once": "swallow(interrupt)",
    "in an import": "import extension",
}
EXTENSION = """
import os, __main__
try:
    __main__.interrupt()
except BaseException:
    os.abort()  # as an extension does whose start is cut short
"""


def run_instead(body, number, folder):
    (folder / "extension.py").write_text(EXTENSION)
    command = [sys.executable, "-c", COMMAND.format(body=body, number=int(number))]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=50)
    return done.returncode, done.stdout, done.stderr.strip()


@pytest.mark.parametrize("number", SIGNALS)
@pytest.mark.parametrize("way", WAYS_TO_LOSE_A_SIGNAL)
def test_a_signal_ends_the_command_quietly_after_it_has_cleaned_up(way, number, tmp_path):
    ended = run_instead(WAYS_TO_LOSE_A_SIGNAL[way], number, tmp_path)
    assert ended == (128 + number, "cleaned up\n", "")


def test_a_clean_up_that_hangs_is_cut_short(tmp_path):
    body = "runner.cli.signals._GRACE_S = 0.1; swallow(lambda: time.sleep(60))"
    assert run_instead(body, signal.SIGTERM, tmp_path) == (143, "", "")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 7), (signal.SIGTERM, 143)])
def test_a_command_may_go_on_after_ctrl_c_but_not_after_sigterm(number, code, tmp_path):
    body = "swallow(runner.cli.signals.dismiss_ctrl_c); time.sleep(0.5); sys.exit(7)"
    assert run_instead(body, number, tmp_path)[0] == code


def test_the_handlers_are_in_place_before_anything_slow_is_imported(tmp_path):
    def loaded_by(module):
        program = f"import sys; old = set(sys.modules); import {module}"
        command = [sys.executable, "-c", f"{program}; print(*set(sys.modules) - old)"]
        loaded = set(subprocess.check_output(command, cwd=tmp_path, text=True).split())
        assert module in loaded
        return loaded

    assert "signal" not in loaded_by("runner.cli")
    assert not {"click", "typing", "re", "pathlib", "json"} & loaded_by("runner.cli.signals")


def in_shell(script, *arguments):
    command = ["sh", "-c", script, RUNNER, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize(
    "megabytes", [50, 140, 170]
)  # in NumPy's import, MLX's, and a thread's start
def test_too_low_a_cap_on_memory_is_named(megabytes):
    done = in_shell(f'ulimit -v {megabytes}000; exec "$0" "$@"', *DEMO)
    assert done.returncode == 1
    assert "memory" in done.stderr.splitlines()[-1].lower()


@pytest.mark.parametrize("arguments", [DEMO, ("--help",)], ids=" ".join)
def test_a_closed_standard_output_cannot_be_written(arguments):
    done = in_shell('exec "$0" "$@" >&-', *arguments)
    assert done.returncode == 1
    assert done.stderr == "error: cannot write to standard output: Bad file descriptor\n"


def test_a_run_that_writes_to_a_file_needs_no_standard_stream(tmp_path):
    sample = next((ROOT / "tests/data/releases").rglob("transcript*.json"))
    done = in_shell('exec "$0" "$@" <&- >&- 2>&-', "format", sample, "-o", tmp_path / "a.srt")
    assert (done.returncode, "-->" in (tmp_path / "a.srt").read_text()) == (0, True)


@pytest.mark.parametrize(
    "arguments",
    [
        "whisper a.wav --output loop",
        "whisper a.wav --output-dir loop",
        "whisper a.wav --output loop/a.txt",
        "rwkv --model demo --prompt a --save-state loop",
        "convert --model demo --output loop",
    ],
)
def test_an_output_that_is_a_loop_of_links_is_refused_before_the_work(cli, scripted, arguments):
    record("a.wav", 1)
    Path("loop").symlink_to("loop")
    code, out, err = cli(*arguments.split())
    assert (code, out, scripted.heard) == (1, "", [])
    assert err.startswith("error: cannot write loop")
    assert sorted(os.listdir()) == ["a.wav", "loop"]  # noqa: PTH208
