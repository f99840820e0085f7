"""Where to cut one speaker's words into cues under timing rules: the cheapest way as a whole."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from runner.transcripts.rules import SubtitleRules
from runner.transcripts.wrapping import columns, ends_clause, ends_sentence, wrap

# What a cue costs, by where it ends. A pause there takes up to _PAUSE off.
_AFTER_SENTENCE, _AFTER_CLAUSE, _AFTER_WORD, _AFTER_LABEL = 0.0, 0.8, 2.5, 1000.0
_PAUSE, _CLEAR_PAUSE = 1.5, 0.4  # cost, seconds
_AFTER_SMALL_WORD, _SMALL_WORD = 0.5, 3  # more, and columns: it likely belongs with the next
_CUE = 1.0
_SENTENCE_INSIDE = 1.5  # more than a cue, so that sentences share one only to meet a rule
_SILENCE_INSIDE = 2.0  # a second, beyond a clear pause
_TOO_SHORT = 20.0
_TOO_FAST = 6.0  # at twice the reading speed
_UNEVEN = 0.6  # times the squared share of the cue's room that is filled, so that cues are alike


class Piece(NamedTuple):
    """A word, or as much of a script without spaces as must stay on one line."""

    text: str  # with the space after it, if any
    start: float
    end: float
    is_label: bool = False  # it names the speaker


def cut(pieces: Sequence[Piece], next_start: float, rules: SubtitleRules) -> list[Sequence[Piece]]:
    """The pieces of each cue. Something else is said at `next_start`."""
    width, longest = rules.max_line_width or math.inf, rules.max_duration or math.inf
    starts = [*(piece.start for piece in pieces), next_start]
    pauses = [after - piece.end for piece, after in zip(pieces, starts[1:], strict=True)]
    endings = [_ending_cost(*pair) for pair in zip(pieces, pauses, strict=True)]
    passings = [_passing_cost(*pair) for pair in zip(pieces, pauses, strict=True)]
    sizes = [columns(piece.text) for piece in pieces]
    # For each count of pieces: the cost of cutting them, and where their last cue starts.
    best = [(0.0, 0)] + [(math.inf, 0)] * len(pieces)
    for first, start in enumerate(starts[:-1]):
        lines, used, characters, cost = 1, 0, 0, best[first][0] + _CUE
        for last in range(first, len(pieces)):
            piece = pieces[last]
            if used and used + sizes[last] - piece.text.endswith(" ") > width:
                lines, used = lines + 1, 0
            used, characters = used + sizes[last], characters + len(piece.text)
            overlong = piece.end - start > longest and not pieces[last - 1].is_label
            if last > first and (lines > rules.line_count or overlong):
                break
            filled = max(characters / width / rules.line_count, (piece.end - start) / longest)
            room = min(starts[last + 1] - (rules.min_gap or 0) - start, longest)
            own = endings[last] + _UNEVEN * filled**2 + _haste_cost(characters, room, rules)
            best[last + 1] = min(best[last + 1], (cost + own, first))
            cost += passings[last]
    cues, end = [], len(pieces)
    while end:
        cues.append(pieces[best[end][1] : end])
        end = best[end][1]
    return cues[::-1]


def lay_out(pieces: Sequence[Piece], rules: SubtitleRules) -> str:
    """One cue's lines: even ones, or full ones where only those are few enough."""
    text, width = "".join(piece.text for piece in pieces).rstrip(" "), rules.max_line_width
    if width is None:
        return text
    if len(lines := wrap(text, width)) > rules.line_count:
        lines = [pieces[0].text]
        for piece in pieces[1:]:
            if columns(lines[-1] + piece.text.rstrip(" ")) > width:
                lines.append("")
            lines[-1] += piece.text
    return "\n".join(line.rstrip(" ") for line in lines)


def _ending_cost(piece: Piece, pause: float) -> float:
    if piece.is_label:
        return _AFTER_LABEL
    if ends_sentence(piece.text):
        return _AFTER_SENTENCE
    share = min(max(pause, 0) / _CLEAR_PAUSE, 1)
    if ends_clause(piece.text):
        return _AFTER_CLAUSE * (1 - share / 2)
    small = piece.text.endswith(" ") and columns(piece.text) <= _SMALL_WORD + 1
    return _AFTER_WORD + _AFTER_SMALL_WORD * small - _PAUSE * share


def _passing_cost(piece: Piece, pause: float) -> float:
    """Of going on in the same cue."""
    silence = max(pause - _CLEAR_PAUSE, 0)
    return _SENTENCE_INSIDE * ends_sentence(piece.text) + _SILENCE_INSIDE * silence


def _haste_cost(characters: int, room: float, rules: SubtitleRules) -> float:
    """Of a cue that can stay up for `room` seconds."""
    room = max(room, 0.01)
    speed = characters / room / (rules.max_cps or math.inf)
    return _TOO_SHORT * (room < (rules.min_duration or 0)) + _TOO_FAST * min(max(speed - 1, 0), 3)
