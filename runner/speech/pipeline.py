"""The default mode: find the speech, pack it into windows, and transcribe each by itself.

No window sees another's text, so none depends on its batch, and a loop cannot spread.
"""

from collections.abc import Generator

from runner.engine.whisper import WhisperRequest
from runner.models.whisper.tokenizer import Tokenizer
from runner.speech.align import add_word_timestamps
from runner.speech.buffer import SampleBuffer
from runner.speech.context import Context
from runner.speech.decoding import DecodingResult, decode_with_fallback
from runner.speech.drafts import Draft, split_at_timestamps
from runner.speech.language import Language, detect_language
from runner.speech.packing import LIVE, RECORDED, pack
from runner.speech.progress import Decoded, Progress, WindowResult, to_segment
from runner.speech.tasks import Future, Task
from runner.speech.vad import detect_speech
from runner.speech.windows import Window

LANGUAGE_CONFIDENCE = 0.5  # a first window may be a cough

# Whisper may stop early. The rest of the window is decoded again if it holds this many seconds of
# speech: little if the model left a segment open, more if it claimed to have reached the end.
LEAST_REST_IF_OPEN = 0.3
LEAST_REST_IF_CLOSED = 1.5
LEAST_ADVANCE = 5.0  # seconds passed over when it gives no timestamp to go on from


def transcribe_speech(
    context: Context, buffer: SampleBuffer, progress: Progress
) -> Generator[Future[WindowResult], None, None]:
    """A task for each window; and now and then in a long silence, how far it has got.

    Resuming packs the same windows again, and passes over those that are done.
    """
    packing = LIVE if context.options.live else RECORDED
    language = Future.of(Language(progress.language or "", progress.settled))
    for item in pack(detect_speech(buffer, packing.stride), packing):
        if isinstance(item, Window) and item.end > progress.position:
            before, language = language, Future[Language]()
            yield Task(_transcribe_window(context, item, before, language))
        elif isinstance(item, int) and item > progress.position:
            yield Future.of(WindowResult(item))


async def _transcribe_window(
    context: Context, whole: Window, before: Future[Language], own: Future[Language]
) -> WindowResult:
    options, bins = context.options, context.model.network.encoder.mel_bins
    decoded = []
    window: Window | None = whole
    while window:
        with context.encoded(window.mel(bins), window.spans) as audio:
            if not own.done:
                if not before.done:
                    await context.run(WhisperRequest(audio, []))
                if not (language := await before.wait()).settled:
                    language = await detect_language(context, audio, LANGUAGE_CONFIDENCE)
                own.set(language)
            until = window.speech_until(LEAST_REST_IF_OPEN)
            prompt = context.model.prompt(options, language.code)
            result = await decode_with_fallback(context, audio, prompt, until)
            drafts, rest = _sort_out(window, result, context.model.tokenizer)
            # A loop or the token limit came before any closing timestamp.
            adrift = not (result.ended or result.silent or rest or any(d.closed for d in drafts))
            adrift = adrift and until > LEAST_ADVANCE
            if adrift or options.word_timestamps or any(map(window.straddles, drafts)):
                drafts = await add_word_timestamps(
                    context, audio, drafts, language.code, window.duration
                )
        if adrift:  # the words tell how far it got
            reached = max([LEAST_ADVANCE, *(draft.end for draft in drafts)])
            rest = window.after(reached, LEAST_REST_IF_OPEN)
        segments = [
            to_segment(part, result, window.start, stretch.on_recording, options.word_timestamps)
            for draft in drafts
            for part, stretch in window.place(draft)
        ]
        decoded.append(Decoded(segments, rest.start if rest else whole.end))
        window = rest
    return WindowResult(whole.end, decoded, language)


def _sort_out(
    window: Window, result: DecodingResult, tokenizer: Tokenizer
) -> tuple[list[Draft], Window | None]:
    """The drafts to keep, and the part of the window that they leave unaccounted for."""
    if result.silent:
        return [], None
    drafts = split_at_timestamps(result.tokens, tokenizer, window.duration)
    complete = result.ended and drafts[-1].closed
    rest = None
    if closed := [draft for draft in drafts if draft.closed]:
        least = LEAST_REST_IF_CLOSED if complete else LEAST_REST_IF_OPEN
        rest = window.after(closed[-1].end, least)
        if rest or result.looped:
            drafts = closed
    # What starts after the window's end was found in the padding.
    return [each for each in drafts if each.text.strip() and each.start < window.duration], rest
