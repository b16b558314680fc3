"""Gets the plan of a canonical graph: from the cache, a server, the local daemon, or this process.

A warm start pays for every import here, so each source imports what it needs when it is first used.
"""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from zyxc.compiler.ir.canonical import structural_hash
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.options import Options
from zyxc.compiler.plan import Plan
from zyxc.compiler.target import Target
from zyxc.server.cache_key import CacheKey
from zyxc.server.home import find_home
from zyxc.server.log import log
from zyxc.server.plan_cache import PlanCache

Answer: TypeAlias = tuple[Plan, dict[str, Any]]
"""A plan, and the report of the request for it."""

EMBEDDED = "embedded"
DAEMON_ATTEMPTS = 2
"""The first may meet a daemon that is just leaving."""
RETRY_SECONDS = 0.2
"""A daemon that was killed drops its clients a moment before it stops listening."""

_homes_without_daemon: set[Path] = set()
_searching = threading.Lock()


@dataclass(frozen=True)
class Order:
    graph: Graph
    key: CacheKey
    options: Options
    progress: Callable[[str], None]


def chosen_server(server: str | None) -> str | None:
    """A URL, `EMBEDDED`, or None for the local daemon."""
    return (os.environ.get("ZYXC_SERVER") if server is None else server) or None


def obtain_plan(
    graph: Graph, target: Target, options: Options, server: str | None, progress: Callable[[str], None]
) -> Answer:
    started = time.monotonic()
    order = Order(graph, CacheKey(structural_hash(graph), target, options.numerics), options, progress)
    server = chosen_server(server)
    if server is None:
        home = find_home()
        plan, report = (
            _from_cache(order, home) or _from_daemon(order, home) or _from_this_process(order, home)
        )
    elif server == EMBEDDED:
        home = find_home()
        plan, report = _from_cache(order, home) or _from_this_process(order, home)
    else:
        plan, report = _from_server(order, server)
    log.info("graph %.12s: cache %s", order.key.graph, report["cache"])
    return plan, {**report, "seconds": time.monotonic() - started}


def _from_cache(order: Order, home: Path) -> Answer | None:
    plan = PlanCache(home).find(order.key, order.options.budget)
    return None if plan is None else (plan, {**plan.report, "cache": "hit", "plan": order.key.id})


def _from_server(order: Order, url: str) -> Answer:
    from zyxc._connection import Connection

    with Connection.to_url(url) as connection:
        found = connection.look_up(order.key, order.options.budget)
        return found or connection.compile(order.graph, order.key, order.options, order.progress)


def _from_daemon(order: Order, home: Path) -> Answer | None:
    from zyxc.server.daemon_socket import ensure_daemon
    from zyxc.server.protocol import NotFoundError, UnavailableError

    if home in _homes_without_daemon:
        return None
    order.progress("reaching the daemon")
    for attempt in range(DAEMON_ATTEMPTS):
        time.sleep(attempt * RETRY_SECONDS)
        try:
            address = ensure_daemon(home)
            from zyxc._connection import Connection  # While the daemon starts.

            with Connection.to_daemon(address) as connection:
                connection.check_health()
                return connection.compile(order.graph, order.key, order.options, order.progress)
        except (OSError, UnavailableError, NotFoundError) as error:
            cause = str(error)
    _homes_without_daemon.add(home)
    log.warning("zyxc is compiling in this process, since its daemon cannot be used: %s", cause)
    return None


def _from_this_process(order: Order, home: Path) -> Answer:
    order.progress("starting the compiler")
    from zyxc.server.search import search
    from zyxc.server.store import Store

    with _searching:  # Searches that ran together would spoil each other's timings.
        if found := _from_cache(order, home):
            return found
        store = Store(home)
        reason = store.miss_reason(order.key, order.options.budget)
        stored = search(order.graph, order.key.target, order.options, store.database, order.progress)
        store.publish(order.key, stored)
    return stored.plan, {**stored.plan.report, "cache": "miss", "miss_reason": reason, "plan": order.key.id}
