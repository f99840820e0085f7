"""The backends that `compare` and `bench` try in turn, each in a precision."""

import os
import platform
from typing import Any, NamedTuple

import mlx.core as mx

import runner
from runner.backends import list_backends, open_backend
from runner.backends.base import Backend
from runner.errors import UsageError


class Target(NamedTuple):
    backend: str
    precision: str = "auto"

    def __str__(self) -> str:
        return self.backend if self.precision == "auto" else f"{self.backend}:{self.precision}"


def choose_targets(listed: str | None, precision: str, threads: int | None) -> list[Target]:
    """From a list such as `cpu,accelerate:int8`, or else every backend present.

    One that is missing, or cannot honour its precision, is refused here, before any has run.
    """
    if listed is None:
        listed = ",".join(status.name for status in list_backends() if status.available)
    targets = []
    for entry in listed.split(","):
        name, _, own = entry.strip().partition(":")
        if not name:
            raise UsageError(f"{listed!r} is not a list of backends, such as cpu,accelerate:int8")
        chosen = own or precision
        targets.append(Target(open_backend(name, chosen, threads).name, chosen))
    return targets


def setup_of(backend: Backend) -> dict[str, Any]:
    """What really runs, and the settings that can move its numbers."""
    # MLX rounds a GPU's float32 products to 10 bits unless it is told not to.
    tf32 = backend.device == mx.gpu and os.environ.get("MLX_ENABLE_TF32") != "0"
    return {
        "backend": backend.name,
        "precision": backend.precision,
        "device": backend.find_device(),
        "threads": backend.threads,
        "tf32": "on" if tf32 else "off",
        "system": f"{platform.system()} {platform.machine()}",
        "mlx": mx.__version__,  # type: ignore[attr-defined]
        "runner": runner.__version__,
    }
