import csv
import html
import io
import json
import random
import re
from itertools import pairwise

import av
import pysubs2
import pytest
import webvtt
from markdown_it import MarkdownIt

from runner.transcripts import FORMATS, SubtitleRules
from runner.transcripts.wrapping import columns, wrap
from support.transcripts import SUMMARY, cues, paced, segment, spoken, written

VERSIONED = SUMMARY | {"version": 1}
JAPANESE = "「今日はいい天気ですね」と、彼女はちょっと笑って言った。コーヒーを飲みましょう。"
AWKWARD = [
    "a --> b",
    "00:00:01,000 --> 00:00:02,000",
    "<i>not italic</i> if a < b && b > c &amp; so on",
    "{\\an8}not at the top",
    '"An open quote',
    "42",
    "NOTE this",
    JAPANESE,
]


def test_each_format_is_spelled_exactly():
    segments = [segment(0, 59.9996, " One."), segment(3725.5, 36000.25, " Two.")]
    assert written("text", segments) == "One.\nTwo.\n"
    assert written("tsv", segments) == "start\tend\ttext\n0\t60000\tOne.\n3725500\t36000250\tTwo.\n"
    assert written("srt", segments) == (
        "1\n00:00:00,000 --> 00:01:00,000\nOne.\n\n2\n01:02:05,500 --> 10:00:00,250\nTwo.\n\n"
    )
    assert written("vtt", segments) == (
        "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\nOne.\n\n01:02:05.500 --> 10:00:00.250\nTwo.\n\n"
    )


def test_json_has_openai_whispers_fields_and_jsonl_its_segments():
    segments = [segment(0, 1, " 日本\u2028語"), spoken((" Hi", 1, 2))]
    whole = json.loads(written("json", segments))
    assert whole == {"text": " 日本\u2028語 Hi", "segments": whole["segments"], **VERSIONED}
    assert whole["segments"][0] == {
        **{"id": 0, "seek": 0, "start": 0, "end": 1, "text": " 日本\u2028語", "tokens": [1, 2]},
        **{"temperature": 0, "avg_logprob": -0.25, "compression_ratio": 1.5},
        "no_speech_prob": 0.125,
    }
    assert whole["segments"][1]["words"] == [
        {"word": " Hi", "start": 1, "end": 2, "probability": 0.5}
    ]
    assert list(map(json.loads, written("jsonl", segments).splitlines())) == whole["segments"]


def test_an_empty_transcript_is_valid():
    assert written("text", []) == written("jsonl", []) == ""
    assert cues("srt", []) == cues("vtt", []) == []
    assert json.loads(written("json", [])) == {"text": "", "segments": [], **VERSIONED}


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("json", "rttm")])
def test_a_segment_is_written_as_soon_as_it_is_added(name):
    assert "Now." in FORMATS[name]().add(segment(0, 1, " Now."))


@pytest.mark.parametrize("name", ["srt", "vtt"])
def test_text_stays_text_in_subtitles(name):
    segments = [segment(at, at + 1, text) for at, text in enumerate(AWKWARD)]
    assert [text for *_, text in cues(name, segments)] == AWKWARD
    assert written(name, segments).count("-->") == len(AWKWARD)


def played(name, segments):
    """The events that FFmpeg's decoder makes of the file, in ASS's markup."""
    with av.open(io.BytesIO(written(name, segments).encode()), format=name) as container:
        decoded = container.decode(subtitles=0)
        sets = (getattr(each, "rects", [each]) for each in decoded)  # PyAV 14 gives them in sets
        return [event.ass.decode() for each in sets for event in each]


def test_a_player_shows_tags_in_srt_rather_than_obeying_them():
    [shown] = played("srt", [segment(0, 1, "<i>a</i> <b>c {\\an8}d")])
    assert shown.replace("\u2060", "").endswith(",<i>a</i> <b>c {\\an8}d")


def test_tabs_newlines_and_quotes_break_no_row_or_cue():
    segments = [segment(0, 1, ' "a\tb\r\n\nc\0\x1b'), segment(1, 2, " d")]
    rows = list(csv.reader(io.StringIO(written("tsv", segments)), delimiter="\t"))
    assert rows[1:] == [["0", "1000", '"a b c'], ["1000", "2000", "d"]]
    assert written("text", segments) == '"a b c\nd\n'
    assert (
        cues("srt", segments) == cues("vtt", segments) == [(0, 1000, '"a b c'), (1000, 2000, "d")]
    )


@pytest.mark.parametrize("limits", [None, SubtitleRules(42)])
def test_no_cue_spans_a_long_silence(limits):
    within = [spoken((" One", 0, 1), (" two.", 1.5, 2), (" Three.", 22, 23))]
    between = [segment(0, 2, " One two."), segment(22, 23, " Three.")]
    wanted = [(0, 2000, "One two."), (22000, 23000, "Three.")]
    assert cues("srt", within, limits) == cues("srt", between, limits) == wanted


def test_a_full_cue_is_cut_at_its_words_times():
    words = spoken((" Ask", 0, 1), (" not,", 1, 1.5), (" what", 3, 3.25), (" for?", 3.25, 4))
    assert cues("vtt", [words], SubtitleRules(10, 1)) == [
        (0, 1500, "Ask not,"),
        (3000, 4000, "what for?"),
    ]


def test_lines_are_even_and_prefer_to_end_at_punctuation():
    assert wrap("one two three four five six seven", 30) == ["one two three four", "five six seven"]
    assert wrap("Yes indeed, we all think so too", 24) == ["Yes indeed,", "we all think so too"]


def test_a_word_is_cut_only_if_no_line_holds_it():
    assert wrap("a Donaudampfschiff b", 16) == ["a", "Donaudampfschiff", "b"]
    assert wrap("Donaudampfschiff", 8) == ["Donaudam", "pfschiff"]
    assert wrap("안녕하세요 반갑습니다", 14) == ["안녕하세요", "반갑습니다"]


@pytest.mark.parametrize("width", range(8, 44, 3))
def test_japanese_wraps_by_its_own_rules(width):
    lines = wrap(JAPANESE, width)
    assert "".join(lines) == JAPANESE
    assert all(2 * len(line) <= width for line in lines)
    assert not any(line[0] in "、。」ょっー" or line[-1] == "「" for line in lines)


def test_no_character_is_parted_from_its_marks():
    thai, family = "เขาไปโรงเรียนที่กรุงเทพทุกวันน้ำ", "👩\u200d👩\u200d👧"
    for width in range(4, 12):
        lines = wrap(thai, width)
        assert not any(line[0] in "ี่ัุ้าำ" or line[-1] in "เไโ" for line in lines)
    assert wrap(family * 2, 8) == [family, family]


@pytest.mark.parametrize("name", ["srt", "vtt"])
def test_random_transcripts_keep_their_text_limits_and_order(name):
    draw = random.Random(0)
    pieces = [" a", " longer", " extraordinarily", "。", "日本語", " <b>", " -->", " e\u0301", "\n"]
    for _ in range(60):
        segments, now = [], 0
        for _ in range(3):
            timed = [(" Go", now, now := now + 0.1)]
            for text in draw.choices(pieces, k=draw.randrange(20)):
                now += draw.choice([0, 0, 0, 0.3, 5])
                timed.append((text, now, now := now + draw.choice([0, 0.0004, 0.4])))
            segments.append(spoken(*timed))
        limits = SubtitleRules(draw.randrange(4, 50), draw.randrange(1, 4))
        found = cues(name, segments, limits)
        times = [time for start, end, _ in found for time in (start, end)]
        assert all(a <= b for a, b in pairwise([0, *times, round(1000 * now)]))
        for start, end, text in found:
            assert end > start
            assert len(text.split("\n")) <= limits.line_count
            assert all(columns(line) <= limits.max_line_width for line in text.split("\n"))
        shown, said = "".join(text for *_, text in found), "".join(s.text for s in segments)
        assert "".join(shown.split()) == "".join(said.split())


def test_each_format_names_speakers_in_its_own_way():
    call = [segment(0, 1, " Hi.", speaker="SPEAKER_00"), segment(1, 2.5, " Yes?", speaker="Dr, B")]
    assert written("text", call) == "SPEAKER_00: Hi.\nDr, B: Yes?\n"
    assert [text for *_, text in cues("srt", call)] == ["SPEAKER_00: Hi.", "Dr, B: Yes?"]
    voices = [(cue.voice, cue.text) for cue in webvtt.from_string(written("vtt", call))]
    assert voices == [("SPEAKER_00", "Hi."), ("Dr, B", "Yes?")]
    events = [(cue.name, cue.text) for cue in pysubs2.SSAFile.from_string(written("ass", call))]
    assert events == [("SPEAKER_00", "Hi."), ("Dr; B", "Yes?")]
    rows = csv.DictReader(io.StringIO(written("tsv", call)), delimiter="\t")
    assert [(row["speaker"], row["text"]) for row in rows] == voices
    assert written("md", call) == "**[00:00:00] SPEAKER_00:** Hi.\n\n**[00:00:01] Dr, B:** Yes?\n"
    assert written("rttm", call, summary={"recording": "a call"}) == (
        "SPEAKER a_call 1 0.000 1.000 <NA> <NA> SPEAKER_00 <NA> <NA>\n"
        "SPEAKER a_call 1 1.000 1.500 <NA> <NA> Dr,_B <NA> <NA>\n"
    )


@pytest.mark.parametrize("name", ["vtt", "ass"])
def test_people_who_talk_at_once_keep_their_times_and_cues_stay_in_order(name):
    long, short = paced("aaa bbb ccc", 0, 1, "A"), paced("ddd", 0.5, 1, "B")
    assert cues(name, [long, short], SubtitleRules(3, 1)) == [
        (0, 1000, "aaa"),
        (500, 1500, "ddd"),
        (1000, 2000, "bbb"),
        (2000, 3000, "ccc"),
    ]


def test_a_speakers_name_counts_toward_the_line_and_is_given_on_taking_over():
    talk = [paced("one two", 0, speaker="Ann"), paced("three", 1, speaker="Ann")]
    found = cues("srt", talk, SubtitleRules(9))
    assert [text for *_, text in found] == ["Ann:\none two", "three"]


def test_text_stays_text_in_ass():
    texts = [*AWKWARD, "C:\\New\\house, {a}"]
    segments = [segment(at, at + 1, text) for at, text in enumerate(texts)]
    assert [text for *_, text in cues("ass", segments)] == texts
    events = played("ass", segments)
    assert len(events) == len(texts)
    assert not any(re.search(r"(?<!\\)\{|\\[Nnh]", event) for event in events)


def test_text_stays_text_in_markdown():
    texts = [*AWKWARD, "# *a* _b_ `c` [d](e) ![f](g) ~~h~~ \\* snake_case", "1. - > |"]
    segments = [segment(9 * at, 9 * at + 1, text, speaker="*A*") for at, text in enumerate(texts)]
    shown = MarkdownIt().enable("strikethrough").render(written("md", segments))
    found = re.findall(r"<p><strong>\[[\d:]{8}\] \*A\*:</strong> ([^<]*)</p>", shown)
    assert list(map(html.unescape, found)) == texts


def test_a_paragraph_ends_at_a_pause_or_with_a_sentence_once_it_is_long():
    texts = [" One", " two.", " Three", " four", " five.", " Six."]
    talk = [segment(12 * at, 12 * at + 11, text) for at, text in enumerate(texts)]
    assert written("md", [*talk, segment(3600, 3601, " 日本"), segment(3601, 3602, "語")]) == (
        "**[00:00:00]** One two. Three four five.\n\n**[00:01:00]** Six.\n\n**[01:00:00]** 日本語\n"
    )
