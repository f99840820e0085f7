"""Run RWKV and Whisper locally, with the same answer on every backend.

The names in `__all__` are the public API. Every submodule is internal.
"""

# The command cannot handle a signal until this is imported, so it imports nothing slow: not even
# `typing`, `pkgutil` or `pathlib`.
# ruff: noqa: PTH100, PTH112, PTH118
import os
import sys

from runner.errors import (
    BackendError,
    InputError,
    ModelError,
    OutputError,
    RunnerError,
    RunnerWarning,
    UsageError,
)

# A Python started in the checkout finds this folder first; the subpackages are in the install.
__path__ += [
    folder
    for entry in sys.path
    if os.path.isdir(folder := os.path.abspath(os.path.join(entry, __name__)))
    and folder not in __path__
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from runner.backends import BackendStatus, list_backends
    from runner.conversion import convert
    from runner.rwkv import Generation, Rwkv, load_rwkv
    from runner.text.scoring import Score
    from runner.text.state import RwkvState
    from runner.text.tokens import Token
    from runner.transcripts.segments import Segment, Word
    from runner.transcripts.transcript import Transcript, load_transcript
    from runner.whisper import Transcription, Whisper, load_whisper

__version__ = "0.2.0"

__all__ = [
    "BackendError",
    "BackendStatus",
    "Generation",
    "InputError",
    "ModelError",
    "OutputError",
    "RunnerError",
    "RunnerWarning",
    "Rwkv",
    "RwkvState",
    "Score",
    "Segment",
    "Token",
    "Transcript",
    "Transcription",
    "UsageError",
    "Whisper",
    "Word",
    "convert",
    "list_backends",
    "load_rwkv",
    "load_transcript",
    "load_whisper",
]

# Imported on first use, so that `runner --help` loads neither MLX nor NumPy.
_LAZY = {
    "runner.backends": ("BackendStatus", "list_backends"),
    "runner.conversion": ("convert",),
    "runner.text.tokens": ("Token",),
    "runner.text.scoring": ("Score",),
    "runner.text.state": ("RwkvState",),
    "runner.transcripts.segments": ("Segment", "Word"),
    "runner.transcripts.transcript": ("Transcript", "load_transcript"),
    "runner.rwkv": ("Generation", "Rwkv", "load_rwkv"),
    "runner.whisper": ("Transcription", "Whisper", "load_whisper"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        import importlib

        for module, names in _LAZY.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
