"""From drafts on a window's clock to segments on the recording's, clear of the silences."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from runner.speech import thresholds
from runner.speech.drafts import Draft, DraftWord
from runner.speech.windows import SLACK, Span, Stretch, Window
from runner.transcripts.wrapping import ends_sentence


def place(window: Window, draft: Draft) -> Iterator[tuple[Draft, Stretch]]:
    """The draft, split where it would span a long silence, and the stretch of each part."""
    if not draft.words:
        yield _clear_of_silence(window, draft), _home(window.stretches, draft)
        return
    draft = _with_words_on_sound(window, draft)
    homes = [_home(window.stretches, word) for word in draft.words]
    edges = [at for at in range(1, len(homes)) if homes[at] != homes[at - 1]]
    for first, stop in pairwise([0, *edges]):
        part, draft = draft.split(stop - first)
        yield part, homes[first]
    yield draft, homes[-1]


def shortened(window: Window, draft: Draft, longest: float) -> list[Draft]:
    """An aligned draft, split at sentence ends, or else at pauses, until no part is longer."""

    def merit(at: int) -> tuple[bool, bool, float]:
        before, after = draft.words[at - 1 : at + 1]
        edges = before.end - thresholds.TIMESTAMP_SLACK_S, after.end
        pause = edges[1] - edges[0] - window.sound_in(*edges) >= thresholds.LEAST_PAUSE_S
        off_centre = abs(after.start - (draft.start + draft.end) / 2)
        return ends_sentence(before.text.strip()), pause, -off_centre

    cut = max(range(1, len(draft.words)), key=merit, default=0)
    if draft.end - draft.start <= longest or not cut or not any(merit(cut)[:2]):
        return [draft]
    return [part for half in draft.split(cut) for part in shortened(window, half, longest)]


def _home(stretches: Sequence[Stretch], timed: Draft | DraftWord) -> Stretch:
    return max(stretches, key=lambda stretch: stretch.span.overlap(timed.start, timed.end))


def _islands(window: Window) -> list[Span]:
    """The window's sound between silences, with the slack."""
    joined: list[Span] = []
    for phrase in window.phrases:
        if joined and phrase.start - joined[-1].end < thresholds.LEAST_SILENCE_S:
            phrase = Span(joined.pop().start, phrase.end)
        joined.append(phrase)
    return [Span(max(start - SLACK, 0), min(end + SLACK, window.duration)) for start, end in joined]


def _clear_of_silence(window: Window, draft: Draft) -> Draft:
    """Whisper often starts a segment where the last one ended, on the far side of a pause."""

    def has_words(island: Span) -> bool:
        """More than a click, or than the edge of a neighbour's word."""
        inside = window.sound_in(max(island.start, draft.start), min(island.end, draft.end))
        whole = inside == window.sound_in(*island)
        return inside > (thresholds.SHORTEST_SPEECH_S if whole else thresholds.TIMESTAMP_SLACK_S)

    islands = list(filter(has_words, _islands(window)))
    if not islands:
        return draft
    start, end = max(draft.start, islands[0].start), min(draft.end, islands[-1].end)
    return replace(draft, start=start, end=end)


def _with_words_on_sound(window: Window, draft: Draft) -> Draft:
    """Each word is held to one side of any silence that it reaches across, or moved out of it."""
    islands = _islands(window)
    nearest = max(islands, key=lambda island: island.overlap(draft.start, draft.end))
    shift = 0.0
    if not window.sound_in(draft.start - SLACK / 2, draft.end + SLACK / 2):  # all of it is adrift
        early = draft.start < nearest.start + SLACK
        shift = nearest.start + SLACK - draft.start if early else min(nearest.end - draft.end, 0)
    words = tuple(_on_one_island(window, islands, word, shift) for word in draft.words)
    return replace(draft, start=words[0].start, end=words[-1].end, words=words)


def _on_one_island(
    window: Window, islands: Sequence[Span], word: DraftWord, shift: float
) -> DraftWord:
    start, end = word.start + shift, word.end + shift

    def share(island: Span) -> tuple[float, float]:
        inside = window.sound_in(max(island.start, start), min(island.end, end))
        return inside, island.overlap(start, end)

    home = max(islands, key=share)
    start, end = (min(max(time, home.start), home.end) for time in (start, end))
    return replace(word, start=start, end=end)
