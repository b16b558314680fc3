"""Keeps a server that asks for no credentials to the programs of its own machine."""

import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from zyxc.compiler.ir.errors import BadValueError, ServiceError
from zyxc.server.protocol import ForbiddenError, is_loopback
from zyxc.server.responses import error_response


def listen_on_loopback(host: str, port: int) -> socket.socket:
    if not is_loopback(host):
        raise BadValueError(
            f"cannot serve on {host!r}: the server has no access control, so it listens only on loopback"
            " (127.0.0.1, ::1 or localhost)"
        )
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise ServiceError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    # Connections inherit this. Without it, a response's body waits 40 ms for its head to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class RefuseForeignPages:
    """A browser lets any web page send requests to loopback, and by DNS rebinding read the answers too."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        fault = _find_fault(Headers(scope=scope)) if scope["type"] == "http" else None
        app = error_response(ForbiddenError(fault)) if fault else self._app
        await app(scope, receive, send)


def _find_fault(headers: Headers) -> str | None:
    host = headers.get("host", "")
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        name = ""
    if not is_loopback(name):
        return f"the Host header {host!r} does not name this machine"
    if (origin := headers.get("origin")) not in (None, f"http://{host}"):
        return f"requests from the origin {origin!r} are refused"
    return None
