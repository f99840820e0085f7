"""Writing files so that a failure loses nothing, and leaves nothing behind."""

import fcntl
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, BinaryIO

from runner.errors import InputError, OutputError

_TEMPORARY = ".runner-{}.part"
_DIGITS = 12


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes `path`'s place only once it is whole. Devices and pipes are written to."""
    try:
        if (mode := mode_of(path)) and not stat.S_ISREG(mode):
            with Path(path).open("wb") as file:
                yield file
            return
        target = Path(os.path.realpath(path))  # a symbolic link stays one
        with new_temporary(target.parent, Path.touch) as temporary:
            with temporary.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if mode := mode_of(target):
                temporary.chmod(mode)
            temporary.replace(target)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def rereadable(pipe: IO[bytes], name: str) -> Iterator[str]:
    """The path of a temporary copy with that name."""
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="runner-"))
            with Path(folder, name).open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
        except OSError as error:
            raise InputError(f"cannot copy {name} to a temporary file: {error.strerror}") from error
        yield copy.name


def mode_of(path: str | os.PathLike[str]) -> int:
    """0 if nothing is there. Raises OSError if nothing can be, as for a loop of links."""
    try:
        return Path(path).stat().st_mode
    except FileNotFoundError:
        return 0


@contextmanager
def new_temporary(folder: Path, create: Callable[[Path], None]) -> Iterator[Path]:
    """A hidden file or folder, removed on leaving unless it has been renamed.

    It is locked meanwhile, so one that nobody holds was left by a process that was killed.
    """
    remove_abandoned(folder.absolute())
    with ExitStack() as stack:
        while True:
            temporary = folder / _TEMPORARY.format(secrets.token_hex(_DIGITS // 2))
            stack.callback(_remove, temporary)
            create(temporary)
            with suppress(OSError):  # a file system that has no locks goes without
                stack.enter_context(_locked(temporary, fcntl.LOCK_SH))
            if temporary.exists():  # else another run removed it just before it was locked
                break
        yield temporary


@lru_cache(1024)  # once for each folder, or writing many files into one would be quadratic
def remove_abandoned(folder: Path) -> None:
    with suppress(OSError):
        for temporary in folder.glob(_TEMPORARY.format("[0-9a-f]" * _DIGITS)):
            with suppress(OSError), _locked(temporary, fcntl.LOCK_EX | fcntl.LOCK_NB):
                _remove(temporary)


@contextmanager
def _locked(path: Path, how: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


def _remove(temporary: Path) -> None:
    with suppress(OSError):
        if temporary.is_dir():
            shutil.rmtree(temporary)
        else:
            temporary.unlink()
