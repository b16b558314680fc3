"""Models that no one plan serves, through `zyxc.compile`."""

import numpy as np
import pytest

import zyxc

WEIGHT = np.arange(72, dtype=np.float32).reshape(6, 12)
SUM = """g (float[n, 6] x, int64[1] axes) => (float[?] y) {
    product = MatMul (x, w)
    y = ReduceSum <keepdims = 0> (product, axes)
}"""
HALVED_AND_DOUBLED = """g (float[1, 1, width] x) => (float[1, 2, width] y) {
    half = MaxPool <kernel_shape = [2], strides = [2]> (x)
    whole = ConvTranspose <strides = [2]> (half, w)
    y = Concat <axis = 1> (x, whole)
}"""


@pytest.fixture
def program(parse, save):
    return zyxc.compile(save(parse(SUM, w=WEIGHT)), budget=0)


def test_each_value_of_an_axis_has_one_plan_for_all_sizes(program):
    plans = set()
    for rows, axis in [(2, 0), (2, 1), (5, 0), (3, 1)]:
        x = np.eye(rows, 6, dtype=np.float32)
        np.testing.assert_array_equal(program({"x": x, "axes": [axis]})["y"], (x @ WEIGHT).sum(axis))
        plans.add(program.report["hash"])
    assert len(plans) == 2


def test_inputs_and_outputs_are_known_before_a_call_and_the_plan_is_not(program, tmp_path):
    assert [(x.name, x.shape) for x in program.inputs] == [("x", ("n", 6)), ("axes", (1,)), ("w", (6, 12))]
    assert [(y.name, y.dtype) for y in program.outputs] == [("y", np.float32)]
    with pytest.raises(ValueError, match="before the first call"):
        _ = program.report
    with pytest.raises(ValueError, match=r"no one plan.*\(ReduceSum\).*input 'axes'"):
        program.save(tmp_path / "plan.zyxc")


def test_binding_the_value_gives_a_plan_to_save(program, tmp_path):
    program.bind({"axes": [0]}).save(tmp_path / "plan.zyxc", weights=True)
    y = zyxc.load(tmp_path / "plan.zyxc")({"x": np.eye(6, dtype=np.float32)})["y"]
    np.testing.assert_array_equal(y, WEIGHT.sum(0))


def test_weights_are_replaced_by_bind_or_for_one_call(program):
    inputs = {"x": np.eye(6, dtype=np.float32), "axes": [0]}
    np.testing.assert_array_equal(program.bind({"w": WEIGHT * 2})(inputs)["y"], WEIGHT.sum(0) * 2)
    np.testing.assert_array_equal(program(inputs | {"w": -WEIGHT})["y"], -WEIGHT.sum(0))
    np.testing.assert_array_equal(program(inputs)["y"], WEIGHT.sum(0))


def test_shapes_that_agree_for_some_sizes_only_are_compiled_for_each(parse, save):
    path = save(parse(HALVED_AND_DOUBLED, w=np.ones((1, 1, 2), np.float32)))
    program = zyxc.compile(path, budget=0)
    assert program({"x": [[[1, 2, 4, 3]]]})["y"].tolist() == [[[1, 2, 4, 3], [2, 2, 4, 4]]]
    with pytest.raises(ValueError, match="Concat"):
        program({"x": [[[1, 2, 3]]]})
    with pytest.raises(ValueError, match=r"Concat.*choose one value"):
        zyxc.compile(path, sizes={"width": (2, 4, 8)})


def test_an_input_may_have_no_declared_rank(parse, save):
    program = zyxc.compile(save(parse("g (float[] x) => (float[] y) { y = Neg (x) }")), budget=0)
    assert [program({"x": x})["y"].tolist() for x in (1, [[2, 3]])] == [-1, [[-2, -3]]]


def test_sizes_below_a_branch_share_one_plan(parse, save):
    text = """g (float[length] x) => (float[?] y) <int64[1] start = {0}, int64[1] most = {5}> {
        shape = Shape (x)
        end = Min (shape, most)
        y = Slice (x, start, end) }"""
    program, plans = zyxc.compile(save(parse(text)), budget=0), set()
    for length in range(1, 9):
        assert program({"x": np.arange(length)})["y"].tolist() == [*range(min(length, 5))]
        plans.add(program.report["hash"])
    assert len(plans) == 2


def test_both_sides_of_a_branch_on_a_size_are_served(parse, save):
    program = zyxc.compile(
        save(parse("g (float[batch, 2, 1] x) => (float[] y) { y = Squeeze (x) }")), budget=0
    )
    for batch in (1, 3):
        x = np.arange(2 * batch, dtype=np.float32).reshape(batch, 2, 1)
        np.testing.assert_array_equal(program({"x": x})["y"], x.squeeze(), strict=True)
