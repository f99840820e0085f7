"""Using little memory, and running under a cap on it, as `ulimit -v` and batch schedulers set."""

import ctypes
import errno
import mmap
import sys

from runner.backends import host
from runner.errors import RunnerError

_M_ARENA_MAX = -8  # from glibc's malloc.h
_MARGIN = 128 << 20  # more than any one library, thread stack or BLAS buffer takes


def share_one_heap() -> None:
    """Or glibc gives each thread its own, which reserves 64 MiB and keeps what is freed in it."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_ARENA_MAX, 1)


def ran_out(error: BaseException | None) -> bool:
    """Whether that is the cause. At the cap, an import or a new thread fails in other words."""
    if isinstance(error, MemoryError) or "failed: out of memory" in str(error):  # CUDA's words
        return True
    if error is None or not host.memory_cap():
        return False
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM or (error.errno in (None, errno.EAGAIN) and _is_at_cap())
    if isinstance(error, RunnerError):
        return ran_out(error.__cause__)
    return isinstance(error, ImportError | RuntimeError | SystemError) and _is_at_cap()


def _is_at_cap() -> bool:
    try:
        mmap.mmap(-1, _MARGIN, mmap.MAP_PRIVATE).close()
    except (OSError, MemoryError):
        return True
    return False
