"""How a client and a team's server come to trust each other: ZYXC_TOKEN, and ZYXC_CA_FILE."""

import os
import re
import ssl
from collections.abc import Generator
from functools import cache
from pathlib import Path

import httpx

from zyxc.compiler.ir.errors import ServiceError, TooLargeError
from zyxc.server.protocol import UnauthorizedError, is_loopback
from zyxc.server.system.forks import no_fork
from zyxc.server.system.limited_file import MAX_CREDENTIAL_BYTES, as_regular_file
from zyxc.server.system.log import warn_once


class Token(httpx.Auth):
    """A bearer token. It has no repr, so that a traceback that lists variables does not show it."""

    def __init__(self, secret: str) -> None:
        self._secret = secret

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        request.headers["Authorization"] = f"Bearer {self._secret}"
        yield request

    def hide(self, text: str) -> str:
        """For text from the other side, which may quote the request."""
        return re.sub(rf"(?<!\w){re.escape(self._secret)}(?!\w)", "<token>", text)


def read_token() -> Token | None:
    secret = os.environ.get("ZYXC_TOKEN", "").strip()
    if not re.fullmatch("[!-~]*", secret):  # The HTTP library would refuse it too, but would quote it.
        raise UnauthorizedError("ZYXC_TOKEN must be one word of printable ASCII characters")
    return Token(secret) if secret else None


def tls_context(url: httpx.URL) -> ssl.SSLContext:
    """Verifies the server's certificate. Plain HTTP has none, and so does not wait for authorities to load."""
    if url.scheme == "https":
        return _trusting(os.environ.get("ZYXC_CA_FILE") or None)
    with no_fork:
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


@cache
def _trusting(authorities: str | None) -> ssl.SSLContext:
    if authorities is None:
        with no_fork:
            return httpx.create_ssl_context()
    try:
        with as_regular_file(Path(authorities), MAX_CREDENTIAL_BYTES) as file, no_fork:
            return ssl.create_default_context(cafile=file)
    except (OSError, TooLargeError) as error:
        is_content = isinstance(error, ssl.SSLError)
        cause = "it holds no PEM certificate" if is_content else getattr(error, "strerror", error)
        raise ServiceError(f"ZYXC_CA_FILE names {authorities}, which cannot be used: {cause}") from None


def warn_if_exposed(url: httpx.URL) -> None:
    if url.scheme == "http" and not is_loopback(url.host):
        warn_once(
            f"zyxc reaches {url.netloc.decode()} over plain HTTP, so others on the network can read the token"
            " and change the code that this machine will run: use https://"
        )
