"""`zyxc serve`, and `zyxc worker`."""

import re
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from zyxc._cli.terminal import tell
from zyxc.compiler.ir.errors import BadValueError
from zyxc.server.system.home import find_home

DEFAULT_PORT = 8750


def _flag(name: str, metavar: str, help: str, **more: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=help, **more)


JobSeconds = Annotated[
    int, _flag("--job-seconds", "SECONDS", "The limit on a job's time, beyond its budget.", min=1)
]
JobMemory = Annotated[str, _flag("--job-memory", "SIZE", "The limit on a job's memory.")]


def serve_command(
    host: Annotated[str, _flag("--host", "HOST", "Beyond loopback, it needs --token-file.")] = "127.0.0.1",
    port: Annotated[
        int, _flag("--port", "PORT", "0 takes any that is free.", min=0, max=65535)
    ] = DEFAULT_PORT,
    token_file: Annotated[Path | None, _flag("--token-file", "FILE", "Has lines TOKEN [read].")] = None,
    database: Annotated[
        str | None, _flag("--database", "URL", "A fleet's postgresql://...  [default: SQLite in ZYXC_HOME]")
    ] = None,
    tls_cert: Annotated[Path | None, _flag("--tls-cert", "FILE", "Serves HTTPS with this PEM chain.")] = None,
    tls_key: Annotated[Path | None, _flag("--tls-key", "FILE", "Its key, unless that file has it.")] = None,
    max_store: Annotated[str, _flag("--max-store", "SIZE", "The cap on the stored plans.")] = "10GiB",
    max_body: Annotated[str, _flag("--max-body", "SIZE", "The limit on a request's body.")] = "256MiB",
    max_nodes: Annotated[int, _flag("--max-nodes", "N", "The limit on a graph's nodes.", min=1)] = 1_000_000,
    max_tensor: Annotated[str, _flag("--max-tensor", "SIZE", "The limit on an input or output.")] = "256GiB",
    max_budget: Annotated[int, _flag("--max-budget", "SECONDS", "The limit on a budget.", min=0)] = 600,
    job_seconds: JobSeconds = 600,
    job_memory: JobMemory = "8GiB",
) -> None:
    """Run a team's server in the foreground, until SIGTERM or Ctrl-C."""
    _outlast_hangups()
    from zyxc.server.auth.tokens import Tokens
    from zyxc.server.http.listening import load_tls
    from zyxc.server.jobs.worker_process import JobLimits
    from zyxc.server.protocol.limits import RequestLimits
    from zyxc.server.serve import serve
    from zyxc.server.service import Service
    from zyxc.server.store.copy import warn_of_plans_left_behind
    from zyxc.server.system.json_log import log_as_json

    tokens, tls = None if token_file is None else Tokens(token_file), load_tls(tls_cert, tls_key)
    limits = RequestLimits(
        _bytes("--max-body", max_body), max_nodes, _bytes("--max-tensor", max_tensor), max_budget
    )
    job_limits = JobLimits(job_seconds, _bytes("--job-memory", job_memory))
    store_bytes = _bytes("--max-store", max_store)

    def open_service() -> Service:
        if database is None:
            return Service.for_team(find_home(), store_bytes, job_limits)
        from zyxc.server.fleet.members import open_server

        return open_server(database, store_bytes, job_limits)

    def announce(url: str, service: Service) -> None:
        tell(f"Serving on {url}")
        warn_of_plans_left_behind(find_home(), service.engine)

    log_as_json()
    serve(open_service, host, port, tokens, tls, limits, announce)


def worker_command(
    database: Annotated[str, _flag("--database", "URL", "The fleet's postgresql://...")],
    job_seconds: JobSeconds = 600,
    job_memory: JobMemory = "8GiB",
) -> None:
    """Compile and measure for a fleet on this machine's hardware, until SIGTERM or Ctrl-C."""
    _outlast_hangups()
    from zyxc.server.fleet.members import work
    from zyxc.server.jobs.worker_process import JobLimits
    from zyxc.server.system.json_log import log_as_json

    limits = JobLimits(job_seconds, _bytes("--job-memory", job_memory))
    log_as_json()
    work(database, limits, lambda hardware: tell(f"Working on {hardware}"))


def _outlast_hangups() -> None:
    """Administrators send SIGHUP to have files read again, and the token file is read for each request anyway."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def _bytes(flag: str, text: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    if re.fullmatch(r"[0-9]+(\.[0-9]+)? ?[A-Za-z]*", text):  # Left to itself, pydantic reads 1,5GB as 1.
        with suppress(ValueError):
            return int(TypeAdapter(ByteSize).validate_python(text))
    raise BadValueError(f"{flag} takes a size such as 4096, 500MB or 2GiB, not {text!r}")
