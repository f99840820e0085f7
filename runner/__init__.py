"""Run RWKV and Whisper locally, with the same answer on every backend.

The names in `__all__` are the public API. Every submodule is internal.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING

# A Python started in the checkout finds this folder first; the subpackages are in the install.
__path__ = pkgutil.extend_path(__path__, __name__)

from runner.errors import (
    BackendError,
    InputError,
    ModelError,
    OutputError,
    RunnerError,
    RunnerWarning,
    UsageError,
)

if TYPE_CHECKING:
    from runner.backends import BackendStatus, list_backends

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "BackendStatus",
    "InputError",
    "ModelError",
    "OutputError",
    "RunnerError",
    "RunnerWarning",
    "UsageError",
    "list_backends",
]

# Imported on first use, so that `runner --help` loads neither MLX nor NumPy.
_LAZY = {
    "runner.backends": ("BackendStatus", "list_backends"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _LAZY.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
