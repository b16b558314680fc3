"""The part of the OpenAPI description that FastAPI cannot see, since no body goes through its models."""

from typing import get_args

from fastapi import FastAPI

from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.ops import OPS
from zyxc.server import protocol
from zyxc.server.protocol import Json

TEXT, NUMBER, INTEGER, FLAG = ({"type": name} for name in ("string", "number", "integer", "boolean"))
COST = {"enum": ["measured", "estimated"]}
NUMERICS = {"enum": ["default", "strict"]}
DEVICE = {"enum": ["cpu", "cuda"]}

DESCRIPTION = (
    'Each route lists every status that it can answer with. An error is `{"error": CLASS, "detail": MESSAGE}`.'
    " A path that no route has gets 404, and a method that its route lacks 405."
)
BY_ID = (404, 409)
OF_A_JOB = (202, 404, 413, 422)
"""Its plan may be evicted before it is fetched, and its graph may prove too large or bad only in the compiler."""

_OF_ANY_ROUTE = (400, 403, 500, 503)
_STATUSES = {
    202: "The job is not done.",
    304: "The plan's digest is the one in If-None-Match.",
    400: f"The request's `{protocol.VERSION_HEADER}` is not {protocol.VERSION}.",
    401: "The server needs a token, and got none that it knows.",
    403: "The token is read-only, and may not do this. Or the server has no tokens, and the Host or Origin is foreign.",
    404: "The server has no such plan or job.",
    409: "The prefix fits several plans, graphs or jobs. The error names them.",
    413: "The request or its graph is past one of the server's limits.",
    422: "A parameter, the request or its graph is not valid, or the plan has no version to roll back to.",
    429: "The queue is full. Retry-After says when to try again.",
    500: "The job failed, or the server did.",
    503: "The server is stopping, or cannot use its store or its token file.",
}


def _ref(name: str) -> Json:
    return {"$ref": f"#/components/schemas/{name}"}


def _list(items: Json) -> Json:
    return {"type": "array", "items": items}


def _answer(**properties: Json) -> Json:
    """An object with at least these keys."""
    return {"type": "object", "properties": properties, "required": list(properties)}


def _request(*required: str, **properties: Json) -> Json:
    """An object with at most these keys."""
    return {**_answer(**properties), "required": list(required), "additionalProperties": False}


_TEXT_OR_NULL = {"type": ["string", "null"]}
_COUNTS = {"type": "object", "additionalProperties": INTEGER}
_NAME = {**TEXT, "minLength": 1}
_SIZE = {"type": ["integer", "string", "array"], "description": "A number, a named size, or an expression."}
_INPUT = _request(
    *("name", "dtype", "shape"),
    name=_NAME,
    dtype={"enum": [dtype.value for dtype in DType]},
    shape=_list(_SIZE),
    frozen=FLAG,
    device=DEVICE,
    donate=_NAME,
)
_NODE = _request(
    *("name", "op"),
    name=_NAME,
    op={"enum": sorted(OPS)},
    args=_list({"type": ["string", "number", "boolean"]}),
    attrs={"type": "object"},
    device=DEVICE,
    source=TEXT,
)
_RANGE = _request("min", "max", "typical", min=INTEGER, max=INTEGER, typical=INTEGER)
_SCHEMAS = {
    "Graph": _request(
        *("version", "outputs"),
        version={"const": 1},
        sizes={"type": "object", "additionalProperties": _RANGE},
        inputs=_list(_INPUT),
        nodes=_list(_NODE),
        outputs={**_list(_NAME), "minItems": 1},
        **{"meta": {}, "$schema": {}},
    ),
    "Target": _request(
        *("device", "architecture"),
        device=DEVICE,
        **dict.fromkeys(("architecture", "system", "model", "gpu", "gpu_model"), TEXT),
        features=_list(TEXT),
        threads=INTEGER,
        gpu_bytes=INTEGER,
    ),
    "CompileRequest": _request(
        "graph",
        graph=_ref("Graph"),
        targets=_list({"anyOf": [TEXT, _ref("Target")]}),
        options=_request(numerics=NUMERICS, budget={**NUMBER, "minimum": 0}),
    ),
    "Report": _answer(
        **dict.fromkeys(("plan", "digest", "hash", "target"), TEXT),
        cache={"enum": ["hit", "miss"]},
        seconds=NUMBER,
        rules=_COUNTS,
        kernels=_list(_answer(name=TEXT, device=DEVICE, microseconds=NUMBER, cost=COST)),
    ),
    "Progress": _answer(job=TEXT, state=TEXT, progress=TEXT),
    "Jobs": _answer(
        total=INTEGER,
        jobs=_list(
            _answer(
                **dict.fromkeys(("id", "plan", "hash", "target"), TEXT),
                **dict.fromkeys(("created", "seconds", "budget"), NUMBER),
                label=_TEXT_OR_NULL,
                progress=TEXT,
                state={"enum": list(get_args(protocol.JobState))},
                failure={"anyOf": [_ref("Error"), {"type": "null"}]},
                numerics=NUMERICS,
            )
        ),
    ),
    "Arrays": _answer(count=INTEGER, bytes=INTEGER, types=_COUNTS),
    "Plans": _answer(
        total=INTEGER,
        plans=_list(
            _answer(
                **dict.fromkeys(("id", "hash", "target"), TEXT),
                **dict.fromkeys(("version", "bytes", "uses"), INTEGER),
                **dict.fromkeys(("inputs", "frozen", "outputs"), _ref("Arrays")),
                label=_TEXT_OR_NULL,
                ops=_COUNTS,
                numerics=NUMERICS,
                cost=COST,
                microseconds=NUMBER,
                last_used=NUMBER,
                pinned=FLAG,
                current=FLAG,
            )
        ),
    ),
    "Versions": _answer(
        id=TEXT,
        versions=_list(_answer(version=INTEGER, bytes=INTEGER, digest=TEXT, report={"type": "object"})),
    ),
    "Pin": _answer(id=TEXT, pinned=FLAG),
    "Stats": _answer(
        **dict.fromkeys(("compiles", "failures", "jobs", "pid"), INTEGER),
        **dict.fromkeys(("lookups", "hits", "misses", "read_only_misses"), INTEGER),
        saved_seconds=NUMBER,
        uptime=NUMBER,
        version=TEXT,
        queue=_list(_answer(id=TEXT, state=TEXT, progress=TEXT, hash=TEXT)),
        workers=_list(_answer(name=TEXT, hardware=TEXT, state=TEXT, last_seen=NUMBER)),
    ),
    "Health": _answer(status={"const": "ok"}),
    "Error": _answer(error=TEXT, detail=TEXT),
}
_EXAMPLE = {
    "graph": {
        "version": 1,
        "inputs": [{"name": "x", "dtype": "float32", "shape": [64, 128]}],
        "nodes": [{"name": "y", "op": "softmax", "args": ["x"]}],
        "outputs": ["y"],
    },
    "targets": ["cpu"],
    "options": {"numerics": "default", "budget": 0},
}
COMPILE_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/json": {"schema": _ref("CompileRequest"), "example": _EXAMPLE}},
    }
}


def answers(
    *schemas: str, media: str = "application/json", also: tuple[int, ...] = (), needs_token: bool = True
) -> dict[int | str, Json]:
    """A route's responses: 200 with one of the `schemas`, those of any route, and the statuses in `also`."""
    content = {"schema": {"anyOf": list(map(_ref, schemas))}} if schemas else {}
    statuses = sorted({*also, *_OF_ANY_ROUTE, *[401] * needs_token})
    return {200: {"content": {media: content}}, **{status: _response(status) for status in statuses}}


class DescribedApp(FastAPI):
    def openapi(self) -> Json:
        description = super().openapi()
        for path in description["paths"].values():
            for route in path.values():
                # FastAPI gives every route with a parameter a 422 of its own, though no id is ever invalid.
                if route["responses"].get("422") not in (None, _response(422)):
                    del route["responses"]["422"]
        components = {"schemas": _SCHEMAS, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}
        return {**description, "components": components, "security": [{"token": []}]}


def _response(status: int) -> Json:
    schema = _ref("Progress" if status == 202 else "Error")
    content = {} if status == 304 else {"content": {"application/json": {"schema": schema}}}
    return {"description": _STATUSES[status], **content}
