"""Requests to the Hugging Face Hub, through its own client, with a bounded wait.

Importing this takes a good part of a second, so a cached model never does.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import HfApi, constants, errors, get_session, hf_hub_download

from runner.errors import ModelError

LISTING_TIMEOUT_S = 10  # a file's requests get HF_HUB_DOWNLOAD_TIMEOUT, also 10 s by default
RETRY_WAITS_S = (1.0, 3.0)  # after HTTP 408, 429 or 5xx
MAX_RETRY_AFTER_S = 15  # a longer wait that the Hub asks for is reported instead

Result = TypeVar("Result")


class _Retryable(Exception):
    def __init__(self, status: int, retry_after: str) -> None:
        self.status = status
        self.wait = int(retry_after) if retry_after.isdecimal() else 0


class _NoProgress(Exception):
    pass


def list_files(repo: str, revision: str) -> tuple[str, list[str]]:
    """The commit that a revision names, and its files."""
    info = _request_with_retries(
        repo, LISTING_TIMEOUT_S, lambda: HfApi().model_info(repo, revision=revision)
    )
    return str(info.sha), [file.rfilename for file in info.siblings or []]


def download(repo: str, commit: str, file: str) -> Path:
    """Fetch a file into the cache, where it appears only once it is whole."""
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    path = _request_with_retries(
        f"{repo}:{file}", timeout, lambda: hf_hub_download(repo, file, revision=commit)
    )
    return Path(path)


def _request_with_retries(what: str, timeout: float, request: Callable[[], Result]) -> Result:
    waits = list(RETRY_WAITS_S)
    while True:
        try:
            with _limit_client_retries(timeout):
                return request()
        except Exception as error:  # the client's errors have no common base
            if not (isinstance(error, _Retryable) and waits and error.wait <= MAX_RETRY_AFTER_S):
                raise ModelError(f"cannot fetch {what}: {_describe_error(error)}") from error
            time.sleep(max(waits.pop(0), error.wait))


@contextmanager
def _limit_client_retries(timeout: float) -> Iterator[None]:
    """Cut short the client's own retries on this thread, which can last many minutes.

    It still resumes a broken download for as long as each attempt gets further.
    """
    thread = threading.get_ident()
    made: Counter[tuple[str, str, str]] = Counter()

    def before(request: Any) -> None:
        if threading.get_ident() == thread:
            request.extensions["timeout"] = dict.fromkeys(("connect", "read", "write"), timeout)
            key = (request.method, str(request.url), request.headers.get("Range", ""))
            made[key] += 1
            if made[key] > 2:
                raise _NoProgress

    def after(response: Any) -> None:
        status = response.status_code
        if threading.get_ident() == thread and (status in (408, 429) or status >= 500):
            raise _Retryable(status, response.headers.get("Retry-After", ""))

    hooks = get_session().event_hooks
    hooks["request"].append(before)
    hooks["response"].append(after)
    try:
        yield
    finally:
        hooks["request"].remove(before)
        hooks["response"].remove(after)


def _describe_error(error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    log_in = "set HF_TOKEN or run `hf auth login`"
    match error:
        case _Retryable(status=429):
            when = f"in {error.wait} s" if error.wait else "later"
            return f"the Hub is limiting requests (HTTP 429). Try again {when}, or {log_in}."
        case _Retryable():
            return f"the Hub is failing (HTTP {error.status}). Try again later."
        case _NoProgress():
            return "the download stalled or kept breaking off. Check the connection and try again."
        case errors.GatedRepoError():
            return f"the repo is gated. Accept its terms on the Hub, then {log_in}."
        case errors.RevisionNotFoundError():
            return "the repo has no such revision."
        case errors.RepositoryNotFoundError():
            return f"the Hub has no such repo. Check the name; for a private one, {log_in}."
        case errors.HfHubHTTPError() if error.response.status_code in (401, 403):
            status = error.response.status_code
            return f"the Hub refused access (HTTP {status}). Check the name, or {log_in}."
        case errors.HfHubHTTPError() if error.response.status_code == 404:
            return "the Hub does not have it (HTTP 404). Check the name."
        case errors.HfHubHTTPError():
            return f"the Hub answered HTTP {error.response.status_code}."
        case OSError(errno=int()):
            return f"cannot write to {constants.HF_HUB_CACHE}: {error.strerror}. HF_HOME moves it."
    detail = str(error).partition("\n")[0] or type(error).__name__
    return f"no usable answer from {constants.ENDPOINT} ({detail}). Check the connection."
