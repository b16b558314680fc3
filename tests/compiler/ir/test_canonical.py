"""The structural hash: blind to spelling, and to nothing else."""

import copy
import json
import random
from pathlib import Path

import numpy as np
import pytest
from op_cases import op_cases

from zyxc.compiler.ir.canonical import canonicalize, structural_hash
from zyxc.compiler.ir.graph_json import read_graph
from zyxc.compiler.ir.reference import evaluate

SAMPLES = sorted((Path(__file__).parents[3] / "bench/graphs").glob("*.json"))
GRAPH = {
    "version": 1,
    "sizes": {"rows": {"min": 1, "max": 9, "typical": 4}, "columns": {"min": 1, "max": 9, "typical": 4}},
    "inputs": [
        {"name": "a", "dtype": "float32", "shape": ["rows", "columns", 2]},
        {"name": "b", "dtype": "float32", "shape": ["rows", "columns", 2]},
        {"name": "w", "dtype": "float32", "shape": [2]},
    ],
    "nodes": [
        {"name": "d", "op": "subtract", "args": ["a", "b"]},
        {"name": "e", "op": "multiply", "args": ["d", "a"]},
        {"name": "f", "op": "add", "args": ["w", 0.0]},
        {"name": "g", "op": "add", "args": ["e", "f"]},
        {"name": "h", "op": "mean", "args": ["g"], "attrs": {"axis": [0, 1]}},
        {"name": "z", "op": "zeros", "attrs": {"shape": [["+", "columns", ["*", 2, "rows"]]]}},
    ],
    "outputs": ["g", "h", "z"],
}


def hash_of(document):
    return structural_hash(canonicalize(read_graph(document).graph).graph)


def respelled(document, rng):
    """The same graph under other names, in another order, with dead parts and notes."""
    document = copy.deepcopy(document)
    entries = [*document["inputs"], *document["nodes"]]
    names = {entry["name"]: f"v{number}" for number, entry in enumerate(rng.sample(entries, len(entries)))}
    for entry in entries:
        entry["name"] = names[entry["name"]]
    for node in document["nodes"]:
        node |= {"args": [names.get(arg, arg) for arg in node.get("args", [])], "source": "a.py"}
    document["inputs"].append({"name": "unused", "dtype": "int8", "shape": [1]})
    document["nodes"].append({"name": "dead", "op": "add", "args": ["v0", "unused"]})
    rng.shuffle(document["inputs"])
    rng.shuffle(document["nodes"])
    return document | {"outputs": [names[name] for name in document["outputs"]], "meta": 1}


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_hash_ignores_names_order_and_dead_nodes(path):
    document = json.loads(path.read_bytes())
    assert {hash_of(respelled(document, random.Random(seed))) for seed in range(3)} == {hash_of(document)}


@pytest.mark.parametrize(("rows", "columns"), [("a1", "b1"), ("s1", "s0"), ("s10", "s9")])
def test_names_of_sizes_leave_no_trace(rows, columns):
    document = json.loads(json.dumps(GRAPH).replace("rows", rows).replace("columns", columns))
    canonical = canonicalize(read_graph(respelled(document, random.Random(0))).graph)
    assert canonical.graph == canonicalize(read_graph(GRAPH).graph).graph
    assert str(canonical.graph.inputs[0].type) == "float32[s0, s1, 2]"
    assert [symbol.name for symbol in canonical.size_origins] == [rows, columns]
    assert canonicalize(canonical.graph).graph == canonical.graph


def test_swapped_inputs_of_one_shape_share_a_hash_and_are_told_apart_by_origin():
    inputs = [{"name": name, "dtype": "int64", "shape": []} for name in "ab"]
    arrays, hashes = [np.array(5), np.array(3)], set()
    for args, expected in ((["a", "b"], 2), (["b", "a"], -2)):
        nodes = [{"name": "y", "op": "subtract", "args": args}]
        canonical = canonicalize(
            read_graph(GRAPH | {"inputs": inputs, "nodes": nodes, "outputs": ["y"]}).graph
        )
        assert evaluate(canonical.graph, [arrays[origin] for origin in canonical.input_origins]) == [expected]
        hashes.add(structural_hash(canonical.graph))
    assert len(hashes) == 1


def test_every_change_of_meaning_changes_the_hash():
    changes = [
        ("inputs", 2, {}),
        ("inputs", 2, {"dtype": "float16"}),
        ("inputs", 2, {"shape": [1]}),
        ("inputs", 2, {"frozen": True}),
        ("inputs", 2, {"device": "cpu"}),
        ("inputs", 2, {"device": "cuda"}),
        ("inputs", 0, {"donate": "g"}),
        ("inputs", 1, {"donate": "g"}),
        ("sizes", "rows", {"min": 2}),
        ("sizes", "rows", {"max": 10}),
        ("sizes", "rows", {"typical": 5}),
        ("sizes", "columns", {"max": 10}),
        ("nodes", 0, {"op": "add"}),
        ("nodes", 0, {"args": ["b", "a"]}),
        ("nodes", 0, {"args": ["a", "a"]}),
        ("nodes", 0, {"device": "cpu"}),
        ("nodes", 2, {"args": ["w", -0.0]}),
        ("nodes", 2, {"args": ["w", 1e-45]}),
        ("nodes", 4, {"attrs": {"axis": 0}}),
        ("nodes", 4, {"attrs": {"axis": [0, 1], "keepdims": True}}),
        ("nodes", 5, {"attrs": {"shape": [["+", "rows", ["*", 2, "columns"]]]}}),
    ]
    documents = [
        GRAPH | {"outputs": outputs} for outputs in (["h", "g", "z"], ["g", "h"], ["g", "h", "z", "a"])
    ]
    for section, key, change in changes:
        documents.append(copy.deepcopy(GRAPH))
        documents[-1][section][key] |= change
    assert len(set(map(hash_of, documents))) == len(documents)


def test_graphs_share_a_hash_only_if_they_are_equal():
    graphs = {canonicalize(read_graph(case.document).graph).graph for case in op_cases()}
    assert len(set(map(structural_hash, graphs))) == len(graphs)
