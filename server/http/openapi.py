"""The part of the OpenAPI description that FastAPI cannot see, since no body goes through its models."""

from fastapi import FastAPI

from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.ops import OPS
from zyxc.server import protocol
from zyxc.server.protocol import Json

TEXT, NUMBER, INTEGER, FLAG = ({"type": name} for name in ("string", "number", "integer", "boolean"))
COST = {"enum": ["measured", "estimated"]}
NUMERICS = {"enum": ["default", "strict"]}
DEVICE = {"enum": ["cpu", "cuda"]}

_STATUSES: dict[int | str, str] = {
    202: "The job is not done.",
    304: "The plan's digest is the one in If-None-Match.",
    "4XX": f"400: another `{protocol.VERSION_HEADER}` than {protocol.VERSION}. 401: no known token."
    " 403: a read-only token, or a foreign Host or Origin. 404: no such plan or job. 413: past a limit."
    " 422: a bad request or graph, or no version to roll back to. 429: the queue is full.",
    "5XX": "500: the job failed. 503: the server is stopping, or has lost its database.",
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
        rules={"type": "object", "additionalProperties": INTEGER},
        kernels=_list(_answer(name=TEXT, device=DEVICE, microseconds=NUMBER, cost=COST)),
    ),
    "Progress": _answer(job=TEXT, state=TEXT, progress=TEXT),
    "Plans": _answer(
        plans=_list(
            _answer(
                **dict.fromkeys(("id", "hash", "target"), TEXT),
                **dict.fromkeys(("version", "bytes", "uses"), INTEGER),
                numerics=NUMERICS,
                cost=COST,
                microseconds=NUMBER,
                last_used=NUMBER,
                pinned=FLAG,
            )
        )
    ),
    "Versions": _answer(
        id=TEXT,
        versions=_list(_answer(version=INTEGER, bytes=INTEGER, digest=TEXT, report={"type": "object"})),
    ),
    "Pin": _answer(id=TEXT, pinned=FLAG),
    "Stats": _answer(
        **dict.fromkeys(("compiles", "failures", "hits", "misses", "jobs", "pid"), INTEGER),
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
    *schemas: str, media: str = "application/json", also: tuple[int, ...] = ()
) -> dict[int | str, Json]:
    """A route's responses: 200 with one of the `schemas`, and the statuses in `also`."""
    content = {"schema": {"anyOf": list(map(_ref, schemas))}} if schemas else {}
    return {200: {"content": {media: content}}, **{status: _response(status) for status in also}}


def errors() -> dict[int | str, Json]:
    """The responses that any route may give."""
    return {status: _response(status) for status in ("4XX", "5XX")}


class DescribedApp(FastAPI):
    def openapi(self) -> Json:
        components = {"schemas": _SCHEMAS, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}
        return {**super().openapi(), "components": components, "security": [{"token": []}]}


def _response(status: int | str) -> Json:
    schema = _ref("Progress" if status == 202 else "Error")
    content = {} if status == 304 else {"content": {"application/json": {"schema": schema}}}
    return {"description": _STATUSES[status], **content}
