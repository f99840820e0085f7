import json
import random
import zlib
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pytest

import runner
from runner.jobs import journal as journal_module
from runner.jobs.journal import Journal, journal_path
from runner.speech.progress import Progress
from runner.transcripts import FORMATS, SubtitleRules, render
from runner.transcripts.segments import Update
from support import ROOT

# Left by a run with --word-timestamps that was killed after its third window.
SAMPLE = (ROOT / "tests" / "data" / "v1.journal").read_bytes()
HEADER, *LINES = SAMPLE.splitlines(keepends=True)
SETTINGS, STAMP = (json.loads(HEADER)[name] for name in ("settings", "input"))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    journal_path("a.srt").parent.mkdir()


def recovered(data, **changes):
    journal_path("a.srt").parent.mkdir(exist_ok=True)
    journal_path("a.srt").write_bytes(data)
    with closing(Journal("a.srt", SETTINGS | changes, STAMP)) as journal:
        journal.recover()
        return journal.last, list(journal.segments())


def test_an_earlier_releases_journal_can_be_resumed():
    assert json.loads(HEADER)["runner"] != runner.__version__
    last, segments = recovered(SAMPLE)
    assert [segment.id for segment in segments] == list(range(len(segments)))
    assert segments[0].text.startswith(" Hello and welcome")
    assert segments[0].words[0].word == " Hello"
    progress = Progress.restore(last.resume)
    assert (progress.segments, list(progress.spoken)) == (len(segments), ["en"])


@pytest.mark.parametrize(
    ("name", "default", "other"),
    [
        ("vad", True, False),
        ("seed", 0, 1),
        ("new", None, 2),
        ("new", False, True),
        ("new", (), "a"),
    ],
)
def test_an_option_that_a_journal_lacks_was_at_its_default(name, default, other):
    header = json.loads(HEADER)
    header["settings"].pop(name, None)
    older = json.dumps(header).encode() + b"\n" + b"".join(LINES)
    assert len(recovered(older, **{name: default})[1]) == 2
    assert recovered(older, **{name: other}) == (None, [])


def test_a_line_limit_that_a_journal_lacks_was_at_its_default():
    older = SAMPLE.replace(b'"limits": null', b'"limits": {"width": 42}')
    assert len(recovered(older, limits={"width": 42, "count": 2, "new": None})[1]) == 2
    for limits in (None, {"width": 40, "count": 2}, {"width": 42, "count": 1}):
        assert recovered(older, limits=limits) == (None, [])


def test_a_segment_field_that_a_journal_lacks_takes_its_default(monkeypatch):
    @dataclass(frozen=True)
    class Later(runner.Segment):
        mood: str | None = None

    monkeypatch.setattr(journal_module, "Segment", Later)
    assert [(segment.id, segment.mood) for segment in recovered(SAMPLE)[1]] == [
        (0, None),
        (1, None),
    ]


def test_a_journal_of_version_2_can_be_resumed():
    sample = (ROOT / "tests" / "data" / "v2.journal").read_bytes()
    header = json.loads(sample.splitlines()[0])
    journal_path("a.srt").write_bytes(sample)
    with closing(Journal("a.srt", header["settings"], header["input"])) as journal:
        journal.recover()
        progress, segments = Progress.restore(journal.last.resume), list(journal.segments())
    assert (header["version"], progress.heard, segments[0].language) == (2, ("en",), "en")
    assert (progress.segments, progress.skipped[0].reason) == (len(segments), "no speech")


def test_a_newer_version_is_refused_and_left_alone():
    newer = SAMPLE.replace(b'"version": 1', b'"version": 3')
    with pytest.raises(runner.InputError, match="from a newer runner"):
        recovered(newer)
    assert journal_path("a.srt").read_bytes() == newer


def test_a_torn_line_is_dropped_and_written_over():
    before = recovered(HEADER + LINES[0])[1]
    for cut in (1, 9, len(LINES[1]) // 2, len(LINES[1]) - 1):
        assert recovered(HEADER + LINES[0] + LINES[1][:cut])[1] == before
        with closing(Journal("a.srt", SETTINGS, STAMP)) as journal:
            journal.recover()
            journal.add(window := Update(before, {"next": 1}, None))
        assert recovered(Path(journal_path("a.srt")).read_bytes()) == (window, before * 2)


def test_damage_only_ever_shortens_what_is_recovered():
    draw, whole = random.Random(0), recovered(SAMPLE)[1]
    lengths = set()
    for _ in range(300):
        data, at = bytearray(SAMPLE), draw.randrange(len(SAMPLE))
        data[at : at + draw.choice([0, 1, 50])] = draw.randbytes(draw.choice([0, 1, 1, 50]))
        segments = recovered(data)[1]
        assert segments == whole[: len(segments)]
        lengths.add(len(segments))
    assert len(lengths) > 2


def test_wrong_values_under_a_right_checksum_never_crash_a_writer():
    draw = random.Random(0)
    junk = [None, True, -1, 10**400, 1e308, float("nan"), "", "x", [], [[]], {}, {"a": 1}]
    for _ in range(400):
        entry = holder = json.loads(LINES[0][9:])
        while True:
            key = draw.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (holder[key] and isinstance(holder[key], list | dict)) or draw.random() < 0.15:
                break
            holder = holder[key]
        holder[key] = draw.choice(junk)
        text = json.dumps(entry).encode()
        segments = recovered(HEADER + b"%08x %s\n" % (zlib.crc32(text), text))[1]
        for name in ("json", "srt", "tsv"):
            assert all(
                isinstance(piece, str)
                for piece in render(FORMATS[name](SubtitleRules(42)), segments, {})
            )


@pytest.mark.parametrize(
    "line", [b"[" * 100_000, b"x" * 10_000_000, b"\xff\xfe", b"[]", b"7"], ids=len
)
def test_outlandish_lines_count_for_nothing(line):
    assert recovered(line) == (None, [])
    assert recovered(HEADER + b"%08x %s\n" % (zlib.crc32(line), line)) == (None, [])
