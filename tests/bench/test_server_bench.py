"""The load generator counts only whole, good answers, and the study of a server runs from end to end."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bench.harness.load import get_repeatedly
from bench.studies import server
from bench.workloads import catalogue


class Handler(BaseHTTPRequestHandler):
    """Answers with the status that the query names, and a body too large for one read."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.callers.append(self.client_address)
        self.send_response(int(self.path.partition("?")[2]))
        self.send_header("Content-Length", 300_000)
        self.end_headers()
        self.wfile.write(bytes(300_000))


@pytest.fixture
def stand_in():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as stand_in:
        stand_in.callers = []
        threading.Thread(target=stand_in.serve_forever, args=[0.01]).start()
        yield stand_in
        stand_in.shutdown()


def test_the_load_is_as_many_requests_and_connections_as_asked(stand_in):
    load = get_repeatedly(f"http://127.0.0.1:{stand_in.server_port}/?200", {}, count=25, clients=4)
    assert (len(load.latencies), len(stand_in.callers), len(set(stand_in.callers))) == (25, 25, 4)


def test_a_refusal_is_not_counted_as_an_answer(stand_in):
    with pytest.raises(RuntimeError, match="404"):
        get_repeatedly(f"http://127.0.0.1:{stand_in.server_port}/?404", {}, count=1, clients=4)


@pytest.mark.slow
def test_the_study_reports_memory_after_each_batch(monkeypatch):
    monkeypatch.setattr(server, "LOOK_UPS", 20)
    monkeypatch.setattr(server, "COMPILES", 1)
    figures = server.measure(catalogue.GRAPHS / "softmax.json", batches=2, newcomers=1)
    assert [(sample.look_ups, sample.compiles) for sample in figures.memory] == [(20, 1), (40, 2)]
    assert all(sample.server and sample.children for sample in figures.memory)
    assert figures.compile_seconds < figures.process_seconds
    assert "p99" in server.markdown("softmax", figures)
