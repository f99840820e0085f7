"""OpenAI's long-form algorithm: each window starts at the last one's final timestamp."""

from collections.abc import Generator, Sequence
from dataclasses import replace

from runner.audio import SAMPLE_RATE
from runner.models.whisper.tokenizer import Tokenizer
from runner.speech.buffer import Floats, SampleBuffer
from runner.speech.context import Context
from runner.speech.decoding import DecodingResult, decode_with_fallback
from runner.speech.drafts import Draft, split_at_timestamps
from runner.speech.language import Language, detect_language
from runner.speech.mel import HOP, encoder_input, past_gap, read_frames
from runner.speech.model import WhisperModel
from runner.speech.options import SpeechOptions
from runner.speech.progress import Progress, WindowResult, main_language, to_segment
from runner.speech.skipped import NO_SPEECH
from runner.speech.tasks import Future, Task
from runner.speech.timing import add_word_timestamps
from runner.transcripts.segments import Skipped

MAX_CONTEXT_TEMPERATURE = 0.5  # text sampled above this is not shown to the next window
_FAINTEST = -4.0  # the spectrogram's loudest value in a quiet room; under it, nothing was skipped


def transcribe_in_order(
    context: Context, buffer: SampleBuffer, progress: Progress
) -> Generator[Future[WindowResult], None, None]:
    """A task for each window, which must be done before the next is asked for.

    The spectrogram's floor hangs from the recording's loudest value. `progress` has that if the
    recording could be read twice; otherwise the loudest so far stands in.
    """
    bins = context.model.network.encoder.mel_bins
    while True:
        first = past_gap(buffer, progress.position // HOP)
        levels, loudest = read_frames(buffer, first, bins)
        if not len(levels):
            return
        progress = replace(progress, position=first * HOP, loudest=max(progress.loudest, loudest))
        mel = encoder_input(levels, progress.loudest)
        samples, audible = len(levels) * HOP, loudest > _FAINTEST
        yield (task := Task(_transcribe_window(context, mel, samples, audible, progress)))
        progress, _ = progress.after(task.result())


async def _transcribe_window(
    context: Context, mel: Floats, samples: int, audible: bool, progress: Progress
) -> WindowResult:
    options, start = context.options, progress.position
    with context.encoded(mel, ((start, start + samples),)) as audio:
        heard = progress.heard
        if len(options.languages) == 1:
            language = Language(options.languages[0])
        elif heard:
            language = main_language([progress]) or Language(heard[0])
        else:  # the first window with speech settles it
            [detection] = await detect_language(context, audio)
            language = detection.choose()
            heard = (language.code,) if detection.spoken else ()
        prompt = context.model.prompt(options, language.code, progress.context)
        result = await decode_with_fallback(context, audio, prompt)
        drafts, advance = finished_drafts(result, context.model.tokenizer, samples)
        previous = previous_tokens(context.model, options, progress.context, result, drafts)
        if options.word_timestamps:
            duration = samples / SAMPLE_RATE
            drafts = await add_word_timestamps(context, audio, drafts, language.code, duration)

    def on_recording(seconds: float) -> float:
        return max(seconds, 0) + start / SAMPLE_RATE

    segments = [
        to_segment(draft, result, language.code, start, on_recording, options.word_timestamps)
        for draft in drafts
    ]
    seconds = advance / SAMPLE_RATE
    # Text over silence names the recording's language only until some speech does.
    spoken_s = seconds if heard else HOP / SAMPLE_RATE
    skipped = (
        [Skipped(on_recording(0), on_recording(seconds), NO_SPEECH)]
        if audible and not segments
        else []
    )
    return WindowResult(
        start + advance,
        segments,
        [(language, spoken_s)] if segments else [],
        None if result.silent else heard,
        skipped,
        seconds * audible,
        previous,
        progress.loudest,
    )


def finished_drafts(
    result: DecodingResult, tokenizer: Tokenizer, samples: int
) -> tuple[list[Draft], int]:
    """The drafts to keep from a window of `samples`, and how many of those they account for."""
    if result.silent:
        return [], samples
    drafts = split_at_timestamps(result.tokens, tokenizer, samples / SAMPLE_RATE)
    if len(drafts) <= 1:
        drafts = [replace(each, start=0) for each in drafts]
    elif not drafts[-1].closed:  # the next window has that one whole
        drafts = drafts[:-1]
        samples = min(round(drafts[-1].end * SAMPLE_RATE), samples)
    return [draft for draft in drafts if draft.text.strip()], samples


def previous_tokens(
    model: WhisperModel,
    options: SpeechOptions,
    previous: tuple[int, ...],
    result: DecodingResult,
    drafts: Sequence[Draft],
) -> tuple[int, ...]:
    """The tokens that the next window is shown: OpenAI's `condition_on_previous_text`."""
    if result.silent:
        return previous
    failed = options.fallback and result.needs_fallback
    if failed or result.temperature > MAX_CONTEXT_TEMPERATURE:
        return ()
    tokens = (*previous, *(token for draft in drafts for token in draft.tokens))
    return tokens[-model.prompt_room :]
