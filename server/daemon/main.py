"""The program of the local daemon, which `launcher.ensure_daemon` starts."""

import math
import os
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

from zyxc.server.daemon.launcher import lock_sockets, log_path, socket_name
from zyxc.server.jobs.worker_process import WorkerProcess
from zyxc.server.system.log import configure_log, log


class WatchedFile:
    """A file that the daemon has no reason to outlive."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._status = path.stat()

    @property
    def is_gone(self) -> bool:
        try:
            return not os.path.samestat(self._status, self.path.stat())
        except OSError:
            return True


def run(listener: socket.socket, home: Path, idle_seconds: float) -> None:
    address = WatchedFile(Path(listener.getsockname()))
    in_home = WatchedFile(log_path(home))
    if address.path.name != socket_name():
        sys.exit("this daemon has imported another build of zyxc than its client did")
    worker = WorkerProcess()

    # These take most of a second, which the worker spends on its own imports.
    from zyxc.server.http.app import make_app
    from zyxc.server.http.uvicorn_server import HttpServer
    from zyxc.server.jobs.intake import Intake
    from zyxc.server.protocol import STOP
    from zyxc.server.protocol.limits import RequestLimits
    from zyxc.server.service import Service

    service = Service.for_user(home, worker)
    # Its user could compile anything without it, so it refuses no graph for its size.
    app = make_app(
        service, Intake(RequestLimits(nodes=sys.maxsize, tensor_bytes=sys.maxsize, budget=math.inf))
    )
    stop = threading.Event()

    @app.post(STOP, include_in_schema=False, status_code=204)
    async def stop_daemon() -> None:
        stop.set()

    def should_leave() -> bool:
        return stop.is_set() or service.idle_seconds > idle_seconds or address.is_gone or in_home.is_gone

    log.info("listening on %s", address.path)
    HttpServer(app, service, should_leave, lambda: _remove(address, home)).serve_on(listener)
    log.info("stopped")


def _remove(address: WatchedFile, home: Path) -> None:
    """From here on, a client starts a new daemon and does not queue at this one."""
    folder = address.path.parent
    with suppress(OSError), lock_sockets(folder):
        if not address.is_gone:
            address.path.unlink()
        if not folder.is_relative_to(home.resolve()):
            folder.rmdir()


def main() -> None:
    descriptor, home, idle_seconds = sys.argv[1:]
    if os.fork():
        os._exit(0)
    configure_log("info")
    run(socket.socket(fileno=int(descriptor)), Path(home), float(idle_seconds))


if __name__ == "__main__":
    main()
