"""Tokens, TLS, limits, metrics and logs, through a real `zyxc serve` on loopback."""

import hashlib
import json
import os
import re
import signal
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import httpx
import hypothesis
import pytest
import schemathesis
import trustme
from prometheus_client.parser import text_string_to_metric_families
from saved_files import split_plan
from schemathesis.specs.openapi import checks
from server_routes import ROUTES
from service_harness import COMMAND, PATIENCE_SECONDS, Shell, assert_refused, small_graph, wait_until

WRITER, READER = "writer-s3cret", "reader-s3cret"
BODY_LIMIT = 4 << 20
DATA_FREE = re.compile(r"/|/healthz|/docs|/openapi\.json|/assets/[a-z.-]+")


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def request_for(graph):
    return {"graph": graph, "options": {"budget": 0}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("team"), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    (folder / "tokens").write_text(f"{WRITER}\n{READER} read\n")
    flags = f"--port 0 --token-file tokens --tls-cert cert.pem --tls-key key.pem --max-body {BODY_LIMIT}"
    log, tls = folder / "log", ssl.create_default_context(cafile=folder / "ca.pem")
    with log.open("w") as file:
        process = subprocess.Popen(
            [*COMMAND, "serve", *flags.split(), "--max-nodes", "1000", "--max-tensor", "1MiB"],
            cwd=folder,
            env=Shell(folder).environment | {"ZYXC_LOG": "debug"},
            stderr=file,
        )
    try:
        url = wait_until(lambda: re.search(r"Serving on (\S+)\n", log.read_text()))[1]
        with httpx.Client(base_url=url, verify=tls, timeout=PATIENCE_SECONDS, trust_env=False) as http:
            report = http.post("/v1/compile?wait=60", json=request_for(small_graph()), headers=bearer(WRITER))
            yield SimpleNamespace(
                http=http, url=url, tls=tls, folder=folder, log=log, pid=process.pid, report=report.json()
            )
    finally:
        process.terminate()
        assert process.wait(PATIENCE_SECONDS) == 0


def ask(server, method, route, token=WRITER, headers=None, **request):
    """A plan goes by the start of its id, as the pages show it."""
    path = route.replace("{id}", server.report["plan"][:12])
    return server.http.request(method, path, headers=bearer(token) | (headers or {}), **request)


def state(server):
    stats, plans = (ask(server, "GET", route).json() for route in ("/v1/stats", "/v1/plans"))
    kept = [(plan["id"], plan["version"], plan["pinned"]) for plan in plans["plans"]]
    return stats["compiles"], stats["jobs"], sorted(kept)


@pytest.mark.parametrize(("method", "route"), ROUTES)
def test_only_the_data_free_routes_answer_without_a_right_token(server, method, route):
    path = route.replace("{id}", server.report["plan"])
    wrong = [
        "Bearer",
        "Bearer wrong",
        f"Bearer {WRITER[:-1]}",
        f"Bearer {READER} read",
        f"Basic {WRITER}",
        WRITER,
    ]
    for headers in ({}, {"Authorization": b"Bearer \xff"}, *({"Authorization": text} for text in wrong)):
        answer = server.http.request(method, path, headers=headers, params={"token": WRITER})
        assert answer.headers["Zyxc-Protocol"] == "1"
        assert server.report["plan"] not in answer.text
        if DATA_FREE.fullmatch(route):
            assert answer.status_code == 200
        else:
            assert (answer.status_code, answer.json()["error"]) == (401, "UnauthorizedError")
            assert answer.headers["WWW-Authenticate"] == "Bearer"


@pytest.mark.parametrize("path", ["/none", "/v1/stats/", "/assets/%2e%2e/v1/stats", "/healthz/", "/v1/stop"])
def test_a_path_that_no_route_has_needs_a_token_too(server, path):
    assert server.http.get(path).status_code == 401
    assert ask(server, "GET", path).json()["error"] == "NotFoundError"


def test_a_read_only_token_reads_and_changes_nothing(server):
    before = state(server)
    for method, route in ROUTES:
        answer = ask(server, method, route, READER, json=request_for(small_graph(scale=21)))
        assert answer.status_code == (403 if method != "GET" else 404 if "jobs/" in route else 200), route
    assert (
        ask(server, "POST", "/v1/compile", READER, json=request_for(small_graph())).json()["cache"] == "hit"
    )
    longer = {"graph": small_graph(), "options": {"budget": 1}}
    assert ask(server, "POST", "/v1/compile", READER, json=longer).status_code == 403
    assert state(server) == before


@pytest.mark.parametrize(("token", "length", "status"), [("wrong", 100, 401), (WRITER, BODY_LIMIT + 1, 413)])
def test_a_refusal_comes_before_the_body_is_sent(server, token, length, status):
    head = (
        f"POST /v1/compile HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {token}\r\nContent-Length: {length}"
    )
    plain = socket.create_connection(("127.0.0.1", server.http.base_url.port), PATIENCE_SECONDS)
    with server.tls.wrap_socket(plain, server_hostname="127.0.0.1") as connection:
        connection.sendall(f"{head}\r\n\r\n".encode())
        assert connection.recv(12) == f"HTTP/1.1 {status}".encode()


def test_another_version_of_the_protocol_is_refused_by_name(server):
    answer = ask(server, "GET", "/v1/stats", headers={"Zyxc-Protocol": "2"})
    assert (answer.status_code, answer.json()["error"]) == (400, "ProtocolError")
    assert "version '2'" in answer.json()["detail"]


def test_a_plan_and_its_look_up_have_the_files_digest_as_their_etag(server):
    digest = hashlib.sha256(ask(server, "GET", "/v1/plans/{id}").content).hexdigest()
    assert server.report["digest"] == digest
    for route in ("/v1/plans/{id}", f"/v1/plans?hash={server.report['hash']}"):
        for held, status in {f'"{digest}"': 304, f'"old", W/"{digest}"': 304, '"old"': 200}.items():
            answer = ask(server, "GET", route, headers={"If-None-Match": held})
            assert (answer.status_code, answer.headers["ETag"]) == (status, f'"{digest}"')


def test_a_plan_is_pinned_and_unpinned_and_has_no_predecessor_to_go_back_to(server):
    for method, is_pinned in (("PUT", True), ("DELETE", False)):
        assert ask(server, method, "/v1/plans/{id}/pin").is_success
        assert (server.report["plan"], 1, is_pinned) in state(server)[2]
    answer = ask(server, "POST", "/v1/plans/{id}/rollback")
    assert answer.status_code == 422
    assert "no earlier version" in answer.json()["detail"]


def test_the_flags_set_the_limits_and_each_is_a_413(server):
    requests = {
        "1,000 nodes": {"json": request_for(small_graph() | {"nodes": [{}] * 1000})},
        "1,048,576 bytes for a tensor": {"json": request_for(small_graph(shape=(1024, 257)))},
        "rank 65": {"json": request_for(small_graph(shape=[1] * 65))},
        "4,194,304 bytes": {"content": iter([b" " * BODY_LIMIT, b"{}"])},
    }
    for limit, request in requests.items():
        answer = ask(server, "POST", "/v1/compile", **request)
        assert answer.status_code == 413
        assert limit in answer.json()["detail"]


def test_hits_pass_a_large_graph_that_is_being_read(server):
    def readers():
        lists = Path(f"/proc/{server.pid}/task").glob("*/children")
        pids = [pid for children in lists for pid in children.read_text().split()]
        return {
            int(pid) for pid in pids if b"jobs.admission_process" in Path(f"/proc/{pid}/cmdline").read_bytes()
        }

    before, large = readers(), request_for(small_graph() | {"meta": " " * (2 << 20)})
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(ask, server, "POST", "/v1/compile", json=large)
        [reader] = wait_until(lambda: readers() - before)
        os.kill(reader, signal.SIGSTOP)
        try:
            assert (
                ask(server, "POST", "/v1/compile", json=request_for(small_graph())).json()["cache"] == "hit"
            )
            assert ask(server, "GET", f"/v1/plans?hash={server.report['hash']}").status_code == 200
        finally:
            os.kill(reader, signal.SIGCONT)
        assert reading.result().json()["plan"] == server.report["plan"]


def test_a_gpus_name_is_data_and_reaches_no_kernel(server):
    name = "H100 */ \"'); DROP TABLE plans; -- <script>"
    targets = [{"device": "cuda", "architecture": "sm_90", "gpu_model": name}]
    request = request_for(small_graph()) | {"targets": targets}
    id = ask(server, "POST", "/v1/compile?wait=60", json=request).json()["plan"]
    header, blobs = split_plan(ask(server, "GET", f"/v1/plans/{id}").content)
    assert header["plan"]["target"]["gpu_model"] == name
    assert b"__global__" in blobs and b"H100" not in blobs
    assert "<script>" not in ask(server, "GET", f"/v1/plans/{id}/explain").text
    assert {id, server.report["plan"]} <= {plan[0] for plan in state(server)[2]}


@pytest.mark.parametrize("architecture", ["sm_999", "sm_75a"])
def test_a_gpu_that_does_not_exist_is_the_clients_fault(server, architecture):
    request = request_for(small_graph()) | {"targets": [f"cuda:{architecture}"]}
    answer = ask(server, "POST", "/v1/compile?wait=60", json=request)
    assert answer.status_code == 422
    assert architecture in answer.json()["detail"]


def test_the_description_has_every_status_that_a_route_answers_with(server):
    ask(server, "POST", "/v1/compile?wait=60", json=request_for(small_graph()) | {"targets": ["cuda:sm_80"]})
    paths, seen = server.http.get("/openapi.json").json()["paths"], set()
    requests = [
        {},
        {"token": READER},
        {"token": "wrong"},
        {"headers": {"Zyxc-Protocol": "2"}},
        {"headers": {"If-None-Match": "*"}},
        {"params": {"wait": -1, "limit": -1}},
    ]
    for route, methods in paths.items():
        named = [route.replace("{id}", id) for id in ("none", server.report["hash"][:12])]
        for method, description in methods.items():
            answers = [ask(server, method, route, **request) for request in requests]
            statuses = {
                str(x.status_code) for x in (*answers, *(ask(server, method, path) for path in named))
            }
            assert statuses | {"500", "503"} <= description["responses"].keys(), route
            seen |= statuses
    assert seen == {"200", "304", "400", "401", "403", "404", "409", "422"}
    assert {"202", "413", "429"} <= paths["/v1/compile"]["post"]["responses"].keys()
    assert "HTTPValidationError" not in json.dumps(paths)


def test_metrics_agree_with_the_stats_and_no_client_chooses_a_label(server):
    ask(server, "BREW", "/v1/coffee")
    ask(server, "GET", "/v1/jobs/coffee")
    text, stats = ask(server, "GET", "/metrics").text, ask(server, "GET", "/v1/stats").json()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {sample.name: sample.value for sample in samples}
    assert (values["zyxc_compiles_total"], values["zyxc_hits_total"]) == (stats["compiles"], stats["hits"])
    assert values["zyxc_lookups_total"] == stats["hits"] + stats["misses"]
    assert {"method": "GET", "route": "/v1/jobs/{id}", "status": "404"} in [
        sample.labels for sample in samples
    ]
    assert not re.search("BREW|coffee", text)


def test_the_log_has_a_line_of_json_for_each_request_and_job_and_no_token(server):
    ask(server, "GET", f"/v1/jobs/{WRITER}", params={"token": WRITER})
    ask(server, "GET", "/v1/stats", f"wrong-{WRITER}")
    ask(server, "POST", "/healthz")
    wait_until(lambda: '"POST", "route": "/healthz"' in server.log.read_text())
    text = server.log.read_text()
    entries = [json.loads(line) for line in text.splitlines() if line.startswith("{")]
    assert any((entry.get("route"), entry.get("status")) == ("/v1/compile", 200) for entry in entries)
    assert any(f"{server.report['hash'][:12]} compiled" in entry["message"] for entry in entries)
    assert "s3cret" not in text


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_schemathesis_finds_no_server_error_and_no_answer_that_is_not_described(server, mode):
    schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
    conformance = [checks.status_code_conformance, checks.response_schema_conformance]
    strategy = schema.as_strategy(generation_mode=mode)

    @hypothesis.seed(9)
    @hypothesis.settings(
        max_examples=60, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
    )
    @hypothesis.given(strategy, hypothesis.strategies.booleans())
    def check(case, is_known):
        if is_known and case.path.startswith("/v1/plans/"):
            case.path_parameters["id"] = server.report["plan"]
        answer = case.call(server.url, headers=bearer(WRITER), verify=str(server.folder / "ca.pem"), **direct)
        assert answer.status_code < 500
        case.validate_response(answer, checks=conformance)

    direct = {"proxies": {"no_proxy": "127.0.0.1"}}
    check()


@pytest.mark.parametrize(
    ("certificate", "key", "cause"),
    [
        (None, "key.pem", "--tls-cert"),
        ("absent.pem", "key.pem", "No such file"),
        ("ca.pem", "key.pem", "its private"),
    ],
)
def test_a_certificate_that_cannot_be_used_is_refused_with_the_cause(server, certificate, key, cause):
    flags = ["--tls-key", key, *(["--tls-cert", certificate] if certificate else [])]
    assert_refused(Shell(server.folder).run("serve", "--port", 0, *flags), cause)


def test_a_size_that_could_be_misread_is_refused(tmp_path):
    assert_refused(Shell(tmp_path).run("serve", "--port", 0, "--max-store", "1,5GB"), "--max-store", "1,5GB")
