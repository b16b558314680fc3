"""The HTTP responses that the protocol gives to errors, lists and plans."""

import json

from starlette.requests import Request
from starlette.responses import Response

from zyxc.compiler.ir.errors import Error
from zyxc.server.protocol import Json, etag, status_of, write_error

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "5"}}


def json_response(body: Json, status: int = 200) -> Response:
    # Escaped to ASCII, since a name quoted from a request may hold a lone surrogate, which UTF-8 cannot.
    return Response(json.dumps(body), status, _HEADERS.get(status), "application/json")


def error_response(error: Error) -> Response:
    return json_response(write_error(error), status_of(error))


def tagged_response(request: Request, digest: str, content: bytes, media_type: str) -> Response:
    """304 for a client that has the plan with this digest. A plan's id outlasts it, so no cache may guess."""
    headers = {"ETag": etag(digest), "Cache-Control": "private, no-cache"}
    held = {tag.strip().removeprefix("W/") for tag in request.headers.get("if-none-match", "").split(",")}
    if held & {headers["ETag"], "*"}:
        return Response(status_code=304, headers=headers)
    return Response(content, 200, headers, media_type)
