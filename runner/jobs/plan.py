"""Which recordings there are and where each transcript goes, settled before any work."""

import os
import stat
import sys
import unicodedata
from collections.abc import Iterable, Iterator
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
class Job:
    source: str  # a path as the user gave it, or STDIN
    output: str | None  # None for standard output


def find_recordings(
    inputs: Iterable[str], raw: bool = False
) -> tuple[list[tuple[str, str]], list[InputError]]:
    """Each recording's path and its name below an output folder; and the folders that gave none."""
    found: list[tuple[str, str]] = []
    problems: list[InputError] = []
    for given in inputs:
        if given == STDIN:
            found.append((given, "stdin"))
        elif not os.path.isdir(given):  # noqa: PTH112 - Path raises on a name it may not look at
            found.append((given, Path(given).name or "unnamed"))
        else:
            before = len(found), len(problems)
            found += ((path, os.path.relpath(path, given)) for path in _walk(given, raw, problems))
            if (len(found), len(problems)) == before:
                problems.append(InputError(f"there are no recordings in {given}"))
    return found, problems


def _walk(folder: str, raw: bool, problems: list[InputError]) -> Iterator[str]:
    def unreadable(error: OSError) -> None:
        problems.append(InputError(f"cannot read {error.filename}: {error.strerror}"))

    for parent, folders, names in os.walk(folder, onerror=unreadable):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from (str(path) for path in paths if _is_recording(path, raw))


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
    recordings: list[tuple[str, str]], output: str | None, output_dir: str | None, suffix: str
) -> list[Job]:
    """A job for each recording. Refuses outputs that would overwrite each other or a recording."""
    if output is not None:
        _check_single_output(output, len(recordings))
    if sum(source == STDIN for source, _ in recordings) > 1:
        raise UsageError("standard input can be read only once")
    if output is None and output_dir is None:
        return [Job(source, None) for source, _ in recordings]
    inputs = {_identity(source): source for source, _ in recordings}
    jobs: dict[str, Job] = {}
    for source, name in recordings:
        target = output or str(Path(output_dir or "", name).with_suffix(suffix))
        if not is_stream(target) and (victim := inputs.get(_identity(target))):
            raise UsageError(f"the output {target} would overwrite the input {victim}")
        # Many disks tell neither case nor composed accents apart.
        key = unicodedata.normalize("NFC", os.path.realpath(target)).casefold()
        first = jobs.setdefault(key, Job(source, target))
        if _identity(first.source) != _identity(source):
            raise UsageError(
                f"{first.source} and {source} would both be written to {target}\n"
                "Rename one, or give a folder above them, whose layout is kept."
            )
    return list(jobs.values())


def _check_single_output(output: str, recordings: int) -> None:
    if recordings > 1:
        raise UsageError(f"--output takes one recording, not {recordings}; use --output-dir")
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
