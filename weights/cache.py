"""The models in the cache that Hugging Face tools share: listing them, and removing one."""

import shutil
from typing import NamedTuple

from huggingface_hub import CachedRepoInfo, constants, scan_cache_dir
from huggingface_hub.errors import CacheNotFound

from runner.errors import ModelError, OutputError
from runner.weights.names import SHORT_NAMES, TITLES
from runner.weights.sources import SUFFIXES


class Listed(NamedTuple):
    names: list[str]  # its short ones
    family: str
    model: str  # a repo, or REPO:FILE
    size: int | None  # bytes in the cache; None if its weights are not there


def list_models() -> list[Listed]:
    """Those with short names, then any other that is cached and looks like one of ours."""
    repos, listed = _cached_repos(), []
    for family, names in SHORT_NAMES.items():
        for model in dict.fromkeys(target for name, target in names.items() if name != "demo"):
            repo, _, file = model.partition(":")
            size = _size(repos[repo], file) if repo in repos else None
            listed.append(Listed([n for n in names if names[n] == model], family, model, size))
    known = {each.model for each in listed}
    for name, cached in sorted(repos.items()):
        if name not in known and (guess := next((f for f in TITLES if f in name.lower()), None)):
            files = [file for file in _files(cached) if file.endswith((".pth", ".gguf"))]
            for file in sorted(files) or [""]:
                model, size = f"{name}:{file}".rstrip(":"), _size(cached, file)
                if model not in known and size is not None:
                    listed.append(Listed([], guess, model, size))
    return listed


def remove(model: str) -> int:
    """Delete a repo, or one file of it, in every revision. Returns the bytes freed."""
    target = next((names[model] for names in SHORT_NAMES.values() if model in names), model)
    repo, _, file = target.partition(":")
    cached = _cached_repos().get(repo)
    if cached is None or (file and file not in _files(cached)):
        raise ModelError(f"{model} is not in the cache; `runner models` lists what is")
    entries = [entry for revision in cached.revisions for entry in revision.files]
    doomed = [e for r in cached.revisions for e in r.files if e.file_path == r.snapshot_path / file]
    try:
        if not file:
            shutil.rmtree(cached.repo_path)
            return cached.size_on_disk
        shared = {entry.blob_path for entry in entries if entry not in doomed}
        blobs = {e.blob_path: e.size_on_disk for e in doomed if e.blob_path not in shared}
        for path in [*(entry.file_path for entry in doomed), *blobs]:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise OutputError(f"cannot remove {error.filename}: {error.strerror}") from error
    return sum(blobs.values())


def _cached_repos() -> dict[str, CachedRepoInfo]:
    try:
        repos = scan_cache_dir(constants.HF_HUB_CACHE).repos
    except CacheNotFound:
        return {}
    return {repo.repo_id: repo for repo in repos if repo.repo_type == "model"}


def _files(repo: CachedRepoInfo) -> dict[str, int]:
    return {
        entry.file_path.relative_to(revision.snapshot_path).as_posix(): entry.size_on_disk
        for revision in repo.revisions
        for entry in revision.files
    }


def _size(repo: CachedRepoInfo, file: str) -> int | None:
    files = _files(repo)
    if file:
        return files.get(file)
    return repo.size_on_disk if any(name.endswith(SUFFIXES) for name in files) else None
