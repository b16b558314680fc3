"""Runs the app under uvicorn, on a socket that is already listening."""

import signal
import socket
import ssl
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from zyxc.server import protocol
from zyxc.server.service import Service

GRACE_SECONDS = 3


class HttpServer(uvicorn.Server):
    """Serves until SIGTERM or SIGINT, or until `should_leave`, which it asks ten times a second."""

    def __init__(
        self,
        app: ASGIApp,
        service: Service,
        should_leave: Callable[[], bool] = lambda: False,
        before_leaving: Callable[[], None] = lambda: None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        config = uvicorn.Config(
            app,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            headers=[(protocol.VERSION_HEADER, protocol.VERSION)],
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)
        self._service = service
        self._should_leave = should_leave
        self._before_leaving = before_leaving
        # After a clean stop uvicorn raises its signal again, for the handler that it found: this one.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self.handle_exit)

    def serve_on(self, listener: socket.socket) -> None:
        try:
            self.run([listener])
        finally:
            self._service.close()

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._should_leave()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._before_leaving()
        self._service.close()  # Early, so that those who wait for a job get an answer and hang up.
        await super().shutdown(sockets)
