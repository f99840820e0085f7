"""Segments as text, JSON, subtitles or a table, written as they come."""

from runner.transcripts.formats import FORMATS, Writer, render
from runner.transcripts.segments import Summary
from runner.transcripts.subtitles import LineLimits

__all__ = ["FORMATS", "LineLimits", "Summary", "Writer", "render"]
