"""What the operating system lets this process use."""

import ctypes
import math
import os
import resource
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from runner.errors import UsageError

MAX_THREADS = 1024
_CGROUP = Path("/sys/fs/cgroup")
_BLAS_BUFFER_BYTES = 40 << 20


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


def _sysctl(name: str) -> int:
    """A macOS kernel setting, or 0 if this version has none of that name."""
    value = ctypes.c_int(0)
    size = ctypes.c_size_t(ctypes.sizeof(value))
    arguments = name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    return 0 if ctypes.CDLL(None).sysctlbyname(*arguments) else value.value


def usable_cores() -> int:
    """The cores in the affinity mask, or fewer under a container's CPU quota.

    On Apple silicon, the performance cores: each product would wait for an efficiency core.
    """
    if sys.platform == "darwin" and (cores := _sysctl("hw.perflevel0.physicalcpu")):
        return cores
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


def limit_apple_blas(threads: int | None) -> None:
    """Pass an explicit thread count on to Apple's Accelerate, which threadpoolctl cannot control.

    Accelerate reads the variable once, so call this before NumPy or MLX is imported.
    """
    if sys.platform == "darwin" and threads is not None:
        os.environ["VECLIB_MAXIMUM_THREADS"] = str(thread_count(threads))


@cache
def _blas() -> Any:
    """The controller of NumPy's BLAS threads."""
    import numpy as np  # only a loaded library can be found

    if memory_cap():  # OpenBLAS crashes if it cannot have its buffer, so it takes it now or never
        np.empty(_BLAS_BUFFER_BYTES, np.uint8)
        np.dot(*np.ones((2, 256, 256), np.float32))

    before = set(os.environ)
    from threadpoolctl import ThreadpoolController

    for name in set(os.environ) - before:  # it sets a variable for OpenMP, which is not ours to set
        del os.environ[name]
    return ThreadpoolController().select(user_api="blas")


class _BlasLimit:
    """The limit is the process's: threads that want the same one share it, and others wait."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._count = self._users = 0
        self._restore = ExitStack()

    @contextmanager
    def held(self, count: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._users or self._count == count)
            if not self._users:
                self._restore.enter_context(_blas().limit(limits=count))
            self._count, self._users = count, self._users + 1
        try:
            yield
        finally:
            with self._changed:
                self._users -= 1
                if not self._users:
                    self._restore.close()
                    self._changed.notify_all()


_BLAS_LIMIT = _BlasLimit()


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """The context for NumPy's matrix products, whose last digits vary with the thread count.

    It also silences floating-point warnings: on an M4, older NumPy gives false ones for products.
    """
    import numpy as np

    with _BLAS_LIMIT.held(count), np.errstate(all="ignore"):
        yield


def memory_cap() -> int | None:
    """Bytes past which an allocation fails, as `ulimit -v` or `-d` sets."""
    caps = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    return min(caps - {resource.RLIM_INFINITY}, default=None)


def usable_memory() -> int:
    """Bytes of RAM, or fewer under a container's limit or a cap."""
    limits = [word for group in _cgroups() for word in _words(group / "memory.max")]
    limits += _words(_CGROUP / "memory/memory.limit_in_bytes")
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(
        [installed, memory_cap() or installed, *(int(limit) for limit in limits if limit.isdigit())]
    )


def processor_description() -> str:
    """With its family and model, since a virtual machine may give all of a maker's one name."""
    words = _words(Path("/proc/cpuinfo"))
    numbers = [words[words.index(key) + 2] for key in ("family", "model") if key in words[:-2]]
    return processor_name() + (f" ({'/'.join(numbers)})" if numbers else "")


def processor_name() -> str:
    import mlx.core as mx

    info = mx.device_info(mx.Device(mx.cpu))
    return str(info["device_name"])
