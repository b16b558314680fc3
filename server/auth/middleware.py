"""Authenticates and authorises each request from its head alone, so that no route has to remember to."""

from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from zyxc.compiler.ir.errors import Error
from zyxc.server import protocol
from zyxc.server.auth.tokens import Right, Tokens
from zyxc.server.http.responses import error_response
from zyxc.server.protocol import ForbiddenError, ProtocolError, UnauthorizedError, is_loopback

_RIGHT = "zyxc.right"
_READING = ("GET", "HEAD")


class AuthMiddleware:
    """Without `tokens`, any program of this machine may do everything."""

    def __init__(self, app: ASGIApp, tokens: Tokens | None, public_paths: Collection[str]) -> None:
        self._app, self._tokens, self._public_paths = app, tokens, public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, headers = self._app, Headers(scope=scope)
        try:
            if self._tokens is not None:
                await self._tokens.refresh()
            scope[_RIGHT] = self._right(scope, headers)
            _check_version(headers)
        except Error as error:
            app = error_response(error)
        await app(scope, receive, send)

    def _right(self, scope: Scope, headers: Headers) -> Right:
        method, path = scope["method"], scope["path"]
        if self._tokens is None:
            _refuse_foreign_pages(scope["scheme"], headers)
            return "write"
        if method in _READING and path in self._public_paths:
            return "read"
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthorizedError("the server needs a token: set ZYXC_TOKEN, or send it as a bearer token")
        if (right := self._tokens.right_of(token.strip().encode("latin-1"))) is None:
            raise UnauthorizedError("the server does not know this token")
        # A compile is let in since it may be a hit. Its route asks `may_write` before it starts a search.
        if right == "read" and method not in _READING and (method, path) != ("POST", protocol.COMPILE):
            raise ForbiddenError("this token is read-only")
        return right


def may_write(request: Request) -> bool:
    return request.scope.get(_RIGHT) == "write"


def _refuse_foreign_pages(scheme: str, headers: Headers) -> None:
    """A browser lets any web page send requests to loopback, and by DNS rebinding read the answers too."""
    host = headers.get("host", "")
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        name = ""
    if not is_loopback(name):
        raise ForbiddenError(f"the Host header {host!r} does not name this machine")
    if (origin := headers.get("origin")) not in (None, f"{scheme}://{host}"):
        raise ForbiddenError(f"requests from the origin {origin!r} are refused")


def _check_version(headers: Headers) -> None:
    version = headers.get(protocol.VERSION_HEADER, protocol.VERSION)
    if version != protocol.VERSION:
        raise ProtocolError(
            f"the client speaks version {version[:20]!r} of zyxc's protocol, and the server version"
            f" {protocol.VERSION}; upgrade the older of the two"
        )
