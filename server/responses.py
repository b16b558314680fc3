"""Turns an error into the HTTP response that the protocol gives it."""

import json

from starlette.responses import Response

from zyxc.compiler.ir.errors import Error
from zyxc.server.protocol import status_of, write_error


def error_response(error: Error) -> Response:
    # Escaped to ASCII, since a name quoted from a request may hold a lone surrogate, which UTF-8 cannot.
    return Response(json.dumps(write_error(error)), status_of(error), media_type="application/json")
