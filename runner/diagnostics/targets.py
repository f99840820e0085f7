"""The backends that `compare` and `bench` try in turn, each in a precision."""

import platform
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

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


def setup_of(backend: Backend, family: str) -> dict[str, Any]:
    """What really runs, and the settings that can move its numbers."""
    tf32 = _rounds_to_tf32(backend)
    return {
        "backend": backend.name,
        "precision": backend.precision,
        "arithmetic": backend.arithmetic(family) + " in TF32" * tf32,
        "products": str(backend.dtype).removeprefix("mlx.core."),
        "device": backend.find_device(),
        "threads": backend.threads,
        "tf32": "on" if tf32 else "off",
        "system": f"{platform.system()} {platform.machine()}",
        "release": platform.mac_ver()[0] or platform.release(),
        "python": platform.python_version(),
        "mlx": mx.__version__,  # type: ignore[attr-defined]
        "runner": runner.__version__,
    }


def _rounds_to_tf32(backend: Backend) -> bool:
    """Whether MLX's float32 products keep only 10 bits there, as a GPU's do unless told not to."""
    value = 1 + 2**-14
    with backend.active():
        product = mx.full((64, 64), value) @ mx.array(np.eye(64, dtype=np.float32))
        return bool(product[0, 0].item() != value)
