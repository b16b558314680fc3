"""Whatever is done to a graph, the reader takes it or refuses it with a zyxc.Error."""

import copy
import json
import math
import random

import numpy as np
import pytest
from op_cases import op_cases

from zyxc.compiler.ir.canonical import canonicalize, structural_hash
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.errors import Error
from zyxc.compiler.ir.graph_json import read_graph, write_graph
from zyxc.compiler.ir.ops import OPS, find_op

SIZES = {"n": {"min": 0, "max": 9, "typical": 4}, "m": {"min": 2, "max": 2**40, "typical": 3}}
NUMBERS = [0, 1, 2, 3, -1, -2, 65, 2**31, 2**63, -(2**63), 10**400, 0.5, -0.0, 2.0, 1e308, math.nan, math.inf]
LENGTHS = [0, 1, 2, 7, 2**31, "n", "m", ["+", "n", 1], ["//", "m", 2], ["*", "n", "m"]]
WORDS = ["", "y", "nan", "same", "...", "array", "0x7fc00000", "F32", "\ud800", "ij,jk", "...->"]
CONTAINERS = [[], [[]], [None], [0, 0], [[1, 2], [3]], {}, {"a": 1}, ["slice", None, "n", -1]]
PYTHON_ONLY = [b"x", {1}, {1: 2}, 1j, np.int64(2), np.float32(1), np.zeros(2), np.dtype("c8"), np.float32]
VALUES = [None, True, False, *NUMBERS, *LENGTHS, *WORDS, *CONTAINERS, *PYTHON_ONLY]


def slots(part):
    for key in part if isinstance(part, dict) else range(len(part)) if isinstance(part, list) else ():
        yield part, key
        yield from slots(part[key])


def mutant(rng, cases):
    """A graph of one op. Changes that keep its outline reach the ops' own checks, and so come first."""
    document = json.loads(json.dumps(rng.choice(cases).document | {"sizes": SIZES}))
    [node], inputs = document["nodes"], document["inputs"]
    for _ in range(rng.randrange(3)):
        match rng.randrange(6):
            case 0:
                node["op"] = rng.choice(list(OPS))
            case 1 if names := list(find_op(node["op"]).attributes):
                node["attrs"][rng.choice(names)] = rng.choice(VALUES)
            case 2 if node["args"]:
                node["args"][rng.randrange(len(node["args"]))] = rng.choice([None, True, *NUMBERS])
            case 3 if inputs:
                rng.choice(inputs)["dtype"] = rng.choice(list(DType)).value
            case 4 if inputs:
                rng.choice(inputs)["shape"] = rng.choices(LENGTHS, k=rng.randrange(5))
            case 5 if inputs and (shape := rng.choice(inputs)["shape"]):
                shape[rng.randrange(len(shape))] = rng.choice(LENGTHS)
    document = copy.deepcopy(document)
    if rng.random() < 0.4:
        holder, key = rng.choice(list(slots(rng.choice([document, document["nodes"]]))))
        holder[key] = rng.choice(VALUES)
    return document


def is_taken(document):
    """Does all that a server does with a graph before it compiles it."""
    try:
        graph = canonicalize(read_graph(document).graph).graph
        structural_hash(graph)
        write_graph(graph)
    except Error:
        return False
    return True


def cases_by_op():
    groups = {}
    for case in op_cases():
        groups.setdefault(case.op, []).append(case)
    return list(groups.values())


def test_mutants_of_every_op_are_taken_or_refused():
    rng = random.Random(0)
    taken = [is_taken(mutant(rng, cases)) for cases in cases_by_op() for _ in range(25)]
    assert 0.2 < np.mean(taken) < 0.8


@pytest.mark.parametrize(("extent", "count"), [(6, 2**63), (2**40 + 1, 2**30)])
def test_pool_whose_bins_overflow_their_numbers_is_refused(extent, count):
    document = {
        "version": 1,
        "inputs": [{"name": "x", "dtype": "float32", "shape": [1, extent]}],
        "nodes": [{"name": "y", "op": "adaptive_avg_pool1d", "args": ["x"], "attrs": {"output_size": count}}],
        "outputs": ["y"],
    }
    with pytest.raises(Error, match=f"node 'y'.*{count} bins"):
        read_graph(document)
