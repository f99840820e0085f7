import subprocess
import sys

import pytest

from runner import OutputError
from runner.files import atomic_write


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "out.txt"
    path.write_text("old")
    with pytest.raises(OutputError, match="No space left"), atomic_write(path) as file:
        file.write(b"half")
        raise OSError(28, "No space left on device")
    assert [(found.name, found.read_text()) for found in tmp_path.iterdir()] == [("out.txt", "old")]


def test_a_link_stays_a_link_and_a_private_file_stays_private(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(mode=0o600)
    link.symlink_to(real)
    with atomic_write(link) as file:
        file.write(b"new")
    assert (link.is_symlink(), real.read_bytes()) == (True, b"new")
    assert real.stat().st_mode & 0o777 == 0o600


def test_the_draft_of_a_killed_run_is_removed_and_that_of_a_live_one_stays(tmp_path):
    program = """
import sys
from runner.files import atomic_write
with atomic_write(sys.argv[1]) as file:
    print(flush=True)
    file.write(sys.stdin.buffer.read())
"""
    runs = {}
    for name in "live", "killed":
        command = [sys.executable, "-c", program, tmp_path / name]
        runs[name] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        runs[name].stdout.readline()
    runs["killed"].kill()
    runs["killed"].communicate()
    assert len(list(tmp_path.iterdir())) == 2
    with atomic_write(tmp_path / "next"):
        pass
    runs["live"].communicate(b"whole")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "live": "whole",
        "next": "",
    }
