"""The client's retries, deadlines and memory of outages, with its pauses and limits made short."""

import logging
import socket
import ssl
import time
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest
import trustme
from fake_server import HANG_UP, TOKEN, become_new_client, fake_servers, mark_from, marked, plan_file, refusal
from service_harness import small_graph

import zyxc
from zyxc._plans import connection as _connection
from zyxc._plans import team_server
from zyxc._plans.connection import Connection
from zyxc.server.system.log import warn_once


@pytest.fixture(scope="module")
def file():
    return marked(plan_file(small_graph()), "the server's")


@pytest.fixture(autouse=True)
def new_process(monkeypatch):
    """The test starts with no memory of any server, and takes no time over its pauses."""
    monkeypatch.setattr(team_server, "_outages", {})
    monkeypatch.setattr(team_server, "_announced", set())
    monkeypatch.setattr(team_server, "PAUSES", (0, 0))
    warn_once.cache_clear()
    monkeypatch.setenv("ZYXC_TOKEN", TOKEN)


@pytest.fixture
def start(file):
    with fake_servers(file) as start:
        yield start


@pytest.fixture
def server(start, tmp_path, monkeypatch):
    become_new_client(tmp_path, monkeypatch)
    return start()


@pytest.fixture
def warnings(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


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
