"""Indexing with random keys, against NumPy."""

import random

import numpy as np
import pytest
from op_case import one_op, sample
from subscript_cases import added, assigned, spelled

from zyxc.compiler.ir.graph_json import read_graph
from zyxc.compiler.ir.reference import evaluate


def graph_and_arrays(op, x, key, *update):
    indices, entries = spelled(key)
    document, inputs = one_op(op, [x, *update, *indices], {"key": entries})
    return read_graph(document).graph, list(inputs.values())


def run(*args):
    return evaluate(*graph_and_arrays(*args))[0]


def random_entry(rng):
    bounds = (None, None, -9, -2, 0, 1, 3, 9)
    shape = rng.choice([(), (1,), (3,), (2, 1), (2, 3)])
    return rng.choice(
        [
            *(None, ..., rng.randrange(-4, 4), slice(None)),
            slice(rng.choice(bounds), rng.choice(bounds), rng.choice([None, 2, -1, -3])),
            *[np.array(rng.choices(range(-3, 3), k=int(np.prod(shape)))).reshape(shape)] * 2,
        ]
    )


def test_random_keys_read_write_and_add_as_in_numpy_or_raise_as_it_does():
    rng, valid = random.Random(0), 0
    for _ in range(1500):
        x = sample("int32", *rng.choices([1, 3, 4, 5], k=rng.randrange(5)))
        key = tuple(random_entry(rng) for _ in range(rng.randrange(x.ndim + 2)))
        try:
            expected = x[key]
        except IndexError:
            with pytest.raises(IndexError):
                run("getitem", x, key)
            continue
        valid += 1
        np.testing.assert_array_equal(run("getitem", x, key), expected, str(key), strict=True)
        shape = [rng.choice([1, n, n]) for n in expected.shape[rng.randrange(2) :]]
        update = sample("int32", *shape, seed=1)
        whole = np.broadcast_to(update, expected.shape).copy()
        np.testing.assert_array_equal(run("setitem", x, key, update), assigned(x, key, whole), str(key))
        np.testing.assert_array_equal(run("additem", x, key, update), added(x, key, whole), str(key))
    assert valid > 800


def test_basic_key_needs_no_gather_or_scatter():
    x, key = sample("float32", 4, 5, 6), np.s_[1, None, ::-2, 1:]
    graphs = [graph_and_arrays(op, x, key, 2)[0] for op in ("setitem", "additem")]
    used = {
        node.op.name for graph in (*graphs, graph_and_arrays("getitem", x, key)[0]) for node in graph.nodes
    }
    assert used.isdisjoint({"take", "scatter", "scatter_add", "iota"})


def test_adding_leaves_the_bits_outside_the_key():
    assert np.signbit(run("additem", np.array([-0.0, -0.0]), 1, 2.0)).tolist() == [True, False]
