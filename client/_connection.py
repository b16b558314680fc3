"""The client's side of the protocol, to a server at a URL or a daemon on its socket."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import httpx

from zyxc.compiler.ir.errors import BadInputError, BadValueError, ServiceError
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.ir.graph_json import write_graph
from zyxc.compiler.options import Options
from zyxc.compiler.plan import Plan
from zyxc.compiler.plan_file import decode_plan
from zyxc.server import protocol
from zyxc.server.cache_key import CacheKey
from zyxc.server.protocol import CompileRequest, Json, NotFoundError, UnavailableError

POLL_SECONDS = 0.25
"""How long the server holds a question about a job. It answers at once when the job ends."""
TIMEOUT = httpx.Timeout(120, connect=5)
HEALTH_SECONDS = 15
"""Long enough for a daemon to start on a busy machine."""


class Connection:
    def __init__(self, client: httpx.Client, name: str) -> None:
        self._client = client
        self.name = name

    @classmethod
    def to_url(cls, text: str) -> Self:
        try:
            url = httpx.URL(text)
        except (httpx.InvalidURL, TypeError):
            url = httpx.URL()
        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
            raise BadValueError(f"the server must be an http:// or https:// URL, or 'embedded', not {text!r}")
        # A proxy that the environment names could not reach this machine's loopback.
        client = httpx.Client(base_url=url, timeout=TIMEOUT, trust_env=not protocol.is_loopback(url.host))
        return cls(client, f"the server at {url.copy_with(userinfo=b'')}")

    @classmethod
    def to_daemon(cls, address: Path) -> Self:
        # There is no TLS on the socket, so this only saves the time of loading certificates.
        transport = httpx.HTTPTransport(uds=str(address), verify=False)
        client = httpx.Client(
            transport=transport, base_url="http://localhost", timeout=TIMEOUT, trust_env=False
        )
        return cls(client, f"the daemon at {address}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._client.close()

    def check_health(self) -> None:
        self._ask("GET", protocol.HEALTH, timeout=HEALTH_SECONDS)

    def stats(self) -> Json:
        return self._ask("GET", protocol.STATS, "pid", timeout=HEALTH_SECONDS)

    def stop(self) -> None:
        self._send("POST", protocol.STOP, timeout=HEALTH_SECONDS)

    def look_up(self, key: CacheKey, budget: float) -> tuple[Plan, Json] | None:
        query = {"hash": key.graph, "target": key.parts["target"], "numerics": key.numerics, "budget": budget}
        try:
            return self._download(self._ask("GET", protocol.PLANS, "plan", params=query), key)
        except NotFoundError:
            return None

    def compile(
        self, graph: Graph, key: CacheKey, options: Options, progress: Callable[[str], None]
    ) -> tuple[Plan, Json]:
        """Sends a canonical graph, which holds none of the user's names."""
        body = protocol.write_request(CompileRequest(write_graph(graph), (key.target,), options))
        wait = {"wait": POLL_SECONDS}
        headers = {"content-type": "application/json"}
        answer = self._ask(
            "POST", protocol.COMPILE, "plan", "job", params=wait, content=body, headers=headers
        )
        while "plan" not in answer:
            progress(str(answer.get("progress", "")))
            answer = self._ask("GET", f"{protocol.JOBS}/{answer['job']}", "plan", "job", params=wait)
        return self._download(answer, key)

    def _download(self, report: Json, key: CacheKey) -> tuple[Plan, Json]:
        data = self._send("GET", f"{protocol.PLANS}/{report['plan']}").content
        try:
            plan, _ = decode_plan(data)
        except BadInputError as error:
            raise ServiceError(f"{self.name} sent a plan that cannot be read: {error}") from None
        if not key.matches(plan):
            raise ServiceError(f"{self.name} sent a plan for another graph, target or numerics")
        return plan, {"cache": "miss", **plan.report, **report}

    def _ask(self, method: str, route: str, *expected: str, **request: Any) -> Json:
        """The object that the server answers with, which must hold one of the `expected` keys if any."""
        response = self._send(method, route, **request)
        answer = _read_json(response)
        if not answer or (expected and answer.keys().isdisjoint(expected)):
            raise self._stranger(response)
        return answer

    def _send(self, method: str, route: str, **request: Any) -> httpx.Response:
        try:
            response = self._client.request(method, route, **request)
        except httpx.RequestError as error:
            raise UnavailableError(f"{self.name} does not answer: {error}") from None
        if response.is_success:
            return response
        body = _read_json(response)
        if not all(isinstance(body.get(key), str) for key in ("error", "detail")):
            raise self._stranger(response)
        raise protocol.read_error(body)

    def _stranger(self, response: httpx.Response) -> ServiceError:
        return ServiceError(
            f"{self.name} does not speak zyxc's protocol: it answered {response.request.url.path}"
            f" with {response.status_code} {response.reason_phrase}"
        )


def _read_json(response: httpx.Response) -> Json:
    try:
        body = response.json()
    except ValueError:
        return {}
    return body if isinstance(body, dict) else {}
