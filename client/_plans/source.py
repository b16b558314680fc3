"""Gets the plan of a canonical graph: from the cache, a server, the local daemon, or this process.

A warm start pays for every import here, so each source imports what it needs when it is first used.
"""

import errno
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from zyxc.compiler.ir.canonical import structural_hash
from zyxc.compiler.ir.errors import BadValueError, TooLargeError
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.options import Options
from zyxc.compiler.plan import Plan
from zyxc.compiler.plan.file import encode_plan
from zyxc.compiler.target import Target
from zyxc.server.store.cache_key import CacheKey
from zyxc.server.store.pins import find_pinned, warn_of_outdated_pins
from zyxc.server.store.plan_cache import PlanCache
from zyxc.server.store.stored_plan import StoredPlan
from zyxc.server.system.home import find_home, warn_unwritable
from zyxc.server.system.log import log

Answer: TypeAlias = tuple[Plan, dict[str, Any]]
"""A plan, and the report of the request for it."""

EMBEDDED = "embedded"
DAEMON_ATTEMPTS = 2
"""The first may meet a daemon that is just leaving."""
RETRY_SECONDS = 0.2
"""A daemon that was killed drops its clients a moment before it stops listening."""
UNWRITABLE = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_homes_without_daemon: set[Path] = set()
_searching = threading.Lock()
_can_search_here = True


def _after_fork() -> None:
    """egglog starts threads when it is imported, and in a forked child would wait for them for ever."""
    global _searching, _can_search_here
    _searching, _can_search_here = threading.Lock(), "egglog" not in sys.modules


os.register_at_fork(after_in_child=_after_fork)


@dataclass(frozen=True)
class PlanRequest:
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
    request = PlanRequest(
        graph, CacheKey(structural_hash(graph), target, options.numerics), options, progress
    )
    server, home = chosen_server(server), find_home()
    if pinned := find_pinned(PlanCache(home), request.key):
        answer: Answer | None = _hit(*pinned)
    else:
        answer = _from_elsewhere(request, server, home)
    plan, report = answer or (_from_this_process if _can_search_here else _from_worker)(request, home)
    if report["cache"] == "miss":
        warn_of_outdated_pins(PlanCache(home), request.key, plan)
    log.info("graph %.12s: cache %s", request.key.graph, report["cache"])
    return plan, {**report, "seconds": time.monotonic() - started}


def _from_elsewhere(request: PlanRequest, server: str | None, home: Path) -> Answer | None:
    """None if this process is to compile the graph."""
    if server == EMBEDDED:
        return _from_cache(request, home)
    try:
        if server is None:
            return _from_cache(request, home) or _from_daemon(request, home)
        return _from_server(request, server, home) or _from_cache(request, home)
    except BadValueError as refusal:
        from zyxc._plans.team_server import is_required

        if (server and is_required()) or _reads_back(request.graph):
            raise
        log.info("graph %.12s: compiling in this process, since %s", request.key.graph, refusal)
        return _from_cache(request, home)


def _reads_back(graph: Graph) -> bool:
    """A size may be valid by the way that ops made it, where a server cannot prove that from its range."""
    from zyxc.compiler.ir.graph_json import read_graph, write_graph

    try:
        read_graph(write_graph(graph))
    except BadValueError as error:
        return isinstance(error, TooLargeError)
    return True


def _from_cache(request: PlanRequest, home: Path) -> Answer | None:
    plan = PlanCache(home).find(request.key, request.options.budget)
    return None if plan is None else _hit(request.key.id, plan)


def _hit(id: str, plan: Plan) -> Answer:
    """A copy of a server's plan goes by the id that it has there."""
    return plan, {"plan": id, **plan.report, "cache": "hit"}


def _from_server(request: PlanRequest, url: str, home: Path) -> Answer | None:
    """None if the server cannot help, and the cache holds no plan of the server's either."""
    from zyxc._plans.connection import Connection
    from zyxc._plans.team_server import ask_server

    cache, budget = PlanCache(home), request.options.budget
    with Connection.to_url(url) as connection:
        # Which compiler made the plan is the server's affair, so a copy is known by where it came from.
        key = replace(request.key, compiler=connection.name)
        held = cache.find(key, budget=0)

        def question() -> Answer:
            found = connection.look_up(key, budget, held)
            return found or connection.compile(request.graph, key, request.options, request.progress)

        answer = ask_server(connection, question)
    if answer is None:
        # Whatever its budget: the server may have pinned it, or rolled back to it.
        return None if held is None else (held, {**held.report, "cache": "hit"})
    # A pinned copy is there only if this release cannot run it, and it is kept for one that can.
    if (plan := answer[0]) is not held and not (cache.is_pinned(key.id) and cache.path(key.id).exists()):
        from zyxc.server.store.local import LocalStore

        LocalStore(home).publish(key, StoredPlan(plan, encode_plan(plan)))
    return answer


def _from_daemon(request: PlanRequest, home: Path) -> Answer | None:
    from zyxc.server.daemon.launcher import ensure_daemon
    from zyxc.server.protocol import NotFoundError, UnavailableError

    if home in _homes_without_daemon:
        return None
    request.progress("reaching the daemon")
    for attempt in range(DAEMON_ATTEMPTS):
        time.sleep(attempt * RETRY_SECONDS)
        try:
            address = ensure_daemon(home)
            from zyxc._plans.connection import Connection, ReplacedError  # While the daemon starts.

            with Connection.to_daemon(address) as connection, suppress(ReplacedError):
                connection.check_health()
                plan, report = connection.compile(
                    request.graph, request.key, request.options, request.progress
                )
                # If the daemon could not write it, this tells the user why.
                if not (cache := PlanCache(home)).path(request.key.id).is_file():
                    cache.write(request.key.id, encode_plan(plan))
                return plan, report
            cause: object = "it replaced the plan before that was fetched"
        except (OSError, UnavailableError, NotFoundError) as error:
            cause = error
    _homes_without_daemon.add(home)
    if isinstance(cause, OSError) and cause.errno in UNWRITABLE:
        warn_unwritable(home, cause)
    else:
        log.warning("zyxc is compiling in this process, since its daemon cannot be used: %s", cause)
    return None


def _from_this_process(request: PlanRequest, home: Path) -> Answer:
    request.progress("starting the compiler")
    from zyxc.server.jobs.search import search
    from zyxc.server.store.local import LocalStore

    with _searching:  # Searches that ran together would spoil each other's timings.
        if found := _from_cache(request, home):
            return found
        store = LocalStore(home)
        reason = store.miss_reason(request.key, request.options.budget)
        old = store.cache.find(request.key, 0)
        stored = search(
            request.graph, request.key.target, request.options, store.measurements, request.progress, old
        )
        store.publish(request.key, stored)
    return stored.plan, {**stored.plan.report, "cache": "miss", "miss_reason": reason, "plan": request.key.id}


def _from_worker(request: PlanRequest, home: Path) -> Answer:
    from zyxc.compiler.ir.graph_json import write_graph
    from zyxc.server.jobs.runner import JobRunner
    from zyxc.server.protocol import CompileRequest, write_request
    from zyxc.server.store.local import LocalStore

    body = write_request(CompileRequest(write_graph(request.graph), (request.key.target,), request.options))
    store = LocalStore(home)
    with _searching, closing(JobRunner(store)) as runner:
        reason = store.miss_reason(request.key, request.options.budget)
        plan = runner.search(request.key, request.options.budget, body, request.progress).plan
    return plan, {**plan.report, "cache": "miss", "miss_reason": reason, "plan": request.key.id}
