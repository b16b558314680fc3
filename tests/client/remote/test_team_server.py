"""Clients of a real `zyxc serve`: what they put on the wire, what a token may do, and `zyxc cache --server`."""

import base64
import json
import logging
import os
import re

import numpy as np
import onnx
import pytest
import torch
from command_line import RefusedError, command, run_command
from service_harness import Shell, change_rules, copy_of_zyxc, small_graph
from stored_plans import publish_successor
from wiretap import decodings, relay_to

import zyxc

WRITER, READER = "token-of-a-writer", "token-of-a-reader"
SECRET = "tamarind"
"""Is in every name that the user gives."""
WEIGHTS, DATA = np.random.default_rng(0).uniform(1, 2, (2, 9, 9)).astype(np.float32)
EXPECTED = DATA.astype(np.float64) @ WEIGHTS


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    return Shell(tmp_path_factory.mktemp("server"))


@pytest.fixture(scope="module")
def url(shell):
    tokens = shell.write(f"{WRITER}\n{READER} read\n", "tokens")
    process = shell.start("serve", "--port", 0, "--token-file", tokens, ZYXC_LOG="error")
    try:
        yield re.search(r"http://[\d.:]+", process.stderr.readline())[0]
    finally:
        process.terminate()
        shell.finish(process)


@pytest.fixture(autouse=True)
def new_client(tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ZYXC_TOKEN", WRITER)
    monkeypatch.setenv("ZYXC_REQUIRE_SERVER", "1")


@pytest.fixture
def sent(url, monkeypatch):
    """Every byte that the client sends to ZYXC_SERVER, which is a relay to the server."""
    with relay_to(url) as (relay, record):
        monkeypatch.setenv("ZYXC_SERVER", relay)
        yield record


def leaks(wire):
    """The names and values that the bytes hold: as they are, in a URL, as decimals, in hex or in base64."""
    _, text, *_ = views = decodings(wire)
    # Two neighbours, in either order of the axes, since four bytes alone might be met by chance.
    pairs = [pair for x in (WEIGHTS, DATA) for y in (x, x.T) for pair in y[:, :8].reshape(-1, 2)]
    needles = [SECRET.encode(), *(pair.astype(dtype).tobytes() for pair in pairs for dtype in ("<f4", "<f8"))]
    found = [needle for needle in needles if any(needle in view for view in views)]
    numbers = np.array([float(number) for number in re.findall(rb"\d+\.\d{5,}", text)])
    return found + [x for x in np.append(WEIGHTS, DATA) if np.isclose(numbers, x, rtol=0, atol=1e-5).any()]


def graph_json(tmp_path, weights=None):
    x, w, y, rows = (f"{SECRET}_{name}" for name in ("x", "w", "y", "rows"))
    graph = {
        "version": 1,
        "meta": {"owner": SECRET},
        "sizes": {rows: {"min": 1, "max": 16, "typical": 9}},
        "inputs": [{"name": x, "dtype": "float32", "shape": [rows, 9]}],
        "nodes": [{"name": y, "op": "matmul", "args": [x, w], "source": f"{SECRET}.py:1"}],
        "outputs": [y],
    }
    if weights is None:
        graph["inputs"].append({"name": w, "dtype": "float32", "shape": [9, 9], "frozen": True})
    else:
        graph["nodes"].append({"name": w, "op": "constant", "attrs": {"value": weights, "dtype": "float32"}})
    (path := tmp_path / f"{SECRET}.json").write_text(json.dumps(graph))
    program = zyxc.compile(path, budget=0)
    return (program if weights else program.bind({w: WEIGHTS}))({x: DATA})[y]


def jit(tmp_path):
    @zyxc.jit(budget=0, fallback=False)
    def tamarind_model(tamarind_batch):
        return tamarind_batch["tamarind_x"] @ WEIGHTS + 1

    return tamarind_model({"tamarind_x": DATA}) - 1


def tape(tmp_path):
    with zyxc.Tape(budget=0) as tape:
        tamarind_y = zyxc.asarray(DATA) @ zyxc.asarray(WEIGHTS) + 2
        tape.realize(tamarind_y)
    return tamarind_y.numpy() - 2


def torch_compile(tmp_path):
    class Tamarind(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tamarind_w = torch.nn.Parameter(torch.tensor(WEIGHTS))

        def forward(self, tamarind_x):
            return tamarind_x @ self.tamarind_w + 3

    options = {"budget": 0, "frozen": True, "fallback": False}
    with torch.no_grad():
        return torch.compile(Tamarind(), backend="zyxc", options=options)(torch.tensor(DATA)).numpy() - 3


def onnx_model(tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 18], producer_name: "tamarind">
        tamarind (float[tamarind_rows, 9] tamarind_x) => (float[tamarind_rows, 9] tamarind_y) {
            tamarind_product = MatMul (tamarind_x, tamarind_w)
            tamarind_y = Relu (tamarind_product)
        }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "tamarind_w"))
    onnx.save(model, path := tmp_path / f"{SECRET}.onnx")
    return zyxc.compile(path, budget=0)({"tamarind_x": DATA})["tamarind_y"]


@pytest.mark.parametrize("front_end", [graph_json, jit, tape, torch_compile, onnx_model])
def test_weights_data_and_names_never_leave_the_client(sent, tmp_path, front_end):
    np.testing.assert_allclose(front_end(tmp_path), EXPECTED, rtol=1e-5)
    assert b"POST /v1/compile" in sent and b"matmul" in sent
    assert leaks(sent) == []


def test_a_constant_written_in_a_graph_is_sent_and_so_shows_that_a_leak_would_be_found(sent, tmp_path):
    graph_json(tmp_path, WEIGHTS.tolist())
    assert set(leaks(sent)) >= set(WEIGHTS.flat)
    raw = WEIGHTS.tobytes()
    assert all(map(leaks, (raw, raw.hex().encode(), base64.b64encode(b"x" + raw), b"%74amarind")))


def test_a_colleague_of_another_version_gets_the_plan_and_sends_no_graph(url, sent, tmp_path):
    first = zyxc.compile(small_graph(), server=url, budget=0).report
    change_rules(site := copy_of_zyxc(tmp_path))
    settings = {"PYTHONPATH": str(site), "ZYXC_SERVER": os.environ["ZYXC_SERVER"], "ZYXC_TOKEN": READER}
    colleague = Shell(tmp_path, tmp_path / "colleague")
    reports = [colleague.compile(small_graph(), **settings) for _ in range(2)]
    for report in reports:
        assert (report["cache"], report["plan"], report["digest"]) == ("hit", first["plan"], first["digest"])
    assert b"POST" not in sent
    assert (sent.count(b"GET /v1/plans?"), sent.count(b"GET /v1/plans/")) == (2, 1)


def test_a_read_only_token_that_misses_compiles_here_unless_the_server_is_required(url, monkeypatch, caplog):
    monkeypatch.setenv("ZYXC_TOKEN", READER)
    with pytest.raises(zyxc.Error, match="read"):
        zyxc.compile(small_graph(scale=7), server=url, budget=0)
    monkeypatch.delenv("ZYXC_REQUIRE_SERVER")
    reports = [zyxc.compile(small_graph(scale=7), server=url, budget=0).report for _ in range(2)]
    assert [(report["cache"], "digest" in report) for report in reports] == [("miss", False), ("hit", False)]
    [warning] = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert "read" in warning


@pytest.mark.parametrize(("token", "cause"), [("not-a-token", "refuses the token"), ("", "needs a token")])
def test_a_wrong_or_missing_token_is_an_error_and_fails_the_doctor(url, monkeypatch, token, cause):
    monkeypatch.delenv("ZYXC_REQUIRE_SERVER")
    monkeypatch.setenv("ZYXC_TOKEN", token)
    monkeypatch.setenv("ZYXC_SERVER", url)
    with pytest.raises(zyxc.Error, match=cause):
        zyxc.compile(small_graph(), budget=0)
    result = run_command("doctor")
    assert result.returncode == 1
    assert re.search(f"Server +FAILED: .*{cause}", result.stdout)


def test_the_doctor_finds_the_server(url, monkeypatch):
    monkeypatch.setenv("ZYXC_SERVER", url)
    result = run_command("doctor")
    assert result.returncode == 0 and f"the server at {url} answers" in result.stdout


def test_a_servers_plan_is_listed_pinned_compared_and_rolled_back(shell, url, monkeypatch):
    def cache(*args):
        return command("cache", *args, "--server", url).stdout

    def report():
        return zyxc.compile(small_graph(scale=11), server=url, budget=0).report

    first = report()
    id, graph = first["plan"][:12], first["hash"][:12]
    assert "no predecessor" in cache("compare", id)
    with pytest.raises(RefusedError, match="no earlier version"):
        cache("rollback", id)

    cache("pin", graph)
    assert re.search(f"{id} +{graph} .* yes\n", cache("list"))
    publish_successor(shell.home, first)
    assert report()["digest"] == first["digest"]
    cache("unpin", id)
    publish_successor(shell.home, first)
    second = report()
    assert second["digest"] != first["digest"]

    comparison = cache("compare", id)
    assert re.search(f"Digest +{second['digest'][:12]} +{first['digest'][:12]}", comparison)
    assert re.search("1 +0 .* a better one", comparison)
    with monkeypatch.context() as patch:
        patch.setenv("ZYXC_TOKEN", READER)
        refusal = run_command("cache", "rollback", id, "--server", url)
    assert refusal.returncode and "read-only" in refusal.stderr
    cache("rollback", id)
    assert report()["digest"] == first["digest"]


def test_the_password_in_a_bad_url_is_not_shown():
    with pytest.raises(zyxc.Error, match="http") as caught:
        zyxc.compile(small_graph(), server="https://ada:s3cret@127.0.0.1:87500")
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("is_local", [False, True])
def test_rules_reach_a_server_or_the_daemon_as_graphs_and_change_no_other_plan(
    sent, monkeypatch, tmp_path, is_local
):
    def tamarind(x):
        return np.sort(x)[-1] + np.sort(x * 2)

    example, x = [np.ones(5, np.float32)], np.linspace(1, 0, 30000, dtype=np.float32)
    rules = [
        zyxc.Rule("last", lambda a: np.sort(a)[-1], np.max, example=example),
        zyxc.Rule(
            "own", lambda a: np.sort(a * 2), lambda a: zyxc.custom_call(np.sort, a, a * 2), example=example
        ),
    ]
    with Shell(tmp_path) as local:
        if is_local:
            monkeypatch.setenv("ZYXC_HOME", str(local.home))
            monkeypatch.delenv("ZYXC_SERVER")
        mine, colleague = (zyxc.jit(tamarind, rules=each, budget=0) for each in (rules, []))
        assert np.array_equal(mine(x), tamarind(x)) and np.array_equal(colleague(x), tamarind(x))
    assert {"last", "own"} <= mine.programs[0].report["rules"].keys()
    assert not {"last", "own"} & colleague.programs[0].report["rules"].keys()
    assert bool(sent) != is_local and not leaks(bytes(sent))
