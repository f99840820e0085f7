"""Any recording as a stream of mono float32 blocks at 16 kHz."""

from runner.audio.decoded import Samples
from runner.audio.reader import Audio, Source, check_raw_rate, open_audio
from runner.models.whisper.tape import SAMPLE_RATE

__all__ = ["SAMPLE_RATE", "Audio", "Samples", "Source", "check_raw_rate", "open_audio"]
