"""Breaking text into even lines, in scripts with and without spaces."""

import re
import unicodedata
from itertools import pairwise

_CONTROLS = re.compile("[\0-\x08\x0e-\x1b\x7f-\x84\x86-\x9f]")  # those that are not white space
_JOINER = "\u200d"
# Thai and Lao vowels that are written before or after their consonant, and Khmer's and Burmese's
# signs that stack the next consonant.
_LEADS = _JOINER + "เแโใไເແໂໃໄ\u17d2\u1039"
_TRAILS = _JOINER + "ะาำๆະາຳໆ🏻🏼🏽🏾🏿"
_NEVER_FIRST = "ぁぃぅぇぉっゃゅょゎァィゥェォッャュョヮヵヶー々ゝゞヽヾ〜～"
_SENTENCE_ENDS = ".!?…。！？؟।"
_CLAUSE_ENDS = _SENTENCE_ENDS + ",;:、，；：،"
_CLOSERS = " \"'”’»)]」』）"
_ABBREVIATION = re.compile(r"\W*(Mrs?|Ms|Dr|Prof|St|Sra?|Mme|vs|(\w\.)*[A-HJ-Z]|(\w\.)+\w)\.")

# What a break costs, beside the squared share of each line that is left empty.
_AFTER_CLAUSE, _AT_SPACE, _BETWEEN_IDEOGRAPHS, _BEFORE_HIRAGANA, _IN_WORD = 0, 0.2, 0.25, 0.4, 100
_LINE = 2  # more than any tidiness is worth, so that lines are few


def one_line(text: str) -> str:
    """Without control characters, and with single spaces for tabs and line breaks."""
    return " ".join(_CONTROLS.sub("", text).split())


def columns(text: str) -> int:
    return sum(0 if _is_mark(char) else 2 if _is_wide(char) else 1 for char in text)


def ends_sentence(word: str) -> bool:
    word = word.rstrip(_CLOSERS)
    return word.endswith(tuple(_SENTENCE_ENDS)) and not _ABBREVIATION.fullmatch(word)


def ends_clause(word: str) -> bool:
    word = word.rstrip(_CLOSERS)
    return word.endswith((*_CLAUSE_ENDS, "—", "–")) and not _ABBREVIATION.fullmatch(word)


def unbreakable(text: str) -> list[str]:
    """`one_line` text, cut wherever a line may end. A space stays with the part before it."""
    parts = (units := _units(text))[:1]
    for before, after in pairwise(units):
        if _break_cost(before, after) < _IN_WORD / 2:
            parts.append(after)
        else:
            parts[-1] += after
    return parts


def wrap(text: str, width: int) -> list[str]:
    """The cheapest way to cut `one_line` text. A word is cut only if no line can hold it."""
    units = _units(text)
    sizes = [columns(unit) for unit in units]
    breaks = [*(_break_cost(*pair) for pair in pairwise(units)), 0]
    # For each count of units: the cost of laying them out, and where their last line starts.
    best = [(0.0, 0)]
    for end in range(1, len(units) + 1):
        used = -units[end - 1].endswith(" ")
        choices: list[tuple[float, int]] = []
        for start in reversed(range(end)):
            used += sizes[start]
            if used > width and choices:
                break
            cost = _LINE + (1 - used / width) ** 2 + breaks[end - 1]
            choices.append((best[start][0] + cost, start))
        best.append(min(choices))
    lines, end = [], len(units)
    while end:
        start = best[end][1]
        lines.append("".join(units[start:end]).rstrip(" "))
        end = start
    return lines[::-1]


def _units(text: str) -> list[str]:
    """What a reader sees as one character, each with the space after it, if any."""
    units: list[str] = []
    for char in text:
        last = units[-1][-1] if units else " "
        if last != " " and (char == " " or char in _TRAILS or last in _LEADS or _is_mark(char)):
            units[-1] += char
        else:
            units.append(char)
    return units


def _break_cost(before: str, after: str) -> float:
    left, right = before[0], after[0]
    if before.endswith(" "):
        if right in _CLAUSE_ENDS + "»":  # French sets these off with a space
            return _IN_WORD / 2
        return _AFTER_CLAUSE if left in _CLAUSE_ENDS else _AT_SPACE
    opens = unicodedata.category(left) in ("Ps", "Pi")
    closes = unicodedata.category(right) in ("Pe", "Pf", "Po") or right in _NEVER_FIRST
    if opens or closes:
        return 2 * _IN_WORD
    if not (_needs_no_spaces(left) or _needs_no_spaces(right)):
        return _IN_WORD
    if left in _CLAUSE_ENDS:
        return _AFTER_CLAUSE
    # Japanese words tend to begin with kanji or katakana, and to end in hiragana.
    if _is_hiragana(right):
        return _BEFORE_HIRAGANA
    return _AT_SPACE if _is_hiragana(left) else _BETWEEN_IDEOGRAPHS


def _is_mark(char: str) -> bool:
    return unicodedata.category(char) in ("Mn", "Mc", "Me", "Cf")


def _is_wide(char: str) -> bool:
    return unicodedata.east_asian_width(char) in ("W", "F")


def _is_hiragana(char: str) -> bool:
    return "\u3041" <= char <= "\u309f"


def _needs_no_spaces(char: str) -> bool:
    """Chinese, Japanese, and Tibetan after its syllable mark. Korean is wide but has spaces."""
    return char == "\u0f0b" or (_is_wide(char) and not "\uac00" <= char <= "\ud7a3")
