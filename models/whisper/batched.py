"""The default mode: find the speech, pack it into windows, and decode them in batches.

No window sees another's text, so none depends on its batch, and a loop cannot spread.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from runner.models.whisper.cues import Cue, split_cues
from runner.models.whisper.hearing import Reading, Request
from runner.models.whisper.network import AUDIO_POSITIONS
from runner.models.whisper.packing import LIVE, RECORDED, pack
from runner.models.whisper.segments import Segment
from runner.models.whisper.tape import Tape
from runner.models.whisper.transcriber import Language, Transcriber
from runner.models.whisper.voice import listen_for_speech
from runner.models.whisper.window import Window

DEFAULT_BATCH_SIZE = 8
LANGUAGE_CONFIDENCE = 0.5  # a first window may be a cough

# Whisper may stop early. The rest of the window is heard again if it holds this many seconds of
# speech: little if the model left a cue open, more if it claimed to have reached the end.
LEAST_REST_IF_OPEN = 0.3
LEAST_REST_IF_CLOSED = 1.5
LEAST_ADVANCE = 5.0  # seconds passed over when it gives no timestamp to go on from


@dataclass
class _Job:
    """A window, and what each pass over what was left of it gave."""

    end: int  # sample
    left: Window | None
    language: Language | None = None
    # Cues on the recording's clock, their reading, and the samples that they lie between.
    passes: list[tuple[list[Cue], Reading, int, int]] = field(default_factory=list)


def transcribe_speech(transcriber: Transcriber, tape: Tape) -> Iterator[list[Segment]]:
    """Each window's segments; none, now and then, in a long silence.

    Resuming packs the same windows again, and passes over those that are done.
    """
    options, progress = transcriber.options, transcriber.progress
    packing = LIVE if options.live else RECORDED
    size = 1 if options.live else options.batch_size or _default_batch_size(transcriber)
    batch: list[Window] = []
    for item in pack(listen_for_speech(tape, packing.stride), packing):
        if isinstance(item, Window) and item.end > progress.position:
            batch.append(item)
        if len(batch) == size or isinstance(item, int):
            yield from _finish(transcriber, batch)
            batch = []
        if isinstance(item, int) and item > progress.position:
            progress.position = item
            yield []
    yield from _finish(transcriber, batch)


def _default_batch_size(transcriber: Transcriber) -> int:
    decoder = transcriber.network.decoder
    window = 2 * len(decoder.blocks) * AUDIO_POSITIONS * decoder.width * 4  # keys and values
    return max(1, min(DEFAULT_BATCH_SIZE, decoder.backend.memory() // 8 // window))


def _finish(transcriber: Transcriber, batch: Sequence[Window]) -> Iterator[list[Segment]]:
    progress, words = transcriber.progress, transcriber.options.word_timestamps
    jobs = [_Job(window.end, window) for window in batch]
    for job in jobs:
        while job.left:
            _decode(transcriber, [(other, other.left) for other in jobs if other.left])
        segments = [segment for each in job.passes for segment in progress.write(*each, words)]
        if job.language and (segments or job.language.settled):
            progress.language, progress.settled = job.language
        progress.position = job.end
        yield segments


def _decode(transcriber: Transcriber, work: Sequence[tuple[_Job, Window]]) -> None:
    """One pass over what is left of each job."""
    hearing = transcriber.hear([w.mel(transcriber.network.encoder.mel_bins) for _, w in work])
    languages = [job.language for job, _ in work if job.language]
    languages = languages or transcriber.languages(hearing, len(work), LANGUAGE_CONFIDENCE)
    requests = [
        Request(transcriber.prompt(language), window.start, window.speech_until(LEAST_REST_IF_OPEN))
        for language, (_, window) in zip(languages, work, strict=True)
    ]
    readings = transcriber.read(hearing, requests)
    for index, (job, window) in enumerate(work):
        job.language, reading = languages[index], readings[index]
        cues, job.left = _sort_out(transcriber, window, reading)
        # A loop or the token limit came before any closing timestamp.
        adrift = not (reading.ended or reading.silent or job.left or any(c.closed for c in cues))
        adrift = adrift and window.speech_until(LEAST_REST_IF_OPEN) > LEAST_ADVANCE
        if adrift or transcriber.options.word_timestamps or any(map(window.straddles, cues)):
            transcriber.time_words(hearing, index, cues, job.language.code, window.duration)
        if adrift:  # the words tell how far it got
            heard = max([LEAST_ADVANCE, *(cue.end for cue in cues)])
            job.left = window.after(heard, LEAST_REST_IF_OPEN)
        placed = [part for cue in cues for part in window.place(cue)]
        job.passes.append((placed, reading, window.start, job.left.start if job.left else job.end))


def _sort_out(
    transcriber: Transcriber, window: Window, reading: Reading
) -> tuple[list[Cue], Window | None]:
    """The cues to keep, and the part of the window that they leave unaccounted for."""
    if reading.silent:
        return [], None
    cues = split_cues(reading.tokens, transcriber.vocabulary, window.duration)
    complete = reading.ended and cues[-1].closed
    rest = None
    if closed := [cue for cue in cues if cue.closed]:
        least = LEAST_REST_IF_CLOSED if complete else LEAST_REST_IF_OPEN
        rest = window.after(closed[-1].end, least)
        if rest or reading.looped:
            cues = closed
    # What starts after the window's end was heard in the padding.
    return [cue for cue in cues if cue.text.strip() and cue.start < window.duration], rest
