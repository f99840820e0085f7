"""How to transcribe, and which choices go together."""

from dataclasses import dataclass

from runner.errors import UsageError
from runner.models.whisper.languages import language_code

TASKS = ("transcribe", "translate")
MAX_BATCH_SIZE = 64
MAX_BEAM_SIZE = 16


@dataclass(frozen=True)
class Options:
    """See `Whisper.transcribe`."""

    language: str | None = None
    task: str = "transcribe"
    initial_prompt: str | None = None
    vad: bool = True
    batch_size: int | None = None
    beam_size: int | None = None
    fallback: bool = True
    word_timestamps: bool = False
    live: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.language is not None:
            code = None if self.language == "auto" else language_code(self.language)
            object.__setattr__(self, "language", code)
        if self.task not in TASKS:
            raise UsageError(f"unknown task {self.task!r}; choose from {', '.join(TASKS)}")
        _check_size("batch size", self.batch_size, MAX_BATCH_SIZE)
        _check_size("beam size", self.beam_size, MAX_BEAM_SIZE)
        if not isinstance(self.seed, int) or self.seed < 0:
            raise UsageError(f"the seed must be a whole number from 0 up, not {self.seed!r}")
        if self.live and not self.vad:
            raise UsageError("live input is cut at pauses, so it needs voice detection (VAD) on")
        if (self.batch_size or 1) > 1 and not self.vad:
            raise UsageError(
                "without voice detection (VAD) each window waits for the one before, "
                "so there are no batches; leave the batch size out"
            )
        if (self.batch_size or 1) > 1 and self.live:
            raise UsageError("live input is decoded a phrase at a time; leave the batch size out")


def _check_size(name: str, size: int | None, most: int) -> None:
    if size is not None and not (isinstance(size, int) and 1 <= size <= most):
        raise UsageError(f"the {name} must be from 1 to {most}, not {size!r}")
