"""`zyxc.compile`, and what it makes of servers that misbehave."""

import json
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from service_harness import small_graph

import zyxc
from zyxc.compiler.ir.graph_json import read_graph
from zyxc.server.home import find_home
from zyxc.server.plan_cache import PlanCache


@contextmanager
def server_that_sends(plan_file, report=b'{"plan": "1"}'):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(plan_file if self.path == "/v1/plans/1" else report)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def plan_file(graph, **keywords):
    return PlanCache(find_home()).read(zyxc.compile(graph, budget=0, **keywords).report["plan"]).data


def test_a_path_a_dict_and_a_graph_give_one_plan(tmp_path):
    path = tmp_path / "graph.json"
    path.write_text(json.dumps(small_graph()))
    sources = [path, str(path), small_graph(), read_graph(small_graph())]
    targets = [None, "cpu", ["cpu"], ("cpu", "cpu")]
    programs = [zyxc.compile(s, target=t, budget=0) for s, t in zip(sources, targets, strict=True)]
    assert len({program.report["plan"] for program in programs}) == 1


@pytest.mark.parametrize(
    ("graph", "keywords", "kind"),
    [
        (3, {}, TypeError),
        ("absent.json", {}, ValueError),
        (small_graph(), {"target": 3}, TypeError),
        (small_graph(), {"numerics": "fast"}, ValueError),
        (small_graph(), {"server": "ftp://localhost"}, ValueError),
    ],
)
def test_a_bad_argument_is_a_zyxc_error_and_a_built_in_one(graph, keywords, kind):
    with pytest.raises(kind) as refusal:
        zyxc.compile(graph, **keywords)
    assert isinstance(refusal.value, zyxc.Error)


def test_a_plan_for_another_graph_or_target_or_a_damaged_one_is_refused():
    for data, cause in [
        (plan_file(small_graph(scale=3)), "another graph"),
        (plan_file(small_graph(), target="cuda:sm_90"), "another graph, target"),
        (plan_file(small_graph())[:-1], "cannot be read"),
    ]:
        with server_that_sends(data) as url, pytest.raises(zyxc.Error, match=cause):
            zyxc.compile(small_graph(), server=url)


def test_a_server_of_another_kind_is_named_as_such():
    with server_that_sends(b"", b"<html>") as url, pytest.raises(zyxc.Error, match="does not speak"):
        zyxc.compile(small_graph(), server=url)


def test_a_server_that_is_down_is_an_error_that_names_it():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(zyxc.Error, match=f"{url}.* does not answer"):
            zyxc.compile(small_graph(), server=url)


def test_importing_zyxc_loads_nothing_until_a_name_is_used():
    script = "import sys, zyxc; print(*[name for name in sys.modules if name.startswith(('zyxc', 'numpy'))])"
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split() == ["zyxc"]
    assert all(hasattr(zyxc, name) for name in zyxc.__all__)
    assert not hasattr(zyxc, "absent")
