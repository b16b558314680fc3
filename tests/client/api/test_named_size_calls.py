"""Calling a Program whose graph has named sizes: how they are found, refused, shown and saved."""

import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from compiling import compile_document, evaluate
from named_size_cases import ANY, COLUMNS, ROWS, Case, N

import zyxc

DOUBLE = [("y", "multiply", ["x", 2])]
SUM = Case({"length": (2, 8, 16)}, {"x": [3, "length"], "z": ["length"]}, [("y", "add", ["x", "z"])])
COUNT = Case(N, {"unused": ["n", 2]}, [("y", "arange", [], {"stop": "n"})], frozen=("unused",))


def program_of(case):
    return _compiled(json.dumps(case.document()))


@cache
def _compiled(text):
    return compile_document(json.loads(text))


def ones(*shape):
    return np.ones(shape, np.float32)


def sizes_of(shapes):
    """A graph whose outputs are its sizes, which only inputs that it does not read can give."""
    nodes = [(f"the {name}", "size", [], {"value": name}) for name in "ab"]
    inputs = {f"x{n}": shape for n, shape in enumerate(shapes)}
    return program_of(Case({"a": ANY, "b": ANY}, inputs, nodes, ["the a", "the b"]))


@pytest.mark.parametrize(
    ("declared", "actual"),
    [
        ([["a", "b"]], [(5, 7)]),
        ([[["+", "a", 1]], [["*", 2, "b"]]], [(6,), (14,)]),
        ([[["+", "a", "b"]], [["-", 300, "b"]]], [(12,), (293,)]),
        ([[["*", "a", "b"]], ["b"]], [(35,), (7,)]),
        ([[["//", "a", 2], ["*", "b", "b"]], ["b", "a"]], [(2, 49), (7, 5)]),
    ],
)
def test_sizes_follow_from_expressions_in_shapes(declared, actual):
    inputs = {f"x{n}": ones(*shape) for n, shape in enumerate(actual)}
    assert sizes_of(declared)(inputs) == {"the a": 5, "the b": 7}


@pytest.mark.parametrize(
    ("declared", "actual", "message"),
    [
        (
            [[["*", 2, "a"], "b"]],
            [(7, 1)],
            r"input 'x0': axis 0 has size 7, which 2\*a is for no value of size 'a'",
        ),
        (
            [["a", "b"], [["//", "a", 2]]],
            [(5, 1), (3,)],
            r"input 'x1': axis 0 has size 3, but .* is 2, since size 'a' \(from 0 to 300\) is 5 in input 'x0'",
        ),
        ([[["+", "a", 1], "b"]], [(0, 1)], r"size 'a' \(from 0 to 300\) is -1 in input 'x0'"),
        ([[["*", "a", "b"], "b"]], [(0, 0)], "size 'a' .* does not follow from the inputs' shapes"),
    ],
)
def test_a_shape_that_settles_no_size_is_refused(declared, actual, message):
    with pytest.raises(ValueError, match=message):
        sizes_of(declared)({f"x{n}": ones(*shape) for n, shape in enumerate(actual)})


@pytest.mark.parametrize(
    ("x", "z", "sizes", "message"),
    [
        (
            (3, 17),
            (17,),
            None,
            "size 'length' (from 2 to 16) is 17 in input 'x' of shape (3, 17), which is out of range",
        ),
        (
            (3, 1),
            (1,),
            None,
            "size 'length' (from 2 to 16) is 1 in input 'x' of shape (3, 1), which is out of range",
        ),
        (
            (3, 4),
            (1,),
            None,
            "size 'length' (from 2 to 16) is 4 in input 'x' of shape (3, 4), but 1 in input 'z' of shape (1,)",
        ),
        (
            (3, 4),
            (4,),
            {"length": 5},
            "size 'length' (from 2 to 16) is 5 as given, but 4 in input 'x' of shape (3, 4)",
        ),
        ((2, 6), (6,), None, "input 'x': expected shape (3, length), not (2, 6)"),
        ((3,), (6,), None, "input 'x': expected shape (3, length), not (3,)"),
        ((3, 4), (4,), {"lenght": 4}, "unknown size 'lenght'; did you mean 'length'?"),
        ((3, 4), (4,), {"length": 4.0}, "size 'length' must be an integer, not float"),
        ((3, 4), (4,), [4], "sizes must be a mapping from names to integers, not list"),
    ],
)
def test_an_error_names_the_size_the_inputs_and_the_range(x, z, sizes, message):
    with pytest.raises(zyxc.Error) as caught:
        program_of(SUM)({"x": ones(*x), "z": ones(*z)}, sizes=sizes)
    assert str(caught.value) == message


def test_a_size_that_no_needed_input_has_comes_from_another_or_from_a_keyword():
    program = program_of(COUNT)
    assert program({"unused": ones(3, 2)})["y"].tolist() == [0, 1, 2]
    assert program.bind({"unused": ones(1, 2)})()["y"].tolist() == [0]
    assert program(sizes={"n": np.int32(2)})["y"].tolist() == [0, 1]
    with pytest.raises(ValueError, match=r"size 'n' .* give input 'unused', or its value in sizes="):
        program()
    with pytest.raises(ValueError, match="out of range"):
        program(sizes={"n": 2**70})


def test_a_size_that_no_output_needs_is_checked_only_if_its_input_is_given():
    program = program_of(Case(N, {"x": [2], "unused": ["n"]}, DOUBLE))
    assert program({"x": ones(2)})["y"].tolist() == [2, 2]
    with pytest.raises(ValueError, match=r"size 'n' .* out of range"):
        program({"x": ones(2), "unused": ones(301)})


def test_a_graph_of_fixed_sizes_takes_none():
    with pytest.raises(ValueError, match="no named sizes"):
        program_of(Case({}, {"x": [2]}, DOUBLE))({"x": ones(2)}, sizes={"n": 2})


def test_a_program_shows_its_sizes_by_name():
    case = Case({"past": ANY}, {"x": ["past", 4], "z": [1, 4]}, [("y", "concat", ["x", "z"])])
    program = program_of(case)
    assert [x.shape for x in (*program.inputs, *program.outputs)] == [("past", 4), (1, 4), ("past + 1", 4)]
    assert [(name, r.min, r.typical, r.max) for name, r in program.sizes.items()] == [("past", *ANY)]


def test_a_saved_program_keeps_its_sizes_and_a_bound_input_of_named_size(tmp_path):
    program = program_of(SUM._replace(frozen=("z",)))
    with pytest.raises(ValueError, match=r"size 'length' .* out of range"):
        program.bind({"z": ones(17)})
    program.bind({"z": ones(5)}).save(tmp_path / "plan", weights=True)
    loaded = zyxc.load(tmp_path / "plan")
    assert (loaded.sizes, loaded.inputs, loaded.outputs) == (program.sizes, program.inputs, program.outputs)
    np.testing.assert_array_equal(loaded({"x": ones(3, 5)})["y"], 2 * ones(3, 5))
    np.testing.assert_array_equal(loaded({"x": ones(3, 9), "z": 2 * ones(9)})["y"], 3 * ones(3, 9))
    with pytest.raises(ValueError, match=r"is 9 in input 'x' .* but 5 in input 'z'"):
        loaded({"x": ones(3, 9)})


@pytest.mark.parametrize("op", ["max", "min", "argmax", "argmin"])
def test_an_extreme_over_an_axis_that_is_empty_in_this_call_is_a_value_error(op):
    case = Case({"m": ANY, "n": ANY}, {"x": ["m", "n"]}, [("y", op, ["x"], ROWS)])
    assert program_of(case)({"x": ones(0, 2)})["y"].shape == (0,)
    for x in (ones(2, 0), ones(0, 0)):
        with pytest.raises(ValueError, match=rf"node 'y' \({op}\): .* empty"):
            program_of(case)({"x": x})
        with pytest.raises(ValueError, match="empty"):
            evaluate(case.document(), {"x": x})


def test_a_softmax_does_not_excuse_the_maximum_that_it_shares_with_the_user():
    nodes = [("s", "softmax", ["x"]), ("y", "max", ["x"], ROWS)]
    with pytest.raises(ValueError, match="empty"):
        program_of(Case(N, {"x": [2, "n"]}, nodes, ["s", "y"]))({"x": ones(2, 0)})


@pytest.mark.parametrize("op", ["take", "scatter", "scatter_add"])
def test_indices_are_checked_against_the_axis_of_this_call(op):
    inputs = {"x": ["n", 2], "i": ("int64", ["m"]), "u": ["m", 2]}
    args = ["x", "i"] if op == "take" else ["x", "i", "u"]
    program = program_of(Case({"m": ANY, "n": ANY}, inputs, [("y", op, args, COLUMNS)]))

    def call(length, *indices):
        return program({"x": ones(length, 2), "i": np.array(indices, np.int64), "u": ones(len(indices), 2)})[
            "y"
        ]

    assert call(0).shape == (0, 2)
    assert call(3, 2, -3).shape == (2 if op == "take" else 3, 2)
    with pytest.raises(IndexError, match="index 3 is out of range for an axis of size 3"):
        call(3, 0, 3)
    with pytest.raises(IndexError, match=rf"node 'y' \({op}\): .* an axis of size 0"):
        call(0, 0)


def test_a_negative_exponent_matters_only_if_there_is_a_base():
    program = program_of(Case(N, {"x": ("int32", ["n"]), "e": ("int32", [])}, [("y", "pow", ["x", "e"])]))
    assert program({"x": np.zeros(0, np.int32), "e": np.int32(-1)})["y"].shape == (0,)
    with pytest.raises(ValueError, match="negative integer powers"):
        program({"x": np.ones(1, np.int32), "e": np.int32(-1)})


def test_a_donated_input_becomes_its_output_at_any_size_unless_the_call_fails():
    nodes = [("y", "scatter", ["x", "i", "u"])]
    graph = Case(N, {"x": ["n"], "i": ("int64", [1]), "u": [1]}, nodes).document()
    graph["inputs"][0]["donate"] = "y"
    program = compile_document(graph)
    for length in (1, 33, 300):
        x = ones(length)
        with pytest.raises(IndexError):
            program({"x": x, "i": [length], "u": [5]})
        assert x.sum() == length
        assert program({"x": x, "i": [-1], "u": [5]})["y"] is x
        assert x.tolist() == [1] * (length - 1) + [5]


CENTERED = Case(
    {"n": (1, 1000, 5000)},
    {"x": ["n", 64], "w": [64, 64]},
    [("p", "matmul", ["x", "w"]), ("m", "mean", ["p"], COLUMNS), ("y", "subtract", ["p", "m"])],
)


def test_threads_may_call_at_different_sizes_at_once():
    program, w = program_of(CENTERED), np.eye(64, dtype=np.float32)

    def calls_are_right(seed):
        draw = np.random.default_rng(seed)
        inputs = [draw.standard_normal((draw.integers(1, 1000), 64), np.float32) for _ in range(20)]
        outputs = [program({"x": x, "w": w})["y"] for x in inputs]
        return all(np.allclose(y, x - x.mean(0), atol=1e-5) for x, y in zip(inputs, outputs, strict=True))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(calls_are_right, range(4)))


def test_a_new_size_in_every_call_takes_bounded_memory():
    program, x, w = compile_document(CENTERED.document()), ones(5000, 64), ones(64, 64)
    tracemalloc.start()
    try:
        for length in (*range(1, 5000, 25), *range(5000, 0, -25)):
            assert len(program({"x": x[:length], "w": w})["y"]) == length
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 5 * x.nbytes
