import os
import signal
from pathlib import Path

import pytest

import runner
from support.scripted_whisper import record, said, start_scripted, written

pytestmark = pytest.mark.usefixtures("scripted")

RUN = "in", "--output-dir", "out"
WHOLE = {"a.txt": said(1, 2), "b.txt": said(3, 4, 5, 6), "c.txt": said(7)}


@pytest.fixture(autouse=True)
def recordings(scripted):
    record("in/a.wav", 1, 2), record("in/b.wav", 3, 4, 5, 6), record("in/c.wav", 7)


@pytest.fixture
def interrupted(cli, scripted):
    """a is finished, b half done, and c not begun."""
    scripted.faults[5] = KeyboardInterrupt()
    assert cli("whisper", *RUN).code == 130
    scripted.faults, scripted.heard, scripted.loads = {}, [], 0


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_a_stopped_run_goes_on_from_its_last_window(cli, scripted, number, code):
    process = start_scripted(*RUN, stall_at=5)
    assert process.stderr.readline() == b"stalled\n"
    process.send_signal(number)
    assert (process.communicate()[1].strip(), process.returncode) == (b"", code)
    assert written("out") == {"a.txt": WHOLE["a.txt"]}
    assert cli("whisper", *RUN, "--resume") == (0, "", "")
    assert (written("out"), scripted.heard) == (WHOLE, [5, 6, 7])


@pytest.mark.parametrize("name", ["json", "srt"])
def test_stopping_at_every_window_changes_nothing(cli, scripted, name):
    options = "--format", name, "--word-timestamps"
    cli("whisper", "in", "--output-dir", "whole", *options)
    scripted.heard = []
    for level in range(1, 9):
        scripted.faults = {level: KeyboardInterrupt()}
        assert cli("whisper", *RUN, *options, "--resume").code == (130 if level < 8 else 0)
    assert (written("out"), scripted.heard) == (written("whole"), [1, 2, 3, 4, 5, 6, 7])


def test_finished_work_needs_no_model_and_keeps_its_corrections(cli, scripted):
    cli("whisper", *RUN, "--resume")
    Path("out/a.txt").write_text("corrected")
    assert cli("whisper", *RUN, "--resume") == (0, "", "")
    assert (written("out"), scripted.loads) == (WHOLE | {"a.txt": "corrected"}, 1)


def test_a_correction_is_copied_before_a_changed_option_replaces_it(cli):
    cli("whisper", *RUN, "--resume")
    Path("out/a.txt").write_text("corrected")
    code, _, err = cli("whisper", *RUN, "--resume", "--language", "de")
    [copy] = Path("out").rglob("*.edited")
    assert (code, copy.read_text(), err.count("\n")) == (0, "corrected", 1)
    assert str(copy) in err and Path("out/a.txt").read_text() == WHOLE["a.txt"]


def test_an_upgrade_keeps_finished_and_half_done_work(cli, scripted, interrupted, monkeypatch):
    Path("out/a.txt").write_text("corrected")
    monkeypatch.setattr(runner, "__version__", "99.0")
    assert cli("whisper", *RUN, "--resume") == (0, "", "")
    assert (written("out"), scripted.heard) == (WHOLE | {"a.txt": "corrected"}, [5, 6, 7])


def test_a_deleted_output_is_made_again(cli, scripted, interrupted):
    Path("out/a.txt").unlink()
    cli("whisper", *RUN, "--resume")
    assert (written("out"), scripted.heard) == (WHOLE, [1, 2, 5, 6, 7])


def test_a_changed_input_starts_afresh_even_with_its_old_size_and_time(cli, interrupted):
    for name, levels in (("in/a.wav", (11, 12)), ("in/b.wav", (13, 14, 15, 16))):
        before = Path(name).stat()
        os.utime(record(name, *levels), ns=(before.st_atime_ns, before.st_mtime_ns))
    cli("whisper", *RUN, "--resume")
    assert written("out") == WHOLE | {"a.txt": said(11, 12), "b.txt": said(13, 14, 15, 16)}


@pytest.mark.parametrize("change", ["--model tiny", "--language de", "--seed 1", "--no-vad"])
def test_changed_settings_start_afresh(cli, scripted, interrupted, change):
    cli("whisper", *RUN, "--resume", *change.split())
    assert (written("out"), sorted(scripted.heard)) == (WHOLE, [1, 2, 3, 4, 5, 6, 7])


def test_a_changed_local_model_starts_afresh(cli, scripted):
    Path("model").mkdir()
    for weights in ("first", "first", "second"):
        if not Path("model", weights).exists():
            Path("model", weights).write_text(weights)
        cli("whisper", "in/c.wav", "--output", "c.txt", "--resume", "--model", "model")
    assert scripted.heard == [7, 7]


def test_settings_that_change_only_the_speed_keep_the_work(cli, scripted, interrupted):
    cli("whisper", *RUN, "--resume", "--threads", 1, "--batch-size", 2, "--offline")
    assert scripted.heard == [5, 6, 7]


def test_without_resume_all_is_done_again_and_no_journal_stays(cli, scripted, interrupted):
    cli("whisper", *RUN)
    assert scripted.heard == [1, 2, 3, 4, 5, 6, 7]
    assert {path.name for path in Path("out").iterdir()} == set(WHOLE)


def test_outputs_with_no_journal_are_made_again_with_a_warning(cli):
    cli("whisper", *RUN)
    code, _, err = cli("whisper", *RUN, "--resume")
    assert (code, "out/a.txt and 2 more" in err) == (0, True)


def test_a_run_that_fails_to_start_keeps_the_journals(cli, scripted, interrupted):
    scripted.faults[3] = KeyboardInterrupt()
    cli("whisper", "in/b.wav", "--output-dir", "out", "--model", "mistyped")
    cli("whisper", *RUN, "--resume")
    assert scripted.heard == [5, 6, 7]


def test_an_output_replaced_from_a_pipe_no_longer_counts_as_finished(cli, interrupted):
    cli("whisper", "-", "--output", "out/a.txt", stdin=Path("in/c.wav").read_bytes())
    cli("whisper", *RUN, "--resume")
    assert written("out") == WHOLE


def test_two_runs_never_write_one_output(cli):
    process = start_scripted(*RUN, stall_at=5)
    try:
        assert process.stderr.readline() == b"stalled\n"
        code, _, err = cli("whisper", *RUN, "--resume")
    finally:
        process.kill()
        process.communicate()
    assert (code, sorted(written("out"))) == (1, ["a.txt", "c.txt"])
    assert "another run is writing out/b.txt" in err
