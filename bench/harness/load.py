"""Loads an HTTP server with one request, over and over, from several connections.

An HTTP library would spend more on a request than the server does, and take the core that the server needs.
"""

import re
import selectors
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from time import perf_counter, process_time
from typing import NamedTuple
from urllib.parse import urlsplit

PATIENCE_SECONDS = 60
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


class Load(NamedTuple):
    seconds: float
    own_seconds: float
    """The CPU time that making the load took."""
    latencies: list[float]
    """For each request, from its sending to the last byte of its answer."""


@dataclass
class _Client:
    connection: socket.socket
    sent: float = 0.0
    answer: bytearray = field(default_factory=bytearray)

    def send(self, request: bytes) -> None:
        self.answer.clear()
        self.sent = perf_counter()
        self.connection.sendall(request)

    def receive(self) -> bool:
        """Reads what has come, and says whether the answer is now whole."""
        if not (chunk := self.connection.recv(1 << 16)):
            raise RuntimeError("the server hung up")
        self.answer += chunk
        if (head := self.answer.find(b"\r\n\r\n")) < 0:
            return False
        length = _LENGTH.search(self.answer, 0, head)
        if not (length and self.answer.startswith(b"HTTP/1.1 200 ")):
            raise RuntimeError(f"the server answered {bytes(self.answer[:500])!r}")
        return len(self.answer) >= head + 4 + int(length[1])


def get_repeatedly(url: str, headers: Mapping[str, str], count: int, clients: int) -> Load:
    """Each client keeps its connection, and asks again as soon as it has its answer, which must be a 200."""
    parts = urlsplit(url)
    lines = (f"{name}: {value}\r\n" for name, value in {**headers, "Host": parts.netloc}.items())
    request = f"GET {parts.path}?{parts.query} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()
    latencies: list[float] = []
    with selectors.DefaultSelector() as selector, ExitStack() as connections:
        for _ in range(clients := min(clients, count)):
            connection = connections.enter_context(
                socket.create_connection((parts.hostname, parts.port or 80))
            )
            selector.register(connection, selectors.EVENT_READ, _Client(connection))
        start, own_start = perf_counter(), process_time()
        for key in selector.get_map().values():
            key.data.send(request)
        while len(latencies) < count:
            if not (ready := selector.select(PATIENCE_SECONDS)):
                raise RuntimeError(f"the server gave no answer in {PATIENCE_SECONDS} s")
            for client in (key.data for key, _ in ready):
                if client.receive():
                    latencies.append(perf_counter() - client.sent)
                    if len(latencies) + clients <= count:
                        client.send(request)
        return Load(perf_counter() - start, process_time() - own_start, latencies)
