"""The backends by name: which ones this machine has, and how to open one."""

import importlib
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING

from runner.errors import BackendError, RunnerWarning, UsageError

if TYPE_CHECKING:
    from runner.backends.base import Backend

# Name: (module, class), slowest first. `auto` takes the last one present.
BACKENDS = {
    "cpu": ("runner.backends.cpu", "Cpu"),
    "accelerate": ("runner.backends.accelerate", "Accelerate"),
    "metal": ("runner.backends.gpu.metal", "Metal"),
    "cuda": ("runner.backends.gpu.cuda", "Cuda"),
}
PRECISIONS = ("auto", "float32", "float16", "bfloat16", "int8", "int4")


@dataclass(frozen=True)
class BackendStatus:
    """A backend, and either the device it would use or the reason it is missing."""

    name: str
    device: str | None
    reason: str | None

    @property
    def available(self) -> bool:
        return self.reason is None


def list_backends() -> list[BackendStatus]:
    """Every backend, present or not, the reference first."""
    return [_status(name) for name in BACKENDS]


def open_backend(
    name: str = "auto", precision: str = "auto", threads: int | None = None
) -> "Backend":
    if precision not in PRECISIONS:
        raise UsageError(f"unknown precision {precision!r}; choose from {', '.join(PRECISIONS)}")
    return choose_backend(name)(precision, threads)


def choose_backend(name: str) -> type["Backend"]:
    """The named backend, never another in its place; `auto` is the fastest one present."""
    from runner.backends.process import refuse_fork

    refuse_fork()  # before CUDA is asked anything
    if name == "auto":
        name = _fastest()
    elif name not in BACKENDS:
        raise UsageError(f"unknown backend {name!r}; choose from auto, {', '.join(BACKENDS)}")
    elif reason := _status(name).reason:
        present = ", ".join(status.name for status in list_backends() if status.available)
        raise BackendError(f"backend {name} is missing: {reason}\nThis machine has: {present}.")
    return _class(name)


def _class(name: str) -> type["Backend"]:
    module, attribute = BACKENDS[name]
    found: type[Backend] = getattr(importlib.import_module(module), attribute)
    return found


def _status(name: str) -> BackendStatus:
    try:
        return BackendStatus(name, _class(name).find_device(), None)
    except BackendError as error:
        return BackendStatus(name, None, str(error))


def _fastest() -> str:
    import mlx.core as mx

    # The GPU backends take a while to import.
    names = [
        name
        for name, (module, _) in BACKENDS.items()
        if ".gpu." not in module or mx.device_count(mx.gpu)
    ]
    name = next(name for name in reversed(names) if _status(name).available)
    if name == "cpu":
        reason = _status("accelerate").reason
        warnings.warn(f"using the slow cpu backend: {reason}", RunnerWarning, stacklevel=1)
    return name
