"""The server in the foreground, on a loopback port."""

from collections.abc import Callable
from pathlib import Path

from zyxc.server.app import make_app
from zyxc.server.http_server import HttpServer
from zyxc.server.loopback import RefuseForeignPages, listen_on_loopback
from zyxc.server.service import Service
from zyxc.server.worker_process import WorkerProcess


def serve(home: Path, host: str, port: int, announce: Callable[[str], None]) -> None:
    """Calls `announce` with its URL, and returns when it has been told to stop."""
    with listen_on_loopback(host, port) as listener:
        service = Service(home, WorkerProcess(home))
        server = HttpServer(RefuseForeignPages(make_app(service)), service)
        announce(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        server.serve_on(listener)
