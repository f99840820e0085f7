"""Requests to the Hugging Face Hub, through its own client, with a bounded wait.

Importing this takes a good part of a second, so a cached model never does.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import constants, errors, get_session, hf_hub_download
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    parse_ratelimit_headers,
)

from runner.errors import ModelError

LISTING_TIMEOUT_S = 10  # a file's requests get HF_HUB_DOWNLOAD_TIMEOUT, also 10 s by default
MAX_WAIT_S = 300  # the Hub's rate limits last this long at most; a longer wait is reported instead
_TRIES = 4  # of a request that gets HTTP 408, 429 or 5xx
_SILENT_TRIES = 2  # of one that gets no answer, or no further than before


class _Refused(Exception):
    def __init__(self, status: int, wait: int) -> None:
        self.status, self.wait = status, wait


class _NoProgress(Exception):
    pass


def list_files(repo: str, revision: str) -> tuple[str, list[str]]:
    """The commit that a revision names, and its files. `model_info` would not try again."""
    url = f"{constants.ENDPOINT}/api/models/{repo}/revision/{quote(revision, safe='')}"
    with _fetching(repo, LISTING_TIMEOUT_S):
        response = http_backoff("GET", url, headers=build_hf_headers(), retry_on_exceptions=())
        hf_raise_for_status(response)
        listing = response.json()
        return str(listing["sha"]), [file["rfilename"] for file in listing.get("siblings", [])]


def download(repo: str, revision: str, file: str) -> Path:
    """Fetch a file into the cache, where it appears only once it is whole."""
    with _fetching(f"{repo}:{file}", constants.HF_HUB_DOWNLOAD_TIMEOUT):
        while True:
            try:
                return Path(hf_hub_download(repo, file, revision=revision))
            except errors.HfHubHTTPError as error:  # the client gives up on a 5xx for the content
                if error.response.status_code < 500:
                    raise
                time.sleep(1)


@contextmanager
def _fetching(what: str, timeout: float) -> Iterator[None]:
    """Cut short the client's retries on this thread, which can last many minutes, and word errors.

    It still resumes a broken download for as long as each attempt gets further.
    """
    thread = threading.get_ident()
    unanswered, refused = Counter[tuple[str, ...]](), Counter[str]()

    def key(request: Any) -> tuple[str, ...]:
        return request.method, str(request.url), request.headers.get("Range", "")

    def before(request: Any) -> None:
        if threading.get_ident() == thread:
            request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write"), timeout)
            unanswered[key(request)] += 1
            if unanswered[key(request)] > _SILENT_TRIES:
                raise _NoProgress

    def after(response: Any) -> None:
        status, method = response.status_code, response.request.method
        if threading.get_ident() == thread and (status in (408, 429) or status >= 500):
            unanswered.clear()
            refused[method] += 1
            if (wait := _wait_asked(response.headers)) > MAX_WAIT_S or refused[method] >= _TRIES:
                raise _Refused(status, wait)

    hooks = get_session().event_hooks
    hooks["request"].append(before)
    hooks["response"].append(after)
    try:
        yield
    except Exception as error:  # the client's errors have no common base
        raise ModelError(f"cannot fetch {what}: {_describe_error(error)}") from error
    finally:
        hooks["request"].remove(before)
        hooks["response"].remove(after)


def _wait_asked(headers: Any) -> int:
    """Seconds."""
    if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        return limit.reset_in_seconds
    return int(wait) if (wait := headers.get("Retry-After", "")).isdecimal() else 0


def _describe_error(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    log_in = "set HF_TOKEN or run `hf auth login`"
    match error:
        case _Refused(status=429):
            when = f"in {error.wait} s" if error.wait else "later"
            return f"the Hub is limiting requests (HTTP 429). Try again {when}, or {log_in}."
        case _Refused():
            return f"the Hub is failing (HTTP {error.status}). Try again later."
        case _NoProgress():
            return "the download stalled or kept breaking off. Check the connection and try again."
        case errors.GatedRepoError():
            return f"the repo is gated. Accept its terms on the Hub, then {log_in}."
        case errors.RevisionNotFoundError():
            return "the repo has no such revision."
        case errors.RepositoryNotFoundError() if _says_not_found(error.response):
            return f"the Hub has no such repo. Check the name; for a private one, {log_in}."
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403):
            status, reason = error.response.status_code, (error.server_message or "").strip()
            said = f": {reason.splitlines()[0]!r:.200}" if reason else ""
            return f"the Hub refused access (HTTP {status}{said}). If it needs a token, {log_in}."
        case errors.HfHubHTTPError() if error.response.status_code == 404:
            return "the Hub does not have it (HTTP 404). Check the name."
        case errors.HfHubHTTPError():
            return f"the Hub answered HTTP {error.response.status_code}."
        case OSError(errno=int()):
            return f"cannot write to {constants.HF_HUB_CACHE}: {error.strerror}. HF_HOME moves it."
    detail = str(error).partition("\n")[0] or type(error).__name__
    return f"no usable answer from {constants.ENDPOINT} ({detail}). Check the connection."


def _says_not_found(response: Any) -> bool:
    """The client takes most answers of 401 for a missing repo, those about a token included."""
    return "token" not in response.headers.get("X-Error-Message", "").lower()
