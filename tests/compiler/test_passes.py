"""The passes before the search keep a graph valid and its meaning the same, and memory is laid out safely."""

import random

import numpy as np
import pytest
from compiling import document, run
from fuzzer.generator import random_case

from zyxc.compiler.assemble.buffer_assignment import Lifetime, lay_out_arena
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.canonical import canonicalize
from zyxc.compiler.ir.graph_json import read_graph
from zyxc.compiler.ir.reference import evaluate
from zyxc.compiler.passes.bounds_checks import add_checks
from zyxc.compiler.passes.simplify import simplify


def assert_invariants(graph):
    for id, node in enumerate(graph.nodes):
        assert all(arg < id for arg in node.args)
        assert node.op.infer(*(graph.nodes[arg].type for arg in node.args), *node.attrs) == node.type
        assert node.op is not prims.INPUT or graph.inputs[node.position].type == node.type
    assert {*graph.outputs, *(arg for node in graph.nodes for arg in node.args)} == set(
        range(len(graph.nodes))
    )


def simplified_ops(nodes):
    graph = read_graph(document({"x": np.zeros(4, np.float32)}, nodes)).graph
    return [node.op.name for node in simplify(graph)[0].nodes]


@pytest.mark.parametrize("seed", range(60))
def test_each_pass_keeps_the_invariants_and_the_results(seed):
    case = random_case(seed, plain=True)
    canonical = canonicalize(case.named.graph)
    inputs = [list(case.calls[0].inputs.values())[origin] for origin in canonical.input_origins]
    expected = evaluate(canonical.graph, inputs)
    checked, _ = add_checks(canonical.graph)
    simplified, _ = simplify(checked)
    # Checks only append, so one of their nodes may repeat one of the graph's until it is simplified.
    assert checked.nodes[: len(canonical.graph.nodes)] == canonical.graph.nodes
    assert all(len(set(graph.nodes)) == len(graph.nodes) for graph in (canonical.graph, simplified))
    for graph in (canonical.graph, checked, simplified):
        assert_invariants(graph)
        for actual, wanted in zip(evaluate(graph, inputs), expected, strict=False):
            np.testing.assert_array_equal(actual, wanted, strict=True)


def test_constants_fold():
    nodes = [
        ("c", "constant", [], {"value": [1, 2, 3, 4], "dtype": "float32"}),
        ("e", "exp", ["c"]),
        ("s", "sum", ["e"]),
        ("y", "multiply", ["x", "s"]),
    ]
    assert sorted(simplified_ops(nodes)) == ["fill", "input", "multiply"]


def test_equal_nodes_merge_and_dead_ones_go():
    nodes = [("a", "exp", ["x"]), ("dead", "sin", ["x"]), ("b", "exp", ["x"]), ("y", "add", ["a", "b"])]
    assert simplified_ops(nodes) == ["input", "exp", "add"]


@pytest.mark.parametrize("seed", range(20))
def test_arrays_that_are_alive_together_never_overlap(seed):
    rng = random.Random(seed)
    lives = {n: Lifetime(n // 2, n // 2 + rng.randrange(9), rng.randrange(1, 5000)) for n in range(120)}
    offsets, size = lay_out_arena(lives)
    for a, one in lives.items():
        assert offsets[a] % 64 == 0
        assert offsets[a] + one.nbytes <= size
        for b, other in lives.items():
            if a < b and other.first <= one.last:
                assert offsets[a] + one.nbytes <= offsets[b] or offsets[b] + other.nbytes <= offsets[a]
    assert size < sum(life.nbytes for life in lives.values()) / 3


@pytest.mark.parametrize(("shift", "checks"), [(0, 0), (-4, 0), (1, 1), (-5, 1)])
def test_indices_that_cannot_be_out_of_range_get_no_check(shift, checks):
    nodes = [("count", "arange", [], {"stop": 4}), ("i", "add", ["count", shift]), ("y", "take", ["x", "i"])]
    graph = canonicalize(read_graph(document({"x": np.zeros(4)}, nodes)).graph).graph
    assert len(add_checks(graph)[1]) == checks


@pytest.mark.parametrize("attrs", [{"size": 2, "step": 2**63}, {"size": 1, "step": 9, "dilation": 2**63}])
def test_a_step_that_is_never_taken_may_be_of_any_length(attrs):
    x = np.arange(9, dtype=np.float32)
    y = run({"x": x}, [("y", "windows", ["x"], attrs)])
    np.testing.assert_array_equal(y, x[None, : attrs["size"]], strict=True)
