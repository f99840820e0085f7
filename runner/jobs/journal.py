"""The record from which an interrupted transcript is taken up. docs/whisper.md has the format."""

import errno
import fcntl
import hashlib
import json
import math
import os
import shutil
import warnings
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import MISSING, asdict, fields, replace
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import runner
from runner.errors import InputError, OutputError, RunnerWarning
from runner.files import atomic_write
from runner.speech.options import SpeechOptions
from runner.transcripts.rules import DEFAULT_LINE_COUNT
from runner.transcripts.segments import Segment, Update, Word

FORMAT, VERSION = "runner-journal", 2  # version 1's `resume` had one language
FOLDER = ".runner-resume"
_MAX_LINE = 1 << 24  # bytes; a window's line is under 100 kB, and an hour's turns under 50 kB
_AS_BEFORE = "as before"  # in place of the speakers' turns, which are long and do not change
_SAMPLED = 1 << 16  # bytes hashed at each of three places in an input


def fingerprint(path: str) -> dict[str, Any]:
    """Tells a changed file without reading all of it, which for an archive would take hours."""
    with Path(path).open("rb", buffering=0) as file:
        status = os.fstat(file.fileno())
        last = max(status.st_size - _SAMPLED, 0)
        samples = (os.pread(file.fileno(), _SAMPLED, at) for at in (0, last // 2, last))
        digest = hashlib.sha256(b"".join(samples)).hexdigest()
    return {"size": status.st_size, "mtime_ns": status.st_mtime_ns, "sha256": digest}


def journal_path(output: str) -> Path:
    target = Path(output)
    name = os.fsencode(target.name)
    short = target.name if len(name) <= 200 else hashlib.sha256(name).hexdigest()
    return target.parent / FOLDER / f"{short}.journal"


def forget(output: str) -> None:
    """Remove an output's journal unless another run holds it, and the folder with the last one."""
    path = journal_path(output)
    with suppress(OSError), path.open("r+b") as file:
        if _lock(file):
            _remove(path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
        path.parent.rmdir()


def _lock(file: BinaryIO) -> bool:
    """False if another run has it. A file system that has no locks goes without."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


def _open(path: Path, tries: int = 10) -> BinaryIO:
    """Another run into the same folder may remove the journals' folder at any moment."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("a+b", buffering=0)
    except (FileNotFoundError, FileExistsError):
        if tries == 1:
            raise
        return _open(path, tries - 1)


class Journal:
    """One output's journal, locked while open. It is not changed until a window is added.

    A journal made with other `settings`, or from an input with another `stamp`, counts for nothing.
    One that an earlier release made does count.
    """

    def __init__(self, output: str, settings: dict[str, Any], stamp: dict[str, Any]) -> None:
        self._output = output
        self._path = journal_path(output)
        header = {"format": FORMAT, "version": VERSION, "runner": runner.__version__}
        self._header = json.dumps(header | {"settings": settings, "input": stamp}).encode() + b"\n"
        self._intact = 0  # bytes that count; what follows is torn or stale
        self.last: Update | None = None
        self.windows = 0  # that it holds
        self.done = False
        self._turns: object = None  # as last written
        self._file = _open(self._path)
        if not _lock(self._file):
            self._file.close()
            raise OutputError(f"another run is writing {output}; wait or stop it")

    def recover(self) -> None:
        """Take up what an earlier run left, as far as it is intact."""
        self._keep_corrections()
        for entry, end in self._entries():
            if entry is None:
                self.done = Path(self._output).is_file()
            else:
                if self.last and entry.resume.get("turns") == _AS_BEFORE:
                    entry.resume["turns"] = self.last.resume.get("turns")
                self.last, self._intact, self.windows = entry, end, self.windows + 1

    def add(self, update: Update) -> None:
        resume = dict(update.resume)
        if self.last and resume.get("turns") and resume["turns"] == self._turns:
            resume["turns"] = _AS_BEFORE
        entry = asdict(replace(update, resume=resume))
        data = (b"" if self._intact else self._header) + _line(entry)
        self._turns = update.resume.get("turns")
        self._file.truncate(self._intact)
        written = 0
        while written < len(data):  # a filling disk takes part of it, and then raises
            written += self._file.write(data[written:])
        self._intact += written
        self.last, self.windows = update, self.windows + 1

    def segments(self) -> Iterator[Segment]:
        reached = 0
        for update, end in self._entries() if self._intact else ():
            yield from update.segments if update else ()
            if (reached := end) == self._intact:
                break
        if reached != self._intact:
            raise OutputError(f"{self._path} was changed during the run; run again")

    def finish(self) -> None:
        """The output is in place: keep only what it was made from."""
        with atomic_write(self._path) as file:
            file.write(self._header + _line({"done": True, "sha256": _digest(self._output)}))
        self.done = True

    def close(self) -> None:
        if not self.done and not os.fstat(self._file.fileno()).st_size:
            _remove(self._path)
        self._file.close()

    def _keep_corrections(self) -> None:
        """A finished output that has been edited, and is about to be made again, is copied."""
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            header, last = file.readline(_MAX_LINE), file.readline(_MAX_LINE)
        finished = last[9:].startswith(b'{"done"') and Path(self._output).is_file()
        if not finished or self._is_of_this_work(header):
            return
        if (digest := _digest(self._output)).encode() not in last:  # version 1 has none
            copy = self._path.with_suffix(f".{digest[:8]}.edited")
            with Path(self._output).open("rb") as edited, atomic_write(copy) as target:
                shutil.copyfileobj(edited, target)
            text = f"{self._output} will be made again, as its input or an option has changed"
            warnings.warn(f"{text}; its old text is kept in {copy}", RunnerWarning, stacklevel=1)

    def _entries(self) -> Iterator[tuple[Update | None, int]]:
        """Each intact line's window, or None for the mark of a finished output, and its end."""
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            if not self._is_of_this_work(file.readline(_MAX_LINE)):
                return
            with suppress(ValueError, TypeError, KeyError, OverflowError, RecursionError):
                while (line := file.readline(_MAX_LINE)) == _checked(line[9:-1]):
                    entry = json.loads(line[9:])
                    yield None if "done" in entry else _update(entry), file.tell()

    def _is_of_this_work(self, header: bytes) -> bool:
        with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            stored, ours = json.loads(header), json.loads(self._header)
            if stored["format"] != FORMAT or not header.endswith(b"\n"):
                return False
            if stored["version"] > VERSION:
                raise InputError(
                    f"{self._path} is from a newer runner (version {stored['version']} of the "
                    f"journal; this reads {VERSION}).\nUpgrade, or leave out --resume."
                )
            same_input = stored["input"] == ours["input"]
            return same_input and _chosen(stored["settings"]) == _chosen(ours["settings"])
        return False


def _chosen(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that are not at their defaults, which is how an older journal has a new one.

    A setting's default is that of its field in `SpeechOptions`, or else none, off or empty.
    """
    defaults = {f.name: f.default for f in fields(SpeechOptions) if f.default is not MISSING}
    defaults = json.loads(json.dumps(defaults))  # as a header has them
    chosen = {
        name: value
        for name, value in settings.items()
        if (value != defaults[name] if name in defaults else value)
    }
    if "limits" in chosen:
        given = {name: value for name, value in chosen["limits"].items() if value is not None}
        chosen["limits"] = {"count": DEFAULT_LINE_COUNT} | given
    return chosen


def _digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _line(entry: dict[str, Any]) -> bytes:
    return _checked(json.dumps(entry, allow_nan=False).encode())


def _checked(text: bytes) -> bytes:
    return b"%08x %s\n" % (zlib.crc32(text), text)


def _update(entry: Any) -> Update:
    """Raises on anything but the shape that `add` writes."""
    share = entry["share"]
    if not isinstance(entry["resume"], dict) or not (share is None or 0 <= share <= 1):
        raise ValueError
    segments = []
    for stored in entry["segments"]:
        tokens, words = tuple(stored["tokens"]), stored["words"]
        if not all(type(token) is int for token in tokens):
            raise ValueError
        words = None if words is None else tuple(_typed(Word(**word)) for word in words)
        segments.append(_typed(Segment(**{**stored, "tokens": tokens, "words": words})))
    return Update(segments, entry["resume"], share)


_Record = TypeVar("_Record", Segment, Word)


def _typed(record: _Record) -> _Record:
    for field in fields(record):
        value = getattr(record, field.name)
        if any(field.type == text and not isinstance(value, text) for text in (str, str | None)):
            raise ValueError
        if field.type in (int, float) and not math.isfinite(value * 1000.0):  # as milliseconds too
            raise ValueError
    return record
