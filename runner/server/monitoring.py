"""What an operator sees: a log line for each request, /health and /metrics."""

import logging
import time
from functools import partial
from typing import Any

import prometheus_client as prometheus
from prometheus_client import Counter, Gauge, Histogram
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runner.server.admission import Admission
from runner.server.limits import Limits
from runner.server.protocol import json_response
from runner.server.worker import ModelThread

access_log = logging.getLogger("runner.server.access")
_BUCKETS = 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000  # seconds
_METHODS = "GET", "HEAD", "POST", "OPTIONS"


class Monitor:
    def __init__(self, worker: ModelThread, admission: Admission, limits: Limits) -> None:
        self._worker, self._admission, self._limits = worker, admission, limits
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        ours: dict[str, Any] = {"namespace": "runner", "registry": self._registry}
        self.tokens = Counter("tokens", "Of finished answers.", ["kind"], **ours)
        self.audio_seconds = Counter("audio_seconds", "That have been transcribed.", **ours)
        self._requests = Counter("requests", "That have ended.", ["route", "status"], **ours)
        self._seconds = Histogram("request_seconds", "In all.", ["route"], buckets=_BUCKETS, **ours)
        in_hand = Gauge("requests_in_hand", "Arriving, waiting or running.", ["model"], **ours)
        held = Gauge("queue_bytes", "Of those requests' bodies.", ["model"], **ours)
        for kind in "rwkv", "whisper":
            in_hand.labels(kind).set_function(partial(admission.requests.__getitem__, kind))
            held.labels(kind).set_function(partial(admission.bytes.__getitem__, kind))
        Gauge("step_seconds", "Of the step under way.", **ours).set_function(worker.step_s)

    async def health(self, _: Request) -> Response:
        status = "stalled" if self._worker.step_s() > self._limits.longest_step_s else "ok"
        status = "stopping" if self._worker.stopped else status
        # The worker may still hold a job whose client has left.
        requests = max(self._admission.requests.total(), self._worker.jobs)
        body = {"status": status, "requests": requests}
        return json_response(body, 200 if status == "ok" else 503)

    async def metrics(self, _: Request) -> Response:
        text = prometheus.generate_latest(self._registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    def watching(self, app: ASGIApp, routes: set[str]) -> ASGIApp:
        """Of what a client wrote, only a known method and route are ever recorded."""

        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            began, status = time.monotonic(), 500

            async def noting(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            try:
                await app(scope, receive, noting)
            finally:
                seconds = time.monotonic() - began
                status = scope.get("runner.status", status)  # a stream may fail after its 200
                path = "/v1/models" if scope["path"].startswith("/v1/models/") else scope["path"]
                route = path if path in routes else "-"
                self._requests.labels(route, status).inc()
                self._seconds.labels(route).observe(seconds)
                method = scope["method"] if scope["method"] in _METHODS else "-"
                client = scope["client"][0] if scope["client"] else "-"
                access_log.info("%s %s %s %d %.3fs", client, method, route, status, seconds)

        return watched
