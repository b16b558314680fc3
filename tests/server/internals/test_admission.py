"""What a server lets through to a worker: nothing past a limit, and none of the user's text."""

import asyncio
import json
from contextlib import closing
from dataclasses import asdict

import pytest
from service_harness import small_graph
from starlette.requests import Request

from zyxc.compiler.ir.errors import BadTypeError, BadValueError, TooLargeError
from zyxc.runtime.host.targets import resolve_target
from zyxc.server.jobs import intake
from zyxc.server.jobs.admission import admit
from zyxc.server.jobs.admission_process import Reader, TooSlowError
from zyxc.server.protocol import QueueFullError
from zyxc.server.protocol.limits import RequestLimits

TEXT = '*/ \\"\')(panic "x"); DROP TABLE plans; -- <script>'


def body(graph, **more):
    return json.dumps({"graph": graph, **more}).encode()


def chain(length, op="negative"):
    nodes = [{"name": f"n{i + 1}", "op": op, "args": [f"n{i}"]} for i in range(length)]
    inputs = [{"name": "n0", "dtype": "float32", "shape": [4]}]
    return {"version": 1, "inputs": inputs, "nodes": nodes, "outputs": [f"n{length}"]}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("request_body", "limit"),
    [
        (body(chain(50, op="no such op")), "50 nodes"),
        (body(chain(20, op="softmax")), "50 nodes"),
        (body(small_graph() | {"meta": nested(128)}), "nesting is 128"),
        (b"[" * 100_000, "nesting is 128"),
        (body(small_graph(shape=[1] * 65)), "rank 65 passes the limit of 64"),
        (body(small_graph(shape=[1 << 20, 1 << 20])), "274,877,906,944 bytes for a tensor"),
        (body(small_graph(shape=[1 << 40, 1 << 40])), "bytes"),
        (body(small_graph(), options={"budget": 601}), "budget .* 600 seconds"),
        (body(small_graph(), options={"budget": 10**400}), "budget .* 600 seconds"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_past_a_limit_is_refused_by_its_name(request_body, limit):
    with pytest.raises(TooLargeError, match=limit):
        admit(request_body, RequestLimits(nodes=50))


def test_a_short_body_that_expands_hugely_is_refused_long_before_the_limit_on_nodes():
    graph = chain(400, op="diff")
    graph["inputs"][0]["shape"] = [1 << 20]
    for node in graph["nodes"]:
        node["attrs"] = {"n": 1024}
    with pytest.raises(TooLargeError, match="limit of 50,000 nodes, and 32 more for each"):
        admit(body(graph), RequestLimits())


def test_the_body_of_a_cancelled_request_counts_until_it_has_been_read(monkeypatch):
    monkeypatch.setattr(intake, "MAX_LARGE_BYTES_HELD", 1 << 20)

    def request(filler):
        async def receive():
            return {"type": "http.request", "body": filler * (2 << 20)}

        return Request({"type": "http", "headers": []}, receive)

    async def scenario(isolated):
        has_begun, may_end = asyncio.Event(), asyncio.Event()

        async def read(body):
            has_begun.set()
            await may_end.wait()
            return len(body)

        monkeypatch.setattr(isolated, "_by_either_reader", read)
        first = asyncio.create_task(isolated.take(request(b"a")))
        await has_begun.wait()
        first.cancel()
        await asyncio.wait([first])
        may_end.set()
        with pytest.raises(QueueFullError, match="too many large graphs"):
            await isolated.take(request(b"b"))
        await asyncio.gather(*isolated._readings.values())
        assert await isolated.take(request(b"b")) == 2 << 20

    with closing(intake.IsolatedIntake(RequestLimits())) as isolated:
        asyncio.run(scenario(isolated))


def test_a_request_at_the_limits_is_admitted():
    graph = chain(49) | {"meta": nested(127)}
    assert admit(body(graph, options={"budget": 600}), RequestLimits(nodes=50, tensor_bytes=16)).budget == 600


def test_the_weights_of_a_70b_model_are_within_the_limits_even_when_stacked():
    graph = small_graph(shape=(80, 8192, 28672))
    assert json.loads(admit(body(graph), RequestLimits()).request)["graph"]["inputs"][0]["shape"] == [
        80,
        8192,
        28672,
    ]


def test_no_text_of_a_graph_reaches_its_key_or_its_worker():
    def written_with(text):
        graph = small_graph(shape=(text, 5)) | {"sizes": {text: {"min": 1, "max": 9, "typical": 4}}}
        graph["inputs"][0]["name"] = graph["nodes"][0]["args"][0] = f"a{text}"
        graph["nodes"][1] |= {"name": f"y{text}", "source": text}
        return body(graph | {"outputs": [f"y{text}"], "meta": text})

    assert admit(written_with(TEXT), RequestLimits()) == admit(written_with("plain"), RequestLimits())


@pytest.mark.parametrize("field", ["device", "architecture", "system", "features", "model", "threads", "gpu"])
def test_a_target_takes_only_words_that_zyxc_knows(field):
    target = asdict(resolve_target("cpu:x86-64-v3")) | {field: [TEXT] if field == "features" else TEXT}
    with pytest.raises(BadValueError, match="target"):
        admit(body(small_graph(), targets=[target]), RequestLimits())


@pytest.mark.parametrize("key", ["egglog", "timings", "kernels", "plan"])
def test_a_request_carries_nothing_but_a_graph_its_targets_and_options(key):
    for request in (body(small_graph(), **{key: TEXT}), body(small_graph() | {key: TEXT})):
        with pytest.raises(BadValueError, match="unknown key"):
            admit(request, RequestLimits())


def test_a_rule_is_two_graphs_and_never_text():
    for rules in (TEXT, [TEXT], [{"name": "mine", "left": TEXT, "right": TEXT}]):
        with pytest.raises(BadTypeError, match="expected"):
            admit(body(small_graph() | {"version": 2, "rules": rules}), RequestLimits())


def test_a_reader_that_runs_out_of_time_says_so_and_is_replaced():
    reader = Reader(RequestLimits(), seconds=0.3)
    try:
        with pytest.raises(TooSlowError, match=r"limit of 0\.3 seconds"):
            reader.admit(body(chain(100_000, op="softmax")))
        assert reader.admit(body(small_graph())) == admit(body(small_graph()), RequestLimits())
    finally:
        reader.stop()
