"""Transposes cancel across the ops between them, and the results stay the same."""

import random

import numpy as np
import pytest
from compiling import document, error

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.graph_json import read_graph
from zyxc.compiler.ir.reference import evaluate
from zyxc.compiler.ir.unmarking import without_markers
from zyxc.compiler.passes.simplify import simplify

SHAPES = [(2, 3, 4, 6), (1, 5, 4, 4), (4, 1, 6, 2), (3, 4, 1, 1)]


def transposes(graph):
    """The shapes of the arrays that change during a call, and are transposed."""
    changing = set()
    for id, node in enumerate(graph.nodes):
        if changing.intersection(node.args) or (
            node.op is prims.INPUT and not graph.inputs[node.position].frozen
        ):
            changing.add(id)
    turned = (
        graph.nodes[graph.nodes[id].args[0]] for id in changing if graph.nodes[id].op is prims.PERMUTE_DIMS
    )
    return sorted(node.type.shape for node in turned if node.op is not prims.WINDOWS)


def assert_same_results(graph, inputs):
    arrays = list(inputs.values())
    for actual, expected in zip(evaluate(simplify(graph)[0], arrays), evaluate(graph, arrays), strict=True):
        assert error(actual, expected) < 1e-6


def test_a_convolutional_network_transposes_only_its_input():
    shapes = {"x": (2, 3, 12, 12), "a": (16, 3, 3, 3), "b": (16, 1, 3, 3), "c": (16, 16, 1, 1), "bias": (16,)}
    inputs = {name: np.random.default_rng(0).standard_normal(s, np.float32) for name, s in shapes.items()}
    nodes = [
        ("first", "conv2d", ["x", "a", "bias"], {"padding": 1}),
        ("active", "relu", ["first"]),
        ("pooled", "max_pool2d", ["active"], {"kernel_size": 3, "stride": 2, "padding": 1}),
        ("depthwise", "conv2d", ["pooled", "b"], {"padding": 1, "groups": 16}),
        ("mean", "mean", ["depthwise"], {"axis": [0, 2, 3], "keepdims": True}),
        ("centred", "subtract", ["depthwise", "mean"]),
        ("pointwise", "conv2d", ["centred", "c"]),
        ("residual", "add", ["pointwise", "pooled"]),
        ("joined", "concat", ["residual", "pooled"], {"axis": 1}),
        ("y", "adaptive_avg_pool2d", ["joined"], {"output_size": 1}),
    ]
    graph = without_markers(read_graph(document(inputs, nodes, frozen=("a", "b", "c", "bias"))).graph)
    assert transposes(simplify(graph)[0]) == [shapes["x"]]
    assert_same_results(graph, inputs)


def test_a_transpose_stays_where_moving_it_would_add_others():
    inputs = {name: np.ones((8, 8), np.float32) for name in "xyz"}
    nodes = [("t", "matrix_transpose", ["x"]), ("s", "add", ["t", "y"]), ("p", "multiply", ["s", "z"])]
    assert transposes(simplify(read_graph(document(inputs, nodes)).graph)[0]) == [(8, 8)]


def random_step(rng, name, shape, peers):
    axis, other = rng.randrange(len(shape)), rng.choice(peers)
    merged = (*shape[: max(axis - 1, 0)], -1, *shape[axis + 1 :])
    return rng.choice(
        [
            ("permute_dims", [name], {"axes": rng.sample(range(len(shape)), len(shape))}),
            ("permute_dims", [name], {"axes": rng.sample(range(len(shape)), len(shape))}),
            ("subtract", [name, other], {}),
            ("multiply", [name, 3], {}),
            ("concat", [name, other], {"axis": axis}),
            ("max", [name], {"axis": axis, "keepdims": True}),
            ("sum", [name], {"axis": axis, "keepdims": len(shape) == 1}),
            ("softmax", [name], {"axis": axis}),
            ("cumulative_sum", [name], {"axis": axis}),
            ("slice", [name], {"axis": axis, "step": -2}),
            ("pad", [name], {"pad_width": [[rng.randrange(2), rng.randrange(2)] for _ in shape]}),
            ("windows", [name], {"axis": axis, "size": min(2, shape[axis])}),
            ("reshape", [name], {"shape": merged}),
            ("reshape", [name], {"shape": (*shape[:axis], 2 - shape[axis] % 2, -1, *shape[axis + 1 :])}),
        ]
    )


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_random_chains_between_transposes_keep_their_results(first_seed):
    for seed in range(first_seed, first_seed + 100):
        rng = random.Random(seed)
        inputs = {"x": np.random.default_rng(seed).standard_normal(rng.choice(SHAPES))}
        nodes, shapes = [("0", "permute_dims", ["x"], {"axes": [0, 3, 1, 2]})], {"x": inputs["x"].shape}
        for step in range(rng.randrange(2, 9)):
            shape = shapes[str(step)] = read_graph(document(inputs, nodes)).graph.output_types[0].shape
            peers = [name for name in shapes if shapes[name] == shape]
            nodes.append((str(step + 1), *random_step(rng, str(step), shape, peers)))
        outputs = list({nodes[-1][0], rng.choice(nodes[-2:])[0]})
        assert_same_results(read_graph(document(inputs, nodes, outputs)).graph, inputs)
