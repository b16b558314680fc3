"""A model takes an empty or a long axis as ONNX Runtime does, though its default range excludes it."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from onnx import helper, numpy_helper

import zyxc

BIAS = np.arange(2048, dtype=np.float32)


def save(path, is_node=False):
    bias = numpy_helper.from_array(BIAS, "bias")
    nodes = [
        *[helper.make_node("Constant", [], ["bias"], value=bias)] * is_node,
        helper.make_node("ReduceMax", ["x"], ["top"], axes=[1]),
        helper.make_node("Max", ["top", "bias"], ["y"]),
    ]
    inputs = [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", "n"])]
    outputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in ("top", "y")]
    graph = helper.make_graph(nodes, "model", inputs, outputs, [] if is_node else [bias])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=9), path)
    return path


def ones(*shape):
    return {"x": np.ones(shape, np.float32)}


@pytest.mark.parametrize("is_node", [False, True])
def test_an_empty_axis_gets_a_plan_of_its_own(is_node, tmp_path):
    path = save(tmp_path / "model.onnx", is_node)
    program, session = zyxc.compile(path, budget=0), onnxruntime.InferenceSession(path)
    path.unlink()
    for inputs in (ones(2, 3), ones(2, 0), ones(0, 3), ones(2, 0)):
        for actual, expected in zip(program(inputs).values(), session.run(None, inputs), strict=True):
            assert_allclose(actual, expected, strict=True)
    assert program.sizes["n"].min == 1


def test_that_plan_has_the_weights_of_the_program_that_is_called(tmp_path):
    program = zyxc.compile(save(tmp_path / "model.onnx"), budget=0)
    bound = program.bind({"bias": BIAS + 1})
    for each, bias in [(program, BIAS), (bound, BIAS + 1), (pickle.loads(pickle.dumps(bound)), BIAS + 1)]:
        assert_allclose(each(ones(1, 0))["y"], [bias])
    assert_allclose(program({**ones(1, 0), "bias": BIAS + 2})["y"], [BIAS + 2])


def test_a_replaced_weight_of_a_node_is_never_ignored(tmp_path):
    program = zyxc.compile(save(tmp_path / "model.onnx", is_node=True), budget=0)
    with pytest.raises(ValueError, match=r"\bn\b"):
        program.bind({"bias": BIAS + 1})(ones(1, 0))


@pytest.mark.parametrize("shape", [(2, 0), (0, 9)])
def test_a_range_that_the_user_gave_stays_binding(shape, tmp_path):
    program = zyxc.compile(save(tmp_path / "model.onnx"), budget=0, sizes={"n": (1, 4, 8)})
    with pytest.raises(ValueError, match=r"\bn\b"):
        program(ones(*shape))


def test_a_default_range_widens_and_a_given_one_does_not(tmp_path):
    program = zyxc.compile(save(tmp_path / "model.onnx"), budget=0, sizes={"n": (1, 4, 8)})
    for batch in (1025, 3000):
        x = np.arange(2 * batch, dtype=np.float32).reshape(batch, 2)
        assert_allclose(program({"x": x})["y"], np.maximum(x[:, 1:], BIAS), strict=True)
    with pytest.raises(ValueError, match=r"\bn\b"):
        program(ones(2, 9))
