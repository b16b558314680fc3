"""Takes a job from its graph to a stored plan, through a worker process. Every kind of queue uses it."""

import time
from collections.abc import Callable

from zyxc.compiler.ir.errors import Error, ServiceError
from zyxc.server.jobs.hardware import measures, this_machine
from zyxc.server.jobs.search_clock import SearchClock
from zyxc.server.jobs.worker_process import Assignment, JobLimits, WorkerLostError, WorkerProcess
from zyxc.server.protocol import Json, UnavailableError, read_error
from zyxc.server.store.cache_key import CacheKey
from zyxc.server.store.plan_store import PlanOrigin, PlanStore
from zyxc.server.store.stored_plan import StoredPlan
from zyxc.server.system.log import log

MAX_ATTEMPTS = 3


class JobCancelledError(UnavailableError):
    """The search was ended from outside, through no fault of its own."""


class JobRunner:
    """`run`, `search` and `close` are for one thread, which must last: a new worker process dies with it."""

    def __init__(
        self, store: PlanStore, worker: WorkerProcess | None = None, limits: JobLimits | None = None
    ) -> None:
        self._store = store
        self._worker = worker or WorkerProcess()
        self._limits = limits or JobLimits()
        self._is_stopped = False
        self.state = "idle"
        """Or `compiling`, or `improving`."""
        self.last_job = time.monotonic()

    @property
    def pid(self) -> int:
        return self._worker.pid

    def run(
        self,
        key: CacheKey,
        budget: float,
        request: bytes,
        progress: Callable[[str], None],
        should_yield: Callable[[], bool] | None = None,
    ) -> Json | Error:
        """Leaves the plan in the store, and gives the report's `cache` and `miss_reason`. It never raises."""
        try:
            if self._store.find(key, budget):  # It may have come while this job waited.
                return {"cache": "hit"}
            reason = self._store.miss_reason(key, budget)
            self._store.count("compiles")
            for _ in range(MAX_ATTEMPTS):
                try:
                    self.search(key, budget, request, progress, should_yield)
                    return {"cache": "miss", "miss_reason": reason}
                except WorkerLostError as error:
                    log.warning("graph %.12s: %s", key.graph, cause := str(error))
            failure: Error = ServiceError(f"the job failed {MAX_ATTEMPTS} times; the last time, {cause}")
        except JobCancelledError as error:
            return JobCancelledError(*error.args)
        except Error as error:
            # A copy, since the original would keep its frames, and the graph in them, as long as the job.
            failure = type(error)(*error.args)
        except Exception as error:
            log.exception("graph %.12s broke the server's own code", key.graph)
            failure = ServiceError(f"the server failed: {type(error).__name__}: {error}")
        finally:
            self.last_job = time.monotonic()
        if not self._is_stopped:
            log.warning("graph %.12s failed: %s", key.graph, failure, extra={"hash": key.graph})
            self._store.count("failures")
        return failure

    def search(
        self,
        key: CacheKey,
        budget: float,
        request: bytes,
        progress: Callable[[str], None] = lambda text: None,
        should_yield: Callable[[], bool] | None = None,
        *,
        is_idle_work: bool = False,
    ) -> StoredPlan:
        """One attempt, which is cancelled once `should_yield` holds."""

        def watch() -> None:
            if self._is_stopped or (should_yield and should_yield()):
                raise JobCancelledError("the worker stopped before the job was done")

        def enter(stage: str) -> None:
            clock.enter(stage)
            progress(stage)

        watch()
        if not self._worker.is_fit:
            self._worker.close()
            self._worker = WorkerProcess()
        clock, incumbent = SearchClock(), self._store.find(key, 0)
        assignment = Assignment(
            key.compiler, request, budget, incumbent.data if incumbent else b"", self._store.home
        )
        self.state = "improving" if is_idle_work else "compiling"
        try:
            enter("starting the compiler")
            answer = self._worker.run(assignment, self._limits, self._store.measurements, enter, watch)
        except WorkerLostError:
            watch()  # It may be `stop` that killed it.
            raise
        finally:
            self.state = "idle"
            if not self._worker.is_fit:
                self._worker.close()
        if not isinstance(answer, bytes):
            raise read_error(answer)
        stored = StoredPlan.decode(answer)
        if not key.matches(stored.plan):
            raise ServiceError("the worker made a plan for another graph or target than it was given")
        clock.enter("storing the plan")
        seconds, is_timed = clock.seconds, budget > 0 and measures(this_machine(), key.target)
        digest = incumbent.digest if incumbent else None
        origin = PlanOrigin(digest, is_timed, seconds, clock.tuning_seconds, is_idle_work)
        self._store.publish(key, stored, origin)
        log.info(
            "graph %.12s compiled for %s in %.2f s",
            key.graph,
            key.target,
            seconds,
            extra={"hash": key.graph, "target": str(key.target), "seconds": round(seconds, 3)},
        )
        return stored

    def stop(self) -> None:
        """Any thread may call this. The search in progress, and every later one, ends in a `JobCancelledError`."""
        self._is_stopped = True
        self._worker.kill()

    def close(self) -> None:
        self._worker.close()
