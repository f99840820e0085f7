"""`runner whisper` around a stand-in model: inputs, outputs, refusals and faults."""

import gc
import json
import os
import pty
import re
import resource
import signal
import subprocess
import sys
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest

import runner
from runner.speech.model import WhisperModel
from runner.speech.options import SpeechOptions
from support import ROOT
from support.media import UNKNOWN, fed, pcm, wav
from support.scripted_whisper import levels, record, said, start_scripted, written

pytestmark = pytest.mark.usefixtures("scripted")


def test_results_alone_go_to_stdout(cli):
    record("a.wav", 1, 0, 2)
    assert cli("whisper", "a.wav") == cli("whisper", "--input", "a.wav") == (0, said(1, 2), "")
    assert cli("whisper", "a.wav", "--output", "-") == (0, said(1, 2), "")


def test_decoding_options_reach_the_model(cli, scripted):
    options = "--language de --task translate --initial-prompt Zoë --no-vad --beam-size 5"
    cli("whisper", record("a.wav", 1), *options.split(), "--no-fallback", "--seed", 7)
    assert scripted.options == SpeechOptions(
        **{"language": "de", "task": "translate", "initial_prompt": "Zoë", "vad": False},
        **{"beam_size": 5, "fallback": False, "seed": 7},
    )


def test_json_describes_the_run(cli):
    whole = json.loads(cli("whisper", record("a.wav", 1, 2), "--format", "json").out)
    assert set(whole) == {
        *("text", "language", "segments", "duration", "model", "backend", "precision", "timings"),
        *("language_probability", "skipped"),
        "version",
    }
    assert (whole["text"], whole["duration"]) == (" Level 1. Level 2.", 2)


def test_stdin_a_fifo_and_a_substitution_give_the_files_text(cli):
    data, wanted = wav(levels(1, 2), size=UNKNOWN), (0, said(1, 2), "")
    assert cli("whisper", "-", stdin=data) == wanted
    assert cli("whisper", "-", "--raw-rate", 16000, stdin=pcm(levels(1, 2))) == wanted
    with fed(data, Path("fifo")) as fifo, fed(data) as substitution:
        assert cli("whisper", fifo) == cli("whisper", substitution) == wanted
    assert cli("whisper", "-", "--output-dir", "out", stdin=data).code == 0
    assert written("out") == {"stdin.txt": said(1, 2)}


def test_transcripts_that_share_stdout_are_labelled(cli):
    inputs = record("a.wav", 1), record("b.wav", 2)
    assert cli("whisper", *inputs).out == "==> a.wav <==\nLevel 1.\n==> b.wav <==\nLevel 2.\n"
    for name in ("json", "jsonl"):
        rows = map(json.loads, cli("whisper", *inputs, "--format", name).out.splitlines())
        assert [(row["file"], row["text"]) for row in rows] == [
            ("a.wav", " Level 1."),
            ("b.wav", " Level 2."),
        ]


@pytest.mark.parametrize("suffix", ["txt", "json", "jsonl", "srt", "vtt", "tsv", "md", "ass"])
def test_a_file_holds_what_stdout_would_and_nothing_else_is_left(cli, suffix):
    name = suffix.replace("txt", "text")
    wanted = cli("whisper", record("a.wav", 1, 2), "--format", name).out
    assert cli("whisper", "a.wav", "--format", name, "--output-dir", "out") == (0, "", "")
    assert cli("whisper", "a.wav", "--output", f"out/b.{suffix}") == (0, "", "")
    assert {path.name: path.read_text() for path in Path("out").iterdir()} == {
        f"a.{suffix}": wanted,
        f"b.{suffix}": wanted,
    }


def test_line_limits_cut_cues_at_word_times(cli):
    limits = "--max-line-width", 6, "--max-line-count", 1
    assert cli("whisper", record("a.wav", 12), "--format", "vtt", *limits).out == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:00.500\nLevel\n\n00:00:00.500 --> 00:00:01.000\n12.\n\n"
    )


def test_a_folder_keeps_its_layout_and_is_searched_by_content(cli, scripted):
    names = "x/a.wav", "y/a.WAV", "v1.1.wav", "v1.2.wav", "no suffix", ".hidden.wav", ".git/b.wav"
    for level, name in enumerate(names, 1):
        record(f"in/{name}", level)
    Path("in/notes.md").write_text("not audio")
    os.mkfifo("in/pipe.wav")
    Path("in/loop").symlink_to(".")
    assert cli("whisper", "in", "--output-dir", "out") == (0, "", "")
    wanted = "x/a.txt", "y/a.txt", "v1.1.txt", "v1.2.txt", "no suffix.txt"
    assert written("out") == {name: said(level) for level, name in enumerate(wanted, 1)}
    assert scripted.loads == 1


def test_odd_names_work(cli):
    for name in ("日本 語.wav", "[red]x.wav", "n" * 250 + ".wav"):
        assert cli("whisper", record(name, 1), "--output-dir", "out", "--resume").code == 0
        assert written("out")[name.replace(".wav", ".txt")] == said(1)


@pytest.mark.parametrize("pair", ["x/a.wav y/a.wav", "a.wav a.mp3", "x/A.wav y/a.wav"])
def test_outputs_that_would_collide_are_refused_before_any_work(cli, scripted, pair):
    inputs = [record(name, 1) for name in pair.split()]
    code, _, err = cli("whisper", record("first.wav", 1), *inputs, "--output-dir", "out")
    assert (code, scripted.loads, Path("out").exists()) == (2, 0, False)
    assert all(name in err for name in inputs)


def test_one_recording_named_twice_is_done_once(cli, scripted):
    assert cli("whisper", record("in/a.wav", 1), "in", "--output-dir", "out").code == 0
    assert scripted.heard == [1]


def test_no_output_overwrites_a_recording(cli):
    original = Path(record("audio.txt", 1)).read_bytes()
    Path("soft.txt").symlink_to("audio.txt")
    Path("hard.txt").hardlink_to("audio.txt")
    targets = "./audio.txt", "soft.txt", "hard.txt", record("other.wav", 1), record("talk.ts", 1)
    for arguments in (["--output-dir", "."], *(["--output", target] for target in targets)):
        code, _, err = cli("whisper", "audio.txt", *arguments)
        assert (code, "would overwrite" in err) == (2, True)
    assert Path("audio.txt").read_bytes() == Path("other.wav").read_bytes() == original


def test_a_bad_file_does_not_stop_the_rest(cli, scripted):
    Path("corrupt.wav").write_text("<html>")
    Path("out/blocked.txt").mkdir(parents=True)
    Path("nothing").mkdir()
    scripted.faults[9] = runner.BackendError("the logits are not finite")
    bad = "corrupt.wav", "missing.wav", record("blocked.wav", 3), record("nan.wav", 4, 9), "nothing"
    code, out, err = cli(
        "whisper", record("a.wav", 1), *bad, record("b.wav", 2), "--output-dir", "out"
    )
    assert (code, out, written("out")) == (1, "", {"a.txt": said(1), "b.txt": said(2)})
    assert all(Path(name).stem in err for name in bad)
    assert "Traceback" not in err


def test_a_missing_input_loads_no_model(cli, scripted):
    error = "error: cannot read a.wav: No such file or directory\n"
    assert (cli("whisper", "a.wav", "--format", "vtt"), scripted.loads) == ((1, "", error), 0)


def test_a_model_that_cannot_load_is_reported_once(cli, monkeypatch):
    def load(**_):
        raise runner.ModelError("no such model")

    monkeypatch.setattr(WhisperModel, "load", load)
    result = cli("whisper", record("a.wav", 1), record("b.wav", 2), "--output-dir", "out")
    assert (result, list(Path("out").iterdir())) == ((1, "", "error: no such model\n"), [])


def test_a_truncated_file_gives_its_text_and_a_warning(cli):
    Path("a.wav").write_bytes(wav(levels(1, 2, 3))[:-32001])
    code, out, err = cli("whisper", "a.wav", "--quiet")
    assert (code, out) == (0, said(1, 2))
    assert err.startswith("warning: a.wav is cut short")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("", "give a recording"),
        ("- -", "only once"),
        ("a.wav b.wav --output x.txt", "--output-dir"),
        ("a.wav --output .", "is a folder"),
        ("a.wav --output x.txt --output-dir out", "not both"),
        ("a.wav b.wav --format srt", "--output-dir"),
        ("a.wav --format srt,vtt", "--output-dir"),
        ("a.wav -f srt,vtt -o a -o b -o c", "an --output for each"),
        ("a.wav -f srt,vtt -o a -o ./a", "both be written"),
        ("a.wav -f srt,vtt -o - -o -", "one format"),
        ("a.wav --format srt,doc --output-dir out", "unknown format 'doc'"),
        ("a.wav --format rttm", "lists speakers"),
        ("a.wav --broadcast", "for subtitles"),
        ("a.wav -f srt --broadcast --min-duration 8", "over the max duration"),
        ("a.wav -f srt --max-cps nan", "max cps"),
        ("a.wav --word-timestamps", "shows no times"),
        ("a.wav --max-line-width 42", "for subtitles"),
        ("a.wav --format srt --max-line-count 2", "needs a max line width"),
        ("a.wav --format srt --max-line-width 0", "line width"),
        ("a.wav --no-vad --batch-size 8", "batch size"),
        ("a.wav --beam-size 0", "beam size"),
        ("a.wav --raw-rate 16", "raw rate"),
        ("a.wav --resume", "--resume needs"),
        ("- --resume --output x.txt", "not on pipes"),
        ("--live --no-vad", "VAD"),
        ("--live --format json", "jsonl"),
        ("--live a.wav b.wav", "one stream"),
        ("--live --resume --output x.txt", "neither"),
        ("a.wav --ray local", "--output-dir"),
        ("a.wav --ray-workers 2", "needs --ray"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_loading(cli, scripted, arguments, reason):
    record("a.wav", 1), record("b.wav", 2)
    code, out, err = cli("whisper", *arguments.split())
    assert (code, out, scripted.loads) == (2, "", 0)
    assert reason in err


def test_an_unwritable_folder_is_reported_before_loading(cli, scripted):
    Path("file").touch()
    Path("locked").mkdir(0o555)
    for folder in ["file/out"] + ["locked"] * (os.geteuid() != 0):
        code, _, err = cli("whisper", record("a.wav", 1), "--output-dir", folder)
        assert (code, scripted.loads) == (1, 0)
        assert err.startswith(f"error: cannot write {folder}/a.txt: ")


def test_a_failed_run_leaves_the_old_output_alone(cli, scripted):
    Path("out").mkdir()
    Path("out/a.txt").write_text("old")
    scripted.faults[2] = KeyboardInterrupt()
    for source in (record("a.wav", 1, 2), "-"):
        result = cli("whisper", source, "--output", "out/a.txt", stdin=wav(levels(1, 2)))
        assert (result.code, written("out")) == (130, {"a.txt": "old"})


def test_a_full_disk_loses_no_finished_output_and_can_be_resumed(cli, scripted):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    inputs = record("a.wav", 1), record("long.wav", *range(10, 30)), record("b.wav", 2)
    process = start_scripted(*inputs, "--output-dir", "out", preexec_fn=limit_file_size)
    err = process.communicate()[1].decode()
    assert (process.returncode, written("out")) == (1, {"a.txt": said(1), "b.txt": said(2)})
    assert err.startswith("error: cannot write out/long.txt: ") and "Traceback" not in err
    assert cli("whisper", *inputs, "--output-dir", "out", "--resume").code == 0
    assert written("out")["long.txt"] == said(*range(10, 30))
    assert scripted.heard[0] > 10


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no /dev/full")
def test_a_full_device_is_an_error(cli):
    full = "No space left on device\n"
    result = cli("whisper", record("a.wav", 1), "--output", "/dev/full")
    assert result == (1, "", f"error: cannot write /dev/full: {full}")
    with Path("/dev/full").open("wb") as device:
        process = start_scripted("a.wav", record("b.wav", 2), stdout=device)
    assert process.communicate()[1].decode() == f"error: cannot write to standard output: {full}"
    assert process.returncode == 1


@pytest.mark.parametrize("output", [[], ["--output", "/dev/stdout"]])
def test_text_precedes_the_end_of_input_and_a_closed_pipe_ends_quietly(output):
    process = start_scripted("-", *output)
    process.stdin.write(wav(levels(1), size=UNKNOWN))
    process.stdin.flush()
    assert process.stdout.readline().decode() == said(1)
    process.stdout.close()
    assert (process.communicate(pcm(levels(2)))[1], process.returncode) == (b"", 0)


def test_a_live_transcript_in_a_file_survives_ctrl_c():
    process = start_scripted("--live", "--raw-rate", "16000", "--output", "a.txt", stall_at=3)
    process.stdin.write(pcm(levels(1, 2, 3)))
    process.stdin.flush()
    assert process.stderr.readline() == b"stalled\n"
    while process.poll() is None:  # the first only ends the input
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(2)
    assert (process.communicate()[1].strip(), process.returncode) == (b"", 130)
    assert written(".") == {"a.txt": said(1, 2)}


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_ending_a_live_run_keeps_the_unfinished_phrase(number, code):
    with start_scripted("--live", "--raw-rate", "16000") as process:
        process.stdin.write(pcm(levels(1, 2)[:16100]))  # one write: what follows 1 arrives with it
        process.stdin.flush()
        assert process.stdout.readline().decode() == said(1)
        process.send_signal(number)
        assert (process.stdout.read().decode(), process.wait()) == (said(2), code)


def test_a_signal_that_does_not_interrupt_the_wait_for_input_still_ends_the_run():
    """One that goes to another thread is like one that comes just before the read."""
    program = """
import signal, threading
from support.scripted_whisper import ScriptedWhisper, main

scripted = ScriptedWhisper()
scripted.faults[1] = threading.Timer(0.5, signal.raise_signal, [signal.SIGTERM]).start
scripted.install()
main()
"""
    command = [sys.executable, "-c", program, "whisper", "--live", "--raw-rate", "16000"]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=ROOT / "tests", **pipes) as process:
        process.stdin.write(pcm(levels(1, 2)[:16100]))
        process.stdin.flush()
        assert (process.wait(60), process.stdout.read().decode()) == (143, said(1, 2))


def test_a_live_output_is_replaced_only_once_there_is_new_text(cli, scripted, monkeypatch):
    Path("a.txt").write_text("old, and longer than the new")
    run = "whisper", "--live", "--output", "a.txt"
    assert cli(*run, stdin=b"").code == 1
    assert written(".") == {"a.txt": "old, and longer than the new"}
    assert cli(*run, stdin=wav(levels(1, 2))).code == 0
    assert written(".") == {"a.txt": said(1, 2)}


@pytest.mark.parametrize("closed", ["its reader", "itself"])
def test_the_work_goes_on_when_stderr_is_closed(closed):
    reader, writer = os.pipe()
    os.close(reader)
    options = {"stderr": writer} if closed == "its reader" else {"preexec_fn": lambda: os.close(2)}
    process = start_scripted("missing.wav", record("a.wav", 1), "--output-dir", "out", **options)
    os.close(writer)
    assert (process.communicate()[0], process.returncode) == (b"", 1)
    assert written("out") == {"a.txt": said(1)}


@pytest.mark.slow
def test_memory_is_flat_over_an_hour_of_piped_audio(cli, scripted):
    scripted.faults[1] = gc.collect  # Python's free lists would fill for the first 2,000 windows

    def peak(minutes):
        Path("minute").write_bytes(pcm(levels(*[0] * 59, 1)))
        with subprocess.Popen(["cat", *["minute"] * minutes], stdout=subprocess.PIPE) as process:
            tracemalloc.start()
            result = cli("whisper", f"/dev/fd/{process.stdout.fileno()}", "--raw-rate", 16000)
            most = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        assert result.out == said(1) * minutes
        return most

    peak(1)  # the first run imports modules
    assert peak(60) < 1.15 * peak(6) + 100_000


def on_terminal(*arguments):
    screen, device = pty.openpty()
    process = start_scripted(*arguments, stderr=device, stdin=subprocess.DEVNULL)
    os.close(device)
    shown = b""
    with suppress(OSError):  # Linux's way to say that the other side has closed
        while data := os.read(screen, 4096):
            shown += data
    os.close(screen)
    return process.communicate()[0].decode(), shown.decode()


def test_a_terminal_gets_a_bar_with_time_left_unless_quiet():
    out, shown = on_terminal(record("[red]a.wav", 1, 2))
    assert out == said(1, 2)
    assert re.search(r"\[red\]a\.wav.*100%.*0:00:00 left", shown)
    assert "x real time" in shown
    assert on_terminal("[red]a.wav", "--quiet") == (said(1, 2), "")
