"""`Program.profile` and `zyxc run --profile` account for each launch of a real call, under its author's names."""

import json
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
from command_line import RefusedError, command
from compiling import MadeUpProfiler, compile_document, document, error
from emulated_gpu import EmulatedGpu
from emulated_machine import machine_with
from onnx import TensorProto, helper, numpy_helper
from profiles import assert_adds_up, launches_by_source, read_trace, trace_of
from saved_files import join_plan, split_plan

import zyxc
from zyxc.compiler.extract import banding
from zyxc.compiler.plan import Transfer
from zyxc.runtime.timeline.active import recordings

rng = np.random.default_rng(0)
ARRAYS = {name: rng.standard_normal((192, 192), np.float32) / 14 for name in ("x", "w1", "w2")}
WEIGHTS = {name: ARRAYS[name] for name in ("w1", "w2")}
MLP = [("h", "matmul", ["x", "w1"]), ("a", "tanh", ["h"]), ("y", "matmul", ["a", "w2"])]
EXPECTED = np.tanh(ARRAYS["x"].astype(float) @ ARRAYS["w1"]) @ ARRAYS["w2"]


def write(graph, file):
    """By name, each node's source as a profile should give it."""
    file.write_text(text := json.dumps(graph, indent=1))
    lines = [line.strip() for line in text.splitlines()]

    def sources(nodes):
        for node in nodes:
            line = 1 + lines.index(f'"name": "{node["name"]}",')
            op = "" if node["op"] in ("loop", "result") else f" ({node['op']})"
            yield node["name"], f"{file}:{line} node {node['name']!r}{op}"
            yield from sources(node.get("attrs", {}).get("body", {}).get("nodes", ()))

    return dict(sources(graph["nodes"]))


def looping(x, w, trips=5):
    body = [{"name": "p", "op": "matmul", "args": ["s", "m"]}, {"name": "t", "op": "tanh", "args": ["p"]}]
    attrs = {"trips": trips, "carried": 1, "body": {"inputs": ["s", "m"], "nodes": body, "outputs": ["t"]}}
    nodes = [("steps", "loop", ["x", "w"], attrs), ("y", "result", ["steps"], {"index": 0})]
    return document({"x": x, "w": w}, nodes) | {"version": 2}


@pytest.fixture(scope="module")
def mlp(tmp_path_factory):
    file = tmp_path_factory.mktemp("profile") / "mlp.json"
    sources = write(document(ARRAYS, MLP, frozen=["w1", "w2"]), file)
    return file, sources, zyxc.compile(file, target="cpu", budget=0).bind(WEIGHTS)


def test_each_launch_is_counted_once_and_goes_to_its_nodes_lines(mlp):
    _, sources, program = mlp
    profile = program.profile({"x": ARRAYS["x"]})
    assert np.array_equal(profile.result["y"], program({"x": ARRAYS["x"]})["y"])
    assert {x.name: x.launches for x in profile.kernels} == Counter(
        x["name"] for x in program.report["kernels"]
    )
    assert launches_by_source(profile, "matmul") == {sources["h"]: 1, sources["y"]: 1}
    assert {line.source for line in profile.lines} == set(sources.values())
    assert_adds_up(profile)
    assert not recordings


def test_the_trace_has_each_task_of_each_launch_once(mlp, tmp_path):
    _, sources, program = mlp
    events = trace_of(program.profile({"x": ARRAYS["x"]}), tmp_path)
    launches = [x for x in events if x["cat"] == "kernel"]
    codes = [program._plan.kernels[step.kernel] for step in program._plan.call.steps]
    assert [(x["name"], x["parent"], x["track"]) for x in launches] == [
        (x.name, "plan", "caller") for x in codes
    ]
    assert [x["args"]["source"] for x in launches] == [sources["h"], sources["y"]]
    tasks = [(x["name"], x["args"]["task"]) for x in events if x["cat"] == "task"]
    assert sorted(tasks) == sorted((x.name, n) for x in codes if x.tasks > 1 for n in range(x.tasks))


def test_a_table_sums_the_rows_that_it_leaves_out(mlp):
    profile = mlp[2].profile({"x": ARRAYS["x"]})
    assert all(kernel.name in str(profile) for kernel in profile.kernels)
    assert profile.table(1).endswith("and 2 more") and "more" not in profile.table(None).splitlines()[-1]
    with pytest.raises(ValueError, match="rows must be"):
        profile.table(-1)


def test_a_cached_plan_gets_the_names_of_the_graph_that_asks_for_it(mlp, tmp_path):
    renamed = [
        ("first", "matmul", ["x", "w1"]),
        ("gate", "tanh", ["first"]),
        ("last", "matmul", ["gate", "w2"]),
    ]
    sources = write(document(ARRAYS, renamed, frozen=["w1", "w2"]), tmp_path / "other.json")
    program = zyxc.compile(tmp_path / "other.json", target="cpu", budget=0)
    assert (program.report["cache"], program.report["hash"]) == ("hit", mlp[2].report["hash"])
    assert {line.source for line in program.profile(ARRAYS).lines} == set(sources.values())


def test_a_saved_plan_keeps_its_lines_and_an_older_one_is_still_timed(mlp, tmp_path):
    _, sources, program = mlp
    program.save(file := tmp_path / "mlp.zyxc", weights=True)
    assert {x.source for x in zyxc.load(file).profile({"x": ARRAYS["x"]}).lines} == set(sources.values())
    header, blobs = split_plan(file.read_bytes())
    del header["plan"]["debug"], header["attachment"]["lines"]
    file.write_bytes(join_plan(header, blobs))
    profile = zyxc.load(file).profile({"x": ARRAYS["x"]})
    assert [line.source for line in profile.lines] == ["(no source)"]
    assert sum(kernel.launches for kernel in profile.kernels) == len(program._plan.call.steps)


def test_the_nodes_of_a_body_keep_their_lines_when_a_saved_plan_is_compiled_again(tmp_path):
    inputs = {"x": ARRAYS["x"], "w": ARRAYS["w1"]}
    sources = write(looping(**inputs), tmp_path / "loop.json")
    program = zyxc.compile(tmp_path / "loop.json", target="cpu", budget=0)
    assert launches_by_source(program.profile(inputs), "matmul") == {sources["p"]: 5}
    program.save(file := tmp_path / "loop.zyxc")
    header, blobs = split_plan(file.read_bytes())
    header["plan"]["convention"] = 0
    file.write_bytes(join_plan(header, blobs))
    assert launches_by_source(zyxc.load(file).profile(inputs), "matmul") == {sources["p"]: 5}


def test_the_command_prints_the_tables_and_writes_the_trace_and_the_outputs(mlp, tmp_path):
    file, sources, _ = mlp
    np.savez(tmp_path / "in.npz", **ARRAYS)
    flags = "--inputs", tmp_path / "in.npz", "--target", "cpu", "--budget", 0, "-o", tmp_path / "out.npz"
    printed = command("run", file, *flags, "--profile", tmp_path / "trace.json").stdout
    assert all(source in printed for source in sources.values())
    assert sum(x["cat"] == "kernel" for x in read_trace(tmp_path / "trace.json")) == 2
    assert error(np.load(tmp_path / "out.npz")["y"], EXPECTED) < 1e-6
    with pytest.raises(RefusedError, match="it is the file that is being read"):
        command("run", file, *flags, "--profile", file)


def test_a_donated_input_is_written_once_at_each_named_size():
    graph = document({"x": np.zeros(1, np.float32)}, [("y", "add", ["x", 1])])
    graph["inputs"][0] |= {"shape": ["n"], "donate": "y"}
    program = compile_document(graph | {"sizes": {"n": {"min": 0, "max": 1 << 20, "typical": 1 << 18}}})
    for length in (0, 3, 1 << 19):
        profile = program.profile({"x": (x := np.zeros(length, np.float32))})
        assert profile.result["y"] is x and np.array_equal(x, np.ones(length))
        assert launches_by_source(profile, "add") == {"node 'y' (add)": 1}


def test_a_call_that_fails_raises_its_own_error():
    inputs = {"x": np.zeros(4, np.float32), "i": np.array([4])}
    with pytest.raises(IndexError, match="node 'y'"):
        compile_document(document(inputs, [("y", "take", ["x", "i"])])).profile(inputs)
    assert not recordings


def test_a_banded_kernel_is_shared_among_its_stages_by_their_work():
    inputs = {"x": np.ones((1013, 20), np.float32), "w1": np.ones((20, 70), np.float32)}
    inputs["w2"] = np.ones((70, 10), np.float32)
    times = MadeUpProfiler(lambda trial: 0.1 if "banded" in trial.code.name else 100)
    with patch.multiple(banding, LEAST_BYTES=1 << 10, LEAST_SAVING=0):
        profile = compile_document(document(inputs, MLP, frozen=["w1", "w2"]), profiler=times).profile(inputs)
    [kernel], lines = profile.kernels, {line.source: line.microseconds for line in profile.lines}
    assert kernel.name.startswith("banded")
    assert lines["node 'h' (matmul)"] / lines["node 'y' (matmul)"] == pytest.approx(20 / 10, rel=1e-3)


def test_a_tripped_guard_shows_both_plans(tmp_path):
    inputs = {
        name: np.ones(shape, np.float32)
        for name, shape in zip("abc", [(256, 256)] * 2 + [(256, 2)], strict=True)
    }
    program = compile_document(document(inputs, [("p", "matmul", ["a", "b"]), ("y", "matmul", ["p", "c"])]))
    assert not any(kernel.as_written for kernel in program.profile(inputs).kernels)
    profile = program.profile({"a": inputs["a"] / 2**80, "b": inputs["b"] * 2**80, "c": inputs["c"] * 2**80})
    assert np.all(profile.result["y"] == 2.0**96) and "guard tripped" in str(profile)
    assert {x.sources for x in profile.kernels if x.as_written} == {
        ("node 'p' (matmul)",),
        ("node 'y' (matmul)",),
    }
    assert "(accuracy guard)" in {line.source for line in profile.lines}
    assert [x["name"] for x in trace_of(profile, tmp_path) if x["cat"] == "plan"] == [
        "plan",
        "plan as written",
    ]
    assert_adds_up(profile)


def profile_of_model(nodes, inputs, weights):
    """Each node is its op, inputs, output, name and attributes."""
    made = [helper.make_node(op, args, [output], name, **attrs) for op, args, output, name, attrs in nodes]
    codes = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in inputs.items()}
    types = [helper.make_tensor_value_info(name, codes[name], x.shape) for name, x in inputs.items()]
    tensors = [numpy_helper.from_array(x, name) for name, x in weights.items()]
    graph = helper.make_graph(made, "g", types, [helper.make_empty_tensor_value_info("y")], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    return zyxc.compile(model.SerializeToString(), target="cpu", budget=0).profile(inputs)


@pytest.mark.parametrize("is_deferred", [False, True])
def test_an_onnx_model_is_told_by_the_names_of_its_nodes(is_deferred):
    """With a shape among its inputs, it has no plan before the call."""
    inputs, weights = {"x": ARRAYS["x"]}, {"w": ARRAYS["w1"]}
    (inputs if is_deferred else weights)["shape"] = np.array([96, 384])
    nodes = [("MatMul", ["x", "w"], "h", "project", {}), ("Reshape", ["h", "shape"], "r", "fold", {})]
    profile = profile_of_model([*nodes, ("Softmax", ["r"], "y", "weigh", {})], inputs, weights)
    assert launches_by_source(profile, "matmul") == {"node 'project' (MatMul)": 1}
    assert "node 'weigh' (Softmax)" in {line.source for line in profile.lines}


def test_the_nodes_that_onnx_runtime_runs_have_a_row(tmp_path):
    nodes = [("Exp", ["x"], "e", "grow", {}), ("Cast", ["e"], "y", "spell", {"to": TensorProto.STRING})]
    with pytest.warns(UserWarning, match="run in ONNX Runtime"):
        profile = profile_of_model(nodes, {"x": ARRAYS["x"][0]}, {})
    assert launches_by_source(profile, "exp") == {"node 'grow' (Exp)": 1}
    assert launches_by_source(profile, "Cast") == {"node 'spell' (Cast)": 1}
    assert [x["parent"] for x in trace_of(profile, tmp_path) if x["name"] == "ONNX Runtime"] == ["call"]
    assert_adds_up(profile)


def test_a_plan_for_two_devices_has_its_kernels_on_both_and_its_transfers(tmp_path):
    inputs = {"x": ARRAYS["x"][:8]}
    graph = document(inputs, [("e", "exp", ["x"]), ("y", "cumulative_sum", ["e"], {"axis": 1})])
    for entry, device in zip([*graph["inputs"], *graph["nodes"]], ("cpu", "cuda", "cpu"), strict=True):
        entry["device"] = device
    with machine_with(EmulatedGpu()):
        program = zyxc.compile(graph, target=["cpu", "cuda"], budget=0, server="embedded")
        profile = program.profile(inputs)
    assert error(profile.result["y"], np.exp(inputs["x"].astype(float)).cumsum(1)) < 1e-6
    kernels = {(x.device, x.sources) for x in profile.kernels if x.kind == "kernel"}
    assert kernels == {("cuda", ("node 'e' (exp)",)), ("cpu", ("node 'y' (cumulative_sum)",))}
    transfers = sum(isinstance(step, Transfer) for step in program._plan.call.steps)
    assert sum(x.launches for x in profile.kernels if x.kind == "transfer") == transfers > 0
    tracks = {(x["cat"], x["track"]) for x in trace_of(profile, tmp_path)}
    assert tracks >= {("kernel", "GPU"), ("transfer", "GPU"), ("kernel", "caller")}


def test_a_loop_on_the_gpu_holds_its_launches(tmp_path):
    inputs = {"x": ARRAYS["x"][:4, :4], "w": ARRAYS["w1"][:4, :4]}
    profile = compile_document(looping(**inputs, trips=3), "cuda:sm_90").profile(inputs)
    [driver] = (kernel for kernel in profile.kernels if kernel.kind == "driver")
    assert launches_by_source(profile, "matmul") == {"node 'p' (matmul)": 3}
    products = [x for x in trace_of(profile, tmp_path) if "matmul" in x.get("args", {}).get("ops", "")]
    assert [(x["track"], x["parent"]) for x in products] == [("GPU", driver.name)] * 3
    assert_adds_up(profile)
