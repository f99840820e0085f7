import random
from itertools import pairwise

import pytest

import runner
from runner.transcripts import FORMATS, SubtitleRules
from runner.transcripts.wrapping import columns
from support.transcripts import cues, paced, segment, spoken

BROADCAST = SubtitleRules(broadcast=True)
ENDLESS = {"duration": None}


def texts(found):
    return [text.replace("\n", " ") for *_, text in found]


def test_broadcast_gives_way_to_a_rule_that_is_named():
    rules = SubtitleRules(broadcast=True, max_cps=17)
    assert (rules.max_line_width, rules.line_count, rules.max_cps) == (42, 2, 17)


def test_a_short_cue_is_lengthened_into_the_free_time_after_it():
    assert cues("srt", [paced("Yes.", 1, 0.2)], BROADCAST) == [(1000, 1834, "Yes.")]
    assert cues("ass", [paced("Yes.", 1, 0.2)], BROADCAST) == [(1000, 1840, "Yes.")]


def test_a_short_cue_comes_early_if_another_speaker_follows_at_once():
    talk = [paced("Yes.", 1, 0.2, "A"), paced("Good for you.", 1.3, speaker="B")]
    assert cues("vtt", talk, BROADCAST) == [(382, 1216, "Yes."), (1300, 2500, "Good for you.")]


def test_short_segments_with_no_room_are_merged_and_others_are_not():
    talk = [paced("Oh.", 0, 0.3), paced("Hi there.", 0.3, 0.3), paced("It is me again.", 1.5)]
    assert texts(cues("srt", talk, BROADCAST)) == ["Oh. Hi there.", "It is me again."]


def test_a_cue_stays_up_for_as_long_as_it_takes_to_read():
    fast = paced("Extraordinarily incomprehensible texts.", 0, 0.3)
    assert cues("srt", [fast], SubtitleRules(max_cps=13))[0][:2] == (0, 3000)


def test_cues_end_with_sentences_and_clauses_and_not_with_segments_or_titles():
    first = paced("We met Mr. Brown at the station. When the last train had finally", 0)
    second = paced("left the town, all of us walked slowly home through the fields.", first.end)
    assert texts(cues("srt", [first, second], BROADCAST)) == [
        "We met Mr. Brown at the station.",
        "When the last train had finally left the town,",
        "all of us walked slowly home through the fields.",
    ]


def test_what_cannot_meet_a_rule_is_kept_and_counted_in_one_warning():
    talk = [paced("No.", 0.3 * at, 0.3, "AB"[at % 2]) for at in range(4)]
    with pytest.warns(runner.RunnerWarning, match="of 4 cues.* 3 under 0.83 s") as caught:
        assert runner.Transcript(talk).render("vtt", broadcast=True).count("No.") == 4
    assert len(caught) == 1


def test_edited_text_is_shown_in_place_of_its_stale_words():
    edited = segment(0, 2, " Diane", paced("Dianne", 0).words)
    with pytest.warns(runner.RunnerWarning, match="edited"):
        assert "Diane\n" in runner.Transcript([edited]).render("srt", broadcast=True)


def test_cues_are_written_while_speech_goes_on_without_a_pause():
    writer = FORMATS["srt"](BROADCAST)
    shown = "".join(writer.add(paced("on and on it goes", 2 * at)) for at in range(200))
    assert shown.count("goes") > 100
    assert (shown + writer.end({})).count("goes") == 200


@pytest.mark.parametrize("name", ["srt", "vtt", "ass"])
def test_random_transcripts_meet_the_broadcast_rules_and_keep_their_words(name):
    draw, gap = random.Random(1), 90 if name == "ass" else 84
    pieces = [
        " a",
        " longer,",
        " word.",
        " extraordinarily",
        "。",
        "日本語",
        " <b>",
        " " + "x" * 50,
    ]
    for _ in range(40):
        talk, now, speakers = [], 0, draw.choice([[None], ["Ann", "Bob"]])
        for _ in range(6):
            timed = [(" Go", now, now := now + 0.2)]
            for text in draw.choices(pieces, k=draw.choice([0, 3, 30])):
                now += draw.choice([0] * 9 + [0.3, 1.5, 5])
                timed.append((text, now, now := now + draw.choice([0, 0.3, 0.3, 0.6] * 5 + [9])))
            talk.append(spoken(*timed, speaker=draw.choice(speakers)))
        found = cues(name, talk, BROADCAST, ENDLESS)
        edges = [(0, -gap, ""), *found, (10**9, 0, "")]
        for (_, before, _), (start, end, text), (after, *_) in zip(
            edges, found, edges[2:], strict=False
        ):
            assert 0 < end - start <= 7000
            assert end - start >= 834 or after - before - 2 * gap < 840
            assert len(lines := text.split("\n")) <= 2 and max(map(columns, lines)) <= 42
        assert all(b[0] - a[1] >= gap or a[1] - a[0] <= 10 for a, b in pairwise(found))
        assert all(a[1] <= b[0] for a, b in pairwise(found))
        shown = "".join(texts(found)).replace("Ann:", "").replace("Bob:", "")
        assert "".join(shown.split()) == "".join("".join(s.text for s in talk).split())
