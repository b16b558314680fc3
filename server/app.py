"""The HTTP routes of a `Service`."""

import asyncio
import os
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from zyxc.compiler.ir.errors import BadValueError, Error
from zyxc.compiler.options import Numerics
from zyxc.server import protocol
from zyxc.server.cache_key import CacheKey
from zyxc.server.jobs import Job
from zyxc.server.protocol import Json, TooLargeError
from zyxc.server.responses import error_response
from zyxc.server.service import Service
from zyxc.server.version import __version__

MAX_WAIT_SECONDS = 60
Wait = Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS, description="Seconds to wait for the job to end.")]

ANSWERS: dict[int | str, Json] = {
    200: {"description": "The report, with the id of the `plan`."},
    202: {"description": "The `job` is not done. Its `state` and `progress` say where it is."},
}
# The body is read by the protocol and not by FastAPI, which therefore has to be told about it.
COMPILE_BODY: dict[str, Any] = {
    "type": "object",
    "required": ["graph"],
    "properties": {
        "graph": {"type": "object", "description": "A graph.json."},
        "targets": {"type": "array", "items": {"type": ["string", "object"]}, "examples": [["cpu"]]},
        "options": {"type": "object", "examples": [{"numerics": "default", "budget": 3}]},
    },
}


def make_app(service: Service, max_body_bytes: int = protocol.MAX_BODY_BYTES) -> FastAPI:
    app = FastAPI(title="zyxc", version=__version__, redoc_url=None)

    @app.exception_handler(Error)
    async def refuse(request: Request, error: Error) -> Response:
        return error_response(error)

    @app.exception_handler(RequestValidationError)
    async def refuse_parameter(request: Request, error: RequestValidationError) -> Response:
        fault = error.errors()[0]
        return error_response(BadValueError(f"parameter {fault['loc'][-1]!r}: {fault['msg']}"))

    @app.post(
        protocol.COMPILE,
        responses=ANSWERS,
        openapi_extra={"requestBody": {"content": {"application/json": {"schema": COMPILE_BODY}}}},
    )
    async def compile_graph(request: Request, wait: Wait = 20) -> Response:
        answer = await run_in_threadpool(service.compile, await _read_body(request, max_body_bytes))
        return await _answer(answer, wait) if isinstance(answer, Job) else JSONResponse(answer)

    @app.get(protocol.JOBS + "/{id}", responses=ANSWERS)
    async def get_job(id: str, wait: Wait = 0) -> Response:
        return await _answer(service.job(id), wait)

    @app.get(protocol.PLANS)
    def look_up_plan(
        hash: str,
        target: str = "cpu",
        numerics: Numerics = "default",
        budget: Annotated[float, Query(ge=0)] = 0,
    ) -> Response:
        return JSONResponse(service.look_up(CacheKey(hash, protocol.read_target(target), numerics), budget))

    @app.get(protocol.PLANS + "/{id}")
    def get_plan(id: str) -> Response:
        return Response(service.plan_file(id), media_type="application/octet-stream")

    @app.get(protocol.STATS)
    async def get_stats() -> Response:
        return JSONResponse({**service.stats(), "pid": os.getpid(), "version": __version__})

    @app.get(protocol.HEALTH)
    async def get_health() -> Response:
        return JSONResponse({"status": "ok"})

    return app


async def _read_body(request: Request, limit: int) -> bytes:
    too_large = f"the request is past the server's limit of {limit:,} bytes"
    if int(request.headers.get("content-length", 0)) > limit:
        raise TooLargeError(too_large)
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise TooLargeError(too_large)
    except ClientDisconnect:
        raise BadValueError("the request was cut short") from None
    return bytes(body)


async def _answer(job: Job, wait: float) -> Response:
    if not job.outcome.done():
        await asyncio.wait([asyncio.wrap_future(job.outcome)], timeout=wait)
    if not job.outcome.done():
        return JSONResponse({"job": job.id, "state": job.state, "progress": job.progress}, 202)
    outcome = job.outcome.result()
    return error_response(outcome) if isinstance(outcome, Error) else JSONResponse(outcome)
