import csv
import html
import io
import json
import random
from itertools import pairwise

import av
import pytest
import srt
import webvtt

from runner.transcripts import FORMATS, LineLimits, render
from runner.transcripts.segments import Segment, Word
from runner.transcripts.wrapping import columns, wrap

SUMMARY = {"language": "en", "duration": 9.0}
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


def segment(start, end, text, words=None):
    return Segment(0, 0, start, end, text, (1, 2), 0.0, -0.25, 1.5, 0.125, words)


def spoken(*timed):
    words = tuple(Word(text, start, end, 0.5) for text, start, end in timed)
    return segment(words[0].start, words[-1].end, "".join(word.word for word in words), words)


def written(name, segments, limits=None):
    return "".join(render(FORMATS[name](limits), segments, SUMMARY))


def cues(name, segments, limits=None):
    """(start ms, end ms, text) as an independent parser sees them."""
    text = written(name, segments, limits)
    if name == "vtt":
        found = webvtt.from_string(text)
        return [(_ms(cue.start), _ms(cue.end), html.unescape(cue.text)) for cue in found]
    found = list(srt.parse(text))
    assert [cue.index for cue in found] == list(range(1, len(found) + 1))
    assert srt.compose(found) == text
    return [(_ms(cue.start), _ms(cue.end), cue.content.replace("\u2060", "")) for cue in found]


def _ms(clock):
    hours, minutes, seconds = map(float, str(clock).split(":"))
    return round(1000 * (3600 * hours + 60 * minutes + seconds))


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
    assert whole == {"text": " 日本\u2028語 Hi", "segments": whole["segments"], **SUMMARY}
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
    assert json.loads(written("json", [])) == {"text": "", "segments": [], **SUMMARY}


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "json"])
def test_a_segment_is_written_as_soon_as_it_is_added(name):
    assert "Now." in FORMATS[name]().add(segment(0, 1, " Now."))


@pytest.mark.parametrize("name", ["srt", "vtt"])
def test_text_stays_text_in_subtitles(name):
    segments = [segment(at, at + 1, text) for at, text in enumerate(AWKWARD)]
    assert [text for *_, text in cues(name, segments)] == AWKWARD
    assert written(name, segments).count("-->") == len(AWKWARD)


def test_a_player_shows_tags_in_srt_rather_than_obeying_them():
    data = written("srt", [segment(0, 1, "<i>a</i> <b>c {\\an8}d")]).encode()
    with av.open(io.BytesIO(data), format="srt") as container:
        shown = next(container.decode(subtitles=0)).ass.decode()
    assert shown.replace("\u2060", "").endswith(",<i>a</i> <b>c {\\an8}d")


def test_tabs_newlines_and_quotes_break_no_row_or_cue():
    segments = [segment(0, 1, ' "a\tb\r\n\nc\0\x1b'), segment(1, 2, " d")]
    rows = list(csv.reader(io.StringIO(written("tsv", segments)), delimiter="\t"))
    assert rows[1:] == [["0", "1000", '"a b c'], ["1000", "2000", "d"]]
    assert written("text", segments) == '"a b c\nd\n'
    assert (
        cues("srt", segments) == cues("vtt", segments) == [(0, 1000, '"a b c'), (1000, 2000, "d")]
    )


@pytest.mark.parametrize("limits", [None, LineLimits(42)])
def test_no_cue_spans_a_long_silence(limits):
    within = [spoken((" One", 0, 1), (" two.", 1.5, 2), (" Three.", 22, 23))]
    between = [segment(0, 2, " One two."), segment(22, 23, " Three.")]
    wanted = [(0, 2000, "One two."), (22000, 23000, "Three.")]
    assert cues("srt", within, limits) == cues("srt", between, limits) == wanted


def test_a_full_cue_is_cut_at_its_words_times():
    words = spoken((" Ask", 0, 1), (" not,", 1, 1.5), (" what", 3, 3.25), (" for?", 3.25, 4))
    assert cues("vtt", [words], LineLimits(10, 1)) == [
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
        limits = LineLimits(draw.randrange(4, 50), draw.randrange(1, 4))
        found = cues(name, segments, limits)
        times = [time for start, end, _ in found for time in (start, end)]
        assert all(a <= b for a, b in pairwise([0, *times, round(1000 * now)]))
        for start, end, text in found:
            assert end > start
            assert len(text.split("\n")) <= limits.count
            assert all(columns(line) <= limits.width for line in text.split("\n"))
        shown, said = "".join(text for *_, text in found), "".join(s.text for s in segments)
        assert "".join(shown.split()) == "".join(said.split())
