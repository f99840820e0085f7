"""OpenAI's long-form algorithm: each window starts at the last one's final timestamp."""

from collections.abc import Iterator

from runner.models.whisper.cues import split_cues
from runner.models.whisper.hearing import Request
from runner.models.whisper.mel import HOP, encoder_input, loudest_value, read_frames
from runner.models.whisper.segments import Segment
from runner.models.whisper.tape import SAMPLE_RATE, Floats, Tape
from runner.models.whisper.transcriber import Transcriber

MAX_CONTEXT_TEMPERATURE = 0.5  # text sampled above this is not shown to the next window


def transcribe_in_order(
    transcriber: Transcriber, tape: Tape, preview: Tape | None
) -> Iterator[list[Segment]]:
    """Each window's segments. `preview` is the same recording, if it can be read twice.

    The spectrogram's floor hangs from the recording's loudest value; without a preview, from the
    loudest so far.
    """
    progress, bins = transcriber.progress, transcriber.network.encoder.mel_bins
    if preview is not None:
        progress.loudest = loudest_value(preview, bins)
    while True:
        levels, loudest = read_frames(tape, progress.position // HOP, bins)
        if not len(levels):
            return
        progress.loudest = max(progress.loudest, loudest)
        yield _decode(transcriber, encoder_input(levels, progress.loudest), len(levels))


def _decode(transcriber: Transcriber, mel: Floats, frames: int) -> list[Segment]:
    progress, options = transcriber.progress, transcriber.options
    start, duration = progress.position, frames * HOP / SAMPLE_RATE
    end = progress.position = start + frames * HOP
    hearing = transcriber.hear([mel])
    [language] = transcriber.languages(hearing, 1, confidence=0)
    [reading] = transcriber.read(hearing, [Request(transcriber.prompt(language), start, 0)])
    if reading.silent:
        return []
    progress.language, progress.settled = language

    cues = split_cues(reading.tokens, transcriber.vocabulary, duration)
    if len(cues) == 1:
        cues[0].start = 0
    elif not cues[-1].closed:  # the next window hears that one whole
        cues.pop()
        end = progress.position = min(start + round(cues[-1].end * SAMPLE_RATE), end)
    cues = [cue for cue in cues if cue.text.strip()]

    tokens = progress.context + [token for cue in cues for token in cue.tokens]
    failed = options.fallback and reading.doubtful
    clean = failed or reading.temperature > MAX_CONTEXT_TEMPERATURE
    progress.context = [] if clean else tokens[-transcriber.prompt_room :]

    if options.word_timestamps:
        transcriber.time_words(hearing, 0, cues, language.code, duration)
    for cue in cues:
        cue.move(start / SAMPLE_RATE)
    return progress.write(cues, reading, start, end, options.word_timestamps)
