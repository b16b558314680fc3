"""What a client makes of a team's server that is down, changes its plans, refuses it or misbehaves."""

import gzip
import hashlib
import json
import logging
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import trustme
from service_harness import small_graph

import zyxc
from zyxc._plans import connection as _connection
from zyxc._plans import credentials, team_server
from zyxc._plans.connection import Connection
from zyxc.compiler.plan.file import decode_plan, encode_plan
from zyxc.server.store.plan_cache import PlanCache
from zyxc.server.system.home import find_home

TOKEN = "t0ken-of-the-team"
A, B = np.arange(30, dtype=np.float32).reshape(2, 3, 5) ** 2
HANG_UP = None


def refusal(status, error, detail="no", **headers):
    return status, json.dumps({"error": error, "detail": detail}).encode(), headers


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = self.path.partition("?")[0]
        self.server.requests.append((path, self.headers))
        if callable(answer := self.server.answer(path, self.headers)):
            answer(self.wfile)
        elif answer is not HANG_UP:
            status, body, headers = answer
            self.send_response(status)
            for name, value in {"Zyxc-Protocol": "1", "Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *message):
        pass


class FakeServer(HTTPServer):
    """Has one plan file. It first gives the answers in `script`, one for each request."""

    def __init__(self, file, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.file, self.script, self.requests = file, [], []
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"

    def answer(self, path, headers):
        if self.script:
            return self.script.pop(0)
        digest = hashlib.sha256(self.file).hexdigest()
        if headers.get("If-None-Match") == f'"{digest}"':
            return 304, b"", {}
        report = json.dumps({"plan": "1", "digest": digest, "cache": "hit"}).encode()
        return 200, self.file if path == "/v1/plans/1" else report, {"ETag": f'"{digest}"'}

    def paths(self):
        return [path for path, _ in self.requests]


def plan_file(graph, **keywords):
    return PlanCache(find_home()).read(zyxc.compile(graph, budget=0, **keywords).report["plan"]).data


def marked(file, mark):
    plan, _ = decode_plan(file)
    return encode_plan(replace(plan, report={**plan.report, "mark": mark}))


@pytest.fixture(scope="module")
def file():
    return marked(plan_file(small_graph()), "the server's")


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    """The test starts with no memory of any server, and takes no time over its pauses."""
    monkeypatch.setattr(team_server, "_outages", {})
    monkeypatch.setattr(team_server, "_announced", set())
    monkeypatch.setattr(team_server, "PAUSES", (0, 0))
    monkeypatch.setattr(credentials, "_warned_of", set())
    monkeypatch.setenv("ZYXC_TOKEN", TOKEN)


@pytest.fixture
def start(file):
    with ExitStack() as stack:

        def start(tls=None):
            server = stack.enter_context(FakeServer(file, tls))
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture
def server(start, file, tmp_path, monkeypatch):
    """And a client that has never met it. Its cache holds its own plan, so that doing without is quick."""
    own = PlanCache(find_home()).path(zyxc.compile(small_graph(), budget=0).report["plan"])
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path))
    PlanCache(tmp_path).write(own.stem, own.read_bytes())
    return start()


@pytest.fixture
def warnings(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def mark_from(url, scale=2):
    """Whose plan the client ran: the mark of the server's, or None for its own."""
    program = zyxc.compile(small_graph(scale=scale), server=url, budget=0)
    np.testing.assert_array_equal(program({"a": A, "b": B})["y"], (A - B) * scale)
    return program.report.get("mark")


def test_a_plan_is_downloaded_once_and_then_costs_one_question(server):
    first, second = (zyxc.compile(small_graph(), server=server.url, budget=0).report for _ in range(2))
    assert server.paths() == ["/v1/plans", "/v1/plans/1", "/v1/plans"]
    assert {**first, "seconds": 0} == {**second, "seconds": 0}
    for _, headers in server.requests:
        assert (headers["Authorization"], headers["Zyxc-Protocol"]) == (f"Bearer {TOKEN}", "1")


def test_an_improvement_and_a_rollback_reach_new_programs_and_not_running_ones(server, file):
    running = zyxc.compile(small_graph(), server=server.url, budget=0)
    server.file = marked(file, "better")
    assert mark_from(server.url) == "better"
    server.requests.clear()
    running({"a": A, "b": B})
    assert running.report["mark"] == "the server's" and server.requests == []
    server.file = file
    assert mark_from(server.url) == "the server's"


def test_a_download_imports_neither_compiler_nor_service(server):
    script = f"import sys, zyxc; zyxc.compile({small_graph()!r}, server={server.url!r}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert "/v1/plans/1" in server.paths()
    assert {"egglog", "fastapi", "pydantic"}.isdisjoint(modules)


def test_a_damaged_copy_is_downloaded_again(server, tmp_path):
    mark_from(server.url)
    for path in PlanCache(tmp_path).folder.glob("*.zyxc"):
        path.write_bytes(path.read_bytes()[:-1])
    assert mark_from(server.url) == "the server's"
    assert server.paths().count("/v1/plans/1") == 2


def test_a_plan_that_is_replaced_between_its_report_and_its_download_is_asked_for_again(server, warnings):
    server.script = [(200, b'{"plan": "1", "digest": "of the old one"}', {})]
    assert mark_from(server.url) == "the server's"
    assert warnings() == []


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: plan_file(small_graph(scale=3)), "another graph"),
        (lambda: plan_file(small_graph(), target="cuda:sm_90"), "another graph, target"),
        (lambda: plan_file(small_graph(), numerics="strict"), "or numerics"),
        (lambda: plan_file(small_graph())[:-1], "cannot be read"),
    ],
)
def test_a_wrong_plan_is_refused(server, make, cause):
    server.file = make()
    with pytest.raises(zyxc.Error, match=cause):
        mark_from(server.url)


def test_a_whole_plan_without_the_reported_digest_is_refused(server, file):
    report = {"plan": "1", "digest": hashlib.sha256(file).hexdigest()}
    server.script = [(200, json.dumps(report).encode(), {}), (200, marked(file, "swapped"), {})]
    with pytest.raises(zyxc.Error, match="digest"):
        mark_from(server.url)


MISS = refusal(404, "NotFoundError")
JOB = 202, b'{"job": "7"}', {}
TROUBLES = {
    "hangs up": [HANG_UP],
    "is stopping": [refusal(503, "UnavailableError")],
    "is gone from behind a proxy": [(502, b"<html>", {})],
    "has a full queue": [MISS, refusal(429, "QueueFullError")],
    "dies in mid-job": [MISS, JOB, HANG_UP],
    "forgets the job": [MISS, JOB, MISS],
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_passing_trouble_is_outlasted(server, warnings, trouble):
    server.script = TROUBLES[trouble] * 2
    assert mark_from(server.url) == "the server's"
    assert warnings() == []


@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_lasting_trouble_is_waited_for_once_and_told_once(server, warnings, trouble):
    server.script = TROUBLES[trouble] * 4
    assert [mark_from(server.url), mark_from(server.url)] == [None, None]
    assert server.paths().count("/v1/plans") == 3 + 1
    [warning] = warnings()
    assert server.url in warning
    assert mark_from(server.url) == "the server's"


def test_without_its_server_a_client_uses_the_servers_plan_or_else_compiles(server):
    mark_from(server.url)
    server.script = [HANG_UP] * 4
    assert [mark_from(server.url), mark_from(server.url, scale=5)] == ["the server's", None]


def test_a_client_that_requires_its_server_outlasts_a_restart_of_half_a_minute(server, monkeypatch):
    clock = SimpleNamespace(now=1.0)

    def sleep(seconds):
        clock.now += seconds
        server.script = [HANG_UP] * (clock.now < 30)

    monkeypatch.setenv("ZYXC_REQUIRE_SERVER", "1")
    monkeypatch.setattr(team_server, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    server.script = [HANG_UP]
    assert mark_from(server.url) == "the server's"


def endless(start, piece, pause):
    def send(output):
        with suppress(OSError):
            output.write(start)
            for _ in range(2000):  # Long past any limit, but a test that fails must end.
                output.write(piece)
                time.sleep(pause)

    return send


OK = b"HTTP/1.1 200 OK\r\n"
ENDLESS = {
    "head": endless(OK + b"Padding: ", b"x", 0.01),
    "interim answers": endless(b"", b"HTTP/1.1 100 Continue\r\n\r\n", 0.01),
    "body": endless(OK + b"Content-Length: 99999\r\n\r\n", b" ", 0.01),
    "body of no length": endless(OK + b'\r\n{"plan": "1"}', b" ", 0.01),
    "chunks": endless(OK + b"Transfer-Encoding: chunked\r\n\r\n", b"1\r\n \r\n", 0.01),
    "flood": endless(OK + b"\r\n", bytes(1 << 16), 0),
}


@pytest.mark.parametrize("is_download", [False, True])
@pytest.mark.parametrize("answer", ENDLESS)
def test_an_answer_that_trickles_or_has_no_end_holds_no_client(
    server, monkeypatch, warnings, answer, is_download
):
    monkeypatch.setattr(_connection, "TIMEOUT", httpx.Timeout(0.3, connect=60))
    for name in ("MAX_ANSWER_BYTES", "MAX_PLAN_BYTES"):
        monkeypatch.setattr(_connection, name, 1 << 20, raising=False)
    server.script = [(200, b'{"plan": "1"}', {})] * is_download + [ENDLESS[answer]]
    started = time.monotonic()
    assert mark_from(server.url) is None
    assert time.monotonic() - started < 10
    [warning] = warnings()
    assert ("limit of 1 MiB" if answer == "flood" else "does not answer") in warning


def test_a_server_that_trickles_through_tls_holds_no_client(server, start, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "team.pem")
    monkeypatch.setenv("ZYXC_CA_FILE", str(tmp_path / "team.pem"))
    monkeypatch.setenv("ZYXC_REQUIRE_SERVER", "1")
    monkeypatch.setattr(_connection, "TIMEOUT", httpx.Timeout(0.3, connect=60))
    secure = start(context)
    secure.script = [ENDLESS["head"]]
    with pytest.raises(zyxc.Error, match="does not answer"):
        mark_from(secure.url)


def test_a_compressed_plan_from_a_proxy_is_read(server, file):
    report = json.dumps({"plan": "1", "digest": hashlib.sha256(file).hexdigest()}).encode()
    server.script = [(200, gzip.compress(body), {"Content-Encoding": "gzip"}) for body in (report, file)]
    assert mark_from(server.url) == "the server's"


def test_a_job_that_never_ends_holds_no_client(server, monkeypatch, warnings):
    monkeypatch.setattr(_connection, "JOB_SECONDS", 0.05)
    server.script = [MISS] + [JOB] * 5000
    assert mark_from(server.url) is None
    assert "has not finished the job" in warnings()[0]


def test_a_silent_server_is_asked_once_in_an_outage(server, monkeypatch):
    monkeypatch.setattr(_connection, "TIMEOUT", httpx.Timeout(0.05, connect=60))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert [mark_from(url), mark_from(url)] == [None, None]
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


def test_a_setting_makes_a_server_that_is_down_an_error_that_names_it(monkeypatch):
    monkeypatch.setenv("ZYXC_REQUIRE_SERVER", "1")
    monkeypatch.setattr(team_server, "RESTART_SECONDS", 0)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(zyxc.Error, match=f"{url} does not answer.*ZYXC_REQUIRE_SERVER"):
            mark_from(url)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (refusal(401, "UnauthorizedError"), "refuses the token in ZYXC_TOKEN"),
        ((401, b"<html>", {}), "refuses the token in ZYXC_TOKEN"),
        (refusal(403, "ForbiddenError", f"not for Bearer {TOKEN}"), "not for Bearer <token>"),
        (refusal(400, "ProtocolError", "only version 0"), "only version 0"),
        (refusal(503, "UnavailableError", **{"Zyxc-Protocol": "2"}), "speaks version 2"),
        ((304, b"", {"Zyxc-Protocol": "2"}), "speaks version 2"),
        ((200, b"<html>", {}), "does not speak"),
    ],
)
def test_a_fault_that_needs_a_person_is_an_error_even_with_the_plan_at_hand(server, caplog, answer, cause):
    caplog.set_level(logging.DEBUG)
    mark_from(server.url)
    server.script = [answer]
    with pytest.raises(zyxc.Error, match=cause) as failure:
        mark_from(server.url)
    assert TOKEN not in str(failure.value) + caplog.text


def test_a_wrong_token_is_an_error_under_jit_and_on_a_tape(server):
    server.script = [refusal(401, "UnauthorizedError")] * 2
    with pytest.raises(zyxc.Error, match="ZYXC_TOKEN"):
        zyxc.jit(lambda a: a * 2, server=server.url)(A)
    with pytest.raises(zyxc.Error, match="ZYXC_TOKEN"), zyxc.Tape(server=server.url) as tape:
        tape.realize(zyxc.asarray(A) * 2)


@pytest.mark.parametrize("token", [f"{TOKEN}\nread", f"{TOKEN} read", f"{TOKEN}é"])
def test_a_token_that_no_header_can_hold_is_refused_and_not_shown(server, monkeypatch, token):
    monkeypatch.setenv("ZYXC_TOKEN", token)
    with pytest.raises(zyxc.Error, match="ZYXC_TOKEN must be") as failure:
        mark_from(server.url)
    assert TOKEN not in str(failure.value)


def test_a_redirect_is_not_followed(server, start):
    other = start()
    server.script = [(307, b"", {"Location": f"{other.url}/v1/plans"})]
    with pytest.raises(zyxc.Error, match=f"redirects to {other.url}"):
        mark_from(server.url)
    assert other.requests == []


def test_the_daemon_is_not_sent_the_token(monkeypatch, tmp_path):
    requests = []
    transport = httpx.MockTransport(lambda r: requests.append(r) or httpx.Response(200, json={"pid": 1}))
    monkeypatch.setattr(httpx, "HTTPTransport", lambda **settings: transport)
    with Connection.to_daemon(tmp_path / "socket") as connection:
        connection.stats()
    [request] = requests
    assert "Authorization" not in request.headers


@pytest.mark.parametrize(
    ("url", "count"),
    [("http://team.invalid", 1), ("https://team.invalid", 0), ("http://localhost", 0), ("http://[::1]", 0)],
)
def test_plain_http_beyond_loopback_is_warned_of_once(warnings, url, count):
    transport = httpx.MockTransport(lambda request: httpx.Response(200, json={"pid": 1}))
    for _ in range(2):
        with Connection.to_url(url, transport) as connection:
            connection.stats()
    assert ["plain HTTP" in warning for warning in warnings()] == [True] * count


def test_tls_needs_a_trusted_certificate_for_the_servers_own_name(server, start, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "team.pem")

    def named(name):
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert(name).configure_cert(context)
        return start(context)

    right, misnamed = named("127.0.0.1"), named("team.invalid")
    with pytest.raises(zyxc.Error, match=r"not trusted.*ZYXC_CA_FILE"):
        mark_from(right.url)
    monkeypatch.setenv("ZYXC_CA_FILE", str(tmp_path / "absent.pem"))
    with pytest.raises(zyxc.Error, match=r"ZYXC_CA_FILE names .*absent\.pem"):
        mark_from(right.url)
    monkeypatch.setenv("ZYXC_CA_FILE", str(tmp_path / "team.pem"))
    with pytest.raises(zyxc.Error, match=r"not trusted.*mismatch"):
        mark_from(misnamed.url)
    assert right.requests == misnamed.requests == []
    assert mark_from(right.url) == "the server's"
