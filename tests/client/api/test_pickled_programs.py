"""A Program goes through pickle, deepcopy and a pool of processes whole."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from operator import call

import numpy as np
import onnx
import pytest
from compiling import document

import zyxc

W = np.arange(72, dtype=np.float32).reshape(6, 12)
X = np.eye(3, 6, dtype=np.float32) + 1
PRODUCT = document({"x": X, "w": W}, [("y", "matmul", ["x", "w"])], frozen=["w"])
HEADER = '<ir_version: 10, opset_import: ["": 18]>'
ONE_PLAN = "g (float[n, 6] x) => (float[n, 12] y) { p = MatMul (x, w) y = Mul (p, gain) }"
MANY_PLANS = """g (float[n, 6] x, int64[1] axes) => (float[?] y) {
    p = MatMul (x, w)
    y = ReduceSum <keepdims = 0> (p, axes)
}"""


def from_onnx(text, path):
    model = onnx.parser.parse_model(HEADER + text)
    weights = {"w": W, "gain": np.array(2.5, np.float32)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(model, path)
    program = zyxc.compile(path, budget=0)
    path.unlink()
    return program


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """Programs that have been called, each with inputs and the result for them."""
    folder = tmp_path_factory.mktemp("programs")
    unbound = zyxc.compile(PRODUCT, budget=0)
    unbound.bind({"w": W}).save(folder / "plan.zyxc", weights=True)
    cases = [
        (unbound, {"x": X, "w": W}, X @ W),
        (unbound.bind({"w": -W}), {"x": X}, X @ -W),
        (zyxc.load(folder / "plan.zyxc"), {"x": X}, X @ W),
        (from_onnx(ONE_PLAN, folder / "one.onnx"), {"x": X[:2]}, X[:2] @ W * 2.5),
        (from_onnx(MANY_PLANS, folder / "many.onnx"), {"x": X, "axes": [1]}, (X @ W).sum(1)),
    ]
    for program, inputs, _ in cases:
        program(inputs)
    return cases


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_the_names_sizes_weights_and_results_of_the_original(cases, clone):
    for program, inputs, expected in cases:
        twin = clone(program)
        assert (twin.inputs, twin.outputs, twin.sizes) == (program.inputs, program.outputs, program.sizes)
        np.testing.assert_array_equal(twin(inputs)["y"], expected)
        np.testing.assert_array_equal(program(inputs)["y"], expected)


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_of_processes_runs_programs_and_brings_their_errors_back(cases, method):
    programs, inputs, expected = zip(*cases, strict=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        for result, wanted in zip(pool.map(call, programs, inputs, timeout=100), expected, strict=True):
            np.testing.assert_array_equal(result["y"], wanted)
        with pytest.raises(ValueError, match="input 'x' is missing"):
            pool.submit(programs[1], {}).result(100)


def test_weights_that_wait_in_a_file_are_pickled_too():
    w = np.random.default_rng(0).integers(4, size=(2048, 2048)).astype(np.float32)
    x = w[:4]
    graph = document({"x": x, "w": w}, [("y", "matmul", ["x", "w"])], frozen=["w"])
    data = pickle.dumps(zyxc.compile(graph, budget=0).bind({"w": w}))
    np.testing.assert_array_equal(pickle.loads(data)({"x": x})["y"], x @ w)
    assert len(data) < 1.1 * w.nbytes


def test_a_plan_for_another_machine_stays_one():
    program = zyxc.compile(PRODUCT, target="cpu:aarch64", budget=0)
    twin = pickle.loads(pickle.dumps(program))
    assert repr(twin) == repr(program)
    with pytest.raises(zyxc.Error, match="compile it again here"):
        twin({"x": X, "w": W})
