"""A stand-in for the Hugging Face Hub on the loopback interface, for its real client to talk to."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import TCPServer
from urllib.parse import unquote, urlsplit

_LISTING = re.compile(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cache = cache
        self.repos = {}  # repo: {revision or commit: (commit, {file: bytes})}
        self.requests = []  # (method, path)
        self.faults = []
        self.closing = threading.Event()

    def server_bind(self):
        TCPServer.server_bind(self)  # HTTPServer's also looks up a host name, which can stall
        self.server_port = self.server_address[1]

    def publish(self, repo, files, revision="main"):
        """Serve a folder, or {name: bytes or path}. Returns the commit."""
        if isinstance(files, Path):
            files = {path.name: path for path in files.iterdir()}
        files = {
            name: data.read_bytes() if isinstance(data, Path) else data
            for name, data in files.items()
        }
        commit = hashlib.sha1(b"".join(name.encode() + files[name] for name in files)).hexdigest()
        self.repos.setdefault(repo, {}).update(dict.fromkeys((revision, commit), (commit, files)))
        return commit

    def fail(self, fault, pattern="", times=1000, headers=None):
        """Answer requests whose "METHOD path" matches with a status, or with "stall" (no answer),
        "cut" (half the body, then a closed connection) or "freeze" (half, then silence)."""
        self.faults.append([fault, pattern, times, headers or {}])

    def downloads(self):
        found = (_FILE.fullmatch(path) for method, path in self.requests if method == "GET")
        return {match[3] for match in found if match}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, path))
        self.fault = None
        for entry in hub.faults:
            if entry[2] and re.search(entry[1], f"{self.command} {path}"):
                entry[2] -= 1
                self.fault, _, _, headers = entry
                break
        if self.fault == "stall":
            hub.closing.wait()
        elif isinstance(self.fault, int):
            self._send(self.fault, b"{}", headers)
        else:
            self._send(*self._answer(path))

    do_HEAD = do_GET

    def _answer(self, path):
        match = _LISTING.fullmatch(path) or _FILE.fullmatch(path)
        if not match:
            return 404, b"{}", {}
        repo, revision = match[1], unquote(match[2] or "main")
        if repo not in self.server.repos:
            return 401, b"{}", {"X-Error-Code": "RepoNotFound"}  # as the Hub tells strangers
        if revision not in self.server.repos[repo]:
            return 404, b"{}", {"X-Error-Code": "RevisionNotFound"}
        commit, files = self.server.repos[repo][revision]
        if match.re is _LISTING:
            listing = {"id": repo, "sha": commit, "siblings": [{"rfilename": f} for f in files]}
            return 200, json.dumps(listing).encode(), {"Content-Type": "application/json"}
        data, headers = files.get(unquote(match[3])), {"X-Repo-Commit": commit}
        if data is None:
            return 404, b"{}", headers | {"X-Error-Code": "EntryNotFound"}
        headers["ETag"] = f'"{hashlib.sha256(data).hexdigest()}"'
        if start := int(re.sub(r"\D", "", self.headers.get("Range", "0"))):
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        return 206 if start else 200, data[start:], headers

    def _send(self, status, body, headers):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(
                    body[: len(body) // 2] if self.fault in ("cut", "freeze") else body
                )
            if self.fault == "freeze":
                self.server.closing.wait()

    def log_message(self, *_):
        pass


@contextmanager
def serving(home, monkeypatch):
    """A running Hub and an empty cache, which this process and its children use."""
    from huggingface_hub import constants

    with Hub(home / "hub") as hub:
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(hub.cache),
            "HF_ASSETS_CACHE": str(home / "assets"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        for name, value in {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(hub.cache),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
