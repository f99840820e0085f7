"""`runner align`, with Whisper tiny's real weights or around a stand-in."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
import srt

import runner
from support.media import UNKNOWN, wav
from support.scripted_whisper import levels, record, written
from support.speech import read, silence

SCRIPT = """HELLO, and welcome!
Nobody ever said this line at all.
This short recording was made by a computer"""


def test_a_script_gets_the_times_of_its_speech(cli, whisper_tiny, tmp_path):
    audio = wav(np.r_[silence(3), read()])
    (tmp_path / "a.txt").write_bytes(SCRIPT.replace("\n", "\r\n").encode("utf-16"))
    code, out, err = cli("align", "-", tmp_path / "a.txt", "-m", whisper_tiny, stdin=audio)
    cues = list(srt.parse(out))
    assert (code, [cue.content for cue in cues]) == (0, SCRIPT.split("\n")[::2])
    onset = 3 + np.argmax(abs(read()) > 0.02) / 16000
    assert cues[0].start.total_seconds() == pytest.approx(onset, abs=0.15)
    assert err.startswith("warning: 7 words of the script were not heard") and "line 2" in err
    with pytest.warns(runner.RunnerWarning, match="line 2"):
        transcript = runner.load_whisper(whisper_tiny).align(io.BytesIO(audio), SCRIPT)
    assert transcript.render("srt") == out


def test_aligning_resumes_and_its_json_makes_the_other_formats(cli, scripted):
    Path("script").write_text("LEVEL 11\nLEVEL 33\n")
    run = "align", record("a.wav", 11, 22, 33), "script", "--output-dir", "out", "-f", "json,vtt"
    scripted.faults = {33: KeyboardInterrupt()}
    assert cli(*run).code == 130
    scripted.faults = {}
    assert (cli(*run, "--resume"), scripted.heard) == ((0, "", ""), [11, 22, 33])
    segments = json.loads(written("out")["a.json"])["segments"]
    assert [(each["start"], each["text"]) for each in segments] == [
        (0, " LEVEL 11"),
        (2, " LEVEL 33"),
    ]
    piped = cli("align", "-", "script", "-f", "vtt", stdin=wav(levels(11, 22, 33), size=UNKNOWN))
    assert cli("format", "out/a.json", "-f", "vtt").out == written("out")["a.vtt"] == piped.out
    Path("script").write_text("level 22")
    assert cli(*run, "--resume").code == 0 and "level 22" in written("out")["a.vtt"]


@pytest.mark.parametrize(
    ("arguments", "code", "reason"),
    [
        ("a.wav absent.txt", 1, "cannot read absent.txt"),
        ("a.wav blank.txt", 1, "no words"),
        ("a.txt a.wav", 1, "a.wav"),
        ("a.wav a.txt -o a.txt", 2, "would overwrite"),
        ("a.wav a.txt --output-dir . -f text", 2, "would overwrite"),
        (". a.txt", 2, "one recording"),
        ("- -", 2, "only once"),
    ],
)
def test_what_cannot_be_aligned_is_refused_before_loading(cli, scripted, arguments, code, reason):
    record("a.wav", 1), Path("a.txt").write_text("Level 1"), Path("blank.txt").write_text(" ...\n")
    result = cli("align", *arguments.split())
    assert (result.code, scripted.loads, reason in result.err) == (code, 0, True)


@pytest.mark.slow
def test_a_long_reading_keeps_its_utterances_starts(speech_fixtures):
    rows = map(json.loads, (speech_fixtures / "manifest.jsonl").read_text().splitlines())
    long = next(row for row in rows if row["set"] == "long")
    samples, utterances = read(speech_fixtures / long["file"]), long["utterances"]
    del utterances[12]
    lines = [each["text"] for each in utterances]
    lines.insert(5, "AND THEN THE CAPTAIN SAID THAT HE HAD NEVER SEEN SUCH A STORM")
    with pytest.warns(runner.RunnerWarning, match="13 words.*line 6"):
        aligned = runner.load_whisper("base").align(samples, "\n".join(lines))
    words, misses = [word for segment in aligned.segments for word in segment.words], 0
    for each in utterances:
        own = samples[round(16000 * each["start"]) : round(16000 * each["end"])]
        levels = own[: len(own) // 160 * 160].reshape(-1, 160).std(axis=1)
        onset = each["start"] + np.argmax(levels > 0.1 * np.percentile(levels, 98)) / 100
        misses += abs(words[0].start - onset) > 0.3
        del words[: len(each["text"].split())]
    assert misses <= 1 and not words
