"""Resolves a model's name to the files of one checkpoint."""

import difflib
import os
import posixpath
from collections.abc import Callable, Set
from dataclasses import dataclass
from pathlib import Path

from runner.errors import ModelError, UsageError
from runner.weights import hub
from runner.weights.names import SHORT_NAMES, TITLES, Family

# The names that libraries give a folder's weights, the best first.
USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "weights.safetensors",
    "weights.npz",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# Unsupported formats are listed too, so that the error can name the format.
SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".npz", ".st", ".gguf")
_MAX_LISTED = 40


@dataclass(frozen=True)
class Source:
    """A checkpoint and the folder it is in, on disk or on the Hub."""

    name: str  # for reports
    weights: str  # the file that holds them, or the index of their shards
    files: Set[str]
    get: Callable[[str], Path]  # may download
    downloaded: bool = True
    # A file picked out of a local folder, whose config.json and the like may be another model's.
    lone: bool = False

    def fetch(self, name: str) -> Path:
        """A file beside the weights."""
        return self.get(self._beside(name))

    def find(self, *names: str) -> Path | None:
        """The first of these files that is beside the weights."""
        return next((self.fetch(name) for name in names if self._beside(name) in self.files), None)

    def companion(self, *names: str) -> Path | None:
        """Like `find`, for names that any model's files may have."""
        return None if self.lone else self.find(*names)

    def _beside(self, name: str) -> str:
        return posixpath.join(posixpath.dirname(self.weights), name)


def wrong_family(name: str, found: Family, wanted: Family) -> ModelError:
    return ModelError(
        f"{name} is a model for {TITLES[found]}, not {TITLES[wanted]}; use `runner {found}`"
    )


def locate(model: str, revision: str | None, offline: bool, family: Family | None) -> Source:
    """Tries `model` as a short name, then as a local path, then as a Hub repo."""
    owner = next((key for key, names in SHORT_NAMES.items() if model in names), None)
    if owner and family and owner != family and not os.path.exists(model):  # noqa: PTH110
        raise wrong_family(model, owner, family)
    target = SHORT_NAMES[owner][model] if owner and family in (owner, None) else model
    path = os.path.expanduser(target)  # noqa: PTH111 (pathlib's forms raise on odd names)
    if os.path.exists(path):  # noqa: PTH110
        if revision is not None:
            raise UsageError(f"`revision=` is for Hub repos, and {model} is on this machine")
        return _on_disk(model, Path(path))
    if link := hub.read_link(target):
        target, revision = link[0], revision or link[1]
    elif target.count("/") > 1 and ":" not in target and target.endswith(SUFFIXES):
        account, name, rest = target.split("/", 2)
        if not os.path.exists(account):  # noqa: PTH110 - or it is a mistyped path
            target = f"{account}/{name}:{rest}"
    repo, _, file = target.partition(":")
    if hub.REPO_ID.fullmatch(repo) and not repo.endswith(SUFFIXES):
        return _on_hub(target, repo, file, revision, offline)
    if "/" in model or model.endswith(SUFFIXES):
        raise ModelError(f"cannot find the model {model}: no such file or folder")
    known = [name for key, names in SHORT_NAMES.items() if family in (key, None) for name in names]
    close = difflib.get_close_matches(model.lower(), known, 1)
    raise ModelError(
        f"unknown model {model!r}{f'; did you mean {close[0]}?' if close else '.'}\n"
        f"Give a path, a Hub id (OWNER/NAME), or one of: {', '.join(known)}."
    )


def _on_disk(name: str, path: Path) -> Source:
    folder, file = (path, "") if path.is_dir() else (path.parent, path.name)
    try:
        files = {entry.name for entry in os.scandir(folder) if entry.is_file()}
    except OSError as error:
        if not file:
            raise ModelError(f"cannot read {folder}: {error.strerror}") from error
        files = set()
    weights = file or _only(name, _candidates(files, ""), f"{folder}{os.sep}")
    return Source(name, weights, files, folder.joinpath, lone=file not in ("", *USUAL_NAMES))


def _on_hub(name: str, repo: str, file: str, revision: str | None, offline: bool) -> Source:
    for snapshot in hub.cached(repo, revision, offline):
        present, listed = snapshot.present(), snapshot.listed()
        found = _candidates(present, file)
        # One fetched file of a repo that has many is not "the" checkpoint of that repo.
        alone = _candidates(listed, file) == found if listed else hub.is_offline(offline)
        if len(found) == 1 and (found[0] in (file, *USUAL_NAMES) or alone):
            return Source(name, found[0], listed or present, snapshot.fetch)
    snapshot, files = hub.latest(repo, revision, offline)
    found = _candidates(files, file)
    if file and not found:
        others = _listing(_checkpoints(files), f"{repo}:")
        raise ModelError(f"{repo} has no file {file}" + (f". It has:{others}" if others else ""))
    return Source(name, _only(name, found, f"{repo}:"), files, snapshot.fetch, downloaded=False)


def _candidates(files: Set[str], within: str) -> list[str]:
    """The checkpoints that `within` may name: it is a file, a subfolder, or "" for the root."""
    if within in files:
        return [within]
    prefix = f"{within.rstrip('/')}/" if within else ""
    usual = [prefix + name for name in USUAL_NAMES if prefix + name in files]
    return usual[:1] or [file for file in _checkpoints(files) if file.startswith(prefix)]


def _checkpoints(files: Set[str]) -> list[str]:
    found = [file for file in files if file.endswith(SUFFIXES) and file != "training_args.bin"]
    return sorted([file for file in found if not file.endswith((".gguf", ".st"))] or found)


def _only(name: str, found: list[str], prefix: str) -> str:
    if not found:
        raise ModelError(
            f"{name} holds no checkpoint (.safetensors, .pth, .pt, .bin, .npz or .gguf)"
        )
    if len(found) > 1:
        raise ModelError(
            f"{name} holds {len(found)} checkpoints; name one of them:{_listing(found, prefix)}"
        )
    return found[0]


def _listing(files: list[str], prefix: str) -> str:
    lines = [prefix + file for file in files[:_MAX_LISTED]]
    if len(files) > _MAX_LISTED:
        lines.append(f"and {len(files) - _MAX_LISTED} more")
    return "".join(f"\n  {line}" for line in lines)
