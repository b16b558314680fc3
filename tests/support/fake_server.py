"""A team's server that answers from a script, and a client that says whose plan it ran."""

import hashlib
import json
import threading
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
from service_harness import small_graph

import zyxc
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


def mark_from(url, scale=2):
    """Whose plan the client ran: the mark of the server's, or None for its own."""
    program = zyxc.compile(small_graph(scale=scale), server=url, budget=0)
    np.testing.assert_array_equal(program({"a": A, "b": B})["y"], (A - B) * scale)
    return program.report.get("mark")


@contextmanager
def fake_servers(file):
    """Yields what starts a server that has `file`."""
    with ExitStack() as stack:

        def start(tls=None):
            server = stack.enter_context(FakeServer(file, tls))
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
            return server

        yield start


def become_new_client(home, monkeypatch):
    """One that has never met a server. Its cache holds its own plan, so that doing without is quick."""
    own = PlanCache(find_home()).path(zyxc.compile(small_graph(), budget=0).report["plan"])
    monkeypatch.setenv("ZYXC_HOME", str(home))
    PlanCache(home).write(own.stem, own.read_bytes())
