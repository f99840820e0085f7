"""Several outputs from one pass, and `runner format`."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import runner
from runner.jobs.journal import Journal, forget, journal_path
from runner.transcripts import FORMATS
from support import ROOT
from support.media import wav
from support.scripted_whisper import levels, record, said, written

pytestmark = pytest.mark.usefixtures("scripted")

SAMPLE = ROOT / "tests/data/v1.transcript.json"


def test_several_outputs_come_from_one_pass(cli, scripted):
    alone = {name: cli("whisper", record("a.wav", 1, 2), "-f", name).out for name in ("srt", "md")}
    scripted.heard = []
    assert cli("whisper", "a.wav", "-o", "x/a.srt", "-o", "x/a.md", "-o", "-") == (
        0,
        said(1, 2),
        "",
    )
    assert scripted.heard == [1, 2]
    assert cli("whisper", "a.wav", "-f", "srt,md", "--output-dir", "y") == (0, "", "")
    assert cli("whisper", "a.wav", "-f", "srt", "-f", "md", "--output-dir", "z") == (0, "", "")
    assert cli("whisper", "a.wav", "-f", "srt", "-o", "one", "-f", "md", "-o", "two").code == 0
    assert written("x") == written("y") == written("z") == {f"a.{k}": v for k, v in alone.items()}
    assert [Path(name).read_text() for name in ("one", "two")] == list(alone.values())


def test_a_format_that_is_not_written_gets_a_warning(cli):
    code, out, err = cli("whisper", record("a.wav", 1), "-f", "srt", "-f", "txt")
    assert (code, out, "writing only text" in err) == (0, said(1), True)
    assert ".lrc names no format" in cli("whisper", "a.wav", "-o", "a.lrc").err


def test_several_outputs_resume_together_and_finished_ones_are_kept(cli, scripted):
    run = "whisper", record("a.wav", 1, 2, 3), "--output-dir", "out", "--resume"
    cli("whisper", "a.wav", "--output-dir", "whole", "-f", "srt,txt,json")
    scripted.faults, scripted.heard = {3: KeyboardInterrupt()}, []
    assert (cli(*run, "-f", "srt,txt").code, written("out")) == (130, {})
    scripted.faults = {}
    assert cli(*run, "-f", "txt,srt,json") == (0, "", "")
    assert (written("out"), scripted.heard) == (written("whole"), [1, 2, 3])
    Path("out/a.txt").write_text("corrected")
    Path("out/a.srt").unlink()
    assert cli(*run, "-f", "srt,txt,json") == (0, "", "")
    assert written("out") == written("whole") | {"a.txt": "corrected"}


def test_a_stop_between_two_outputs_loses_no_window(cli, scripted, monkeypatch):
    def interrupt(self, summary):
        raise KeyboardInterrupt

    run = "whisper", record("a.wav", 1, 2), "-o", "out/a.txt", "-o", "out/a.json", "--resume"
    with monkeypatch.context() as patch:
        patch.setattr(FORMATS["json"], "end", interrupt)
        assert (cli(*run).code, list(written("out"))) == (130, ["a.txt"])
    assert cli(*run) == (0, "", "")
    assert (json.loads(written("out")["a.json"])["text"], scripted.heard) == (
        " Level 1. Level 2.",
        [1, 2],
    )


def test_a_journal_that_another_run_holds_is_not_removed():
    journal = Journal("a.txt", {}, {})
    forget("a.txt")
    assert journal_path("a.txt").exists()
    journal.close()
    assert not journal_path("a.txt").parent.exists()


@pytest.mark.parametrize("rules", [[], ["--broadcast"], ["--max-line-width", 12]])
def test_format_gives_the_bytes_of_the_direct_run(cli, rules):
    Path("call.wav").write_bytes(wav(np.stack([levels(1, 0, 2, 3), levels(0, 4, 5, 0)], axis=1)))
    every = "--format", ",".join(FORMATS), *rules
    assert cli("whisper", "call.wav", "--channel", "each", *every, "--output-dir", "a").code == 0
    assert cli("format", "a/call.json", *every, "--output-dir", "b").code == 0
    assert written("a") == written("b")
    assert sum("SPEAKER_01" in text for text in written("b").values()) == len(FORMATS)
    assert cli("format", "a/call.jsonl", "-f", "vtt", *rules).out == written("a")["call.vtt"]


def test_a_version_1_transcript_opens_whole_however_an_editor_saved_it(cli):
    stored = json.loads(SAMPLE.read_text()) | {"a later field": [1]}
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        data = json.dumps(stored, indent=2).replace("\n", "\r\n").encode(encoding)
        assert json.loads(cli("format", "-", "-f", "json", stdin=data).out) == stored


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "damaged"),
        ('{"segments": [{"start": 0, ', "line 1, column 28"),
        ("[]", "not a transcript"),
        ("[" * 100_000, "cannot read"),
        ("{}", '"segments"'),
        ('{"segments": []}\n{"segments": []}', "several transcripts"),
        ('{"segments": [], "version": 2}', "newer runner"),
        ('{"segments": [{"start": 0, "end": 1}]}', 'segment 0 needs text as its "text"'),
        ('{"segments": [{"start": 2, "end": 1, "text": "a"}]}', "from 2 to 1"),
        ('{"segments": [{"start": NaN, "end": 1, "text": "a"}]}', "finite"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_transcript_is_named_and_nothing_is_written(cli, text, reason):
    Path("a.json").write_text(text)
    code, out, err = cli("format", "a.json", "-o", "out/a.srt")
    assert (code, out, Path("out").exists()) == (1, "", False)
    assert err.startswith("error: cannot read a.json: ") and reason in err


@pytest.mark.filterwarnings("ignore::runner.RunnerWarning")
def test_wrong_values_in_a_transcript_never_crash_a_writer():
    draw, outcomes = random.Random(0), set()
    junk = [None, True, -1, 0, 99, 10**400, 1e308, "", " ", "\ud800", [], [[]], {}, {"a": 1}]
    for _ in range(300):
        whole = holder = json.loads(SAMPLE.read_text())
        while True:
            key = draw.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (holder[key] and isinstance(holder[key], list | dict)) or draw.random() < 0.15:
                break
            holder = holder[key]
        holder[key] = draw.choice(junk)
        Path("a.json").write_text(json.dumps(whole))
        try:
            transcript = runner.load_transcript("a.json")
            transcript.render("ass", broadcast=True)
            outcomes |= {type(transcript.render(name)) for name in FORMATS}
        except runner.RunnerError as error:
            outcomes.add(type(error))
    assert outcomes >= {str, runner.InputError}


def test_a_folder_of_transcripts_is_converted_past_a_bad_one(cli):
    cli("whisper", record("in/x/a.wav", 1), "-o", "in/x/a.json")
    Path("in/bad.json").write_text("{")
    code, _, err = cli("format", "in", "--output-dir", "out")
    assert (code, "in/bad.json" in err, written("out")) == (1, True, {"x/a.txt": said(1)})
    assert "would overwrite" in cli("format", "in/x/a.json", "-o", "in/x/a.json").err


def test_format_loads_no_model_code():
    program = (
        f"import sys, runner.cli.commands as c; c.run(['format', '{SAMPLE}']); print(*sys.modules)"
    )
    words = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "SPEAKER_00:" in words and not {"mlx", "numpy"} & set(words)


def test_the_api_writes_what_the_command_does(cli):
    transcript = runner.load_transcript(SAMPLE)
    transcript.save("a.vtt", max_line_width=20)
    assert cli("format", SAMPLE, "-f", "vtt", "--max-line-width", 20).out == written(".")["a.vtt"]
    assert transcript.render("md") == cli("format", SAMPLE, "-f", "md").out
    with pytest.raises(runner.UsageError, match="for subtitles"):
        transcript.render("md", broadcast=True)


def test_the_jsonl_of_a_silent_recording_is_an_empty_transcript(cli):
    Path("silent.jsonl").touch()
    assert cli("format", "silent.jsonl") == (0, "", "")


def test_a_baseline_is_not_taken_for_a_newer_transcript(cli):
    code, _, err = cli("format", ROOT / "scripts/baselines/whisper-tiny.json")
    assert (code, "no transcript" in err) == (1, True)
