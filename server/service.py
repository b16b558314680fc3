"""What a server does, apart from HTTP: answers from its cache, and has a worker compile the rest."""

import threading
import time
from pathlib import Path

from zyxc.compiler.ir.canonical import canonicalize, structural_hash
from zyxc.compiler.ir.errors import Error, ServiceError
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.ir.graph_json import read_graph, write_graph
from zyxc.compiler.options import Options
from zyxc.compiler.placement import choose_target
from zyxc.compiler.plan import Plan
from zyxc.runtime.host import present_targets
from zyxc.server.cache_key import CacheKey
from zyxc.server.jobs import Job, JobQueue
from zyxc.server.log import log
from zyxc.server.plan_cache import StoredPlan
from zyxc.server.protocol import (
    CompileRequest,
    Json,
    NotFoundError,
    read_error,
    read_request,
    write_request,
)
from zyxc.server.store import Store
from zyxc.server.worker_process import JobLimits, WorkerProcess


class Service:
    """Any thread may call it. One worker runs the jobs in turn, since timings taken together would lie."""

    def __init__(
        self,
        home: Path,
        worker: WorkerProcess,
        queue: JobQueue | None = None,
        limits: JobLimits | None = None,
    ) -> None:
        self._home = home
        self._store = Store(home)
        self._worker = worker
        self._queue = JobQueue() if queue is None else queue
        self._limits = limits or JobLimits()
        self._lock = threading.Lock()
        self._counts = dict.fromkeys(("compiles", "failures", "hits", "misses"), 0)
        self._started = self._last_used = time.monotonic()
        self._dispatcher = threading.Thread(target=self._dispatch, name="dispatcher", daemon=True)
        self._dispatcher.start()

    def compile(self, body: bytes) -> Json | Job:
        """The report of a cached plan, or else the job that will make one."""
        started = time.monotonic()
        request = read_request(body)
        graph = canonicalize(read_graph(request.graph).graph).graph
        target = choose_target(graph, request.targets or present_targets())
        key = CacheKey(structural_hash(graph), target, request.options.numerics)
        if plan := self._store.cache.find(key, request.options.budget):
            self._count("hits")
            return _report(key, plan, started, cache="hit")
        job = self._queue.submit(key, request.options.budget, graph)
        self._count("misses")
        return job

    def look_up(self, key: CacheKey, budget: float) -> Json:
        """A failure is not counted as a miss, since the request to compile that follows it will be."""
        started = time.monotonic()
        if (plan := self._store.cache.find(key, budget)) is None:
            raise NotFoundError("the server has no plan for that graph, target, numerics and budget")
        self._count("hits")
        return _report(key, plan, started, cache="hit")

    def job(self, id: str) -> Job:
        if (job := self._queue.find(id)) is None:
            raise NotFoundError(f"the server has no job {id!r}")
        return job

    def plan_file(self, id: str) -> bytes:
        if (data := self._store.read(id)) is None:
            raise NotFoundError(f"the server has no plan {id!r}")
        return data

    def stats(self) -> Json:
        uptime = time.monotonic() - self._started
        return {**self._counts, "jobs": len(self._queue), "worker_pid": self._worker.pid, "uptime": uptime}

    @property
    def idle_seconds(self) -> float:
        return 0 if len(self._queue) else time.monotonic() - self._last_used

    def close(self) -> None:
        """Fails the open jobs, and ends the worker."""
        self._queue.close()
        while self._dispatcher.is_alive():
            self._worker.kill()
            self._dispatcher.join(timeout=0.05)

    def _count(self, event: str) -> None:
        with self._lock:
            self._counts[event] += 1
            self._last_used = time.monotonic()

    def _dispatch(self) -> None:
        while taken := self._queue.take():
            job, graph = taken
            outcome = self._outcome(job, graph)
            self._last_used = time.monotonic()
            self._queue.finish(job, outcome)
            if not self._worker.is_fit:
                self._worker.close()
        self._worker.close()

    def _outcome(self, job: Job, graph: Graph) -> Json | Error:
        try:
            return self._run(job, graph)
        except Error as error:
            # A copy, since the original would keep its frames, and the graph in them, as long as the job.
            failure = type(error)(*error.args)
        except Exception as error:
            log.exception("job %s broke the server's own code", job.id)
            failure = ServiceError(f"the server failed: {type(error).__name__}: {error}")
        if not self._queue.is_closed:
            log.warning("graph %.12s failed: %s", job.key.graph, failure)
            self._count("failures")
        return failure

    def _run(self, job: Job, graph: Graph) -> Json:
        key = job.key
        if plan := self._store.cache.find(key, job.budget):  # It may have come while this job waited.
            return _report(key, plan, job.created, cache="hit")
        if not self._worker.is_fit:
            self._worker.close()
            self._worker = WorkerProcess(self._home)
        reason = self._store.miss_reason(key, job.budget)
        request = CompileRequest(write_graph(graph), (key.target,), Options(key.numerics, job.budget))
        job.state, job.progress = "running", "starting the compiler"
        self._count("compiles")

        def note(progress: str) -> None:
            job.progress = progress

        answer = self._worker.run(key.compiler, write_request(request), job.budget, self._limits, note)
        if not isinstance(answer, bytes):
            raise read_error(answer)
        stored = StoredPlan.decode(answer)
        if not key.matches(stored.plan):
            raise ServiceError("the worker made a plan for another graph or target than it was given")
        self._store.publish(key, stored)
        log.info(
            "graph %.12s compiled for %s in %.2f s", key.graph, key.target, time.monotonic() - job.created
        )
        return _report(key, stored.plan, job.created, cache="miss", miss_reason=reason)


def _report(key: CacheKey, plan: Plan, started: float, **cache: str) -> Json:
    return {**plan.report, **cache, "seconds": time.monotonic() - started, "plan": key.id}
