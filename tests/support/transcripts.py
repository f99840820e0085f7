"""Segments to write, and independent parsers to read them back."""

import html

import pysubs2
import srt
import webvtt

from runner.transcripts import FORMATS, render
from runner.transcripts.segments import Segment, Word

SUMMARY = {"language": "en", "duration": 9.0}


def segment(start, end, text, words=None, speaker=None):
    return Segment(0, 0, start, end, text, (1, 2), 0.0, -0.25, 1.5, 0.125, words, speaker)


def spoken(*timed, speaker=None):
    words = tuple(Word(text, start, end, 0.5, speaker) for text, start, end in timed)
    text = "".join(word.word for word in words)
    return segment(words[0].start, words[-1].end, text, words, speaker)


def paced(text, start, pace=0.4, speaker=None):
    """A word every `pace` seconds."""
    words = enumerate(text.split())
    times = ((f" {word}", start + at * pace, start + (at + 1) * pace) for at, word in words)
    return spoken(*times, speaker=speaker)


def written(name, segments, rules=None, summary=SUMMARY):
    return "".join(render(FORMATS[name](rules), segments, summary))


def cues(name, segments, rules=None, summary=SUMMARY):
    """(start ms, end ms, text) as an independent parser sees them."""
    text = written(name, segments, rules, summary)
    if name == "vtt":
        found = webvtt.from_string(text)
        return [(_ms(cue.start), _ms(cue.end), html.unescape(cue.text)) for cue in found]
    if name == "ass":
        return [(c.start, c.end, _unescaped(c.text)) for c in pysubs2.SSAFile.from_string(text)]
    found = list(srt.parse(text))
    assert [cue.index for cue in found] == list(range(1, len(found) + 1))
    assert srt.compose(found, reindex=False) == text
    return [(_ms(cue.start), _ms(cue.end), cue.content.replace("\u2060", "")) for cue in found]


def _ms(clock):
    hours, minutes, seconds = map(float, str(clock).split(":"))
    return round(1000 * (3600 * hours + 60 * minutes + seconds))


def _unescaped(ass):
    return ass.replace("\\N", "\n").replace("\\{", "{").replace("\\}", "}").replace("\u2060", "")
