"""All that comes before the model: from samples, through VAD, to windows with spectrograms."""

from collections.abc import Iterable, Iterator
from functools import partial

from runner.speech.ahead import mapped
from runner.speech.buffer import SampleBuffer
from runner.speech.options import SpeechOptions
from runner.speech.packing import LIVE, RECORDED, pack
from runner.speech.vad import detect_speech
from runner.speech.windows import Window


def find_windows(
    buffer: SampleBuffer,
    options: SpeechOptions,
    position: int,
    bins: int,
    threads: int,
    together: int = 1,
) -> Iterator[Window | int]:
    """What `pack` gives after sample `position`. Resuming packs the same windows again.

    With `threads`, that many work on the VAD's features, and as many on spectrograms. For
    `together`, see `detect_speech`.
    """
    packing = LIVE if options.live else RECORDED
    chunks = detect_speech(
        buffer, packing.stride, options.vad_threshold, threads, together=together
    )
    return mapped(partial(_with_mel, bins), _after(pack(chunks, packing), position), threads)


def _after(items: Iterable[Window | int], position: int) -> Iterator[Window | int]:
    for item in items:
        if isinstance(item, int):
            if item > position:
                yield item
        elif window := item.from_sample(position):
            yield window


def _with_mel(bins: int, item: Window | int) -> Window | int:
    if isinstance(item, Window):
        item.mel(bins)
    return item
