"""Bounds a whole HTTP exchange. httpx bounds only each read, which a server that trickles never lets run out."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import httpx

LEAST_BYTES_PER_SECOND = 64 << 10
MOST_SECONDS = 600


@dataclass
class Allowance:
    """The time that an exchange may take. It grows with the bytes that move, so a large plan has time to arrive."""

    seconds: float
    bytes: int = 0

    @property
    def total(self) -> float:
        return min(self.seconds + self.bytes / LEAST_BYTES_PER_SECOND, MOST_SECONDS)


class Watchdog:
    """For the exchanges of one client, in turn. It ends one that is late by shutting its socket down."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None

    def trace(self, event: str, info: dict[str, Any]) -> None:
        """httpx's `trace` extension, which is told of each new connection, and of its TLS."""
        if hasattr(stream := info.get("return_value"), "get_extra_info"):
            self._socket = stream.get_extra_info("socket")  # type: ignore[union-attr]

    @contextmanager
    def watching(self, allowance: Allowance) -> Iterator[None]:
        """Raises httpx's timeout if the block is late, even if what it had read by then looks whole."""
        started, is_over, is_late = time.monotonic(), threading.Event(), threading.Event()

        def watch() -> None:
            while (rest := started + allowance.total - time.monotonic()) > 0:
                if is_over.wait(rest):
                    return
            is_late.set()
            while not is_over.is_set():  # The connection may not be made yet.
                self._shut_down()
                is_over.wait(0.1)

        # Once the interpreter is exiting no thread starts, and httpx's own timeouts are all that is left.
        with suppress(RuntimeError):
            threading.Thread(target=watch, name="zyxc watchdog", daemon=True).start()
        try:
            yield
        except httpx.RequestError:
            if not is_late.is_set():
                raise
        finally:
            is_over.set()
        if is_late.is_set():
            raise httpx.ReadTimeout(f"it sent no whole answer in {allowance.total:.0f} s")

    def _shut_down(self) -> None:
        if self._socket is not None:
            with suppress(OSError):  # An SSLSocket's own method would drop its state under the reader.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
