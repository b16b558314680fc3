"""Gets the plan of a canonical graph: from the cache, a server, the local daemon, or this process.

A warm start pays for every import here, so each source imports what it needs when it is first used.
"""

import errno
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from zyxc._plans.background import BackgroundCompile, is_in_background
from zyxc._plans.label import chosen_label
from zyxc._plans.progress import report_progress, showing_progress
from zyxc.compiler.ir.canonical import structural_hash
from zyxc.compiler.ir.errors import BadValueError, TooLargeError
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.options import Options
from zyxc.compiler.plan import Plan
from zyxc.compiler.plan.file import encode_plan
from zyxc.compiler.plan.graph_table import write_table
from zyxc.compiler.plan.written import graph_of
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
_retunings: dict[CacheKey, BackgroundCompile[bool]] = {}
_searching = threading.Lock()
_can_search_here = True


def _after_fork() -> None:
    """egglog starts threads when it is imported, and in a forked child would wait for them for ever."""
    global _searching, _can_search_here
    _searching, _can_search_here = threading.Lock(), "egglog.bindings" not in sys.modules


os.register_at_fork(after_in_child=_after_fork)


class _GraphNeededError(Exception):
    """Ends a look-up by hash alone that has found nothing."""


@dataclass(frozen=True)
class PlanRequest:
    given: Graph | None
    key: CacheKey
    options: Options
    functions: Mapping[str, Any] | None = None

    @cached_property
    def graph(self) -> Graph:
        """Only a compile asks for it, so a hit times none of the functions that its rules call."""
        if self.given is None:
            raise _GraphNeededError
        if not self.functions or all(rule.is_saturable for rule in self.given.rules):
            return self.given
        from zyxc.compiler.user_rules.contests import with_timings

        return with_timings(self.given, self.functions)


def chosen_server(server: str | None) -> str | None:
    """A URL, `EMBEDDED`, or None for the local daemon."""
    return (os.environ.get("ZYXC_SERVER") if server is None else server) or None


def obtain_plan(
    graph: Graph,
    target: Target,
    options: Options,
    server: str | None,
    functions: Mapping[str, Any] | None = None,
) -> Answer:
    key = CacheKey(structural_hash(graph), target, options.numerics)
    with showing_progress():
        return _obtain(PlanRequest(graph, key, options, functions), server)


def find_plan(hash: str, target: Target, options: Options, server: str | None) -> Answer | None:
    """As `obtain_plan`, if that would need no compile."""
    with suppress(_GraphNeededError):
        return _obtain(PlanRequest(None, CacheKey(hash, target, options.numerics), options), server)
    return None


def start_daemon(server: str | None) -> None:
    """For a client that will need the compiler soon. If the daemon cannot start, its request will find out."""
    if chosen_server(server) is None and (home := find_home()) not in _homes_without_daemon:
        from zyxc.server.daemon.launcher import ensure_daemon

        with suppress(OSError):
            ensure_daemon(home)


def _obtain(request: PlanRequest, server: str | None) -> Answer:
    started = time.monotonic()
    server, home, label = chosen_server(server), find_home(), chosen_label()
    if pinned := find_pinned(PlanCache(home), request.key):
        answer: Answer | None = _hit(*pinned)
    else:
        answer = _from_elsewhere(request, server, home)
    plan, report = answer or _from_own_compiler(request, home)
    if report["cache"] == "miss":
        warn_of_outdated_pins(PlanCache(home), request.key, plan)
    if label is not None:
        from zyxc.server.store.local import LocalStore

        LocalStore(home).labels.assign(report["plan"], label)
    log.info("graph %.12s: cache %s", request.key.graph, report["cache"])
    return plan, {**report, "seconds": time.monotonic() - started}


def _from_elsewhere(request: PlanRequest, server: str | None, home: Path) -> Answer | None:
    """None if this process is to compile the graph."""
    if server == EMBEDDED:
        return _from_cache(request, home) or _for_other_threads(request, home, _from_own_compiler)
    try:
        if server is None:
            found = _from_cache(request, home) or _for_other_threads(request, home, _from_daemon)
            return found or _from_daemon(request, home)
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


def _for_other_threads(
    request: PlanRequest, home: Path, compile: Callable[[PlanRequest, Path], Answer | None]
) -> Answer | None:
    """Later requests get a plan of their own if this one may leave threads idle, or could not be timed."""
    if "cpu" not in request.key.target.devices:
        return None
    if (found := PlanCache(home).find_for_other_threads(request.key, request.options.budget)) is None:
        return None
    key, plan = found
    is_untimed = request.options.budget and all(x["cost"] != "measured" for x in plan.report["kernels"])
    if (key.target.threads < request.key.target.threads or is_untimed) and request.key not in _retunings:
        _retunings[request.key] = BackgroundCompile(
            lambda: bool(compile(replace(request, given=graph_of(plan)), home))
        )
    return _hit(key.id, plan)


def _hit(id: str, plan: Plan) -> Answer:
    """A copy of a server's plan goes by the id that it has there."""
    return plan, {"plan": id, **plan.report, "cache": "hit"}


def _from_server(request: PlanRequest, url: str, home: Path) -> Answer | None:
    """None if the server cannot help, and the cache holds no plan of the server's either."""
    from zyxc._plans.connection import Connection
    from zyxc._plans.team_server import ask_server
    from zyxc.compiler.ir.graph_json import write_graph

    cache, budget = PlanCache(home), request.options.budget
    with Connection.to_url(url) as connection:
        # Which compiler made the plan is the server's affair, so a copy is known by where it came from.
        key = replace(request.key, compiler=connection.name)
        held = cache.find(key, budget=0)

        def question() -> Answer:
            found = connection.look_up(key, budget, held)
            return found or connection.compile(
                write_graph(request.graph), key, request.options, report_progress
            )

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
    table = write_table(request.graph, request.key.graph)
    report_progress("reaching the daemon")
    for attempt in range(DAEMON_ATTEMPTS):
        time.sleep(attempt * RETRY_SECONDS)
        try:
            address = ensure_daemon(home)
            from zyxc._plans.connection import Connection, ReplacedError  # While the daemon starts.

            with Connection.to_daemon(address) as connection, suppress(ReplacedError):
                connection.check_health()
                plan, report = connection.compile(table, request.key, request.options, report_progress)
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


def _from_own_compiler(request: PlanRequest, home: Path) -> Answer:
    """A search in the background would take the interpreter from the callers, and could not be left at exit."""
    search = _from_this_process if _can_search_here and not is_in_background() else _from_worker
    return search(request.graph, request, home)


def _from_this_process(graph: Graph, request: PlanRequest, home: Path) -> Answer:
    report_progress("starting the compiler")
    from zyxc.server.jobs.search import search
    from zyxc.server.store.built_kernels import BuiltKernels
    from zyxc.server.store.local import LocalStore

    with _searching:  # Searches that ran together would spoil each other's timings.
        if found := _from_cache(request, home):
            return found
        store = LocalStore(home)
        reason = store.miss_reason(request.key, request.options.budget)
        old = store.cache.find(request.key, 0)
        stored = search(
            graph,
            request.key.target,
            request.options,
            store.measurements,
            report_progress,
            old,
            BuiltKernels(home),
        )
        store.publish(request.key, stored)
    return stored.plan, {**stored.plan.report, "cache": "miss", "miss_reason": reason, "plan": request.key.id}


def _from_worker(graph: Graph, request: PlanRequest, home: Path) -> Answer:
    from zyxc.server.jobs.runner import JobRunner
    from zyxc.server.protocol import CompileRequest, write_request
    from zyxc.server.store.local import LocalStore

    body = write_request(
        CompileRequest(write_table(graph, request.key.graph), (request.key.target,), request.options)
    )
    store = LocalStore(home)
    # A caller that waits must not wait for one that does not. Their timings will show that they met.
    with nullcontext() if is_in_background() else _searching, closing(JobRunner(store)) as runner:
        reason = store.miss_reason(request.key, request.options.budget)
        plan = runner.search(request.key, request.options.budget, body, report_progress).plan
    return plan, {**plan.report, "cache": "miss", "miss_reason": reason, "plan": request.key.id}
