"""Making a window's spectrogram again, from where in the recording it was."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace

from runner.audio import open_audio
from runner.errors import InputError
from runner.speech.buffer import Floats, SampleBuffer
from runner.speech.context import Origin
from runner.speech.mel import HOP, encoder_input, loudest_values, read_frames
from runner.speech.model import WhisperModel
from runner.speech.options import SpeechOptions
from runner.speech.packing import RECORDED
from runner.speech.vad import Chunk, Chunks, detect_speech
from runner.speech.windows import Window


class Excerpts:
    """Of one file. Windows are asked for a channel at a time, and roughly in order."""

    def __init__(self, path: str, options: SpeechOptions, model: WhisperModel) -> None:
        self._path, self._options, self._bins = path, options, model.network.encoder.mel_bins
        self._files = ExitStack()
        self._channel: int | None = None
        self._held: deque[Chunk] = deque()

    def close(self) -> None:
        self._files.close()

    def mel(self, origin: Origin, keep_from: Origin) -> Floats:
        """No window before `keep_from` will be asked for again."""
        if origin.channel != self._channel:
            self._open(origin.channel)
        if not self._options.vad:
            levels, _ = read_frames(self._buffer, origin.spans[0][0] // HOP, self._bins)
            return encoder_input(levels, self._loudest)
        floor = keep_from.spans[0][0] if keep_from.channel == origin.channel else 0
        while not self._held or self._held[-1].start < origin.spans[-1][1]:
            while self._held and self._held[0].start < floor:
                self._held.popleft()
            if (chunk := next(self._chunks, None)) is None:
                break
            self._held.append(chunk)
        inside = [c for c in self._held if any(a <= c.start < b for a, b in origin.spans)]
        if not inside:
            raise InputError(f"the baseline has a window that {self._path} has not; save it again")
        return Window(Chunks.of(inside)).mel(self._bins)

    def _open(self, channel: int) -> None:
        self.close()
        options = self._options
        options = replace(options, channel=channel + 1) if options.channel == "each" else options
        audio = self._files.enter_context(open_audio(self._path, options))
        origin = options.start_sample
        if not options.vad:
            [self._loudest] = max(
                loudest_values([SampleBuffer(audio.streams()[0], origin)], self._bins)
            )
        self._buffer = SampleBuffer(audio.streams()[0], origin)
        self._chunks: Iterator[Chunk] = detect_speech(
            self._buffer, RECORDED.stride, options.vad_threshold
        )
        self._channel = channel
        self._held.clear()
