"""The default mode: find the speech, pack it into windows, and account for each window's audio.

No window sees another's text, so none depends on its batch, and a loop cannot spread.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from runner.engine.whisper import EncodedWindow
from runner.speech import coverage, thresholds
from runner.speech.ahead import ReadAhead
from runner.speech.buffer import SampleBuffer
from runner.speech.context import Context
from runner.speech.decoding import DecodingResult, decode, decode_with_fallback
from runner.speech.drafts import Draft, split_at_timestamps
from runner.speech.evidence import likely_over_silence
from runner.speech.language import (
    Language,
    Languages,
    choose_for,
    detect_language,
    language_runs,
    spans_to_detect,
)
from runner.speech.placing import place, shortened
from runner.speech.progress import Progress, WindowResult, to_segment
from runner.speech.readers import Reader
from runner.speech.reading import find_windows
from runner.speech.skipped import find_skipped
from runner.speech.tasks import Future, Task
from runner.speech.timing import add_word_timestamps
from runner.speech.windows import Window
from runner.transcripts.segments import Segment

_THREADS = 2  # for `find_windows`, when reading ahead


class _Decoded(NamedTuple):
    window: Window
    language: Language
    result: DecodingResult
    drafts: list[Draft]
    screened: bool  # if so, the drafts account for the window; if not, they have been aligned


def transcribe_speech(
    context: Context, source: SampleBuffer | Reader, progress: Progress
) -> Generator[Future[WindowResult] | None, None, None]:
    """A task for each window; and now and then in a long silence, how far it has got.

    It gives None while the next is still being made in another thread or process.
    """
    with ExitStack() as stack:
        if isinstance(source, Reader):
            items: Iterator[Window | int] = source
        else:
            bins, threads = context.model.network.encoder.mel_bins, _THREADS * context.ahead
            items = find_windows(source, context.options, progress.position, bins, threads)
            items = stack.enter_context(closing(ReadAhead(items))) if threads else items
        heard = Future.of(progress.heard)
        while True:
            if isinstance(items, ReadAhead | Reader) and not items.ready:
                yield None
            elif (item := next(items, None)) is None:
                return
            elif isinstance(item, int):
                yield Future.of(WindowResult(item))
            else:
                before, heard = heard, Future[Languages]()
                yield Task(_transcribe_window(context, item, before, heard))


async def _transcribe_window(
    context: Context, window: Window, before: Future[Languages], after: Future[Languages]
) -> WindowResult:
    """`before` will hold the languages heard up to this window, which leaves its own in `after`."""
    parts = await _decode_by_language(context, window, before, after)
    segments: list[Segment] = []
    spoken = []
    for part in parts:
        segments += (own := await _account_for(context, part))
        spoken.append((part.language, sum(each.end - each.start for each in own)))
    segments.sort(key=lambda segment: segment.start)
    skipped = find_skipped(window, segments)
    return WindowResult(window.end, segments, spoken, after.result(), skipped, window.sound_in())


async def _decode_by_language(
    context: Context, window: Window, before: Future[Languages], after: Future[Languages]
) -> list[_Decoded]:
    """The window whole if it has one language, as most do; or else each run of one by itself."""
    with context.encode(window) as audio:
        if len(codes := context.options.languages) == 1:
            after.set(())
            return [await _decode(context, window, audio, Language(codes[0]))]
        spans = spans_to_detect(window)
        whole, *detections = await detect_language(context, audio, spans)
        heard = await before.wait()
        language, now_heard = choose_for(window, whole, heard)
        expected = () if heard else whole.candidates
        runs = language_runs(spans, detections, (*expected, *heard), language.code)
        if not runs:
            after.set(now_heard)
            return [await _decode(context, window, audio, language)]
    parts = []
    for part in window.split(runs):
        with context.encode(part) as audio:  # alone, it is named more surely
            [detection] = await detect_language(context, audio)
            own, heard = choose_for(part, detection, heard, expected)
            parts.append(await _decode(context, part, audio, own))
    after.set(heard)
    return parts


async def _decode(
    context: Context, window: Window, audio: EncodedWindow, language: Language
) -> _Decoded:
    """Decode a window, screen its text, and align it if there is a reason to."""
    options, until = context.options, window.speech_until(thresholds.LEAST_REST_S)
    prompt = context.model.prompt(options, language.code)
    result = await decode(context, audio, prompt, until)
    if options.initial_prompt:
        drafts = _drafts(context, window, result)
        echo = coverage.echoes(options.initial_prompt, drafts)
        if echo or not coverage.is_covered(window, drafts):
            bare = context.model.prompt(context.without_prompt().options, language.code)
            unprompted = await decode(context, audio, bare, until)
            if coverage.prompt_misled(drafts, _drafts(context, window, unprompted), echo):
                prompt, result = bare, unprompted
    # Sampling would lose a true repeat, and would only invent text where nobody speaks.
    if window.speech_in() and not (result.repetitive and coverage.is_splittable(window)):
        result = await decode_with_fallback(context, audio, prompt, until, first=result)

    drafts = _drafts(context, window, result)
    screened = coverage.passes_screen(window, drafts, result)
    overlong = any(each.end - each.start > _longest_segment(context) for each in drafts)
    if options.word_timestamps or overlong or not screened:
        drafts = await add_word_timestamps(context, audio, drafts, language.code, window.duration)
    return _Decoded(window, language, result, drafts, screened)


async def _account_for(
    context: Context, decoded: _Decoded, depth: int = 0, in_hole: bool = False
) -> list[Segment]:
    """Its segments, with those from decoding again whatever speech they leave uncovered.

    It is a retry `depth` deep, and `in_hole` if an earlier pass had no text at all for its audio.
    """
    drafts = await _real_drafts(context, decoded, in_hole)
    if decoded.screened:
        return _segments(context, decoded, drafts)
    kept, retries = coverage.review(decoded.window, decoded.drafts, drafts, decoded.result, in_hole)
    segments = _segments(context, decoded, kept)
    for retry in retries:
        # The prompt may be what hid the speech.
        again = context if retry.continues else context.without_prompt()
        deeper, found = depth + (not retry.continues), []
        for part in retry.parts if deeper <= thresholds.MOST_RETRIES else ():
            with again.encode(part) as audio:
                redone = await _decode(again, part, audio, decoded.language)
            if retry.drafts or not coverage.is_misplaced(decoded.window, kept, part, redone.drafts):
                found += await _account_for(again, redone, deeper, in_hole=not retry.drafts)
        old = _segments(context, decoded, retry.drafts)
        segments += found if retry.is_better(found, old) else old
    return segments


async def _real_drafts(context: Context, decoded: _Decoded, in_hole: bool) -> list[Draft]:
    """The drafts that are no hallucinations."""
    window, drafts = decoded.window, decoded.drafts
    unproven = drafts if in_hole and window.speech_in() < thresholds.BRIEF_RETRY_S else []
    if not decoded.screened:
        drafts = coverage.without_hallucinations(window, drafts)
        unproven = [each for each in drafts if unproven or coverage.lacks_speech(window, each)]
    stock = await likely_over_silence(context, unproven, decoded.language.code) if unproven else []
    return [draft for draft in drafts if draft not in stock]


def _drafts(context: Context, window: Window, result: DecodingResult) -> list[Draft]:
    if result.silent:
        return []
    tokenizer = context.model.tokenizer
    drafts = split_at_timestamps(result.tokens, tokenizer, window.duration, result.logprobs)
    # What starts after the window's end was found in the padding.
    inside = (each for each in drafts if each.text.strip() and each.start < window.duration)
    return [replace(each, end=min(each.end, window.duration)) for each in inside]


def _longest_segment(context: Context) -> float:
    """After a prompt the model writes fewer timestamps, so its segments are split for it."""
    natural = context.options.timestamps and not context.options.initial_prompt
    return math.inf if natural else thresholds.LONGEST_PROMPTED_S


def _segments(context: Context, decoded: _Decoded, drafts: Sequence[Draft]) -> list[Segment]:
    window, words = decoded.window, context.options.word_timestamps
    segments = [
        to_segment(
            part, decoded.result, decoded.language.code, window.start, home.on_recording, words
        )
        for draft in drafts
        for short in shortened(window, draft, _longest_segment(context))
        for part, home in place(window, short)
    ]
    # One that was moved out of a silence must not pass those that were said after it.
    starts = [*accumulate((each.start for each in reversed(segments)), min)][::-1]
    return [replace(each, start=start) for each, start in zip(segments, starts, strict=True)]
