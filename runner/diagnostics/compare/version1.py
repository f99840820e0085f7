"""Migrating Whisper baselines of version 1, which name each window and prompt by a digest alone.

The recording is cut as it was then, and each digest is looked for among the places it could be.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from runner.audio import open_audio
from runner.diagnostics.compare.record import Place, TokenSequence, digest
from runner.errors import InputError
from runner.speech.buffer import SampleBuffer
from runner.speech.decoding import DecodingResult
from runner.speech.drafts import split_at_timestamps
from runner.speech.mel import HOP, WINDOW_SAMPLES
from runner.speech.model import DEFAULT_BATCH_SIZE, WhisperModel
from runner.speech.options import SpeechOptions
from runner.speech.packing import RECORDED, pack
from runner.speech.sequential import finished_drafts, previous_tokens
from runner.speech.silero import CHUNK_SECONDS
from runner.speech.vad import detect_speech
from runner.speech.windows import Window


def is_stepwise(sequence: TokenSequence) -> bool:
    """Whether each token was its step's best: not drawn in a fallback, nor cut from a loop."""
    return len(sequence.details) < 3 or not any(sequence.details[1:3])


def placed(
    sequences: Sequence[TokenSequence],
    recording: int,
    path: str,
    model: WhisperModel,
    options: SpeechOptions,
) -> list[TokenSequence]:
    """As many of the sequences, from the first, as belong to this recording, with their places."""
    search = _Search(sequences, recording, model, options)
    with open_audio(path, options) as audio:
        buffer = SampleBuffer(audio.streams()[0])
        if options.vad:
            for batch in _batches(buffer, options.batch_size or DEFAULT_BATCH_SIZE):
                search.follow_batch(batch)
        else:
            search.follow_in_order(buffer)
    return search.found


def _batches(buffer: SampleBuffer, size: int) -> Iterator[list[Window]]:
    batch: list[Window] = []
    chunks = detect_speech(buffer, RECORDED.stride, noise_peak=None)
    speech_alone = (each._replace(sound=False) for each in chunks)
    for item in pack(speech_alone, RECORDED):
        if isinstance(item, Window):
            batch.append(item)
        if len(batch) == size or isinstance(item, int):
            yield batch
            batch = []
    yield batch


class _Search:
    def __init__(
        self,
        sequences: Sequence[TokenSequence],
        recording: int,
        model: WhisperModel,
        options: SpeechOptions,
    ) -> None:
        self.found: list[TokenSequence] = []
        self._left, self._recording = deque(sequences), recording
        self._model, self._options = model, options
        self._languages = set(options.languages or ["en"])
        self._numbers = count()

    def follow_batch(self, windows: list[Window]) -> None:
        """First some languages, then each window, then rounds over what some of them left."""
        for index, window in enumerate(windows):
            self._take_language(index, window.spans)
        batch = next(self._numbers)
        if not all(self._take_text(window.start, window.spans, (), batch) for window in windows):
            raise _unmatched()
        while windows:
            batch, decoded = next(self._numbers), self.found[-len(windows) :]
            pairs = zip(windows, decoded, strict=True)
            windows = [rest for pair in pairs if (rest := self._take_rest(*pair, batch))]

    def follow_in_order(self, buffer: SampleBuffer) -> None:
        start, context = 0, tuple[int, ...]()
        while samples := len(buffer.read(start, start + WINDOW_SAMPLES)) // HOP * HOP:
            spans = ((start, start + samples),)
            self._take_language(0, spans)
            if not self._take_text(start, spans, context, next(self._numbers)):
                raise _unmatched()
            result = _result(self.found[-1])
            drafts, advance = finished_drafts(result, self._model.tokenizer, samples)
            context = previous_tokens(self._model, self._options, context, result, drafts)
            start += advance

    def _take_language(self, index: int, spans: tuple[tuple[int, int], ...]) -> None:
        if self._left and self._left[0].given == digest(["language", index]):
            tokenizer = self._model.tokenizer
            named = tokenizer.languages.items()
            self._languages |= {code for code, token in named if [token] == self._left[0].tokens}
            self._take(spans, [tokenizer.sot], next(self._numbers), language=True)

    def _take_text(
        self, start: int, spans: tuple[tuple[int, int], ...], context: Sequence[int], batch: int
    ) -> bool:
        if prompt := self._matching_prompt(start, context):
            self._take(spans, prompt, batch, language=False)
        return bool(prompt)

    def _take_rest(self, window: Window, decoded: TokenSequence, batch: int) -> Window | None:
        """What was left of a window lay after its last closed segment, and held speech."""
        drafts = split_at_timestamps(_result(decoded).tokens, self._model.tokenizer, 0)
        closed = max((each.end for each in drafts if each.closed), default=0)
        first = max(int(closed / CHUNK_SECONDS), 1)
        for at in range(first, len(window.chunks)) if closed < window.speech_until(0.3) else ():
            if self._matching_prompt(int(window.chunks.starts[at]), ()):
                rest = Window(window.chunks[at:])
                self._take_text(rest.start, rest.spans, (), batch)
                return rest
        return None

    def _matching_prompt(self, start: int, context: Sequence[int]) -> list[int] | None:
        prompts = (self._model.prompt(self._options, code, context) for code in self._languages)
        given = self._left[0].given if self._left else None
        return next((prompt for prompt in prompts if digest([start, prompt]) == given), None)

    def _take(
        self, spans: tuple[tuple[int, int], ...], prompt: list[int], batch: int, language: bool
    ) -> None:
        place = Place(self._recording, 0, spans, tuple(prompt), None, language)
        self.found.append(replace(self._left.popleft(), place=place, batch=batch))


def _result(sequence: TokenSequence) -> DecodingResult:
    if len(sequence.details) != 6:
        raise _unmatched()
    ended, looped, temperature, logprob, ratio, no_speech = sequence.details
    tokens = sequence.tokens[:-1] if ended else sequence.tokens
    scores = temperature, logprob, ratio, no_speech
    return DecodingResult(tuple(tokens), bool(ended), bool(looped), *scores)


def _unmatched() -> InputError:
    return InputError(
        "the baseline's windows are not this recording's as it is now read; save it again"
    )
