"""`--diarize`: around stand-in models, and with real ones on a real call."""

import sys
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

import runner
from runner.jobs.cluster import RemoteWorker
from runner.jobs.journal import journal_path
from runner.speech import speakers
from runner.speech.speaker_models import EMBEDDING, SpeakerModels
from runner.weights.hub import Snapshot
from support import fixture_folder
from support.media import UNKNOWN, fed, wav
from support.scripted_whisper import written
from support.speakers import Pitches, talk
from support.speech import assert_well_formed

PEOPLE = "BBBBBBB" + "AAAAAAA" + "  " + "BBBBBB"
LINES = [
    *(f"SPEAKER_00: Level {level}." for level in (1, 2, 3)),
    *("SPEAKER_00: Level", "SPEAKER_01: 4."),
    *(f"SPEAKER_01: Level {level}." for level in (5, 6, 7)),
    *(f"SPEAKER_00: Level {level}." for level in (9, 10, 11)),
]


@pytest.fixture
def pitches(scripted, monkeypatch):
    Path("call.wav").write_bytes(wav(talk(PEOPLE)))
    monkeypatch.setattr(speakers, "_AFTER_WORD", 0.5)  # its segments have only two words
    return Pitches().install(monkeypatch)


def test_a_segment_ends_where_the_speaker_changes(cli, pitches):
    code, out, err = cli("whisper", "call.wav", "--diarize", "-o", "-", "-o", "a.json")
    assert (code, out.splitlines(), err) == (0, LINES, "")
    segments = runner.load_transcript("a.json").segments
    assert_well_formed(segments, 11)
    assert all(word.speaker == each.speaker for each in segments for word in each.words)


def test_a_pipe_gives_the_files_speakers(cli, pitches):
    piped = cli("whisper", "-", "--diarize", stdin=wav(talk(PEOPLE), size=UNKNOWN))
    with fed(wav(talk(PEOPLE))) as pipe:
        assert cli("whisper", pipe, "--diarize") == piped == (0, "\n".join([*LINES, ""]), "")


def test_rttm_has_the_turns_and_format_makes_it_again(cli, pitches):
    cli("whisper", "call.wav", "--diarize", "-f", "rttm,json", "--output-dir", "out")
    rows = [line.split() for line in written("out")["call.rttm"].splitlines()]
    assert [(row[1], round(float(row[3]), 1), round(float(row[4]), 1), row[7]) for row in rows] == [
        ("call", 0, 3.5, "SPEAKER_00"),
        ("call", 3.5, 3.5, "SPEAKER_01"),
        ("call", 8, 3, "SPEAKER_00"),
    ]
    assert cli("format", "out/call.json", "-f", "rttm").out == written("out")["call.rttm"]


def test_a_count_is_obeyed_and_one_that_cannot_be_met_is_reported(cli, pitches):
    assert "SPEAKER_01" not in cli("whisper", "call.wav", "--speakers", 1).out
    assert "only 2 of 9 speakers" in cli("whisper", "call.wav", "--speakers", "9-12").err


def test_resuming_keeps_the_turns_and_changes_nothing(cli, scripted, pitches):
    run = "whisper", "call.wav", "--diarize", "-f", "json,srt", "--output-dir"
    cli(*run, "whole")
    pitches.fault_at = pitches.windows + 2
    assert cli(*run, "out", "--resume").code == 130
    windows = set()
    for level in (1, 3, 5, 10):
        scripted.faults = {level: KeyboardInterrupt()}
        assert cli(*run, "out", "--resume").code == 130
        windows.add(pitches.windows)
    journals = "".join(path.read_text() for path in journal_path("out/a").parent.iterdir())
    assert journals.count('"turns": [') <= 4 < journals.count("\n") - 4
    scripted.faults = {}
    assert cli(*run, "out", "--resume") == (0, "", "")
    assert (written("out"), windows) == (written("whole"), {pitches.windows})


def test_a_ray_worker_can_be_replaced_after_any_step_and_progress_only_rises(pitches):
    resume, lines, shares = None, [], []
    while True:
        if not resume or resume["turns"]:
            worker = RemoteWorker({}, {"diarize": True}, ".")
        if isinstance(step := worker.step("call.wav", resume)[0], dict):
            break
        resume, shares = step.resume, [*shares, step.share]
        lines += [f"{each.speaker}:{each.text}" for each in step.segments]
    assert (lines, len(step["turns"])) == (LINES, 3)
    assert shares == sorted(shares) and shares[0] < 0.3 and shares[-1] == 1


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--live --diarize", "live"),
        ("call.wav --diarize --channel each", "already a speaker"),
        *((f"call.wav --speakers {count}", "2-5") for count in ("0", "3-2", "two", "2.5", "101")),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_loading(
    cli, scripted, pitches, arguments, reason
):
    code, _, err = cli("whisper", *arguments.split())
    assert (code, scripted.loads, reason in err) == (2, 0, True)


def test_a_missing_extra_is_reported_once_with_the_way_out(cli, scripted, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for name in ("a.wav", "b.wav"):
        Path(name).write_bytes(wav(talk("AA")))
    code, out, err = cli("whisper", "a.wav", "b.wav", "--speaker-model", "not loaded before")
    assert (code, out, err.count("pip install '.[speakers]'")) == (1, "", 1)


def test_a_speaker_model_that_is_missing_damaged_or_not_the_pinned_one_is_named(hub, tmp_path):
    pytest.importorskip("onnxruntime")
    with pytest.raises(runner.ModelError, match="cannot find the speaker model"):
        SpeakerModels("absent.onnx", True, 1)
    (tmp_path / "embedding.onnx").write_text("<html>")
    with pytest.raises(runner.ModelError, match=r"embedding\.onnx: it is not a whole ONNX model"):
        SpeakerModels(str(tmp_path), True, 1)
    with pytest.raises(runner.ModelError, match=r"(?s)not downloaded yet.*default speaker model"):
        SpeakerModels(None, True, 1)
    cached = Snapshot(EMBEDDING.repo, EMBEDDING.commit, True).folder / EMBEDDING.file
    cached.parent.mkdir(parents=True)
    cached.write_text("another model")
    with pytest.raises(runner.ModelError, match="wrong checksum"):
        SpeakerModels(None, True, 1)


def talking(rttm):
    """Who talks in each hundredth of a second of the call."""
    people = {}
    for row in map(str.split, rttm.splitlines()):
        start, length = float(row[3]), float(row[4])
        own = people.setdefault(row[7], np.zeros(3000, bool))
        own[round(100 * start) : round(100 * (start + length))] = True
    return np.array(list(people.values()))


def test_a_real_call_has_two_speakers_and_under_8_percent_error(
    cli, whisper_tiny, speaker_model, tmp_path
):
    call, saved = fixture_folder("field") / "call.flac", tmp_path / "call.json"
    run = "whisper", call, "-m", whisper_tiny, "--speaker-model", speaker_model, "--output", saved
    assert cli(*run).code == 0
    truth = talking(call.with_suffix(".rttm").read_text())
    found = talking(cli("format", saved, "-f", "rttm").out)
    right = max((truth & np.array(order)).sum() for order in permutations(found))
    errors = np.maximum(truth.sum(axis=0), found.sum(axis=0)).sum() - right
    assert len(found) == 2 and errors / truth.sum() < 0.08
    segments = runner.load_transcript(saved).segments
    assert_well_formed(segments, 30)
    speaker_of = {word.word.strip(" .,"): word.speaker for each in segments for word in each.words}
    assert speaker_of["Jersey"] != speaker_of["Texas"] == speaker_of["difference"]
