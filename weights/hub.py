"""A Hub repo at one commit, read from the cache that all Hugging Face tools share."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import constants

from runner.errors import ModelError, OutputError, UsageError
from runner.files import atomic_write

REPO_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
# A snapshot holds only what was fetched, so each commit's file names are kept too, one a line.
_LISTINGS = "runner-listings-v1"


def is_inside(name: str) -> bool:
    """Whether a relative path stays within the folder that it is joined to."""
    return name.isprintable() and not {"", ".", ".."} & set(name.split("/"))


@dataclass(frozen=True)
class Snapshot:
    repo: str
    commit: str
    offline: bool

    @property
    def folder(self) -> Path:
        return _storage(self.repo) / "snapshots" / self.commit

    def present(self) -> set[str]:
        """The files already fetched."""
        found = (path for path in self.folder.rglob("*") if path.is_file())
        return {path.relative_to(self.folder).as_posix() for path in found}

    def listed(self) -> set[str] | None:
        """The files on the Hub; unknown if another tool filled the cache."""
        return set(_text(_storage(self.repo) / _LISTINGS / self.commit).splitlines()) or None

    def fetch(self, file: str) -> Path:
        if (self.folder / file).is_file():
            return self.folder / file
        _require_online(f"{self.repo}:{file}", self.offline)
        from runner.weights import hub_client

        return hub_client.download(self.repo, self.commit, file)


def is_offline(offline: bool) -> bool:
    return offline or constants.HF_HUB_OFFLINE


def cached(repo: str, revision: str | None, offline: bool) -> Iterator[Snapshot]:
    """The revision as last fetched. If none is asked for, then older ones too, newest first."""
    if revision is not None and not is_inside(revision):
        raise UsageError(f"{revision!r} is not a branch, tag or commit")
    storage = _storage(repo)
    commits = [revision or "", _text(storage / "refs" / (revision or "main")).strip()]
    if revision is None:
        # Only commits that main has been at: a pull request's must never stand in for it.
        commits += reversed(_text(storage / _LISTINGS / "main").split())
    for commit in dict.fromkeys(filter(_COMMIT.fullmatch, commits)):
        yield Snapshot(repo, commit, offline)


def latest(repo: str, revision: str | None, offline: bool) -> tuple[Snapshot, set[str]]:
    """Ask the Hub for the revision's commit and files, and remember them."""
    _require_online(repo, offline)
    from runner.weights import hub_client

    revision = revision or "main"
    commit, files = hub_client.list_files(repo, revision)
    if not _COMMIT.fullmatch(commit):
        raise ModelError(f"cannot fetch {repo}: {constants.ENDPOINT} does not answer as a Hub")
    files = [file for file in files if isinstance(file, str) and is_inside(file)]
    storage = _storage(repo)
    records = {storage / _LISTINGS / commit: "\n".join(files)}
    if revision == "main":
        history = storage / _LISTINGS / "main"
        records[history] = "\n".join(dict.fromkeys([*_text(history).split(), commit]))
    if revision != commit:
        records[storage / "refs" / revision] = commit
    # If the cache cannot be written, a download will say so; what is there can still be read.
    with suppress(OSError, OutputError):
        # The Hub's tools take a ref with no snapshot folder for a damaged cache.
        (storage / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
        for path, text in records.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                file.write(text.encode())
    return Snapshot(repo, commit, offline), set(files)


def fetch_any(repos: tuple[str, ...], file: str, offline: bool) -> Path:
    """A file that is the same in all these repos: a cached copy, or else the first repo's."""
    for repo in repos:
        for snapshot in cached(repo, None, offline):
            if (snapshot.folder / file).is_file():
                return snapshot.folder / file
    return latest(repos[0], None, offline)[0].fetch(file)


def _storage(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace")
    except OSError:
        return ""


def _require_online(what: str, offline: bool) -> None:
    if is_offline(offline):
        cause = "`offline=True`" if offline else "HF_HUB_OFFLINE"
        raise ModelError(f"{what} is not downloaded yet; run once without {cause}")
