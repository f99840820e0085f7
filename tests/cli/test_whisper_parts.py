"""--start, --end, --track and --channel, through the command, resuming and Ray's worker."""

import json
from pathlib import Path

import numpy as np
import pytest

import runner
from runner.jobs.cluster import RemoteWorker
from support.media import tracks, wav
from support.scripted_whisper import levels, record, said, written

pytestmark = pytest.mark.usefixtures("scripted")
LEFT, RIGHT = (1, 0, 3, 4, 0, 0), (0, 12, 13, 0, 0, 16)
PARTS = [["--start", "1", "--end", "0:05"], ["--channel", "2"], ["--channel", "each"]]
PARTS += [["--channel", "each", "--start", "2"]]


@pytest.fixture
def call(scripted):
    Path("call.wav").write_bytes(wav(np.stack([levels(*LEFT), levels(*RIGHT)], axis=1)))
    return "call.wav"


def segments(result):
    assert result.code == 0, result.err
    return [(s["start"], s.get("speaker"), s["text"]) for s in json.loads(result.out)["segments"]]


def test_a_range_keeps_the_recordings_clock(cli):
    result = cli(
        "whisper", record("a.wav", 1, 2, 3, 4, 5), "--start", "0:02", "--end", 4, "-f", "json"
    )
    assert segments(result) == [(2, None, " Level 3."), (3, None, " Level 4.")]
    assert json.loads(result.out)["duration"] == 4


@pytest.mark.parametrize(
    ("options", "code", "cause"),
    [
        ("--start 9", 1, "start"),
        ("--start 2 --end 1", 2, "must come after"),
        ("--start soon", 2, "seconds or"),
        ("--channel 3", 1, "channel"),
        ("--track 2", 1, "track"),
    ],
)
def test_a_part_that_is_not_there_is_a_clear_error(cli, call, options, code, cause):
    result = cli("whisper", call, *options.split())
    assert (result.code, result.out, cause in result.err) == (code, "", True)


def test_a_track_is_chosen_and_the_others_are_mentioned_only_by_default(cli):
    Path("film.mkv").write_bytes(tracks({"eng": levels(1, 2), "deu": levels(3, 4)}))
    usual, second = cli("whisper", "film.mkv"), cli("whisper", "film.mkv", "--track", 2)
    assert ("deu" in usual.err, second.err) == (True, "")
    assert (usual.out, second.out) == (said(1, 2), said(3, 4))


def test_one_channel_is_transcribed_alone(cli, call):
    assert cli("whisper", call, "--channel", 2) == (0, said(12, 13, 16), "")


@pytest.mark.parametrize("piped", [False, True])
def test_each_channel_is_a_speaker_and_they_are_merged_by_time(cli, call, piped):
    source = {"stdin": Path(call).read_bytes()} if piped else {}
    result = cli("whisper", "-" if piped else call, "--channel", "each", "-f", "json", **source)
    assert segments(result) == [
        (second, f"SPEAKER_0{channel}", f" Level {level}.")
        for second, pair in enumerate(zip(LEFT, RIGHT, strict=True))
        for channel, level in enumerate(pair)
        if level
    ]
    assert [each["id"] for each in json.loads(result.out)["segments"]] == list(range(6))


@pytest.mark.parametrize("part", PARTS, ids=" ".join)
def test_stopping_at_any_window_and_resuming_gives_the_unbroken_output(cli, scripted, call, part):
    command = "whisper", call, *part, "--format", "json", "--output-dir"
    assert cli(*command, "whole").code == 0
    for level in sorted(set(scripted.heard) - {0}):
        scripted.faults = {level: KeyboardInterrupt()}
        assert cli(*command, level).code == 130
        scripted.faults = {}
        assert cli(*command, level, "--resume").code == 0
        assert written(str(level)) == written("whole")


@pytest.mark.parametrize("options", [{"start": "1", "end": 5}, {"channel": "each"}], ids=str)
def test_a_ray_worker_restarted_after_any_step_gives_what_the_api_does(call, options):
    def rest(resume):
        worker = RemoteWorker({}, options, ".")
        while not isinstance(step := worker.step(call, resume)[0], dict):
            yield step
            resume = step.resume

    wanted, steps = list(runner.load_whisper().transcribe(call, **options)), list(rest(None))
    assert len(wanted) >= 3
    for done, step in enumerate(steps, 1):
        resumed = [*steps[:done], *rest(step.resume)]
        assert [segment for each in resumed for segment in each.segments] == wanted
