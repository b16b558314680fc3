"""The HTTP routes of a `Service`. Each one's docstring is its OpenAPI description."""

import asyncio
import os
import time
from typing import Annotated, Any, Literal
from weakref import WeakKeyDictionary

from fastapi import Depends, FastAPI, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from zyxc.compiler.ir.errors import BadValueError, Error, ServiceError
from zyxc.compiler.options import Numerics
from zyxc.server import protocol
from zyxc.server.auth.middleware import AuthMiddleware, may_write
from zyxc.server.auth.tokens import Tokens
from zyxc.server.http import openapi
from zyxc.server.http.health import Health
from zyxc.server.http.openapi import BY_ID, OF_A_JOB, answers
from zyxc.server.http.responses import error_response, json_response, tagged_response
from zyxc.server.jobs.intake import Intake
from zyxc.server.jobs.queue import Job
from zyxc.server.protocol import JobState, NotFoundError
from zyxc.server.service import Caller, Report, Service
from zyxc.server.store.cache_key import CacheKey
from zyxc.server.store.inventory.listing import PlanQuery, SortKey
from zyxc.server.system.version import __version__

PLAN = protocol.PLANS + "/{id}"
JSON = "application/json"

Wait = Annotated[float, Query(ge=0, le=60, description="Seconds to wait for the job to end.")]
Limit = Annotated[int, Query(ge=0, le=1000)]
PlanId = Annotated[
    str, Path(description="The start of a plan's id or of its graph's hash, if it fits one plan.")
]
JobId = Annotated[str, Path(description="The start of a job's id, if it fits one job.")]
Label = Annotated[
    str | None,
    Query(description="What to call the plan. An empty one removes it, and a read-only token's is ignored."),
]


async def _read_caller(request: Request, label: Label = None) -> Caller:
    if label is not None:
        protocol.check_label(label)
    return Caller(may_write(request), label)


RequestCaller = Annotated[Caller, Depends(_read_caller)]


def make_app(
    service: Service, intake: Intake, tokens: Tokens | None = None, pages: frozenset[str] = frozenset()
) -> FastAPI:
    """With `tokens`, every path needs one but for the health check and `pages`."""
    app = openapi.DescribedApp(
        title="zyxc",
        version=__version__,
        description=openapi.DESCRIPTION,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.add_middleware(AuthMiddleware, tokens=tokens, public_paths={protocol.HEALTH, *pages})
    _add_plans(app, service)
    _add_jobs(app, service, intake)
    _add_upkeep(app, service)
    _add_refusals(app)
    return app


def _add_plans(app: FastAPI, service: Service) -> None:
    @app.get(protocol.PLANS, responses=answers("Report", "Plans", also=(304, *BY_ID, 422)))
    def find_plans(
        request: Request,
        caller: RequestCaller,
        hash: Annotated[str | None, Query(description="A graph's hash, or its start.")] = None,
        target: Annotated[str, Query(description="A name, or the JSON of a description.")] = "cpu",
        numerics: Numerics = "default",
        budget: Annotated[float, Query(ge=0, allow_inf_nan=False)] = 0,
        will_compile: Annotated[bool, Query(description="If so, that compile counts as the miss.")] = False,
        search: Annotated[
            str, Query(max_length=256, description="Words that each listed plan must have.")
        ] = "",
        sort: SortKey = "last_used",
        order: Literal["asc", "desc"] = "desc",
        limit: Limit = 100,
        offset: Annotated[int, Query(ge=0, le=1 << 30)] = 0,
    ) -> Response:
        """With a graph's `hash`, the report of its plan. Without, a page of the stored plans."""
        if hash is None:
            return json_response(service.plans(limit, offset, PlanQuery(search, sort, order == "desc")))
        key = CacheKey(hash, protocol.read_target(target), numerics)
        report = service.look_up(key, budget, caller, will_compile)
        return tagged_response(request, report.digest, report.body, JSON)

    @app.get(
        PLAN, response_class=Response, responses=answers(media="application/octet-stream", also=(304, *BY_ID))
    )
    def get_plan(request: Request, id: PlanId) -> Response:
        """The plan file. Its ETag is its SHA-256."""
        file = service.plan_file(id)
        return tagged_response(request, file.digest, file.data, "application/octet-stream")


def _add_jobs(app: FastAPI, service: Service, intake: Intake) -> None:
    # One for each job, since each leaves a callback on it for good.
    endings: WeakKeyDictionary[Job, asyncio.Future[Any]] = WeakKeyDictionary()

    async def answer(job: Job, wait: float) -> Response:
        job.awaited_until = max(job.awaited_until, time.monotonic() + wait)
        if not job.outcome.done() and wait:
            if job not in endings:
                endings[job] = asyncio.wrap_future(job.outcome)
            await asyncio.wait([endings[job]], timeout=wait)
        if not job.outcome.done():
            return JSONResponse({"job": job.id, "state": job.state, "progress": job.progress}, 202)
        return Response((await run_in_threadpool(service.result, job)).body, media_type=JSON)

    @app.post(
        protocol.COMPILE,
        responses=answers("Report", also=(*OF_A_JOB, 429)),
        openapi_extra=openapi.COMPILE_BODY,
    )
    async def compile_graph(request: Request, caller: RequestCaller, wait: Wait = 20) -> Response:
        """The report of the graph's plan, or the job that is making it. A read-only token gets only hits."""
        found = await run_in_threadpool(service.compile, await intake.take(request), caller)
        return (
            Response(found.body, media_type=JSON) if isinstance(found, Report) else await answer(found, wait)
        )

    @app.get(protocol.JOBS, responses=answers("Jobs", also=(422,)))
    def list_jobs(state: JobState | None = None, limit: Limit = 100) -> Response:
        """The open jobs and then the latest finished ones, each with its time and the cause of a failure."""
        return json_response(service.jobs(limit, state))

    @app.get(protocol.JOBS + "/{id}", responses=answers("Report", also=(*OF_A_JOB, *BY_ID)))
    async def get_job(id: JobId, wait: Wait = 0) -> Response:
        """A job's progress, its report, or its error."""
        return await answer(await run_in_threadpool(service.job, id), wait)


def _add_upkeep(app: FastAPI, service: Service) -> None:
    health = Health(service.check_store)

    @app.get(PLAN + "/versions", responses=answers("Versions", also=BY_ID))
    def get_versions(id: PlanId) -> Response:
        """The plan's present version and then its predecessor, each with its report."""
        return JSONResponse(service.versions(id))

    @app.put(PLAN + "/pin", responses=answers("Pin", also=BY_ID))
    def pin_plan(id: PlanId) -> Response:
        """Keeps the plan from being evicted or replaced."""
        return JSONResponse(service.pin(id, True))

    @app.delete(PLAN + "/pin", responses=answers("Pin", also=BY_ID))
    def unpin_plan(id: PlanId) -> Response:
        """Lets the plan be evicted and replaced again."""
        return JSONResponse(service.pin(id, False))

    @app.post(PLAN + "/rollback", responses=answers("Versions", also=(*BY_ID, 422)))
    def roll_back_plan(id: PlanId) -> Response:
        """Serves the plan's predecessor again."""
        return JSONResponse(service.roll_back(id))

    @app.get(protocol.STATS, responses=answers("Stats"))
    def get_stats() -> Response:
        """Counts, the open jobs and the workers."""
        return JSONResponse({**service.stats(), "pid": os.getpid(), "version": __version__})

    @app.get(protocol.HEALTH, responses=answers("Health", needs_token=False), openapi_extra={"security": []})
    async def get_health() -> Response:
        """Answers 503 if the server cannot use its store or read its token file."""
        await health.check()
        return JSONResponse({"status": "ok"})


def _add_refusals(app: FastAPI) -> None:
    @app.exception_handler(Error)
    async def refuse(request: Request, error: Error) -> Response:
        return error_response(error)

    @app.exception_handler(RequestValidationError)
    async def refuse_parameter(request: Request, error: RequestValidationError) -> Response:
        fault = error.errors()[0]
        return error_response(BadValueError(f"parameter {fault['loc'][-1]!r}: {fault['msg']}"))

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        missing = NotFoundError(f"the server has no route {request.method} {request.scope['path']!r}")
        return JSONResponse(protocol.write_error(missing), error.status_code, error.headers)

    @app.exception_handler(Exception)
    async def confess(request: Request, error: Exception) -> Response:
        return error_response(
            ServiceError(f"the server failed with {type(error).__name__}; its log says why")
        )
