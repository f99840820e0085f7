"""The process: the calling thread loads and runs the models, and a second one speaks HTTP."""

import ipaddress
import logging
import socket
import threading
import warnings
from collections.abc import Collection
from typing import Literal

import mlx.core as mx
import python_multipart  # noqa: F401  (Starlette would miss it only at the first upload)
import uvicorn

from runner import BackendError, RunnerWarning
from runner.server import connections
from runner.server.admission import Admission
from runner.server.app import make_app
from runner.server.limits import Limits
from runner.server.monitoring import Monitor, access_log
from runner.server.service import Served, Service
from runner.server.worker import ModelThread
from runner.text.state import RwkvState

_GRACE_S = 2  # for the last answers to be sent
_OWN_DESCRIPTORS = 40  # kept from uploads, for imports, models and the event loop


def listen(host: str, port: int, api_key: str | None) -> socket.socket:
    """Bound at once, so that a taken port shows before a download and early clients just wait."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", error)
        raise BackendError(f"cannot listen on {host}:{port}: {reason}") from error
    warn_if_open(listener.getsockname()[0], api_key)
    return listener


def warn_if_open(address: str, api_key: str | None) -> None:
    if not api_key and not ipaddress.ip_address(address).is_loopback:
        text = f"anyone who can reach {address} can use this server; set --api-key"
        warnings.warn(text, RunnerWarning, stacklevel=1)


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def log_requests() -> None:
    """A line for each on stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    access_log.addHandler(handler)
    access_log.setLevel(logging.INFO)


class Server:
    def __init__(
        self,
        models: dict[str, Served],
        limits: Limits,
        api_key: str | None = None,
        seed: int | Literal["random"] = 0,
        state: RwkvState | None = None,
        origins: Collection[str] = (),
    ) -> None:
        loaded = [served.model for served in models.values()]
        self.worker = ModelThread(loaded, limits)
        descriptors = connections.free_descriptors() - _OWN_DESCRIPTORS
        admission = Admission(
            limits, lambda: descriptors - len(self._http.server_state.connections)
        )
        monitor = Monitor(self.worker, admission, limits)
        service = Service(models, limits, self.worker, admission, monitor, seed, state)
        config = uvicorn.Config(
            make_app(service, api_key, origins),
            http=connections.with_deadlines(limits),
            interface="asgi3",
            lifespan="off",
            loop="asyncio",  # out of descriptors, uvloop drops the clients that asyncio lets wait
            ws="none",
            log_config=None,  # warnings and errors still reach stderr
            access_log=False,
            timeout_graceful_shutdown=_GRACE_S,
        )
        self._http: uvicorn.Server = uvicorn.Server(config)
        # Each batch size has buffers of its own sizes, so a server fills whatever cache it has.
        backend = loaded[0].backend
        self._cache_limit = min(backend.buffer_cache_limit(), backend.memory() // 32)
        logging.getLogger("asyncio").addFilter(connections.is_worth_logging)

    def run(self, listener: socket.socket) -> None:
        """Serve until `worker.stop` or an interrupt."""
        ended = threading.Event()

        def speak() -> None:
            try:
                self._http.run([listener])
            finally:
                self.worker.stop()
                ended.set()

        before = mx.set_cache_limit(self._cache_limit)
        try:
            # On a busy machine the thread has taken requests by the time that `start` returns.
            threading.Thread(target=speak, name="http", daemon=True).start()
            self.worker.run()
        finally:
            self._http.should_exit = True
            ended.wait(2 * _GRACE_S)
            mx.set_cache_limit(before)
