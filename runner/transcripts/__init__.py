"""Segments as text, JSON, subtitles or a table, written as they come.

segments     what a transcript is made of
formats      a writer for each file format
rules        what subtitles must keep to
subtitles    segments into cues, by way of `cutting` under timing rules, and `wrapping` into lines
transcript   a whole transcript, and reading one back from JSON
"""

from runner.transcripts.formats import FORMATS, Writer, render
from runner.transcripts.rules import SubtitleRules
from runner.transcripts.segments import Summary

__all__ = ["FORMATS", "SubtitleRules", "Summary", "Writer", "render"]
