"""A team's server, in the foreground."""

import ssl
from collections.abc import Callable
from contextlib import closing

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST

from zyxc.server import protocol
from zyxc.server.auth.tokens import Tokens
from zyxc.server.dashboard.routes import PUBLIC_PATHS, add_pages
from zyxc.server.http.app import make_app
from zyxc.server.http.listening import listen
from zyxc.server.http.metrics import Metrics, RecordRequests
from zyxc.server.http.openapi import answers
from zyxc.server.http.uvicorn_server import HttpServer
from zyxc.server.jobs.intake import Intake, IsolatedIntake
from zyxc.server.protocol.limits import RequestLimits
from zyxc.server.service import Service
from zyxc.server.system.log import log


def serve(
    open_service: Callable[[], Service],
    host: str,
    port: int,
    tokens: Tokens | None,
    tls: ssl.SSLContext | None,
    limits: RequestLimits,
    announce: Callable[[str, Service], None],
) -> None:
    """Calls `announce` with its URL and its service, and returns when it has been told to stop."""
    with (
        listen(host, port, has_tokens=tokens is not None) as listener,
        closing(IsolatedIntake(limits)) as intake,
        closing(open_service()) as service,
    ):
        server = HttpServer(
            make_team_app(service, intake, tokens), service, before_leaving=intake.close, tls=tls
        )
        address = f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        announce(f"{'https' if tls else 'http'}://{address}", service)
        if tokens and tokens.is_snapshot:
            log.warning("the token file is a pipe or systemd's copy, so to revoke a token takes a restart")
        if not (tls or protocol.is_loopback(host)):
            log.warning("without --tls-cert, anybody on the network can read tokens and alter plans")
        server.serve_on(listener)
    log.info("stopped")


def make_team_app(service: Service, intake: Intake, tokens: Tokens | None) -> FastAPI:
    app, metrics = make_app(service, intake, tokens, PUBLIC_PATHS), Metrics(service.stats)
    app.add_middleware(RecordRequests, metrics=metrics)
    add_pages(app, service)

    @app.get(protocol.METRICS, response_class=Response, responses=answers(media="text/plain"))
    def get_metrics() -> Response:
        """Prometheus's text format."""
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    return app
