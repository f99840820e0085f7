"""What the operating system lets this process use."""

import math
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from runner.errors import UsageError

MAX_THREADS = 1024
_CGROUP = Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroups() -> list[Path]:
    """This process's cgroup (v2) and those above it; the tightest limit among them holds."""
    lines = _words(Path("/proc/self/cgroup"))
    own = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
    return [_CGROUP / folder for folder in (own, *own.parents)]


def usable_cores() -> int:
    """The cores in the affinity mask, or fewer under a container's CPU quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    quotas = [_words(group / "cpu.max") for group in _cgroups()]
    quotas.append(
        _words(_CGROUP / "cpu/cpu.cfs_quota_us") + _words(_CGROUP / "cpu/cpu.cfs_period_us")
    )
    for quota in quotas:
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def thread_count(asked: int | None) -> int:
    if asked is None:
        return usable_cores()
    if not 1 <= asked <= MAX_THREADS:
        raise UsageError(f"threads must be from 1 to {MAX_THREADS}, not {asked}")
    return asked


@cache
def _blas() -> Any:
    """The controller of NumPy's BLAS threads."""
    import numpy  # noqa: F401  (only a loaded library can be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """For NumPy's products, whose last digits vary with the number of threads."""
    with _blas().limit(limits=count):
        yield


def usable_memory() -> int:
    """Bytes of RAM, or fewer under a container's limit."""
    limits = [word for group in _cgroups() for word in _words(group / "memory.max")]
    limits += _words(_CGROUP / "memory/memory.limit_in_bytes")
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *(int(limit) for limit in limits if limit.isdigit())])


def processor_name() -> str:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return next(row.split(":")[1].strip() for row in lines if row.startswith("model name"))
    except (OSError, StopIteration):
        return platform.machine()
