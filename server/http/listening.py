"""Opens a server's port, and loads its certificate."""

import socket
import ssl
from contextlib import nullcontext
from pathlib import Path
from typing import NoReturn

from zyxc.compiler.ir.errors import BadValueError, ServiceError, TooLargeError
from zyxc.server.protocol import is_loopback
from zyxc.server.system.limited_file import MAX_CREDENTIAL_BYTES, as_regular_file


def listen(host: str, port: int, *, has_tokens: bool) -> socket.socket:
    if not (has_tokens or is_loopback(host)):
        raise BadValueError(
            f"cannot serve on {host!r} without --token-file: a server that asks for no token listens only on"
            " loopback (127.0.0.1, ::1 or localhost)"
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


def load_tls(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    """Without a `key`, the certificate's file must hold it."""
    if certificate is None:
        if key is not None:
            raise BadValueError("--tls-key needs --tls-cert")
        return None

    def refuse_password() -> NoReturn:
        raise BadValueError(f"the TLS key in {key or certificate} is encrypted; give one without a password")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        with (
            as_regular_file(certificate, MAX_CREDENTIAL_BYTES) as chain,
            as_regular_file(key, MAX_CREDENTIAL_BYTES) if key else nullcontext() as secret,
        ):
            context.load_cert_chain(chain, secret, refuse_password)
    except (OSError, TooLargeError) as error:
        cause = getattr(error, "strerror", error)
        if isinstance(error, ssl.SSLError):
            cause = "they must be a certificate and its private key, as PEM"
        raise BadValueError(
            f"cannot use the TLS certificate {certificate} with the key {key or 'in it'}: {cause}"
        ) from None
    return context
