"""`zyxc explain`, as JSON and as text."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from command_line import command
from compiling import MadeUpProfiler, compile_document, document, graph_of
from service_harness import Shell, assert_refused

HOSTILE = "<img src=x onerror=alert(1)></svg>&\"'\x1b[31m\ud800"


def small_graph(name="y"):
    graph = graph_of(
        [("p", "matmul", ["x", "w"]), ("r", "relu", ["p"]), (name, "matmul", ["r", "v"])],
        x=(64, 96),
        w=(96, 128),
        v=(128, 32),
    )
    for line, node in enumerate(graph["nodes"], 7):
        node["source"] = f"model.py:{line}"
    return graph


class Fields(dict):
    __getattr__ = dict.__getitem__


def explain(graph, profiler=None):
    with TemporaryDirectory() as folder:
        compile_document(graph, profiler=profiler).save(path := f"{folder}/plan.zyxc")
        return json.loads(command("explain", path, "--json", "--budget", 0).stdout, object_hook=Fields)


def reasons(explanation):
    return {neighbour.reason for kernel in explanation.kernels for neighbour in kernel.not_fused}


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("explain")) as shell:
        shell.environment["ZYXC_SERVER"] = "embedded"
        yield shell


def test_each_kernel_has_its_users_nodes_source_lines_bytes_and_flops():
    explanation = explain(small_graph())
    first, second = explanation.launches
    assert (first.nodes, first.inputs) == (
        ["node 'p' (matmul) at model.py:7", "node 'r' (relu) at model.py:8"],
        ["input 'x'", "input 'w'"],
    )
    assert (second.nodes, second.reads, second.outputs) == (["node 'y' (matmul) at model.py:9"], [0], ["y"])
    assert {(kernel.flops, kernel.bytes) for kernel in explanation.kernels} == {
        (2 * 64 * 96 * 128 + 64 * 128, 4 * (64 * 96 + 96 * 128 + 64 * 128)),
        (2 * 64 * 128 * 32, 4 * (64 * 128 + 128 * 32 + 64 * 32)),
    }


def test_nodes_are_followed_past_checks_and_folding_and_a_gather_moves_only_its_rows():
    nodes = [("c", "constant", [], {"value": 2, "dtype": "float32"}), ("d", "exp", ["c"])]
    nodes += [("t", "take", ["x", "i"], {"axis": 0}), ("y", "multiply", ["t", "d"])]
    explanation = explain(document({"x": np.empty((9999, 2), np.float32), "i": np.empty(5, np.int64)}, nodes))
    [launch] = [launch for launch in explanation.launches if launch.outputs]
    assert launch.nodes == ["node 't' (take)", "node 'y' (multiply)"]
    assert max(kernel.bytes for kernel in explanation.kernels) == 5 * 8 + 2 * (5 * 2 * 4)


def test_only_the_rewrites_that_the_plan_uses_are_listed():
    chain = [("ab", "matmul", ["a", "b"]), ("y", "matmul", ["ab", "c"])]
    rewritten = explain(graph_of(chain, a=(512, 512), b=(512, 512), c=(512, 4)))
    assert any("associate" in rule for rule in rewritten.rewrites)
    own = [launch for launch in rewritten.launches if launch.nodes != ["the accuracy guard"]]
    assert len(own) == 2 < len(rewritten.launches)
    assert [launch.nodes for launch in own] == [[], ["node 'y' (matmul)"]]
    assert [kernel.serves for kernel in rewritten.kernels if kernel.name == own[0].kernel] == [own[1].nodes]
    assert explain(graph_of(chain, a=(4, 512), b=(512, 512), c=(512, 512))).rewrites == {}


@pytest.mark.parametrize(
    ("nodes", "outputs", "reason"),
    [
        ([("s", "argsort", ["x"]), ("y", "cumulative_sum", ["s"], {"axis": 0})], ["y"], "rule"),
        ([("s", "sum", ["x"], {"axis": 0}), ("t", "exp", ["s"]), ("y", "max", ["t"])], ["y"], "loops"),
        (
            [("e", "tan", ["x"]), ("y", "matmul", ["e", "x"]), ("z", "argsort", ["e"])],
            ["y", "z"],
            "readers",
        ),
    ],
)
def test_a_neighbour_has_the_reason_why_it_was_not_fused(nodes, outputs, reason):
    assert reason in reasons(explain(graph_of(nodes, outputs, x=(256, 256))))


def test_a_fusion_that_was_timed_slower_is_shown_with_both_times():
    graph = graph_of([("e", "exp", ["x"]), ("y", "add", ["e", "w"])], x=(512, 512), w=(512, 512))
    [fused] = explain(graph).kernels
    explanation = explain(
        graph, profiler=MadeUpProfiler(lambda trial: 9000 if trial.code.name == fused.name else 1000)
    )
    [neighbour] = [neighbour for kernel in explanation.kernels for neighbour in kernel.not_fused]
    assert neighbour.reason == "slower"
    assert neighbour.fused == {
        "kernels": [["exp", "add"]],
        "microseconds": 9000,
        "against": 2000,
        "cost": "measured",
        "reason": None,
    }


def test_what_repeats_is_explained_once():
    def explanation(steps):
        nodes = [("h0", "tanh", ["x"])]
        for n in range(steps):
            nodes += [(f"p{n}", "matmul", [f"h{n}", "w"]), (f"h{n + 1}", "tanh", [f"p{n}"])]
        return compile_document(graph_of(nodes, x=(32, 64), w=(64, 64))).report["explanation"]

    short, long = explanation(20), explanation(200)
    assert [len(long[key]) for key in ("kernels", "refusals")] == [
        len(short[k]) for k in ("kernels", "refusals")
    ]
    assert len(json.dumps(long)) < 150 * len(long["launches"])


def test_the_text_says_what_was_not_measured_and_why_the_cache_missed(shell):
    graph = shell.write(small_graph(HOSTILE))
    text = shell.ok("explain", graph, "--budget", 0)
    for words in (
        "miss, on graph",
        "Roofline   not measured",
        "Actual     not measured",
        "model.py:8",
        "passed",
        "was not timed",
        "p = x @ w  # float32[64, 128], 1.57 MFLOP",
        "r = maximum(x @ w, 0)  # float32[64, 128]",
        "fuse-epilogue x1 (fusion): f(a @ b)",
    ):
        assert words in text
    assert "\x1b" not in text
    assert "miss, on numerics" in shell.ok("explain", graph, "--budget", 0, "--numerics", "strict")


def test_a_saved_plan_is_explained_as_its_graph_is(shell):
    graph = shell.write(small_graph())
    shell.ok("compile", graph, "--budget", 0, "-o", "plan.zyxc")
    of_plan, of_graph = (
        json.loads(shell.ok("explain", x, "--json", "--budget", 0)) for x in ("plan.zyxc", graph)
    )
    assert of_plan["launches"] and all(of_plan[key] == of_graph[key] for key in ("launches", "kernels"))


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_a_plan_of_version_1_is_explained(machine, tmp_path):
    saved = Path(__file__).parents[2] / "compatibility" / "version_1" / f"{machine}.zyxc"
    text = command("explain", saved, "--budget", 0, "--html", tmp_path / "page.html").stdout
    assert (
        "product = rows @ weight  # float32[8, 4], 384 FLOP" in text
        and "total = [sum, reshape](hidden)" in text
    )
    assert "never computed" not in text + (tmp_path / "page.html").read_text("utf-8")


def test_a_page_that_cannot_be_written_is_refused(shell):
    assert_refused(shell.run("explain", shell.write(small_graph()), "--html", "no/page.html"), "no folder")
