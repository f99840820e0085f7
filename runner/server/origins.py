"""Which web pages may use the server. A browser names the page in `Origin`."""

import re
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from runner.server.protocol import ApiError

_LOCAL = r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?"


def for_browsers(app: ASGIApp, allowed: Collection[str], keyed: bool) -> ASGIApp:
    """Pages on this machine and those `allowed`; or any page, if it must have a key anyway."""
    named = (re.escape(origin.rstrip("/").lower()) for origin in allowed)
    pattern = ".*" if keyed or "*" in allowed else "|".join([_LOCAL, *named])
    answering = CORSMiddleware(
        app,
        allow_origin_regex=pattern,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["Retry-After"],
    )

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        # CORS alone hides the answer from a page, but lets its form posts run.
        origin = Headers(scope=scope).get("origin")
        if origin is None or re.fullmatch(pattern, origin):
            await answering(scope, receive, send)
            return
        message = f"pages at {origin:.100} may not use this server; --allow-origin lets them"
        await ApiError(403, message, code="origin_not_allowed").response()(scope, receive, send)

    return guarded
