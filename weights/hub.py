"""A Hub repo at one commit, read from the cache that all Hugging Face tools share."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub import constants

from runner.errors import ModelError, OutputError, UsageError
from runner.files import atomic_write

REPO_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
# Only the Hub's client writes to the cache. A snapshot there holds just what was fetched, so our
# notes beside it have each commit's file names, and the commits that main has been at: one a line.
_NOTES = "runner-listings-v1"
_LINK = re.compile(
    r"(?:hf://(?:models/)?|https?://(?:www\.)?(?:huggingface|hf)\.co/)(?P<repo>[^/@?#]+/[^/@?#]+)"
    r"(?:(?:@|/(?:blob|resolve|tree)/)(?P<revision>refs/pr/\d+|[^/?#]+))?"
    r"/?(?P<file>[^?#]*)(?:[?#].*)?"
)


def is_inside(name: str) -> bool:
    """Whether a relative path stays within the folder that it is joined to."""
    return name.isprintable() and not {"", ".", ".."} & set(name.split("/"))


def read_link(link: str) -> tuple[str, str | None] | None:
    """REPO or REPO:FILE, and any revision, if this is the address of something on the Hub."""
    if not (match := _LINK.fullmatch(link)):
        return None
    revision = match["revision"] and unquote(match["revision"])
    name = f"{match['repo']}:{unquote(match['file'])}".rstrip(":")
    return name, None if revision == "main" else revision


@dataclass(frozen=True)
class Snapshot:
    repo: str
    commit: str
    offline: bool
    ref: str | None = None  # the branch or tag that has just been found at this commit

    @property
    def folder(self) -> Path:
        return _storage(self.repo) / "snapshots" / self.commit

    def present(self) -> set[str]:
        """The files already fetched."""
        found = (path for path in self.folder.rglob("*") if path.is_file())
        return {path.relative_to(self.folder).as_posix() for path in found}

    def listed(self) -> set[str] | None:
        """The files on the Hub; unknown if another tool filled the cache."""
        return set(_noted(self.repo, self.commit)) or None

    def fetch(self, file: str) -> Path:
        if self.ref and _commit_at(self.repo, self.ref) != self.commit:
            self._download(self.ref, file)  # by name, so that the client records the ref
        if not (self.folder / file).is_file():
            self._download(self.commit, file)
        return self.folder / file

    def _download(self, revision: str, file: str) -> None:
        _require_online(f"{self.repo}:{file}", self.offline)
        from runner.weights import hub_client

        hub_client.download(self.repo, revision, file)


def is_offline(offline: bool) -> bool:
    return offline or constants.HF_HUB_OFFLINE


def cached(repo: str, revision: str | None, offline: bool) -> Iterator[Snapshot]:
    """The revision as last fetched. If none is asked for, then older ones too, newest first."""
    if revision is not None and not is_inside(revision):
        raise UsageError(f"{revision!r} is not a branch, tag or commit")
    commits = [revision or "", _commit_at(repo, revision or "main")]
    if revision is None:
        # Only commits that main has been at: a pull request's must never stand in for it.
        commits += reversed(_noted(repo, "main"))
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
    _note(repo, commit, files)
    if revision == "main":
        _note(repo, "main", [*_noted(repo, "main"), _commit_at(repo, "main"), commit])
    return Snapshot(repo, commit, offline, None if revision == commit else revision), set(files)


def fetch_any(repos: tuple[str, ...], file: str, offline: bool) -> Path:
    """A file that is the same in all these repos: a cached copy, or else the first repo's."""
    for repo in repos:
        for snapshot in cached(repo, None, offline):
            if (snapshot.folder / file).is_file():
                return snapshot.folder / file
    return latest(repos[0], None, offline)[0].fetch(file)


def _storage(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _commit_at(repo: str, ref: str) -> str:
    return _text(_storage(repo) / "refs" / ref).strip()


def _notes(repo: str) -> Path:
    return Path(constants.HF_ASSETS_CACHE) / _NOTES / _storage(repo).name


def _noted(repo: str, name: str) -> list[str]:
    """Release 0.1.0 kept its notes inside the cache."""
    return (_text(_notes(repo) / name) or _text(_storage(repo) / _NOTES / name)).splitlines()


def _note(repo: str, name: str, lines: list[str]) -> None:
    with suppress(OSError, OutputError):  # without notes, a model may take a request to start
        _notes(repo).mkdir(parents=True, exist_ok=True)
        with atomic_write(_notes(repo) / name) as file:
            file.write("\n".join(dict.fromkeys(filter(None, lines))).encode())


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace")
    except OSError:
        return ""


def _require_online(what: str, offline: bool) -> None:
    if is_offline(offline):
        cause = "`offline=True`" if offline else "HF_HUB_OFFLINE"
        raise ModelError(f"{what} is not downloaded yet; run once without {cause}")
