"""Any recording as mono float32 blocks at 16 kHz, on the recording's own clock."""

from typing import TYPE_CHECKING

from runner.audio.options import SAMPLE_RATE, AudioOptions

if TYPE_CHECKING:
    from runner.audio.reader import Audio, Block, Samples, Source, TooLongError, open_audio
else:

    def __getattr__(name: str) -> object:
        """The reader is imported on first use, so that checking options loads no NumPy."""
        if name not in __all__:
            raise AttributeError(f"module 'runner.audio' has no attribute {name!r}")
        from runner.audio import reader

        return getattr(reader, name)


__all__ = [
    "SAMPLE_RATE",
    "Audio",
    "AudioOptions",
    "Block",
    "Samples",
    "Source",
    "TooLongError",
    "open_audio",
]
