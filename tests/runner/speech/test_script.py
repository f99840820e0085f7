import random
import warnings

import pytest

import runner
from runner.speech import matching
from runner.speech.pauses import Pause, clear_of_pauses
from runner.speech.script import read_script, time_script
from support.speech import assert_well_formed
from support.transcripts import paced, spoken

LINES = [
    "Then the ship sailed on through the night.",
    "Then the captain came up to look at the stars.",
    "Nobody on board had ever seen that coast.",
]
NEVER_SAID = "The cook made a pot of tea for all of them."


def aligned(script, *heard):
    """Each of `heard` is said from a multiple of 10 s, a word every 0.4 s."""
    talk = [
        paced(text, 10 * at) if isinstance(text, str) else text for at, text in enumerate(heard)
    ]
    duration = talk[-1].end + 5
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = time_script(
            read_script(script), runner.Transcript(talk, {"language": "en", "duration": duration})
        )
    assert_well_formed(result.segments, duration)
    return result, [str(each.message) for each in caught]


def starts(transcript):
    return [(round(segment.start, 1), segment.text.strip()) for segment in transcript.segments]


def test_the_scripts_words_are_unchanged_and_take_the_times_of_misheard_ones():
    script = "— “Zoë,” said MISTER O’Neill : it’s <b>quite</b> late !"
    result, said = aligned(script, "Zoey said Mr. O'Neil it is quiet late.")
    words = result.segments[0].words
    assert (result.text.strip(), said, result.summary["unspoken"]) == (script, [], [])
    assert [word.start for word in words] == pytest.approx(
        [0, 0.4, 0.8, 1.2, 1.6, 2.4, 2.8], abs=0.21
    )
    assert words[0].probability == words[1].probability == 1 > words[2].probability


@pytest.mark.parametrize("missing", range(3))
def test_speech_that_the_script_lacks_is_passed_over(missing):
    kept = [(10 * at, line) for at, line in enumerate(LINES) if at != missing]
    result, said = aligned("\n".join(line for _, line in kept), *LINES)
    assert (starts(result), said) == (kept, [])


@pytest.mark.parametrize("added", [NEVER_SAID, "Yes."])
@pytest.mark.parametrize("at", range(4))
def test_script_that_was_never_said_is_flagged_and_moves_nothing(at, added):
    result, said = aligned("\n".join([*LINES[:at], added, *LINES[at:]]), *LINES)
    assert starts(result) == [(10 * at, line) for at, line in enumerate(LINES)]
    after = result.segments[at - 1].end if at else 0
    assert result.summary["unspoken"] == [{"line": at + 1, "text": added, "after": after}]
    assert len(said) == 1 and f'line {at + 1} ("{added[:30]}' in said[0]


def test_a_sentence_is_not_given_the_time_of_another_said_in_its_place():
    result, _ = aligned(" ".join([LINES[0], NEVER_SAID, LINES[2]]), *LINES)
    assert starts(result) == [(0, LINES[0]), (20, LINES[2])]


@pytest.mark.parametrize(
    ("script", "heard"),
    [
        (
            "It cost two thousand three hundred and forty pounds in all",
            "It cost 2,340 pounds in all",
        ),
        (
            "It cost 2,340 pounds in all",
            "It cost two thousand three hundred and forty pounds in all",
        ),
        ("And so we went to the old house", "So we went to old house"),
    ],
)
def test_figures_and_a_swallowed_word_count_as_said(script, heard):
    result, said = aligned(script, heard)
    assert (result.text.strip(), said) == (script, [])
    assert result.segments[-1].end == pytest.approx(0.4 * len(heard.split()), abs=0.05)


def test_no_word_is_timed_before_the_range_begins():
    talk = runner.Transcript([paced("was made by a computer.", 62)], {"duration": 70})
    script = read_script("Hello, and welcome! This was made by a computer.")
    with pytest.warns(runner.RunnerWarning, match="were not heard"):
        assert time_script(script, talk, begins=62).segments[0].start >= 62


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("SRT", "1\n00:00:01,000 --> 00:00:02,000\nHello"),
        ("WebVTT", "WEBVTT\n\nHello"),
        ("JSON", '{"text": "Hello"}'),
        ("RTF", "{\\rtf1 Hello}"),
    ],
)
def test_a_script_that_is_not_plain_text_is_refused(kind, text):
    with pytest.raises(runner.InputError, match=kind):
        read_script(text)


def test_a_script_without_spaces_is_timed_by_the_character():
    heard = spoken(("這個", 1, 2), ("問題", 2, 3), ("很重要", 4, 5.5))
    result, said = aligned("这个问题，很重要。", heard)
    words = {word.word.strip(): word.start for word in result.segments[0].words}
    assert (result.text.strip(), words["个"], words["很"], said) == (
        "这个问题，很重要。",
        1.5,
        4,
        [],
    )


def test_words_keep_their_speakers():
    result, _ = aligned(
        "are you there yes i am",
        paced("Are you there?", 0, speaker="A"),
        paced("Yes, I am.", 1.2, speaker="B"),
    )
    assert [(s.speaker, s.text) for s in result.segments] == [
        ("A", " are you there"),
        ("B", " yes i am"),
    ]


@pytest.mark.parametrize(
    "script", ["Das Schiff fuhr die ganze Nacht weiter.", "船は夜通し進んだ。"]
)
def test_a_script_in_another_language_is_refused(script):
    with pytest.raises(runner.InputError, match=r"taken as English; is the script in another"):
        aligned(script, *LINES)


def test_a_script_that_is_mostly_for_another_recording_gets_a_warning():
    result, said = aligned("\n".join([NEVER_SAID * 3, "Nobody on board had ever"]), *LINES)
    assert starts(result) == [(20, "Nobody on board had ever")]
    assert len(said) == 1 and "another recording" in said[0]


@pytest.mark.parametrize("repeats", [1, 6])
def test_a_long_script_is_aligned_in_blocks_even_if_it_repeats_itself(monkeypatch, repeats):
    monkeypatch.setattr(matching, "MAX_CELLS", 200_000)
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlu", k=draw.randint(2, 8))) for _ in range(200)]
    lines = [draw.choices(words, k=12) for _ in range(120 // repeats)] * repeats
    heard = [" ".join(w if draw.random() > 0.1 else w[:-1] + "x" for w in line) for line in lines]
    kept = [(10 * at, " ".join(line)) for at, line in enumerate(lines) if not 50 <= at < 57]
    result, said = aligned("\n".join(line for _, line in kept), *heard)
    assert (starts(result), said) == (kept, [])


def test_words_are_kept_out_of_pauses_unless_they_lie_deep_in_one():
    timed = [(" a", 0, 1.4), (" b", 1.6, 1.9), (" c", 1.9, 2.5), (" d", 2.9, 4.5), (" e", 7, 8)]
    words = clear_of_pauses(spoken(*timed).words, [Pause(1, 2), Pause(3, 4), Pause(5, 20)])
    assert [(word.start, word.end) for word in words] == [
        (0, 1),
        (2, 2.06),
        (2.06, 2.5),
        (4, 4.5),
        (7, 8),
    ]
