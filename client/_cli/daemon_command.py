"""`zyxc daemon`. Its imports are inside the commands, so that other commands do not wait for them."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import typer

from zyxc._cli.terminal import show, show_table
from zyxc.compiler.ir.errors import ServiceError
from zyxc.server.explain.formatting import format_count
from zyxc.server.system.home import find_home

EXIT_SECONDS = 15
COUNTS = ("jobs", "compiles", "failures", "lookups", "hits")
RECENT_JOBS = 10

app = typer.Typer(
    help="Start, inspect or stop the local daemon.", no_args_is_help=True, rich_markup_mode=None
)


@app.command()
def start() -> None:
    """Start the daemon, unless it is running. Any compile does this too."""
    from zyxc.server.daemon.launcher import ensure_daemon, log_path

    home = find_home()
    try:
        stats = _stats(ensure_daemon(home))
    except OSError as error:
        raise ServiceError(f"the daemon cannot be started: {error}") from None
    except ServiceError as error:
        raise ServiceError(f"{error}; its log is {log_path(home)}") from None
    show(f"The daemon is running, with pid {stats['pid']}.")


@app.command()
def status() -> None:
    """Say whether the daemon is running, and what it has done."""
    from zyxc.server.daemon.launcher import live_sockets, log_path, socket_path

    home = find_home()
    own, sockets = socket_path(home), live_sockets(home)
    if own in sockets:
        stats = _stats(own)
        show(f"The daemon is running, with pid {stats['pid']}, for {stats['uptime']:.0f} s now.")
        show(f"Socket  {own}")
        show(f"Log     {log_path(home)}")
        show("Counts  " + ", ".join(f"{name} {stats[name]}" for name in COUNTS))
        _show_jobs(own)
    else:
        show("The daemon is not running.")
    if others := len(sockets) - (own in sockets):
        show(
            f"Also running, for other builds of zyxc, cores, GPUs or settings: {format_count(others, 'daemon')}."
        )


@app.command()
def stop() -> None:
    """Stop the daemon, and any that other builds of zyxc have started on the same cache."""
    from zyxc._plans.connection import Connection
    from zyxc.server.daemon.launcher import live_sockets

    home = find_home()
    sockets = live_sockets(home)
    for address in sockets:
        try:
            with Connection.to_daemon(address) as connection:
                pid = connection.stats()["pid"]
                connection.stop()
        except ServiceError:
            if address in live_sockets(home):
                raise
        else:
            _wait_for_exit(pid)
    show("The daemon has stopped." if sockets else "The daemon is not running.")


def _stats(address: Path) -> dict[str, Any]:
    from zyxc._plans.connection import Connection

    with Connection.to_daemon(address) as connection:
        return connection.stats()


def _show_jobs(address: Path) -> None:
    from zyxc._plans.connection import Connection

    with Connection.to_daemon(address) as connection:
        jobs = connection.jobs(RECENT_JOBS)
    rows = [
        (
            *(f"{job[name]:.12}" for name in ("id", "plan")),
            job["label"] or "",
            job["state"],
            f"{job['seconds']:.1f} s",
            job["failure"]["detail"] if job["failure"] else job["progress"],
        )
        for job in jobs
    ]
    if rows:
        show()
        show_table(("Job", "Plan", "Label", "State", "Time", "Details"), rows, numeric=("Time",))


def _wait_for_exit(pid: int) -> None:
    deadline = time.monotonic() + EXIT_SECONDS
    while _is_running(pid):
        if time.monotonic() > deadline:
            raise ServiceError(f"the daemon, pid {pid}, has not stopped after {EXIT_SECONDS} s")
        time.sleep(0.02)


def _is_running(pid: int) -> bool:
    with suppress(OSError):  # In a container with no init, nothing collects a process that has ended.
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
