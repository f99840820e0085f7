"""Joining a Ray cluster, or starting one that keeps to this machine."""

import logging
import os
import re
import secrets
import signal
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from runner.errors import BackendError, UsageError

# Ray reads these as it is imported, and the processes that it starts inherit them.
_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # a stray call must never start a Ray with its own defaults
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run` it would upload the working folder
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # it prints a stack trace on SIGTERM
}
# Despite the name, on every system this makes the node's address loopback. Otherwise Ray finds it
# by connecting a socket to a public DNS server, and then listens on every interface.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_QUIET: dict[str, Any] = {"logging_level": logging.CRITICAL, "log_to_driver": False}
_OBJECT_STORE_BYTES = 100 << 20  # only text passes through it; the default is 30% of memory
_CONNECT_TIMEOUT = 5  # seconds


@contextmanager
def ray_session(address: str, cpus: int | None, gpus: int | None) -> Iterator[None]:
    """Connected to `address`. The counts are for `local`, where None means all that there are."""
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, _ALWAYS))
        if address == "local":
            # A token for this run keeps the machine's other users out, and nothing is saved.
            os.environ.update(_LOOPBACK, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
        elif re.fullmatch(r"(localhost|127\.0\.0\.1):\d+", address):
            os.environ.update(_LOOPBACK)
        try:
            import ray
        except ImportError as error:
            raise BackendError(
                "--ray needs the optional Ray package, which runs on Python 3.11 to 3.14.\n"
                f"In your clone of runner, run: {sys.executable} -m pip install '.[ray]'"
            ) from error
        if address == "local":
            # Not $TMPDIR: Ray's sockets live here, and on macOS its path is too long for them.
            folder = stack.enter_context(
                tempfile.TemporaryDirectory(
                    prefix="runner-", dir="/tmp", ignore_cleanup_errors=True
                )
            )
        elif address != "auto":
            _check_reachable(address)
        stack.callback(ray.shutdown)
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            if address == "local":
                _start_local(folder, cpus, gpus)
            else:
                ray.init(address, **_QUIET)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise BackendError(f"cannot use Ray at {address}: {reason}") from error
        finally:
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray puts its own in place
        yield


def _start_local(folder: str, cpus: int | None, gpus: int | None) -> None:
    import ray
    from ray._private import node, ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("Ray was imported before it could be confined to loopback")
    # With the dashboard and usage reports both off, Ray still starts the dashboard's process, which
    # asks the Azure, Google and AWS metadata addresses which cloud it is in. No setting stops that,
    # and nothing here needs the process. Should Ray rename the method, `patch` raises.
    with patch.object(node.Node, "start_api_server"):
        ray.init(
            "local",
            num_cpus=cpus,
            num_gpus=gpus,
            resources={"TPU": 0},  # on finding one, Ray would ask Google's metadata server about it
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            _temp_dir=folder,
            **_QUIET,
        )


def _check_reachable(address: str) -> None:
    """Ray itself retries a wrong address for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise UsageError(f"--ray takes local, auto, HOST:PORT or ray://HOST:PORT, not {address!r}")
    try:
        socket.create_connection((host, port), _CONNECT_TIMEOUT).close()
    except OSError as error:
        raise BackendError(f"no Ray answers at {address}: {error.strerror or error}") from error
