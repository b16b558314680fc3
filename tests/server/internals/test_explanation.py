"""Explanations of reports that no quick compile gives: with a made-up roofline, huge, or empty."""

from dataclasses import replace

import numpy as np
import pytest
from browser_harness import headless_chromium
from compiling import MadeUpProfiler, compile_document, document

import zyxc
from zyxc.server.explain.drawing import MOST_LAUNCHES
from zyxc.server.explain.explanation import make_explanation
from zyxc.server.explain.page import render_page

ROOFLINE = {"flops": 1e5, "cache_bandwidth": 1e5, "memory_bandwidth": 1e4, "cache_bytes": 1 << 20}


def graph_of(nodes, outputs=None, **shapes):
    return document({name: np.empty(shape, np.float32) for name, shape in shapes.items()}, nodes, outputs)


def explain(graph, profiler=None, **report):
    program = compile_document(graph, profiler=profiler)
    return make_explanation(program.report | report, program._attachment.places, graph["outputs"])


def test_the_runner_up_and_the_share_of_the_roofline_follow_from_the_timings():
    graph = graph_of([("y", "sum", ["x"], {"axis": -1})], x=(1024, 512))
    [first] = explain(graph).kernels
    profiler = MadeUpProfiler(lambda trial: 300 if trial.code.name == first.name else 200)
    [kernel] = explain(graph, profiler, roofline=ROOFLINE).kernels
    assert first.share is None and kernel.microseconds == 200
    assert kernel.runners_up[0]["schedule"] != kernel.schedule and kernel.runners_up[0]["cost"] == "measured"
    least = 2**20 / 1e5 + (2**20 + 4096) / 1e4
    assert (kernel.bound, kernel.share) == ("memory", pytest.approx(least / 200, abs=1e-4))


def test_the_page_of_a_huge_plan_is_bounded(tmp_path):
    explanation = explain(graph_of([("p", "matmul", ["x", "x"]), ("y", "matmul", ["p", "x"])], x=(64, 64)))
    nodes = [f"node 'n{n}' (add)" for n in range(100)]
    explanation.launches = [
        replace(explanation.launches[1], nodes=nodes, reads=[n // 2][:n]) for n in range(20_000)
    ]
    (tmp_path / "page.html").write_text(render_page(explanation, "huge"), "utf-8")
    assert (tmp_path / "page.html").stat().st_size < 4 << 20
    with headless_chromium() as browser:
        page = browser.new_page()
        page.goto((tmp_path / "page.html").as_uri())
        assert page.locator(".launch").count() == MOST_LAUNCHES
        assert "of 20,000 launches" in page.inner_text("main")


def test_a_plan_without_kernels_has_a_page():
    graph = graph_of([("y", "exp", ["x"])], x=(0, 3))
    assert "A call runs no kernel" in render_page(explain(graph, roofline=ROOFLINE), "empty")


def test_a_plan_without_an_explanation_is_refused():
    with pytest.raises(zyxc.Error, match="no explanation"):
        make_explanation({}, {}, [])
