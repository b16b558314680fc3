"""Asks a team's server for a plan, and decides what a failure to get one means."""

import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain, repeat
from typing import TypeVar

from zyxc._plans.connection import Connection, ConnectTimeoutError, ReadOnlyError, ReplacedError, SilenceError
from zyxc.compiler.ir.errors import Error
from zyxc.server.protocol import NotFoundError, QueueFullError, UnavailableError
from zyxc.server.system.log import log

PAUSES = (0.1, 0.3, 0.6, 1.0)
"""The seconds before each further attempt, which together outlast a hiccup."""
PATIENCE_SECONDS = 3.0
"""An attempt may be a whole search whose plan the server cannot store, so they are bounded in time too."""
RESTART_SECONDS = 45.0
"""The patience of a client that may not do without the server. It outlasts a restart, and tries each second."""
OUTAGE_SECONDS = 60.0
"""For this long after a failure, a process waits for that server no more."""

PASSING = (UnavailableError, QueueFullError, NotFoundError, ReplacedError)
"""Another attempt may succeed. A server that has restarted no longer finds its jobs."""

T = TypeVar("T")


@dataclass(frozen=True)
class _Outage:
    ends: float
    is_silent: bool
    """Then even one attempt takes a whole timeout."""


_outages: dict[str, _Outage] = {}
_announced: set[tuple[str, bool]] = set()


def is_required() -> bool:
    return os.environ.get("ZYXC_REQUIRE_SERVER", "0") not in ("", "0")


def ask_server(connection: Connection, question: Callable[[], T]) -> T | None:
    """The answer, or None if the client is to do without the server.

    That is only ever because the server is down, is full, or starts no search for a read-only token. Any other
    fault needs a person, and so is raised.
    """
    outage = None if is_required() else _outages.get(connection.name)
    if outage and outage.ends < time.monotonic():
        outage = None
    if outage and outage.is_silent:
        return None
    try:
        if is_required():
            return _persist(question, chain(PAUSES, repeat(1.0)), RESTART_SECONDS)
        return _persist(question, () if outage else PAUSES, PATIENCE_SECONDS)
    except (UnavailableError, QueueFullError, NotFoundError, ReadOnlyError) as error:
        if is_required():
            raise type(error)(f"{error} (ZYXC_REQUIRE_SERVER forbids doing without it)") from None
        _note(connection.name, error)
        return None


def _persist(question: Callable[[], T], pauses: Iterable[float], patience: float) -> T:
    first_failure = None
    for pause in pauses:
        try:
            return question()
        except PASSING as error:
            may_be_restarting = is_required() and isinstance(error, ConnectTimeoutError)
            if isinstance(error, SilenceError) and not may_be_restarting:
                raise
            first_failure = first_failure or time.monotonic()
            if time.monotonic() > first_failure + patience:
                raise
            log.info("%s; trying again in %g s", error, pause)
        time.sleep(pause)
    return question()


def _note(server: str, error: Error) -> None:
    is_down = not isinstance(error, ReadOnlyError)
    if is_down:
        _outages[server] = _Outage(time.monotonic() + OUTAGE_SECONDS, isinstance(error, SilenceError))
    if (server, is_down) not in _announced:
        _announced.add((server, is_down))
        log.warning("zyxc is using its own cache, or else compiling in this process, since %s", error)
