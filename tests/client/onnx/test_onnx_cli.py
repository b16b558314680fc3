"""ONNX models on the command line."""

import numpy as np
import onnx
import pytest
from service_harness import Shell, assert_refused

WEIGHT = np.arange(80, dtype=np.float32).reshape(8, 10)
FLAGS = ("--budget", 0, "--server", "embedded")


@pytest.fixture
def shell(parse, tmp_path):
    model = parse("g (float[rows, 8] x) => (float[rows, 10] y) { y = MatMul (x, w) }", w=WEIGHT)
    onnx.save(model, tmp_path / "model.onnx")
    with Shell(tmp_path) as shell:
        yield shell


def test_a_saved_plan_carries_the_weights_and_the_range(shell):
    shell.ok("compile", "model.onnx", "--size", "rows=2:3:5", "-o", "plan.zyxc", *FLAGS)
    (shell.folder / "model.onnx").unlink()
    np.save(shell.folder / "x.npy", np.eye(4, 8, dtype=np.float32))
    shell.ok("run", "plan.zyxc", "--inputs", "x=x.npy", "-o", "out.npz")
    np.testing.assert_array_equal(np.load(shell.folder / "out.npz")["y"], WEIGHT[:4])
    assert_refused(shell.run("run", "plan.zyxc", "--random", "--size", "rows=6"), "from 2 to 5")
    assert_refused(shell.run("run", "plan.zyxc", "--random", "--size", "rows=1:2:9"), "a saved plan")


def test_a_model_is_run_and_explained_directly(shell):
    assert "float32[7, 10]" in shell.ok("run", "model.onnx", "--random", "--size", "rows=7", *FLAGS)
    assert "node 'y' (MatMul)" in shell.ok("explain", "model.onnx", "--size", "rows=7", *FLAGS)


def test_a_model_runs_with_the_shape_that_an_input_gives_but_has_no_one_plan(shell, parse):
    model = parse("g (float[n, 6] x, int64[2] shape) => (float[?, ?] y) { y = Reshape (x, shape) }")
    onnx.save(model, shell.folder / "model.onnx")
    np.savez(shell.folder / "all.npz", x=np.ones((2, 6), np.float32), shape=[3, 4])
    np.savez(shell.folder / "some.npz", shape=[-1, 2])
    assert "float32[3, 4]" in shell.ok("run", "model.onnx", "--inputs", "all.npz", *FLAGS)
    assert "float32[3, 2]" in shell.ok("run", "model.onnx", "--inputs", "some.npz", "--random", *FLAGS)
    assert_refused(shell.run("run", "model.onnx", "--random", *FLAGS), "input 'shape'")
    assert_refused(shell.run("compile", "model.onnx", "-o", "plan.zyxc", *FLAGS), "input 'shape'")
