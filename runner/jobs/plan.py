"""Which recordings there are and where each transcript goes, settled before any work."""

import os
import stat
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.errors import InputError, UsageError
from runner.transcripts import FORMATS

STDIN = "-"

# In a folder, a file with one of these names is an input even if it turns out to be unreadable.
# Any other is an input if its content is audio.
_MEDIA_SUFFIXES = (  # noqa: SIM905 - a list would take a line for each
    ".3gp .aac .ac3 .aif .aifc .aiff .amr .ape .au .avi .caf .flac .flv .m2ts .m4a .m4b .m4v .mka "
    ".mkv .mov .mp2 .mp3 .mp4 .mpeg .mpg .oga .ogg .ogv .opus .w64 .wav .webm .wma .wmv .wv"
).split()
_RAW_SUFFIXES = frozenset((".pcm", ".raw", ".s16"))
_TRANSCRIPT_SUFFIXES = frozenset(writer.suffix for writer in FORMATS.values())


@dataclass(frozen=True, slots=True)
class Target:
    format: str
    path: str | None  # None for standard output


@dataclass(frozen=True, slots=True)
class Job:
    source: str  # a path as the user gave it, or STDIN
    targets: tuple[Target, ...]

    @property
    def paths(self) -> list[str]:
        return [target.path for target in self.targets if target.path is not None]

    @property
    def to_stdout(self) -> bool:
        return any(target.path is None for target in self.targets)


# Each input's path and its name below an output folder; and the folders that gave none.
Found = tuple[list[tuple[str, str]], list[InputError]]


def find_recordings(inputs: Iterable[str], raw: bool = False) -> Found:
    return _find(inputs, lambda path: _is_recording(path, raw), "recordings")


def find_transcripts(inputs: Iterable[str]) -> Found:
    return _find(inputs, lambda path: path.suffix.lower() == ".json", "JSON transcripts")


def _find(inputs: Iterable[str], is_input: Callable[[Path], bool], noun: str) -> Found:
    found: list[tuple[str, str]] = []
    problems: list[InputError] = []
    for given in inputs:
        if given == STDIN:
            found.append((given, "stdin"))
        elif not os.path.isdir(given):  # noqa: PTH112 - Path raises on a name it may not look at
            found.append((given, Path(given).name or "unnamed"))
        else:
            before = len(found), len(problems)
            paths = map(str, filter(is_input, _walk(given, problems)))
            found += ((path, os.path.relpath(path, given)) for path in paths)
            if (len(found), len(problems)) == before:
                problems.append(InputError(f"there are no {noun} in {given}"))
    return found, problems


def _walk(folder: str, problems: list[InputError]) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        problems.append(InputError(f"cannot read {error.filename}: {error.strerror}"))

    for parent, folders, names in os.walk(folder, onerror=unreadable):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _is_recording(path: Path, raw: bool) -> bool:
    suffix = path.suffix.lower()
    if is_stream(str(path)) or suffix in _TRANSCRIPT_SUFFIXES:
        return False
    if raw or suffix in _MEDIA_SUFFIXES:
        return not raw or suffix in _RAW_SUFFIXES
    from runner.audio import open_audio

    try:
        with open_audio(path):
            return True
    except InputError:
        return False


def plan(
    sources: list[tuple[str, str]], targets: Sequence[Target], folder: str | None
) -> list[Job]:
    """A job for each source. Refuses outputs that would overwrite each other or an input.

    With a `folder`, each target's path is made from the source's name.
    """
    for path in (target.path for target in targets if target.path is not None):
        _check_single_output(path, len(sources))
    if sum(source == STDIN for source, _ in sources) > 1:
        raise UsageError("standard input can be read only once")
    if folder is None and sum(target.path is None for target in targets) > 1:
        raise UsageError("standard output takes one format")
    inputs = {_identity(source): source for source, _ in sources}
    jobs: list[Job] = []
    claims: dict[str, tuple[str, Target]] = {}
    for source, name in sources:
        own = [_below(folder, name, each.format) if folder else each for each in targets]
        if fresh := tuple(each for each in own if _claim(source, each, inputs, claims)):
            jobs.append(Job(source, fresh))
    return jobs


def _below(folder: str, name: str, format: str) -> Target:
    return Target(format, str(Path(folder, name).with_suffix(FORMATS[format].suffix)))


def _claim(
    source: str, target: Target, inputs: dict[object, str], claims: dict[str, tuple[str, Target]]
) -> bool:
    """Whether it is still to be written, which it is not if it was only named twice."""
    if (path := target.path) is None:
        return True
    if not is_stream(path) and (victim := inputs.get(_identity(path))):
        raise UsageError(f"the output {path} would overwrite the input {victim}")
    # Many disks tell neither case nor composed accents apart.
    key = unicodedata.normalize("NFC", os.path.realpath(path)).casefold()
    if key not in claims:
        claims[key] = source, target
        return True
    first, taken = claims[key]
    if _identity(first) != _identity(source):
        raise UsageError(
            f"{first} and {source} would both be written to {path}\n"
            "Rename one, or give a folder above them, whose layout is kept."
        )
    if taken.format != target.format:
        raise UsageError(f"{taken.format} and {target.format} would both be written to {path}")
    return False


def _check_single_output(output: str, recordings: int) -> None:
    if recordings > 1:
        raise UsageError(f"--output takes one input, not {recordings}; use --output-dir")
    if not output or output.endswith(os.sep) or stat.S_ISDIR(_mode(output)):
        raise UsageError(f"--output takes a file, and {output!r} is a folder; use --output-dir")
    if _mode(output) and _is_recording(Path(output), raw=False):
        raise UsageError(f"the output {output} would overwrite a recording")


def is_stream(path: str) -> bool:
    """Whether it is a pipe or a device, which can be neither read twice nor replaced."""
    if path == STDIN or path in ("/dev/stdout", "/dev/stderr") or path.startswith("/dev/fd/"):
        return True
    return stat.S_IFMT(_mode(path)) not in (0, stat.S_IFREG, stat.S_IFDIR)


def _mode(path: str) -> int:
    try:
        return Path(path).stat().st_mode
    except OSError:
        return 0


def _identity(path: str) -> object:
    """Equal for two names of one file, links and redirected input included."""
    try:
        status = os.fstat(sys.stdin.fileno()) if path == STDIN else Path(path).stat()
    except (OSError, AttributeError):  # sys.stdin is None if it was closed
        return os.path.realpath(path)
    return status.st_dev, status.st_ino
