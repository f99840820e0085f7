"""Real weights on hard recordings: the gate on the error rate, and faults seen in the field."""

import json
import re
import runpy
from collections import Counter

import numpy as np
import pytest

import runner
from support import ROOT, fixture_folder
from support.speech import RATE, assert_well_formed, melody, read, silence, spoken

pytestmark = pytest.mark.filterwarnings("ignore::runner.RunnerWarning")
A, B, C = "533-1066-0008", "367-130732-0008", "3331-159605-0005"
# Tiny's word errors in each set of `hard_set`. Lower one when it improves; never raise one.
MOST_ERRORS = {"languages": 13, "music": 4, "noise": 6, "pauses": 11, "repeats": 0}
SLACK = 3  # errors in all, for near-ties that another processor or a GPU tips


def word_errors(truth, found):
    """The edit distance between two texts' words."""
    wanted, given = (re.findall(r"\w+", text.lower().replace("'", "")) for text in (truth, found))
    row = list(range(len(given) + 1))
    for at, word in enumerate(wanted, 1):
        above, row = row, [at]
        for other, diagonal, up in zip(given, above, above[1:], strict=False):
            row.append(min(diagonal + (word != other), up + 1, row[-1] + 1))
    return row[-1]


@pytest.fixture(scope="module")
def tiny(whisper_tiny):
    if whisper_tiny != "tiny":
        pytest.skip("error rates need the published weights")
    return runner.load_whisper("tiny", precision="float32")


@pytest.fixture(scope="module")
def base(tiny):
    return runner.load_whisper("base", precision="float32")


@pytest.fixture(scope="module")
def field():
    return fixture_folder("field")


@pytest.fixture(scope="module")
def clip(speech_fixtures):
    return lambda name: read(speech_fixtures / "short" / f"{name}.flac")


@pytest.fixture(scope="module")
def hard_set(speech_fixtures, tmp_path_factory):
    """A small part of the hard set, by its own mixer, with a tune of ours for its music."""
    mixer = runpy.run_path(str(ROOT.parent / "shared" / "make-hard-speech"))
    make, level = mixer["Maker"](tmp_path_factory.mktemp("hard"), seed=7), mixer["at_level"]
    clips = mixer["read_clips"](speech_fixtures / "manifest.jsonl")
    english = [each for each in clips if each["language"] == "en" and each["seconds"] < 8]
    german = next(each for each in clips if each["language"] == "de")
    make.write("music", make.pick(english, 3), effect=lambda x: x + level(melody(len(x) / RATE)))
    make.write("noise", make.pick(english, 3), effect=lambda x: x + level(make.pink(len(x)), -5))
    make.write("nothing", [], effect=lambda x: level(melody(25)))
    make.write("pauses", make.pick(english, 4), gaps=(3, 25))
    make.write("repeats", make.pick(english, 1) * 5, gaps=(0.5, 0.5))
    before, after = make.pick(english, 2)
    make.write("languages", [before, german, after], gaps=(0.6, 1.5))
    return make


def test_the_error_rate_on_hard_speech_has_not_risen(tiny, hard_set):
    errors = Counter()
    for row in hard_set.rows:
        found = "".join(segment.text for segment in tiny.transcribe(hard_set.out / row["file"]))
        errors[row["set"]] += word_errors(row["text"], found)
    assert errors["nothing"] == 0
    assert sum(max(errors[name] - most, 0) for name, most in MOST_ERRORS.items()) <= SLACK, errors


def test_the_first_words_after_a_long_pause_are_kept_and_timed(tiny, clip):
    first, second = tiny.transcribe(np.r_[clip(A), silence(20), clip(B)])
    assert spoken([second]).startswith("put this in a double boiler")
    assert (first.end < 5.5, second.start) == (True, pytest.approx(25.2, abs=0.3))


def test_a_prompt_that_is_also_said_does_not_hide_its_sentence(tiny, clip):
    prompt = "The most unusual thing I can think of would be a peaceful night"
    audio = np.r_[silence(1), clip(A), clip(B), clip(C)]
    found = spoken(tiny.transcribe(audio, initial_prompt=prompt))
    assert re.match("the most unusual thing .* double boiler .* enjoy that$", found)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "times", "pause", "word"),
    [("367-130732-0000", 8, 0.5, "and"), ("1688-142285-0002", 3, 3, "silly")],
)
def test_a_phrase_comes_as_often_as_it_is_said(base, clip, name, times, pause, word):
    audio = np.tile(np.r_[clip(name), silence(pause)], times)
    assert spoken(base.transcribe(audio)).split().count(word) == times


@pytest.fixture(scope="module", params=[None, "its own text", "Diane, Sheila, Yankee"])
def call(request, base, field):
    """The prompt, what was said, and the segments."""
    lines = (field / "call.stm").read_text().splitlines()
    truth = " ".join(line.split(maxsplit=5)[5] for line in lines)
    prompt = truth if request.param == "its own text" else request.param
    return prompt, truth, list(base.transcribe(field / "call.flac", initial_prompt=prompt))


@pytest.mark.slow
def test_a_call_comes_from_its_first_word_in_short_segments_whatever_the_prompt(call):
    segments = call[2]
    assert segments[0].start < 6.68 and segments[-1].end > 29.5
    assert min(each.end - each.start for each in segments) > 0.3
    assert max(each.end - each.start for each in segments) < 8


@pytest.mark.slow
def test_a_call_has_few_word_errors(call, request):
    prompt, truth, segments = call
    if prompt == "Diane, Sheila, Yankee":
        reason = "17%: after this prompt the model passes over five words where voices overlap"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    # The bound is a rate after OpenAI's normaliser, which writes contractions out.
    wanted, found = (
        text.replace("n't", " not").replace("'m", " am").replace("'s", " is")
        for text in (truth, "".join(each.text for each in segments))
    )
    assert word_errors(wanted, found) <= 0.16 * len(wanted.split())


@pytest.mark.slow
def test_each_half_of_a_recording_comes_in_its_language(base, field):
    segments = list(base.transcribe(field / "english-then-german.mp3"))
    assert {(each.start > 30, each.language) for each in segments} == {(False, "en"), (True, "de")}
    assert "genehmigung" in spoken(segments)


@pytest.mark.slow
def test_a_song_gives_its_lyrics(base, field):
    found = spoken(base.transcribe(field / "song.flac"))
    assert re.search("un fantasma .* dentro de otro hueco .* la tristeza .* la belleza", found)


@pytest.mark.slow
def test_nothing_is_written_where_nobody_speaks_in_a_meeting(base, field):
    segments = base.transcribe(field / "ami_dev01.flac")
    assert [each for each in segments if each.end > 24.5 and each.start < 28.5] == []


@pytest.mark.slow
def test_no_word_of_a_meeting_is_empty_or_apart_from_its_phrase(base, field):
    segments = list(base.transcribe(field / "ami_tst01.flac", word_timestamps=True))
    assert_well_formed(segments, 30.1)
    assert all(0.1 < each.end - each.start < 5 for each in segments)


@pytest.mark.slow
def test_no_clean_english_clip_changes_language(tiny, speech_fixtures):
    lines = (speech_fixtures / "manifest.jsonl").read_text("utf-8").splitlines()
    files = [each["file"] for each in map(json.loads, lines) if each["language"] == "en"]
    found = {s.language for name in files for s in tiny.transcribe(speech_fixtures / name)}
    assert found == {"en"}
