"""Holding a window's text to its audio: what to keep, what to drop, and what to decode again.

Segment times and tokens a second screen every window. One that fails the screen is aligned, and
judged by its words.
"""

import math
import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from runner.speech import thresholds
from runner.speech.decoding import DecodingResult
from runner.speech.drafts import Draft
from runner.speech.windows import Span, Window
from runner.transcripts.segments import Segment


class Retry(NamedTuple):
    """Audio to decode again, a part at a time, and the text that it has so far."""

    parts: list[Window]
    drafts: list[Draft]
    sparse: bool  # whether that text is right as far as it goes
    continues: bool  # whether it only goes on from where the model stopped

    def is_better(self, found: Sequence[Segment], old: Sequence[Segment]) -> bool:
        """Nothing is never better than some text."""
        return _length(found) > (thresholds.MORE_TEXT * _length(old) if self.sparse else 0)


def passes_screen(window: Window, drafts: Sequence[Draft], result: DecodingResult) -> bool:
    if result.repetitive or not result.ended or len(window.stretches) > 1:
        return False
    doubtful = (
        not draft.closed
        or draft.logprob < thresholds.UNSURE_LOGPROB
        or lacks_speech(window, draft)
        or _is_dense(window, draft)
        for draft in drafts
    )
    return is_covered(window, drafts) and not (any(doubtful) or _repeats(drafts))


def is_covered(window: Window, drafts: Sequence[Draft]) -> bool:
    """Whether all of its speech has text, and enough of it."""
    holes = (_has_speech(window, gap) for gap in _gaps(window, drafts))
    return not (any(holes) or any(_is_sparse(window, draft) for draft in drafts))


def review(
    window: Window,
    decoded: Sequence[Draft],
    drafts: Sequence[Draft],
    result: DecodingResult,
    in_hole: bool,
) -> tuple[list[Draft], list[Retry]]:
    """The drafts to keep, and the retries that the rest of the audio needs.

    `decoded` are all of the window's aligned drafts, and `drafts` those that are no hallucinations.
    """
    cut_off = decoded[-1:] if result.looped or (not result.ended and len(drafts) > 1) else []
    broken = _repeats(drafts) | {at for at, draft in enumerate(drafts) if draft in cut_off}
    sparse = {at for at, draft in enumerate(drafts) if _is_sparse(window, draft)}
    if len(broken | sparse) == len(drafts) and not is_splittable(window):
        broken = sparse = set()  # the same audio would only give the same text
    kept = [draft for at, draft in enumerate(drafts) if at not in broken | sparse]
    gaps = _gaps(window, kept)
    doubted: dict[Span, list[int]] = {gap: [] for gap in gaps}
    for at in sorted(broken | sparse):
        doubted[max(gaps, key=lambda gap: gap.overlap(drafts[at].start, drafts[at].end))].append(at)

    # Audio that drew a hallucination would draw more, so only speech beside that is a hole.
    holes = [gap for gap in _gaps(window, decoded) if _has_speech(window, gap)]
    song = any(_is_sung(window, draft) for draft in kept) or (in_hole and result.looped)
    retries = []
    for gap, own in doubted.items():
        lost_line = song and window.sound_in(*gap) >= thresholds.LEAST_SOUND_HOLE_S
        if not (own or lost_line or any(gap.overlap(*hole) > 0 for hole in holes)):
            continue
        part = window.part(*_without_remnants(window, gap))
        advanced = gap is gaps[-1] and gap.start >= thresholds.LEAST_ADVANCE_S
        # Whisper merges repeated phrases, loops on them, or stops after the first again and again;
        # but it gets each right when it is alone.
        stalled = not kept or (in_hole and not advanced)
        split = stalled or any(drafts[at].closed or result.looped for at in own)
        parts = [] if part is None else _at_pauses(part) if split else [part]
        parts = parts if kept or len(parts) > 1 else []
        retry = Retry(
            parts, [drafts[at] for at in own], not broken & set(own), advanced and not split
        )
        retries.append(retry)
    return kept, retries


def is_misplaced(
    window: Window, kept: Sequence[Draft], part: Window, found: Sequence[Draft]
) -> bool:
    """Whether what was `found` in a hole is already there, beside it, and only timed wrongly.

    Words that were truly said twice have speech under them both times.
    """
    letters = "".join(_words("".join(draft.text for draft in found)))
    middle = window.time_of((part.start + part.end) // 2)
    words = [word for draft in kept for word in draft.words]
    cut = sum(word.start < middle for word in words)
    runs = [words[at:cut] for at in range(cut)] + [
        words[cut : at + 1] for at in range(cut, len(words))
    ]
    return is_covered(part, found) and any(
        "".join(_words("".join(word.text for word in run))) == letters
        and window.speech_in(run[0].start, run[-1].end) < part.speech_in() / 3
        for run in runs
    )


def is_splittable(window: Window) -> bool:
    return len(_at_pauses(window)) > 1


def echoes(prompt: str, drafts: Sequence[Draft]) -> bool:
    """Whether a segment is all from the prompt, and so may have been copied rather than heard."""
    given = f" {' '.join(_words(prompt))} "
    return any(f" {' '.join(_words(draft.text))} " in given for draft in drafts)


def prompt_misled(prompted: Sequence[Draft], unprompted: Sequence[Draft], echo: bool) -> bool:
    """Whether the prompt hid speech, or, if the text `echo`es it, stood in for the speech."""
    if _length(unprompted) > thresholds.MORE_TEXT * _length(prompted):
        return True
    first, second = (_words("".join(d.text for d in each)) for each in (prompted, unprompted))
    agreement = SequenceMatcher(None, first, second, autojunk=False).ratio()
    return echo and agreement < thresholds.LEAST_AGREEMENT


def _length(texts: Sequence[Draft | Segment]) -> int:
    return sum(len(each.text) for each in texts)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _tokens(draft: Draft) -> int:
    """Those of its text, without the punctuation."""
    return sum(any(map(str.isalnum, piece)) for piece in draft.pieces)


def _has_speech(window: Window, gap: Span) -> bool:
    start = gap.start + thresholds.TIMESTAMP_SLACK_S * (gap.start > 0)
    end = gap.end - thresholds.TIMESTAMP_SLACK_S * (gap.end < window.duration)
    found = max(window.speech_in(start, end), window.likely_speech_in(start, end))
    return found >= thresholds.LEAST_HOLE_S


def lacks_speech(window: Window, draft: Draft) -> bool:
    slack = thresholds.TIMESTAMP_SLACK_S
    under = window.speech_in(draft.start - slack, draft.end + slack)
    needed = min(draft.end - draft.start, _tokens(draft) / thresholds.SPARSE)
    return under <= thresholds.LEAST_SPEECH_SHARE * needed


def _is_sung(window: Window, draft: Draft) -> bool:
    """Or at least lies over other sound than speech."""
    edges = draft.start, draft.end
    return lacks_speech(window, draft) and window.sound_in(*edges) > window.speech_in(*edges)


def _is_sparse(window: Window, draft: Draft) -> bool:
    """By a second of speech or more; or at all across a pause, which may part a short repeat."""
    needed = _tokens(draft) / thresholds.SPARSE
    if window.speech_in(draft.start, draft.end) > needed + 1:
        return True
    own = [
        phrase
        for phrase in window.phrases
        if window.speech_in(max(phrase.start, draft.start), min(phrase.end, draft.end))
        > thresholds.TIMESTAMP_SLACK_S
    ]
    if not any(b.start - a.end >= thresholds.LEAST_PAUSE_S for a, b in pairwise(own)):
        return False
    end = own[-1].end if own[-1].end < draft.end + thresholds.LEAST_HOLE_S else draft.end
    return window.speech_in(draft.start, end) > needed


def _is_dense(window: Window, draft: Draft) -> bool:
    """By two words or more, since the detector misses parts of words."""
    slack = thresholds.TIMESTAMP_SLACK_S
    room = thresholds.DENSE * window.sound_in(draft.start - slack, draft.end + slack)
    return len(draft.text.split()) >= room + 2


def without_hallucinations(window: Window, drafts: Sequence[Draft]) -> list[Draft]:
    """The model is sure of whatever it repeats, so a repeat goes where its first round went."""
    kept, invented = [], set()
    for draft in drafts:
        if _is_hallucination(window, draft) or (
            draft.text in invented and lacks_speech(window, draft)
        ):
            invented.add(draft.text)
        else:
            kept.append(draft)
    return kept


def _is_hallucination(window: Window, draft: Draft) -> bool:
    words = draft.words
    likelihood = fmean(math.log(max(word.probability, 1e-9)) for word in words)
    squeezed = _is_dense(window, draft) or 2 * sum(w.end <= w.start for w in words) >= len(words)
    if squeezed and min(likelihood, draft.logprob) < thresholds.DOUBTFUL_LOGPROB:
        return True
    if not lacks_speech(window, draft):
        return False
    if draft.logprob < thresholds.UNSURE_LOGPROB:
        return True
    distinct = {word.text.casefold().strip() for word in words if any(map(str.isalpha, word.text))}
    return _is_sung(window, draft) and len(distinct) < thresholds.LEAST_SUNG_WORDS


def _repeats(drafts: Sequence[Draft]) -> set[int]:
    """Those with a neighbour's very words. Only decoding each alone shows if they were said."""
    pairs = enumerate(pairwise(_words(draft.text) for draft in drafts))
    return {each for at, (first, second) in pairs if first == second for each in (at, at + 1)}


def _gaps(window: Window, drafts: Sequence[Draft]) -> list[Span]:
    """Before, between and after them; some may be empty."""
    edges = [0, *(time for draft in drafts for time in (draft.start, draft.end)), window.duration]
    return [
        Span(start, max(start, end)) for start, end in zip(edges[::2], edges[1::2], strict=True)
    ]


def _without_remnants(window: Window, gap: Span) -> Span:
    """Without the last or first sounds of a phrase that the text beside the gap has."""
    start, end = gap
    for phrase in window.phrases:
        if phrase.start < gap.start < phrase.end < gap.start + thresholds.LEAST_HOLE_S:
            start = phrase.end
        if gap.end - thresholds.LEAST_HOLE_S < phrase.start < gap.end < phrase.end:
            end = phrase.start
    return Span(start, end)


def _at_pauses(window: Window) -> list[Window]:
    """Split at its longer pauses, into parts that each hold some speech."""
    phrases = [each for each in window.phrases if each.length >= thresholds.LEAST_PAUSE_S]
    pauses = [after.start - before.end for before, after in pairwise(phrases)]
    if not pauses:
        return [window]
    return window.split(list(_grouped(phrases, min(max(pauses) / 2, thresholds.LEAST_SILENCE_S))))


def _grouped(phrases: Sequence[Span], least_pause: float) -> Iterator[Span]:
    start = phrases[0].start
    for before, after in pairwise(phrases):
        if after.start - before.end >= least_pause:
            yield Span(start, before.end)
            start = after.start
    yield Span(start, phrases[-1].end)
