"""`runner whisper` from end to end, with Whisper tiny's real weights."""

import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile
import srt

from runner.jobs.journal import journal_path
from support import RUNNER
from support.media import HELLO, UNKNOWN, encoded, wav

SPEECH = soundfile.read(HELLO)[0]
SAID = "hello and welcome this short recording was made by a computer"


def silence(seconds):
    return np.zeros(round(16000 * seconds))


def plain(text):
    return " ".join(re.findall(r"[a-z]+", text.lower()))


@pytest.fixture
def whisper(cli, whisper_tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments, **stdin: cli("whisper", "--model", whisper_tiny, *arguments, **stdin)


def test_an_m4a_on_stdin_is_transcribed(whisper):
    code, out, err = whisper("-", stdin=encoded(SPEECH, "mp4", "aac", 16000))
    assert (code, plain(out), err) == (0, SAID, "")


def test_silence_and_scraps_of_audio_give_valid_empty_transcripts(whisper):
    hiss = np.random.default_rng(0).normal(0, 0.003, 80000)
    clips = [silence(1.2), silence(60), hiss, *(hiss[:count] for count in (0, 1, 199))]
    Path("in").mkdir()
    for number, clip in enumerate(clips):
        Path(f"in/{number}.wav").write_bytes(wav(clip))
    for name in ("srt", "json"):
        code, out, err = whisper("in", "--output-dir", "out", "--format", name)
        assert (code, out, err.count("gave no text"), err.count("\n")) == (0, "", 6, 6)
    for number, clip in enumerate(clips):
        whole = json.loads(Path(f"out/{number}.json").read_text())
        assert (whole["text"], whole["segments"], whole["duration"]) == ("", [], len(clip) / 16000)
        assert Path(f"out/{number}.srt").read_text() == ""


def test_phrases_20_s_apart_keep_their_times_in_subtitles(whisper):
    Path("a.wav").write_bytes(wav(np.r_[SPEECH, silence(20), SPEECH]))
    assert whisper("a.wav", "--output", "a.srt", "--max-line-width", 42).code == 0
    cues, length = list(srt.parse(Path("a.srt").read_text())), len(SPEECH) / 16000
    for begins in (0, length + 20):
        inside = [
            cue.content
            for cue in cues
            if begins - 0.5
            <= cue.start.total_seconds()
            < cue.end.total_seconds()
            <= begins + length + 0.5
        ]
        assert plain(" ".join(inside)) == SAID
    assert plain(" ".join(cue.content for cue in cues)) == f"{SAID} {SAID}"
    assert max(len(line) for cue in cues for line in cue.content.split("\n")) <= 42


def test_an_unknown_language_stops_the_run_as_bad_usage(whisper):
    code, out, err = whisper(HELLO, HELLO, "--language", "Klingon")
    assert (code, out, err.count("Klingon")) == (2, "", 1)


def test_live_prints_a_phrase_while_the_stream_is_still_open(whisper_tiny):
    command = [RUNNER, "whisper", "--model", whisper_tiny, "--live"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, **pipes) as process:
        process.stdin.write(wav(np.r_[SPEECH, silence(2)], size=UNKNOWN))
        process.stdin.flush()
        assert plain(process.stdout.readline().decode()).startswith("hello and welcome")
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read().strip()) == (130, b"")


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["--batch-size=2", "--no-vad"])
def test_resuming_after_kill_9_gives_the_same_file(whisper, whisper_tiny, speech_fixtures, mode):
    arguments = speech_fixtures / "long" / "two-chapters.flac", mode, "--word-timestamps"
    whisper(*arguments, "--output", "whole.jsonl")
    command = [RUNNER, "whisper", "--model", whisper_tiny, *arguments, "--output", "a.jsonl"]
    journal = journal_path("a.jsonl")
    with subprocess.Popen(command) as process:
        while not (journal.exists() and journal.read_bytes().count(b"\n") > 2):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert not Path("a.jsonl").exists()
    assert whisper(*arguments, "--output", "a.jsonl", "--resume") == (0, "", "")
    assert Path("a.jsonl").read_text() == Path("whole.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="the variants are made with ffmpeg")
def test_the_odd_forms_of_real_tools_behave_as_their_folder_says(whisper, speech_fixtures):
    maker = speech_fixtures.parents[1] / "make-audio-variants"
    subprocess.run([sys.executable, maker, speech_fixtures / "jfk.flac", "."], check=True)
    files = {name: sorted(Path(name).iterdir()) for name in ("same", "refuse", "partial")}
    assert [len(paths) for paths in files.values()] == [17, 4, 2]
    code, out, err = whisper(*files, "--format", "json", "--language", "en")
    texts = {row["file"]: plain(row["text"]) for row in map(json.loads, out.splitlines())}
    assert code == 1
    assert texts["same/plain.wav"].startswith("and so my fellow americans")
    for path in files["same"]:
        assert (path, texts[str(path)], str(path) in err) == (path, texts["same/plain.wav"], False)
    for path in files["refuse"]:
        assert str(path) not in texts and f"error: cannot read {path}: it " in err
    for path in files["partial"]:
        assert texts[str(path)] == "and so my fellow americans"
        assert f"warning: {path} is cut short" in err
