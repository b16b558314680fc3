"""Keeps web pages away from a server that asks for no token."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers

from zyxc.server.protocol import ForbiddenError, is_loopback


def refuse_foreign_pages(scheme: str, headers: Headers) -> None:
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
