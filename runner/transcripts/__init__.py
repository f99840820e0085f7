"""Segments as text, JSON, subtitles or a table, written as they come."""

from runner.transcripts.formats import FORMATS, Summary, Writer, render, summarise
from runner.transcripts.subtitles import LineLimits

__all__ = ["FORMATS", "LineLimits", "Summary", "Writer", "render", "summarise"]
