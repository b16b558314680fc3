"""All that clients, servers and workers say to one another.

POST /v1/compile     a CompileRequest -> 200, a report with `plan`; or 202, a job's progress
GET  /v1/jobs/{id}   -> the same two answers
GET  /v1/plans       ?hash&target&numerics&budget -> a report with `plan` and `digest`; or 404
GET  /v1/plans/{id}  -> the plan file

A compile and a look-up may carry a `label` for the plan in their query. A client whose look-up is followed by a compile
if it fails says `will_compile`, so that the two count as one miss.

A plan's `digest` is the SHA-256 of its file. The last two routes send it as their ETag, and answer 304 to a
client that has that file.

Any other answer is an error, as `write_error` spells it. Both sides name their VERSION in VERSION_HEADER, and a
token travels as `Authorization: Bearer TOKEN`. The routes for those who look after a server are in `app.py`.
"""

import ipaddress
import json
from collections.abc import Collection
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Literal, TypeAlias

from zyxc.compiler.ir import errors
from zyxc.compiler.ir.errors import (
    BadInputError,
    BadValueError,
    DeviceError,
    Error,
    ServiceError,
    TooLargeError,
)
from zyxc.compiler.ir.graph_json.text import decode_json
from zyxc.compiler.options import Options
from zyxc.compiler.target import Target
from zyxc.runtime.host.target_validation import validate_target
from zyxc.runtime.host.targets import resolve_target

Json: TypeAlias = dict[str, Any]
JobState: TypeAlias = Literal["queued", "running", "done", "failed", "cancelled"]

VERSION = "1"
VERSION_HEADER = "Zyxc-Protocol"

COMPILE = "/v1/compile"
JOBS = "/v1/jobs"
PLANS = "/v1/plans"
STATS = "/v1/stats"
HEALTH = "/healthz"
METRICS = "/metrics"
STOP = "/v1/stop"
"""Only a local daemon has this route."""

MAX_BODY_BYTES = 256 << 20
MAX_NESTING = 128
MAX_LABEL_LENGTH = 200


class ProtocolError(ServiceError):
    """The client and the server speak different versions of the protocol."""


class UnauthorizedError(ServiceError):
    """The server needs a token, and got none that it knows."""


class ForbiddenError(ServiceError):
    """The server does not answer this caller."""


class NotFoundError(ServiceError):
    """The server has no such job or plan."""


class AmbiguousIdError(BadValueError):
    """The start of an id fits several jobs or plans."""


class QueueFullError(ServiceError):
    """The server has too many jobs waiting."""


class UnavailableError(ServiceError):
    """The server is absent, stopping or out of date. Another may well do the job."""


_STATUSES: dict[type[Error], int] = {
    AmbiguousIdError: 409,
    TooLargeError: 413,
    BadInputError: 422,
    ProtocolError: 400,
    UnauthorizedError: 401,
    ForbiddenError: 403,
    NotFoundError: 404,
    QueueFullError: 429,
    UnavailableError: 503,
}
_ERRORS = {
    kind.__name__: kind
    for kind in (*vars(errors).values(), *_STATUSES)
    if isinstance(kind, type) and issubclass(kind, Error)
}


def etag(digest: str) -> str:
    return f'"{digest}"'


def status_of(error: Error) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def write_error(error: Error) -> Json:
    name = next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in _ERRORS)
    return {"error": name, "detail": str(error)}


def read_error(body: Json) -> Error:
    return _ERRORS.get(body["error"], ServiceError)(body["detail"])


@dataclass(frozen=True)
class CompileRequest:
    graph: Json
    """A graph.json."""
    targets: tuple[Target, ...] = ()
    """Empty for the server's own hardware."""
    options: Options = field(default_factory=Options)


def write_request(request: CompileRequest) -> bytes:
    targets = [asdict(target) for target in request.targets]
    body = {"graph": request.graph, "targets": targets, "options": asdict(request.options)}
    return json.dumps(body, separators=(",", ":")).encode()


def read_request(data: bytes) -> CompileRequest:
    """Checks all but the inside of the graph."""
    body = _read_object(_parse(data, "the request"), "the request", _field_names(CompileRequest))
    if not isinstance(body.get("graph"), dict):
        raise BadValueError("the request needs a 'graph', which is the object that a graph.json holds")
    targets = body.get("targets", [])
    if not isinstance(targets, list):
        raise BadValueError("'targets' must be a list")
    options = _read_object(body.get("options", {}), "'options'", _field_names(Options))
    return CompileRequest(body["graph"], tuple(map(read_target, targets)), Options(**options))


def read_target(value: object) -> Target:
    """Takes a name such as `cpu`, or a description, which in a URL is the text of its JSON."""
    if isinstance(value, str):
        if not value.startswith("{"):
            return _own_target(value)
        value = _parse(value.encode(errors="replace"), "the target")
    given = _read_object(value, "a target", _field_names(Target))
    features = given.get("features", [])
    if not ("device" in given and "architecture" in given and isinstance(features, list)):
        raise BadValueError("a target needs a 'device' and an 'architecture', and its 'features' are a list")
    target = Target(**{**given, "features": tuple(features)})
    validate_target(target)
    return target


def check_label(label: object) -> None:
    """A label is one short line, so that no page, terminal or database has trouble with it."""
    if not (isinstance(label, str) and len(label) <= MAX_LABEL_LENGTH and label.isprintable()):
        raise BadValueError(f"a label must be text of up to {MAX_LABEL_LENGTH} printable characters")


def is_loopback(host: str) -> bool:
    """Names other than `localhost` are not looked up, since whoever owns a name decides where it leads."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _own_target(name: str) -> Target:
    try:
        return resolve_target(name)
    except DeviceError as error:
        raise BadValueError(f"the server has no target {name!r} of its own: {error}") from None


def _parse(data: bytes, what: str) -> object:
    if not data:
        raise BadValueError(f"{what} is empty")
    try:
        return decode_json(data)
    except TooLargeError:
        raise TooLargeError(
            f"{what} is nested too deeply: the limit on nesting is {MAX_NESTING} levels"
        ) from None
    except BadValueError as error:
        raise error.at(what) from None


def _read_object(value: object, what: str, keys: Collection[str]) -> Json:
    if not isinstance(value, dict):
        raise BadValueError(f"{what} must be a JSON object")
    for key in value:
        if key not in keys:
            raise BadValueError(f"{what} has an unknown key {key!r}; it takes {', '.join(keys)}")
    return value


def _field_names(kind: type[Any]) -> list[str]:
    return [entry.name for entry in fields(kind)]
