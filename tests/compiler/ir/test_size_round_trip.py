"""Whatever arithmetic made its sizes, a graph has at the server the hash that it had at the client."""

import json
import operator
import random
from contextlib import suppress
from itertools import product

import numpy as np
import pytest
from service_harness import Shell

import zyxc
from zyxc.compiler.ir.builder import Builder
from zyxc.compiler.ir.canonical import canonicalize, structural_hash
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.errors import BadInputError
from zyxc.compiler.ir.graph import Input, NamedGraph, TensorType
from zyxc.compiler.ir.graph_json import parse_graph, write_graph
from zyxc.compiler.ir.ops import apply_op
from zyxc.compiler.ir.sizes import Symbol, value_of
from zyxc.compiler.ir.typecheck.extents import always_at_least
from zyxc.compiler.transforms.gradient import gradients

OPERATORS = [operator.add, operator.sub, operator.mul, *[operator.floordiv, operator.mod] * 2]


def random_size(rng, names, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice([*names, *names, 1, 2, 3, 4, 6])
    combine = rng.choice(OPERATORS)
    a, b = random_size(rng, names, depth - 1), random_size(rng, names, rng.randrange(depth))
    return a if combine in (operator.floordiv, operator.mod) and not always_at_least(b, 1) else combine(a, b)


def random_graph(rng):
    """Every op that takes a size, with the gradient of them all. What may be invalid at some size is left out."""
    lows = rng.choices([0, 1, 2, 5], k=3)
    names = [Symbol(name, low, rng.choice([9, 40]), 7).expr for name, low in zip("zam", lows, strict=True)]
    names = names[: rng.randint(1, 3)]
    builder = Builder()
    inputs = [builder.input(Input(TensorType(DType.FLOAT32, (name,)))) for name in names]
    values = list(inputs)
    for _ in range(12):
        x = rng.choice(values)
        a, b = (random_size(rng, names, rng.randint(1, 3)) for _ in range(2))
        within = a % x.shape[0] if always_at_least(x.shape[0], 1) else a
        op, args, attrs = rng.choice(
            [
                ("slice", [x], {"axis": 0, rng.choice(["start", "stop"]): within}),
                ("slice", [x], {"axis": 0, "start": within, "step": rng.choice([2, 3, -1, -2])}),
                ("slice", [x], {"axis": 0, "start": a, "stop": a + b}),
                ("pad", [x], {"pad_width": [[a, b]]}),
                ("concat", [x, rng.choice(values)], {}),
                ("roll", [x], {"shift": rng.choice([3, -1, a])}),
                ("tile", [x], {"repetitions": [a]}),
                ("arange", [], {"start": a, "stop": a + b, "step": rng.choice([1, 2]), "dtype": "float32"}),
                ("full", [], {"shape": [a], "fill_value": 2, "dtype": "float32"}),
            ]
        )
        with suppress(BadInputError):
            values.append(apply_op(builder, op, args, attrs))
    counts = [apply_op(builder, "size", [], {"value": random_size(rng, names, 3)})]
    return builder.finish([*values, *counts, *gradients(values, values, inputs)])


RARE = (255, 374, 569, 879, 883, 934, 1122, 1173, 1861, 2399)
"""Seeds with a sum for a divisor, or with a size that ranges alone do not show to be valid."""


@pytest.mark.parametrize("seeds", [range(100), RARE], ids=["usual", "rare"])
def test_a_graph_with_any_sizes_keeps_its_hash_through_json(seeds):
    for seed in seeds:
        sent = canonicalize(random_graph(random.Random(seed))).graph
        received = canonicalize(parse_graph(json.dumps(write_graph(sent)).encode()).graph).graph
        assert structural_hash(received) == structural_hash(sent), f"seed {seed}"


def test_what_is_proved_of_a_size_holds_at_every_value():
    symbols = [Symbol("a", 0, 6, 3), Symbol("b", 1, 7, 3)]
    points = [dict(zip(symbols, values, strict=True)) for values in product(range(7), range(1, 8))]
    rng, proved = random.Random(0), 0
    for _ in range(1500):
        size = random_size(rng, [symbol.expr for symbol in symbols], 3)
        if always_at_least(size, 0):
            proved += 1
            assert min(value_of(size, point) for point in points) >= 0, size
    assert proved > 500


def test_the_daemon_serves_sizes_with_remainders_and_a_size_that_it_cannot_prove_still_compiles(
    tmp_path, monkeypatch
):
    def tail(x):
        return x[x.shape[0] - x.shape[0] % 4 :] * 2

    unprovable = canonicalize(random_graph(random.Random(748))).graph
    with pytest.raises(BadInputError, match="may be negative"):
        parse_graph(json.dumps(write_graph(unprovable)).encode())
    names = [
        tuple(f"{x}{n}" for n in range(len(part)))
        for x, part in (("x", unprovable.inputs), ("y", unprovable.outputs))
    ]
    with Shell(tmp_path) as shell:
        monkeypatch.setenv("ZYXC_HOME", str(shell.home))
        monkeypatch.delenv("ZYXC_SERVER")
        fast = zyxc.jit(tail, sizes={"x": [zyxc.Size("n", min=4, max=99)]}, budget=0, fallback=False)
        for n in (5, 6, 7, 11):
            assert np.array_equal(fast(np.arange(n * 1.0)), tail(np.arange(n * 1.0)))
        assert len(fast.programs) == len(shell.sockets()) == 1
        assert zyxc.compile(NamedGraph(unprovable, *names), budget=0).report["hash"] == structural_hash(
            unprovable
        )
