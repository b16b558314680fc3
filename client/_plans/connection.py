"""The client's side of the protocol, to a server at a URL or a daemon on its socket."""

import hashlib
import ssl
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import httpx

from zyxc._plans.credentials import Token, read_token, tls_context, warn_if_exposed
from zyxc._plans.deadline import Allowance, Watchdog
from zyxc._plans.label import chosen_label
from zyxc.compiler.ir.errors import BadInputError, BadValueError, Error, ServiceError
from zyxc.compiler.ir.gc_pause import without_cycle_collection
from zyxc.compiler.options import Options
from zyxc.compiler.plan import Plan
from zyxc.compiler.plan.file import decode_plan
from zyxc.server import protocol
from zyxc.server.protocol import (
    CompileRequest,
    ForbiddenError,
    Json,
    NotFoundError,
    ProtocolError,
    QueueFullError,
    UnauthorizedError,
    UnavailableError,
)
from zyxc.server.store.cache_key import CacheKey

POLL_SECONDS = 0.25
"""How long the server holds a question about a job. It answers at once when the job ends."""
TIMEOUT = httpx.Timeout(15, connect=3)
"""Long enough for a daemon to start on a busy machine."""
COMPILE_TIMEOUT = httpx.Timeout(120, connect=3)
"""The server reads the whole graph before it answers."""
JOB_SECONDS = 3600
"""How long a client waits for a job beyond its budget, the time in the queue included."""
MAX_ANSWER_BYTES = 128 << 20
MAX_PLAN_BYTES = 512 << 20
PAGE_LENGTH = 1000

GATEWAY_ERRORS: dict[int, type[Error]] = {
    401: UnauthorizedError,
    429: QueueFullError,
    502: UnavailableError,
    503: UnavailableError,
    504: UnavailableError,
}
"""What a proxy in front of the server means, when it answers in its own words."""
TLS_HANG_UPS = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)


class SilenceError(UnavailableError):
    """The server let a whole timeout pass, or its answer had no end, so to ask again would be slow."""


class ConnectTimeoutError(SilenceError):
    """Nothing took the connection, as while the server's machine starts again."""


class ReadOnlyError(ForbiddenError):
    """The server has no such plan, and starts no search for this token."""


class ReplacedError(ServiceError):
    """The plan changed between its report and its download."""


class Connection:
    """Follows no redirect, so the token and the graph go to the given address alone."""

    def __init__(self, name: str, url: httpx.URL, token: Token | None = None, **settings: Any) -> None:
        self.name = name
        self._token = token
        self._watchdog = Watchdog()
        self._client = httpx.Client(
            base_url=url,
            auth=token,
            headers={protocol.VERSION_HEADER: protocol.VERSION},
            timeout=TIMEOUT,
            follow_redirects=False,
            verify=tls_context(url),
            **settings,
        )

    @classmethod
    def to_url(cls, text: str, transport: httpx.BaseTransport | None = None) -> Self:
        try:
            url = httpx.URL(text)
        except (httpx.InvalidURL, TypeError):
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
            shown = f"...@{text.rpartition('@')[2]}" if isinstance(text, str) and "@" in text else text
            raise BadValueError(
                f"the server must be an http:// or https:// URL, or 'embedded', not {shown!r}"
            )
        warn_if_exposed(url)
        name = f"the server at {str(url.copy_with(userinfo=b'')).rstrip('/')}"
        # A proxy that the environment names could not reach this machine's loopback.
        return cls(name, url, read_token(), transport=transport, trust_env=not protocol.is_loopback(url.host))

    @classmethod
    def to_daemon(cls, address: Path) -> Self:
        url = httpx.URL("http://localhost")
        transport = httpx.HTTPTransport(uds=str(address), verify=tls_context(url))
        return cls(f"the daemon at {address}", url, transport=transport, trust_env=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._client.close()

    def check_health(self) -> None:
        self._ask("GET", protocol.HEALTH)

    def stats(self) -> Json:
        return self._ask("GET", protocol.STATS, "pid")

    def stop(self) -> None:
        self._send("POST", protocol.STOP)

    def look_up(self, key: CacheKey, budget: float, held: Plan | None) -> tuple[Plan, Json] | None:
        """`held` is a plan that an earlier download gave. It is the answer if the server still has that one."""
        query = {"hash": key.graph, "target": key.parts["target"], "numerics": key.numerics, "budget": budget}
        query |= {"will_compile": True, **_label_query()}
        headers = {"If-None-Match": protocol.etag(held.report["digest"])} if held else {}
        try:
            response = self._send("GET", protocol.PLANS, params=query, headers=headers)
            if held and response.status_code == httpx.codes.NOT_MODIFIED:
                return held, {**held.report, "cache": "hit"}
            return self._download(self._read(response, "plan"), key)
        except NotFoundError:
            return None

    def compile(
        self, graph: Json, key: CacheKey, options: Options, progress: Callable[[str], None]
    ) -> tuple[Plan, Json]:
        """Sends the document of a canonical graph, which holds none of the user's names."""
        body = protocol.write_request(CompileRequest(graph, (key.target,), options))
        wait = {"wait": POLL_SECONDS}
        query, headers = wait | _label_query(), {"content-type": "application/json"}
        try:
            response = self._send(
                "POST", protocol.COMPILE, params=query, content=body, headers=headers, timeout=COMPILE_TIMEOUT
            )
        except ForbiddenError as error:
            raise ReadOnlyError(str(error)) from None
        answer = self._read(response, "plan", "job")
        deadline = time.monotonic() + options.budget + JOB_SECONDS
        while "plan" not in answer:
            if time.monotonic() > deadline:
                raise SilenceError(f"{self.name} has not finished the job {JOB_SECONDS} s after its budget")
            progress(str(answer.get("progress", "")))
            answer = self._ask("GET", f"{protocol.JOBS}/{answer['job']}", "plan", "job", params=wait)
        return self._download(answer, key)

    def jobs(self, limit: int) -> list[Json]:
        return list(self._ask("GET", protocol.JOBS, "jobs", params={"limit": limit})["jobs"])

    def plans(self, search: str = "") -> list[Json]:
        plans: list[Json] = []
        while True:
            query = {"search": search, "limit": PAGE_LENGTH, "offset": len(plans)}
            page = self._ask("GET", protocol.PLANS, "plans", params=query)
            plans += page["plans"]
            if len(page["plans"]) < PAGE_LENGTH:
                return plans

    def versions(self, id: str) -> list[Json]:
        """The present version, and then its predecessor if it has one."""
        return list(self._ask("GET", f"{protocol.PLANS}/{id}/versions", "versions")["versions"])

    def pin(self, id: str, pinned: bool) -> None:
        self._send("PUT" if pinned else "DELETE", f"{protocol.PLANS}/{id}/pin")

    def roll_back(self, id: str) -> None:
        self._send("POST", f"{protocol.PLANS}/{id}/rollback")

    def _download(self, report: Json, key: CacheKey) -> tuple[Plan, Json]:
        """The plan's own report gains the server's names for it: `plan` and `digest`."""
        response = self._send("GET", f"{protocol.PLANS}/{report['plan']}", limit=MAX_PLAN_BYTES)
        digest = hashlib.sha256(response.content).hexdigest()
        if digest != report.get("digest"):
            kind = ReplacedError if digest in response.headers.get("ETag", "") else ServiceError
            raise kind(f"{self.name} sent a plan that does not have the digest that it reported")
        try:
            plan, _ = decode_plan(response.content)
        except BadInputError as error:
            raise ServiceError(f"{self.name} sent a plan that cannot be read: {error}") from None
        if not key.matches(plan):
            raise ServiceError(f"{self.name} sent a plan for another graph, target or numerics")
        plan = replace(plan, report={**plan.report, "plan": report["plan"], "digest": digest})
        return plan, {"cache": "miss", **plan.report, **report}

    def _ask(self, method: str, route: str, *expected: str, **request: Any) -> Json:
        return self._read(self._send(method, route, **request), *expected)

    def _read(self, response: httpx.Response, *expected: str) -> Json:
        """The object that the server answers with, which must hold one of the `expected` keys if any."""
        answer = _read_json(response)
        if not answer or (expected and answer.keys().isdisjoint(expected)):
            raise self._stranger(response)
        return answer

    def _send(self, method: str, route: str, **request: Any) -> httpx.Response:
        try:
            response = self._exchange(method, route, **request)
        except httpx.RequestError as error:
            raise self._failure(error) from None
        if (version := response.headers.get(protocol.VERSION_HEADER, protocol.VERSION)) != protocol.VERSION:
            raise ProtocolError(
                f"{self.name} speaks version {self._quote(version)} of the protocol, and this client speaks"
                f" version {protocol.VERSION}: upgrade the older zyxc"
            )
        if response.is_success or response.status_code == httpx.codes.NOT_MODIFIED:
            return response
        raise self._refusal(response)

    def _exchange(self, method: str, route: str, limit: int | None = None, **request: Any) -> httpx.Response:
        """The response with its whole body, which may have up to `limit` bytes."""
        limit = limit or MAX_ANSWER_BYTES
        seconds = request.get("timeout", TIMEOUT).read
        allowance, chunks, length = Allowance(seconds, len(request.get("content", b""))), [], 0
        with (
            self._watchdog.watching(allowance),
            self._client.stream(method, route, extensions={"trace": self._watchdog.trace}, **request) as head,
        ):
            for chunk in head.iter_bytes():
                chunks.append(chunk)
                allowance.bytes += len(chunk)
                if (length := length + len(chunk)) > limit:
                    raise SilenceError(f"{self.name} sent an answer past the limit of {limit >> 20} MiB")
        head.headers.pop("content-encoding", None)  # The chunks are decoded already.
        return httpx.Response(
            head.status_code, headers=head.headers, content=b"".join(chunks), request=head.request
        )

    def _failure(self, error: httpx.RequestError) -> Error:
        """A fault of TLS is no sign that the server is down, so nothing may fall back from it."""
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, ssl.SSLError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            return ServiceError(
                f"the certificate of {self.name} is not trusted: {cause.verify_message}."
                " If your team has its own authority, set ZYXC_CA_FILE to that authority's PEM file"
            )
        if cause is not None and not isinstance(cause, TLS_HANG_UPS):
            return ServiceError(f"TLS with {self.name} failed: {cause}")
        kind: type[Error] = UnavailableError
        if isinstance(error, httpx.TimeoutException):
            kind = ConnectTimeoutError if isinstance(error, httpx.ConnectTimeout) else SilenceError
        return kind(f"{self.name} does not answer: {self._quote(str(error))}")

    def _refusal(self, response: httpx.Response) -> Error:
        body = _read_json(response)
        if response.has_redirect_location:
            return ServiceError(
                f"{self.name} redirects to {self._quote(response.headers['location'].partition('?')[0])},"
                " and zyxc follows no redirect: give the server's own URL"
            )
        if all(isinstance(body.get(key), str) for key in ("error", "detail")):
            error = protocol.read_error({**body, "detail": self._quote(body["detail"])})
        elif kind := GATEWAY_ERRORS.get(response.status_code):
            error = kind(f"it answered {_status(response)}")
        else:
            return self._stranger(response)
        if isinstance(error, UnauthorizedError):
            fault = "refuses the token in ZYXC_TOKEN" if self._token else "needs a token: set ZYXC_TOKEN"
            return UnauthorizedError(f"{self.name} {fault}")
        # The fault in a graph is the same wherever it is compiled.
        return error if isinstance(error, BadInputError) else error.at(self.name)

    def _stranger(self, response: httpx.Response) -> ServiceError:
        return ServiceError(
            f"{self.name} does not speak zyxc's protocol: it answered {response.request.url.path}"
            f" with {_status(response)}"
        )

    def _quote(self, text: str) -> str:
        return self._token.hide(text) if self._token else text


def _label_query() -> dict[str, str]:
    """It goes in the query, which an earlier server ignores, and so never reaches a worker or a plan."""
    return {} if (label := chosen_label()) is None else {"label": label}


def _status(response: httpx.Response) -> str:
    return f"{response.status_code} {httpx.codes.get_reason_phrase(response.status_code)}"


@without_cycle_collection()
def _read_json(response: httpx.Response) -> Json:
    try:
        body = response.json()
    except (ValueError, RecursionError):
        return {}
    return body if isinstance(body, dict) else {}
