"""What a process must know once it computes: MLX's threads and ours survive no fork or exit."""

import atexit
import os
import threading
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import ModuleType

import mlx.core as mx

from runner.backends.types import Graph
from runner.errors import BackendError

_importer = os.getpid()
_owner: int | None = None  # the process that opened the first backend
_native: ModuleType | None = None


def claim() -> None:
    """Call before a backend is opened."""
    global _owner, _native
    refuse_fork()
    if _owner is None:
        _owner = os.getpid()
        with suppress(ImportError):  # an install with no compiler goes without
            _native = import_module("runner.backends._native")
            _native.check_mlx_allocations()
            atexit.register(_leave_daemon_threads, _native)


def enter() -> None:
    """Call before a thread computes."""
    refuse_fork()
    if _native:
        _native.guard_thread()


def guarded(graph: Graph) -> Graph:
    """A new function for C++ to trace, which a daemon thread may be inside as Python exits."""
    return partial(_native.guarded_call, graph) if _native else partial(graph)


def _leave_daemon_threads(native: ModuleType) -> None:
    native.park_daemon_threads()
    if any(thread.daemon for thread in threading.enumerate()):
        native.keep_cuda_at_exit()


def refuse_fork() -> None:
    """Raise in a forked child, which would wait for ever on threads that it does not have.

    MLX's CUDA build starts CUDA as it is imported, and a child cannot use that either.
    """
    if _owner not in (None, os.getpid()):
        raise BackendError(
            "this process was forked after a model was loaded, so it cannot run one.\n"
            'Use multiprocessing.get_context("spawn"), or load models only after the fork.'
        )
    if _owner is None and _importer != os.getpid() and mx.cuda.is_available():
        raise BackendError(
            "this process was forked after CUDA had started, so it cannot run a model.\n"
            'Use multiprocessing.get_context("spawn"), or import runner only after the fork.'
        )
