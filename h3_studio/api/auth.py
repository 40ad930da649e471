"""H3_API_KEY: a bearer token for programs, or the password of HTTP Basic authentication for browsers."""

import base64
import secrets
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from h3_engine.errors import H3Error
from h3_studio.api.http_errors import make_error_response

# `Blocks.launch` calls the second without credentials. Neither reveals or changes anything.
_PUBLIC_PATHS = ("/health", "/gradio_api/startup-events")


class ApiKeyMiddleware:
    def __init__(self, app: ASGIApp, api_key: str) -> None:
        self._app = app
        self._api_key = api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in _PUBLIC_PATHS or self._has_key(HTTPConnection(scope)):
            await self._app(scope, receive, send)
        else:
            message = "This server needs its API key; send the header Authorization: Bearer KEY."
            await make_error_response(H3Error(message, code="invalid_api_key"))(scope, receive, send)

    def _has_key(self, request: HTTPConnection) -> bool:
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        key = b""
        if scheme.lower() == "bearer":
            key = credentials.strip().encode("latin-1")
        elif scheme.lower() == "basic" and not is_cross_site(request):  # a browser adds it to any site's requests
            with suppress(ValueError):
                key = base64.b64decode(credentials).partition(b":")[2]
        return secrets.compare_digest(key, self._api_key)


def is_cross_site(request: HTTPConnection) -> bool:
    """Return whether a browser sent `request` for a page of another origin."""
    headers = request.headers
    if "origin" not in headers or headers.get("sec-fetch-site") == "same-origin":
        return False
    with suppress(ValueError):
        return urlsplit(headers["origin"]).netloc != headers.get("x-forwarded-host", headers.get("host"))
    return True
