"""What a client makes of a team's server that changes its plans, refuses it or misbehaves."""

import gzip
import hashlib
import json
import logging
import ssl
import subprocess
import sys

import pytest
import trustme
from fake_server import TOKEN, A, B, become_new_client, fake_servers, mark_from, marked, plan_file, refusal
from service_harness import small_graph

import zyxc


@pytest.fixture(scope="module")
def file():
    return marked(plan_file(small_graph()), "the server's")


@pytest.fixture
def start(file):
    with fake_servers(file) as start:
        yield start


@pytest.fixture
def server(start, tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_TOKEN", TOKEN)
    become_new_client(tmp_path, monkeypatch)
    return start()


@pytest.fixture
def warnings(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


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
    for path in tmp_path.glob("plans/*.zyxc"):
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


def test_a_compressed_plan_from_a_proxy_is_read(server, file):
    report = json.dumps({"plan": "1", "digest": hashlib.sha256(file).hexdigest()}).encode()
    server.script = [(200, gzip.compress(body), {"Content-Encoding": "gzip"}) for body in (report, file)]
    assert mark_from(server.url) == "the server's"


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
