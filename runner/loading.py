"""The steps that loading any model takes, in the order that fails soonest."""

from collections.abc import Callable

from runner.backends import open_backend
from runner.backends.base import Backend
from runner.weights.checkpoint import Checkpoint


def prepare(
    find: Callable[[], Checkpoint], backend: str, precision: str, threads: int | None
) -> tuple[Checkpoint, Backend]:
    """Open the backend before anything is downloaded, then find the checkpoint."""
    opened = open_backend(backend, precision, threads)
    checkpoint = find()
    if precision == "auto" and checkpoint.bits in (4, 8):
        opened = open_backend(opened.name, f"int{checkpoint.bits}", threads)
    return checkpoint, opened
