"""How to transcribe. Each option is declared here alone, for the API, command and server."""

import os
import re
from dataclasses import dataclass

from runner.audio import AudioOptions
from runner.errors import UsageError
from runner.models.whisper.languages import language_code
from runner.options import checked, declared, option

MAX_SPEAKERS = 100
MAX_BATCH_SIZE = 64
MAX_BEAM_SIZE = 16
DEFAULT_VAD_THRESHOLD = 0.5  # Silero's own


class Unstated(str):
    """A default that gives way to the checkpoint's setting, as an equal argument does not."""


@dataclass(frozen=True, kw_only=True)
class SpeechOptions(AudioOptions):
    language: str | None = option(
        None, "Such as de or German; en,de to choose among; or auto. Default: detected.", "-l"
    )
    task: str = option(
        Unstated("transcribe"), "Translation is into English.", choices=("transcribe", "translate")
    )
    initial_prompt: str | None = option(None, "Names and jargon, in force for the whole recording.")
    vad: bool = option(True, "Skip silence and decode in batches. Default: on.")
    vad_threshold: float = option(
        DEFAULT_VAD_THRESHOLD, "Lower takes more for speech. Default: 0.5.", span=(0, 1)
    )
    batch_size: int | None = option(None, "Windows decoded together.", span=(1, MAX_BATCH_SIZE))
    beam_size: int | None = option(None, "Default: greedy.", span=(1, MAX_BEAM_SIZE))
    temperature: float = option(0.0, "Of the first attempt. Default: 0.", span=(0, 1))
    fallback: bool = option(True, "Retry a bad window at higher temperatures. Default: on.")
    timestamps: bool = option(True, "Have the model write times. Off for fine-tunes that cannot.")
    word_timestamps: bool = option(False, "Time each word.")
    live: bool = option(False, "Give each phrase of an endless stream as it ends.")
    seed: int = option(0, "For the fallback's draws. Default: 0.")
    diarize: bool = option(False, "Tell the speakers apart.")
    speakers: int | str | None = option(None, "How many. Default: detected.", metavar="N|MIN-MAX")
    speaker_model: str | os.PathLike[str] | None = option(  # noqa: RUF009
        None, "An ONNX speaker embedder: a file or REPO:FILE.", metavar="MODEL"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for each in declared(self)[len(declared(AudioOptions)) :]:
            value = getattr(self, each.name)
            label = each.name.replace("_", " ")
            is_switch = each.kind is bool and not isinstance(value, str)  # "false" would be true
            value = bool(value) if is_switch else checked(each, value, label)
            object.__setattr__(self, each.name, value)
        if not isinstance(self.language, str | None):
            raise UsageError(f'language must be text, such as "en,de", not {self.language!r:.40}')
        if self.language not in (None, "auto"):
            codes = dict.fromkeys(map(language_code, str(self.language).split(",")))
            object.__setattr__(self, "language", ",".join(codes))
        if self.vad_threshold != DEFAULT_VAD_THRESHOLD and not self.vad:
            raise UsageError("a VAD threshold needs voice detection (VAD) on")
        if self.temperature and (self.beam_size or 1) > 1:
            raise UsageError("a beam search is at temperature 0; leave one of the two out")
        if self.live and not self.vad:
            raise UsageError("live input is cut at pauses, so it needs voice detection (VAD) on")
        if (self.batch_size or 1) > 1 and not self.vad:
            raise UsageError(
                "without voice detection (VAD) each window waits for the one before, "
                "so there are no batches; leave the batch size out"
            )
        if (self.batch_size or 1) > 1 and self.live:
            raise UsageError("live input is decoded a phrase at a time; leave the batch size out")
        self._settle_speakers()

    @property
    def languages(self) -> list[str]:
        """The codes to choose among; none for any."""
        return [] if self.language in (None, "auto") else str(self.language).split(",")

    @property
    def one_window_at_a_time(self) -> bool:
        return self.live or not self.vad

    @property
    def speaker_range(self) -> tuple[int, int]:
        """The fewest and the most."""
        if self.speakers is None:
            return 1, MAX_SPEAKERS
        found = re.fullmatch(r"([0-9]{1,3})(?:-([0-9]{1,3}))?", str(self.speakers).strip())
        if not (found and 1 <= int(found[1]) <= int(found[2] or found[1]) <= MAX_SPEAKERS):
            raise UsageError(
                f"speakers must be a count or a range, such as 2 or 2-5, from 1 to {MAX_SPEAKERS}, "
                f"not {self.speakers!r:.40}"
            )
        return int(found[1]), int(found[2] or found[1])

    def _settle_speakers(self) -> None:
        """A count or a model implies diarising, which implies word times."""
        if self.speaker_model is not None:
            object.__setattr__(self, "speaker_model", os.fspath(self.speaker_model))
        if not self.diarize and self.speakers is None and self.speaker_model is None:
            return
        _ = self.speaker_range
        if self.live:
            raise UsageError("speakers are told apart over a whole recording, so not in live input")
        if self.channel == "each":
            raise UsageError("each channel is already a speaker; diarize one channel, or the mix")
        object.__setattr__(self, "diarize", True)
        object.__setattr__(self, "word_timestamps", True)
