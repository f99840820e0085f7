"""A whole transcript: writing it in any format, and reading it back from JSON."""

import json
import os
import warnings
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, BinaryIO

from runner.audio.options import MAX_SECONDS
from runner.errors import InputError, RunnerWarning, UsageError
from runner.files import atomic_write
from runner.finite_json import FINITE_JSON
from runner.transcripts.formats import (
    FORMATS,
    JSON_VERSION,
    format_named,
    format_of,
    is_subtitles,
    render,
)
from runner.transcripts.rules import SubtitleRules
from runner.transcripts.segments import Segment, Summary, Word

MAX_BYTES = 256 << 20  # some 200 hours with word times

_SCORES = ("temperature", "avg_logprob", "compression_ratio", "no_speech_prob")


@dataclass(frozen=True)
class Transcript:
    """`summary` has the JSON transcript's other fields, such as `language` and `duration`."""

    segments: list[Segment]
    summary: Summary = field(default_factory=dict)

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments)

    def render(self, format: str = "text", **rules: Any) -> str:
        """The keywords are the subtitle rules, such as `broadcast` and `max_line_width`."""
        name, chosen = format_named(format), SubtitleRules(**rules)
        if chosen and not is_subtitles(name):
            raise UsageError(f"these rules are for subtitles (srt, vtt or ass), not for {name}")
        writer = FORMATS[name](chosen)
        text = "".join(render(writer, self.segments, self.summary))
        if shortfalls := writer.shortfalls():
            warnings.warn("; ".join(shortfalls), RunnerWarning, stacklevel=2)
        return text

    def save(self, path: str | os.PathLike[str], format: str | None = None, **rules: Any) -> None:
        """In the format that the suffix names, unless one is given."""
        if (format := format or format_of(os.fspath(path))) is None:
            raise UsageError(f"the suffix of {path} names no format; give one")
        text = self.render(format, **rules)
        with atomic_write(path) as file:
            file.write(text.encode(errors="backslashreplace"))


def load_transcript(source: str | os.PathLike[str] | BinaryIO) -> Transcript:
    """Read a `json` or `jsonl` transcript: any release's, or openai-whisper's."""
    is_path = isinstance(source, str | os.PathLike)
    name = source if is_path else getattr(source, "name", "the input")
    try:
        if isinstance(source, str | os.PathLike):
            with Path(source).open("rb") as file:
                data = file.read(MAX_BYTES + 1)
        else:
            data = source.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
        if not data and str(name).endswith(".jsonl"):  # of a recording with no speech
            return Transcript([])
        return _transcript(_parsed(data.decode(json.detect_encoding(data))))
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror or error}") from error
    except UnicodeDecodeError:
        raise InputError(f"cannot read {name}: it is not a JSON transcript in UTF-8") from None
    except json.JSONDecodeError as error:
        where = f"{error.msg}: line {error.lineno}, column {error.colno}"
        problem = f"it is damaged, or not JSON ({where}); `format='json'` makes a transcript"
        raise InputError(f"cannot read {name}: {problem}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot read {name}: {error}") from None


def _parsed(text: str) -> Any:
    """One object; or lines of segments, as if they were one."""
    values: list[Any] = []
    at = 0
    while not values or at < len(text):
        value, at = FINITE_JSON.raw_decode(text, _after_space(text, at))
        values.append(value)
        at = _after_space(text, at)
    if not all(isinstance(value, dict) for value in values):
        raise ValueError("it is not a transcript: it holds no JSON object")
    lines = "start" in values[0]
    if len(values) > 1 and not (lines and all(v.get("file") == value.get("file") for v in values)):
        raise ValueError("it holds several transcripts; give each a file of its own")
    return {"segments": values} if lines else values[0]


def _after_space(text: str, at: int) -> int:
    while text[at : at + 1].isspace():
        at += 1
    return at


def _transcript(stored: dict[str, Any]) -> Transcript:
    if "segments" not in stored and isinstance(kind := stored.get("format"), str):
        raise ValueError(f"it is no transcript: its format is {kind!r:.40}")
    version = _take(stored, "version", int, "the transcript", 1)  # 0.1.0 wrote none
    if version > JSON_VERSION:
        raise ValueError(
            f"it is from a newer runner (version {version} of the transcript; "
            f"this reads {JSON_VERSION}).\nUpgrade runner."
        )
    listed = _take(stored, "segments", list, "the transcript")
    segments = [_segment(each, index) for index, each in enumerate(listed)]
    _take(stored, "duration", float, "the transcript", None)
    _take(stored, "recording", str, "the transcript", None)
    for index, turn in enumerate(_take(stored, "turns", list, "the transcript", ())):
        _times(turn, f"turn {index}")
        _take(turn, "speaker", str, f"turn {index}")
    derived = ("text", "segments", "version")
    summary = {name: value for name, value in stored.items() if name not in derived}
    return Transcript(sorted(segments, key=lambda segment: segment.start), summary)


def _segment(stored: Any, index: int) -> Segment:
    where = f"segment {index}"
    start, end = _times(stored, where)
    words = _take(stored, "words", list, where, None)
    labels = (each.name for each in fields(Segment) if each.type == str | None)
    return Segment(
        id=_take(stored, "id", int, where, index),
        seek=_take(stored, "seek", int, where, 0),
        start=start,
        end=end,
        text=_take(stored, "text", str, where),
        tokens=tuple(_take(stored, "tokens", list, where, ())),
        words=None if words is None else tuple(_word(word, f"a word of {where}") for word in words),
        **{name: _take(stored, name, float, where, 0.0) for name in _SCORES},
        **{name: _take(stored, name, str, where, None) for name in labels},
    )


def _word(stored: Any, where: str) -> Word:
    start, end = _times(stored, where)
    probability = _take(stored, "probability", float, where, 1.0)
    speaker = _take(stored, "speaker", str, where, None)
    return Word(_take(stored, "word", str, where), start, end, probability, speaker)


def _times(stored: Any, where: str) -> tuple[float, float]:
    start, end = (_take(stored, name, float, where) for name in ("start", "end"))
    if not 0 <= start <= end <= 2 * MAX_SECONDS:
        raise ValueError(f"{where} cannot run from {start!r:.20} to {end!r:.20} s")
    return start, end


def _take(stored: Any, name: str, kind: type, where: str, *default: Any) -> Any:
    """A field of that kind, which may be absent or null if it has a default."""
    value = stored.get(name) if isinstance(stored, dict) else None
    if value is None and default:
        return default[0]
    if type(value) is kind or (kind is float and type(value) is int and abs(value) < 2**63):
        return value
    noun = {int: "a whole number", float: "a number", str: "text", list: "a list"}[kind]
    raise ValueError(f'{where} needs {noun} as its "{name}"')
