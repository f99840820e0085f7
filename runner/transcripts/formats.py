"""The output formats. A new one is a `Writer` and a row of `FORMATS`."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

from runner.errors import UsageError
from runner.transcripts.rules import LONG_PAUSE, SubtitleRules
from runner.transcripts.segments import Segment, Summary
from runner.transcripts.subtitles import Cue, Cues, TimedCues
from runner.transcripts.wrapping import ends_sentence, one_line

JSON_VERSION = 1


def segment_fields(segment: Segment) -> dict[str, Any]:
    """A segment as openai-whisper's JSON has it. What was not asked for is left out."""
    return asdict(segment, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})


class Writer:
    """One transcript: `add` each segment, then `end`. Both return the text to append.

    `rules` are for subtitles. `label` names the recording where several share one stream.
    """

    suffix: ClassVar[str]
    media_type: ClassVar[str]
    shares_stream: ClassVar[bool] = False  # whether several transcripts can follow each other

    def __init__(self, rules: SubtitleRules | None = None, label: str | None = None) -> None:
        self._rules = rules or SubtitleRules()
        self._label = label
        self._begun = False
        self._last: Segment | None = None  # the one before that being written

    def add(self, segment: Segment) -> str:
        text = self._opening(segment) + self._entry(segment)
        self._last = segment
        return text

    def end(self, summary: Summary) -> str:
        return self._opening(None) + self._closing(summary)

    def shortfalls(self) -> list[str]:
        """After `end`: where the result is not as asked."""
        return []

    def _opening(self, first: Segment | None) -> str:
        """The header waits for some content, so that an unreadable recording writes nothing."""
        begun, self._begun = self._begun, True
        return "" if begun else self._header(first)

    def _header(self, first: Segment | None) -> str:
        return ""

    def _entry(self, segment: Segment) -> str:
        raise NotImplementedError

    def _closing(self, summary: Summary) -> str:
        return ""

    def _json_line(self, fields: dict[str, Any]) -> str:
        labelled = fields if self._label is None else {"file": self._label, **fields}
        line = json.dumps(labelled, ensure_ascii=False, allow_nan=False)
        # JSON allows these raw, but many readers split lines at them.
        return re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", line) + "\n"


class _Text(Writer):
    suffix, media_type, shares_stream = ".txt", "text/plain", True

    def _header(self, first: Segment | None) -> str:
        return "" if self._label is None else f"==> {one_line(self._label)} <==\n"

    def _entry(self, segment: Segment) -> str:
        line = one_line(segment.text)
        name = f"{one_line(segment.speaker)}: " if segment.speaker else ""
        return f"{name}{line}\n" if line else ""


class _Markdown(Writer):
    """Paragraphs, each headed by its time code and speaker."""

    suffix, media_type, shares_stream = ".md", "text/markdown", True

    # Seconds after which a paragraph ends: with its sentence, and at any rate.
    _LONG, _LONGEST = 40, 90
    _MARKUP = re.compile(r"[\\`*\[\]<>&~|$#]|(?<![^\W_])_|_(?![^\W_])")
    _began = 0.0  # the paragraph

    def _header(self, first: Segment | None) -> str:
        return "" if self._label is None else f"\n# {self._escaped(self._label)}\n\n"

    def _entry(self, segment: Segment) -> str:
        text, last = self._escaped(segment.text), self._last
        if last and last.speaker == segment.speaker and segment.start - last.end <= LONG_PAUSE:
            longest = self._LONG if ends_sentence(last.text.rpartition(" ")[2]) else self._LONGEST
            if segment.start - self._began < longest:
                return " " * segment.text[:1].isspace() + text
        self._began = segment.start
        name = f" {self._escaped(segment.speaker)}:" if segment.speaker else ""
        return "\n\n" * bool(last) + f"**[{_clock(int(segment.start))}]{name}** {text}"

    def _closing(self, summary: Summary) -> str:
        return "\n" if self._last else ""

    def _escaped(self, text: str) -> str:
        return self._MARKUP.sub(r"\\\g<0>", one_line(text))


class _Held(Writer):
    """Written only at the end."""

    def __init__(self, rules: SubtitleRules | None = None, label: str | None = None) -> None:
        super().__init__(rules, label)
        self._segments: list[Segment] = []

    def _entry(self, segment: Segment) -> str:
        self._segments.append(segment)
        return ""


class _Json(_Held):
    suffix, media_type, shares_stream = ".json", "application/json", True

    def _closing(self, summary: Summary) -> str:
        text = "".join(segment.text for segment in self._segments)
        segments = [segment_fields(segment) for segment in self._segments]
        whole = {"text": text, "segments": segments, **summary, "version": JSON_VERSION}
        return self._json_line(whole)


class _JsonLines(Writer):
    suffix, media_type, shares_stream = ".jsonl", "application/jsonl", True

    def _entry(self, segment: Segment) -> str:
        return self._json_line(segment_fields(segment))


class _Rttm(_Held):
    """Who spoke when: the diariser's turns, or else the segments."""

    suffix, media_type, shares_stream = ".rttm", "text/plain", True

    def _closing(self, summary: Summary) -> str:
        turns = summary.get("turns")
        if turns is None:
            turns = [vars(segment) for segment in self._segments]
        if not all(turn["speaker"] for turn in turns):
            raise UsageError("rttm lists speakers, and this transcript has none; diarize it")
        recording = self._field(summary.get("recording") or "recording")
        return "".join(
            f"SPEAKER {recording} 1 {turn['start']:.3f} {turn['end'] - turn['start']:.3f} "
            f"<NA> <NA> {self._field(turn['speaker'])} <NA> <NA>\n"
            for turn in turns
        )

    def _field(self, text: str) -> str:
        return one_line(text).replace(" ", "_").replace('"', "'") or "_"


class _Tsv(Writer):
    suffix, media_type = ".tsv", "text/tab-separated-values"

    _speakers = False  # whether they have a column

    def _header(self, first: Segment | None) -> str:
        self._speakers = bool(first and first.speaker)
        return "start\tend\ttext" + "\tspeaker" * self._speakers + "\n"

    def _entry(self, segment: Segment) -> str:
        start, end = round(segment.start * 1000), round(segment.end * 1000)
        speaker = f"\t{self._cell(segment.speaker or '')}" if self._speakers else ""
        return f"{start}\t{max(end, start + 1)}\t{self._cell(segment.text)}{speaker}\n"

    def _cell(self, text: str) -> str:
        text = one_line(text)
        if text.startswith('"'):  # a reader would take it for quoting, and swallow later rows
            return '"' + text.replace('"', '""') + '"'
        return text


class SubtitleWriter(Writer):
    _TICKS_PER_SECOND = 1000
    _NAMES_IN_TEXT = False

    def __init__(self, rules: SubtitleRules | None = None, label: str | None = None) -> None:
        super().__init__(rules, label)
        kind = TimedCues if self._rules.timed else Cues
        self._cues = kind(self._rules, self._TICKS_PER_SECOND, self._NAMES_IN_TEXT)

    def shortfalls(self) -> list[str]:
        return self._cues.shortfalls()

    def _entry(self, segment: Segment) -> str:
        return "".join(map(self._spelt, self._cues.add(segment)))

    def _closing(self, summary: Summary) -> str:
        return "".join(map(self._spelt, self._cues.end(summary.get("duration"))))

    def _spelt(self, cue: Cue) -> str:
        raise NotImplementedError


class _Srt(SubtitleWriter):
    suffix, media_type = ".srt", "application/x-subrip"

    _NAMES_IN_TEXT = True
    # SRT has no escapes. An invisible word joiner breaks up what would be read as a timing arrow,
    # a tag or an override code, and the text looks the same.
    _MARKUP = re.compile(r"(?<=--)(?=>)|(?<=<)(?=/?[A-Za-z])|(?<=\{)(?=\\|[A-Za-z]:)")
    _count = 0

    def _spelt(self, cue: Cue) -> str:
        self._count += 1
        text = self._MARKUP.sub("\u2060", cue.text)
        return f"{self._count}\n{_timing(cue, ',')}\n{text}\n\n"


class _Vtt(SubtitleWriter):
    suffix, media_type = ".vtt", "text/vtt"

    _ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})

    def _header(self, first: Segment | None) -> str:
        return "WEBVTT\n\n"

    def _spelt(self, cue: Cue) -> str:
        # A name that ended in two hyphens would make a timing arrow of the tag's end.
        name = one_line(cue.speaker or "").translate(self._ESCAPES).replace("--", "-&#45;")
        voice = f"<v {name}>" if name else ""
        return f"{_timing(cue, '.')}\n{voice}{cue.text.translate(self._ESCAPES)}\n\n"


class _Ass(SubtitleWriter):
    suffix, media_type = ".ass", "text/x-ssa"

    _TICKS_PER_SECOND = 100
    # libass's escapes for braces. It has none for a backslash, which a word joiner makes harmless.
    _ESCAPES = str.maketrans({"\\": "\\\u2060", "{": "\\{", "}": "\\}", "\n": "\\N"})

    def _header(self, first: Segment | None) -> str:
        return (
            "[Script Info]\nScriptType: v4.00+\nPlayResX: 1920\nPlayResY: 1080\n"
            "ScaledBorderAndShadow: yes\n\n[V4+ Styles]\n"
            "Format: Name, Fontname, Fontsize, PrimaryColour, SecondaryColour, OutlineColour, "
            "BackColour, Bold, Italic, Underline, StrikeOut, ScaleX, ScaleY, Spacing, Angle, "
            "BorderStyle, Outline, Shadow, Alignment, MarginL, MarginR, MarginV, Encoding\n"
            "Style: Default,Arial,60,&H00FFFFFF,&H000000FF,&H00000000,&H80000000,"
            "0,0,0,0,100,100,0,0,1,3,1,2,96,96,54,1\n\n[Events]\n"
            "Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text\n"
        )

    def _spelt(self, cue: Cue) -> str:
        start, end = (f"{_clock(at // 100, 1)}.{at % 100:02}" for at in (cue.start, cue.end))
        name = one_line(cue.speaker or "").replace(",", ";")
        text = cue.text.translate(self._ESCAPES)
        return f"Dialogue: 0,{start},{end},Default,{name},0,0,0,,{text}\n"


def _clock(seconds: int, hour_digits: int = 2) -> str:
    return f"{seconds // 3600:0{hour_digits}}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _timing(cue: Cue, point: str) -> str:
    return " --> ".join(f"{_clock(ms // 1000)}{point}{ms % 1000:03}" for ms in (cue.start, cue.end))


FORMATS: dict[str, type[Writer]] = {
    "text": _Text,
    "md": _Markdown,
    "json": _Json,
    "jsonl": _JsonLines,
    "srt": _Srt,
    "vtt": _Vtt,
    "ass": _Ass,
    "tsv": _Tsv,
    "rttm": _Rttm,
}


def format_named(name: str) -> str:
    """A key of `FORMATS`, from that or from the format's suffix."""
    if found := name if name in FORMATS else format_of(f"a.{name}"):
        return found
    raise UsageError(f"unknown format {name!r:.40}; choose from {', '.join(FORMATS)}")


def format_of(path: str) -> str | None:
    """The format that a file's suffix names."""
    suffix = Path(path).suffix.lower()
    return next((name for name, writer in FORMATS.items() if writer.suffix == suffix), None)


def is_subtitles(name: str) -> bool:
    return issubclass(FORMATS[name], SubtitleWriter)


def render(writer: Writer, segments: Iterable[Segment], summary: Summary) -> Iterator[str]:
    """The pieces of a transcript that is already whole."""
    yield from map(writer.add, segments)
    yield writer.end(summary)
