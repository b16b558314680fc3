"""The program of a worker process, which runs one search after another for its server.

Each message on its pipe is a JSON object. The server sends {"compiler": digest} and then a compile request.
The worker answers with any number of {"progress": text}, and then either an error, or {"done": true}
followed by the plan file. It sends {"ready": true} once, when it has imported the compiler.
"""

import ctypes
import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from zyxc.compiler.ir.canonical import canonicalize
from zyxc.compiler.ir.errors import Error, ServiceError
from zyxc.compiler.ir.graph_json import read_graph
from zyxc.server.database import Database
from zyxc.server.digest import compiler_digest, read_compiler_digest
from zyxc.server.log import configure_log, log
from zyxc.server.protocol import Json, UnavailableError, read_request, write_error
from zyxc.server.search import search

PR_SET_PDEATHSIG = 1


def work(pipe: Connection, database: Database) -> None:
    def send(message: Json) -> None:
        pipe.send_bytes(json.dumps(message).encode())

    send({"ready": True})
    while True:
        compiler, body = json.loads(pipe.recv_bytes())["compiler"], pipe.recv_bytes()
        try:
            plan = _run(compiler, body, database, lambda text: send({"progress": text}))
        except Error as error:
            send(write_error(error))
        except BaseException as error:  # A panic in egglog is no Exception.
            log.exception("the compiler failed")
            send(write_error(ServiceError(f"the compiler failed: {type(error).__name__}: {error}")))
        else:
            send({"done": True})
            pipe.send_bytes(plan)


def _run(compiler: str, body: bytes, database: Database, progress: Callable[[str], None]) -> bytes:
    # Rules are read from disk, so after an upgrade this process would file a new plan under an old key.
    if not compiler == compiler_digest() == read_compiler_digest():
        raise UnavailableError("zyxc has changed on disk since the server started; restart the server")
    request = read_request(body)
    graph = canonicalize(read_graph(request.graph).graph).graph
    [target] = request.targets
    return search(graph, target, request.options, database, progress).data


def _die_with(parent: int) -> None:
    """Where the system cannot arrange this, the worker ends when it next uses its pipe."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit()


def main() -> None:
    parent, descriptor, home = sys.argv[1:]
    _die_with(int(parent))
    configure_log()
    compiler_digest()
    with suppress(EOFError, ConnectionError):
        work(Connection(int(descriptor)), Database(Path(home)))


if __name__ == "__main__":
    main()
