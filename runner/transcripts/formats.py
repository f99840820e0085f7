"""The output formats. A new one is a `Writer` and a row of `FORMATS`."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any, ClassVar

from runner.transcripts.segments import Segment, Summary
from runner.transcripts.subtitles import Cue, Cues, LineLimits
from runner.transcripts.wrapping import one_line


def segment_fields(segment: Segment) -> dict[str, Any]:
    """A segment as openai-whisper's JSON has it. What was not asked for is left out."""
    return asdict(segment, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None})


class Writer:
    """One transcript: `add` each segment, then `end`. Both return the text to append.

    `limits` is for subtitles. `label` names the recording where several share one stream.
    """

    suffix: ClassVar[str]
    media_type: ClassVar[str]

    def __init__(self, limits: LineLimits | None = None, label: str | None = None) -> None:
        self._cues = Cues(limits)
        self._label = label
        self._begun = False

    def add(self, segment: Segment) -> str:
        return self._opening() + self._entry(segment)

    def end(self, summary: Summary) -> str:
        return self._opening()

    def _opening(self) -> str:
        """The header waits for some content, so that an unreadable recording writes nothing."""
        begun, self._begun = self._begun, True
        return "" if begun else self._header()

    def _header(self) -> str:
        return ""

    def _entry(self, segment: Segment) -> str:
        raise NotImplementedError

    def _json_line(self, fields: dict[str, Any]) -> str:
        labelled = fields if self._label is None else {"file": self._label, **fields}
        line = json.dumps(labelled, ensure_ascii=False, allow_nan=False)
        # JSON allows these raw, but many readers split lines at them.
        return re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", line) + "\n"


class _Text(Writer):
    suffix, media_type = ".txt", "text/plain"

    def _header(self) -> str:
        return "" if self._label is None else f"==> {one_line(self._label)} <==\n"

    def _entry(self, segment: Segment) -> str:
        line = one_line(segment.text)
        return f"{line}\n" if line else ""


class _Json(Writer):
    """Held until the end, since half an object is of no use to its reader."""

    suffix, media_type = ".json", "application/json"

    def __init__(self, limits: LineLimits | None = None, label: str | None = None) -> None:
        super().__init__(limits, label)
        self._segments: list[Segment] = []

    def _entry(self, segment: Segment) -> str:
        self._segments.append(segment)
        return ""

    def end(self, summary: Summary) -> str:
        text = "".join(segment.text for segment in self._segments)
        segments = [segment_fields(segment) for segment in self._segments]
        return self._json_line({"text": text, "segments": segments, **summary})


class _JsonLines(Writer):
    suffix, media_type = ".jsonl", "application/jsonl"

    def _entry(self, segment: Segment) -> str:
        return self._json_line(segment_fields(segment))


class _Srt(Writer):
    suffix, media_type = ".srt", "application/x-subrip"

    # SRT has no escapes. An invisible word joiner breaks up what would be read as a timing arrow,
    # a tag or an override code, and the text looks the same.
    _MARKUP = re.compile(r"(?<=--)(?=>)|(?<=<)(?=/?[A-Za-z])|(?<=\{)(?=\\|[A-Za-z]:)")

    def _entry(self, segment: Segment) -> str:
        return "".join(
            "\n".join(
                [str(cue.number), _timing(cue, ","), self._MARKUP.sub("\u2060", cue.text), "\n"]
            )
            for cue in self._cues.of(segment)
        )


class _Vtt(Writer):
    suffix, media_type = ".vtt", "text/vtt"

    _ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})

    def _header(self) -> str:
        return "WEBVTT\n\n"

    def _entry(self, segment: Segment) -> str:
        cues = self._cues.of(segment)
        return "".join(f"{_timing(c, '.')}\n{c.text.translate(self._ESCAPES)}\n\n" for c in cues)


class _Tsv(Writer):
    suffix, media_type = ".tsv", "text/tab-separated-values"

    def _header(self) -> str:
        return "start\tend\ttext\n"

    def _entry(self, segment: Segment) -> str:
        start, end = round(segment.start * 1000), round(segment.end * 1000)
        text = one_line(segment.text)
        if text.startswith('"'):  # a reader would take it for quoting, and swallow later rows
            text = '"' + text.replace('"', '""') + '"'
        return f"{start}\t{max(end, start + 1)}\t{text}\n"


def _timing(cue: Cue, point: str) -> str:
    return " --> ".join(
        f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{point}{ms % 1000:03}"
        for ms in (cue.start, cue.end)
    )


FORMATS: dict[str, type[Writer]] = {
    "text": _Text,
    "json": _Json,
    "jsonl": _JsonLines,
    "srt": _Srt,
    "vtt": _Vtt,
    "tsv": _Tsv,
}


def render(writer: Writer, segments: Iterable[Segment], summary: Summary) -> Iterator[str]:
    """The pieces of a transcript that is already whole."""
    yield from map(writer.add, segments)
    yield writer.end(summary)
