"""One plan is right at every value of its named sizes."""

import itertools
import random
from functools import cache

import numpy as np
import pytest
from compiling import ARM, BACK_ENDS, compile_document, error, evaluate, random_profiler
from named_size_cases import CASES, DIFFERENTIATED

from bench.studies.named_sizes import minilm
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Builder
from zyxc.compiler.ir.canonical import canonicalize, named_sizes
from zyxc.compiler.ir.graph_json import read_graph, write_graph
from zyxc.compiler.transforms.gradient import gradients, without_markers
from zyxc.runtime.profiling.random_inputs import make_up_inputs

AWKWARD = (
    0,
    1,
    2,
    3,
    4,
    5,
    7,
    8,
    9,
    15,
    16,
    17,
    31,
    32,
    33,
    47,
    48,
    49,
    63,
    64,
    65,
    127,
    128,
    129,
    511,
    512,
    513,
)
OPERATORS = {"+": int.__add__, "-": int.__sub__, "*": int.__mul__, "//": int.__floordiv__}


def with_numbers(value, sizes):
    """A part of a graph.json with numbers in the place of named sizes. The compiler's own sizes have no part in it."""
    if isinstance(value, dict):
        return {
            key: part if key in ("name", "op", "args", "outputs") else with_numbers(part, sizes)
            for key, part in value.items()
            if key != "sizes"
        }
    if isinstance(value, list):
        parts = [with_numbers(part, sizes) for part in value]
        is_expression = parts and isinstance(parts[0], str) and parts[0] in OPERATORS
        return OPERATORS[parts[0]](*parts[1:]) if is_expression else parts
    return sizes.get(value, value)


def trial_sizes(case):
    """Every corner of the ranges, the typical sizes, and each awkward value of each size."""
    choices = [
        sorted({*ends, *(n for n in AWKWARD if ends[0] <= n <= ends[2])}) for ends in case.sizes.values()
    ]
    corners = itertools.product(*({low, max(low, 1), high} for low, _, high in case.sizes.values()))
    draw = random.Random(0)
    shuffled = [draw.sample(values, len(values)) for values in choices]
    mixed = ([values[n % len(values)] for values in shuffled] for n in range(max(map(len, choices))))
    every = dict.fromkeys(map(tuple, (*corners, [typical for _, typical, _ in case.sizes.values()], *mixed)))
    return [dict(zip(case.sizes, values, strict=True)) for values in every]


def draw_inputs(case, sizes):
    draw, inputs = np.random.default_rng(0), {}
    for name, spec in case.inputs.items():
        dtype, shape, *bound = with_numbers(
            list(spec) if isinstance(spec, tuple) else ["float32", spec], sizes
        )
        values = draw.integers(-bound[0], bound[0], shape) if bound else draw.standard_normal(shape)
        inputs[name] = values.astype(dtype)
    return inputs


def with_gradients(document):
    """The graph of the gradients of the sum of all squared outputs, with respect to each input of floats."""
    named = read_graph(document)
    builder = Builder()
    builder.inputs += named.graph.inputs
    values = [builder.add(node) for node in named.graph.nodes]
    outputs = [values[output] for output in named.graph.outputs]
    wrt = [value for value in values if value.node.op is prims.INPUT and value.dtype.is_float]
    graph = without_markers(builder.finish(gradients(outputs, outputs, wrt)))
    return write_graph(graph, named.input_names, [f"gradient{n}" for n in range(len(wrt))])


@cache
def expectations(name, differentiated):
    """For each trial: its sizes, its inputs, and the reference's outputs for a graph with those sizes fixed."""
    case, trials = CASES[name], []
    for sizes in trial_sizes(case):
        inputs, fixed = draw_inputs(case, sizes), with_numbers(case.document(), sizes)
        trials.append((sizes, inputs, evaluate(with_gradients(fixed) if differentiated else fixed, inputs)))
    return trials


def assert_close(actual, expected, sizes, tolerance=1e-5):
    assert list(actual) == list(expected)
    for name, right in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (right.dtype, right.shape), (name, sizes)
        finite = np.isfinite(right)
        np.testing.assert_array_equal(actual[name][~finite], right[~finite], err_msg=f"{name} at {sizes}")
        limit = tolerance if right.dtype.kind == "f" else 0
        assert error(actual[name][finite], right[finite]) <= limit, (name, sizes)


def assert_right_at_every_size(name, differentiated=False, **options):
    document = CASES[name].document()
    program = compile_document(with_gradients(document) if differentiated else document, **options)
    for sizes, inputs, expected in expectations(name, differentiated):
        assert_close(program(inputs, sizes=sizes), expected, sizes, 1e-4 if differentiated else 1e-5)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", BACK_ENDS)
def test_one_plan_is_right_over_the_range(target, name):
    assert_right_at_every_size(name, target=target)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("seed", range(2))
def test_whatever_timings_choose_is_right_over_the_range(seed, name):
    assert_right_at_every_size(name, profiler=random_profiler(seed))


@pytest.mark.parametrize(
    "name", ["softmax", "matmul of all named", "causal attention", "transpose", "scatter"]
)
def test_a_plan_for_aarch64_is_right_over_the_range(name):
    program = compile_document(CASES[name].document(), ARM)
    for sizes, inputs, expected in expectations(name, False)[::4]:
        assert_close(program(inputs, sizes=sizes), expected, sizes)


@pytest.mark.parametrize("name", DIFFERENTIATED)
@pytest.mark.parametrize("machine", [*BACK_ENDS, pytest.param("another cpu", marks=pytest.mark.slow)])
def test_gradients_are_right_over_the_range(machine, name):
    options = {"target": machine} if machine in BACK_ENDS else {"profiler": random_profiler(0)}
    assert_right_at_every_size(name, differentiated=True, **options)


@pytest.mark.parametrize("name", CASES)
def test_the_reference_takes_named_sizes_as_it_takes_their_values(name):
    for sizes, inputs, expected in expectations(name, False):
        assert_close(evaluate(CASES[name].document(), inputs, sizes), expected, sizes, tolerance=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_a_server_reads_the_graph_that_a_client_writes(name):
    ours = canonicalize(read_graph(CASES[name].document()).graph).graph
    theirs = canonicalize(read_graph(write_graph(ours)).graph)
    assert (theirs.graph, theirs.size_origins) == (ours, named_sizes(ours))


def test_minilm_compiles_once_for_every_batch_and_length():
    sizes = {"batch": {"min": 1, "max": 8, "typical": 1}, "length": {"min": 1, "max": 512, "typical": 128}}
    named = read_graph(minilm(1, 1))
    arrays = make_up_inputs(named.graph, range(len(named.input_names)), most_draws=65521)
    weights = dict(zip(named.input_names, arrays, strict=True))
    del weights["input_ids"], weights["attention_mask"]
    model = compile_document(minilm("batch", "length") | {"sizes": sizes}).bind(weights)
    draw = np.random.default_rng(0)
    for batch, length in [(1, 1), (8, 2), (7, 7), (6, 3), (5, 16), (4, 17), (3, 33), (2, 65), (1, 130)]:
        kept = draw.integers(1, length + 1, (batch, 1))
        tokens = {
            "input_ids": draw.integers(30522, size=(batch, length)),
            "attention_mask": 1 * (np.arange(length) < kept),
        }
        assert_close(model(tokens), evaluate(minilm(batch, length), weights | tokens), (batch, length))
