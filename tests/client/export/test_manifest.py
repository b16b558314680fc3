"""The files of `--emit` are all that it takes to run a plan."""

import json
import re
from ctypes import CFUNCTYPE, c_int64, c_void_p, cast

import numpy as np
import pytest
from command_line import RefusedError, command
from compiling import compile_document

from tests.client.export.test_export import WEIGHTS, embedding, rng, tokens
from tests.compiler.test_control_flow import graph, halving, lookup, node
from zyxc.runtime.memory import aligned_bytes
from zyxc.runtime.native.loader import Library, build_object

KERNEL = CFUNCTYPE(None, c_void_p, c_int64, c_void_p)
FORK = CFUNCTYPE(None, c_void_p, KERNEL, c_int64, c_void_p)


def emit(program, folder):
    program.save(folder / "plan.zyxc", weights=True)
    command("compile", folder / "plan.zyxc", "--emit", folder)
    return json.loads((folder / "manifest.json").read_text())


def run_emitted(program, folder, inputs, sizes=None):
    """The outputs by name, and the checks' scalars, as docs/reference/cli.md says to get them."""
    manifest, libraries = emit(program, folder), []
    symbols = {x["symbol"]: sizes[x["name"]] for x in manifest["sizes"]}
    stored = np.fromfile(folder / "weights.bin", np.uint8)
    weights = aligned_bytes(len(stored))
    weights[:] = stored

    def value(size):
        return eval(str(size), dict(symbols))

    outputs = {x["name"]: np.empty([*map(value, x["shape"])], x["dtype"]) for x in manifest["outputs"]}
    checks = np.zeros(len(manifest["checks"]), np.uint64)
    memory = {
        "input": [
            weights[x["value"]["offset"] :] if x["value"] else inputs[x["name"]] for x in manifest["inputs"]
        ],
        "output": list(outputs.values()),
        "check": checks[:, None],
        "constant": [weights[manifest["constants_offset"] :]],
        "prepared": [aligned_bytes(manifest["prepared_bytes"]["cpu"])],
    }

    @FORK
    def fork(_, kernel, tasks, args):
        scratch = aligned_bytes(value(launch["scratch_bytes"]))
        for task in reversed(range(tasks)):
            kernel(args, task, scratch.ctypes.data)

    def load(x):
        binary = build_object((folder / x["file"]).read_text(), program._plan.target)
        libraries.append(Library(binary, x["kernel"]))
        return libraries[-1].address(x["kernel"])

    def address(x):
        if x["space"] in ("size", "kernel"):
            return load(x) if "kernel" in x else value(x["value"])
        return memory[x["space"]][x.get("position", 0)].ctypes.data + value(x.get("offset", 0))

    memory["runtime"] = [np.array([cast(fork, c_void_p).value])]
    for stage in (manifest["prepare"], manifest["call"]):
        memory["arena"] = [aligned_bytes(value(stage["arena_bytes"]["cpu"]))]
        for launch in stage["launches"]:
            args = np.array([address(x) for x in launch["arguments"]], np.int64)
            fork(None, KERNEL(load(launch)), value(launch["tasks"]), args.ctypes.data)
    return outputs, checks


def assert_runs(program, folder, inputs, sizes=None):
    outputs, _ = run_emitted(program, folder, inputs, sizes)
    np.testing.assert_array_equal(outputs["y"], program(inputs)["y"], strict=True)


def test_weights_and_private_constants_come_with_the_sources(tmp_path):
    assert_runs(embedding().bind(WEIGHTS), tmp_path, {"tokens": tokens(70)}, {"n": 70})
    assert re.fullmatch(r"\d+\.\d+\.\d+", json.loads((tmp_path / "manifest.json").read_text())["llvm"])


def test_the_name_of_a_size_enters_no_expression(tmp_path):
    sizes = {"max": 3, "a - b": 5}
    ranges = {name: {"min": 1, "typical": 999, "max": 9999} for name in sizes}
    program = compile_document(graph({"x": ("float32", list(sizes))}, node("y", "exp", "x"), **ranges))
    assert_runs(program, tmp_path, {"x": rng.random((3, 5), np.float32)}, sizes)


def test_a_driver_runs_its_kernels_through_the_callers_function(tmp_path):
    inputs = {"x": rng.uniform(1, 99, (40, 40)), "m": rng.uniform(0, 0.03, (40, 40))}
    assert_runs(compile_document(halving()), tmp_path, inputs)


def test_a_fault_has_a_name(tmp_path):
    _, checks = run_emitted(
        compile_document(lookup()), tmp_path, {"x": np.ones(5, np.float32), "at": np.array(7)}
    )
    faults = json.loads((tmp_path / "manifest.json").read_text())["faults"]
    assert (faults[checks[0] - 1], *checks[1:]) == ("index", 7, 5)


def test_another_programs_manifest_is_not_replaced(tmp_path):
    program = compile_document(lookup())
    assert emit(program, tmp_path) == emit(program, tmp_path)
    (tmp_path / "manifest.json").write_text('{"name": "site"}')
    with pytest.raises(RefusedError, match="did not write"):
        emit(program, tmp_path)
    assert (tmp_path / "manifest.json").read_text() == '{"name": "site"}'


def test_a_saved_cuda_plan_has_grids_and_blocks(tmp_path):
    manifest = emit(embedding("cuda:sm_90"), tmp_path)
    launches = [launch for launch in manifest["call"]["launches"] if "grid" in launch]
    assert manifest["cuda"] == "sm_90" and launches
    for launch in launches:
        assert "__global__" in (tmp_path / launch["file"]).read_text()
        assert eval(str(launch["grid"][0]), {"s0": 200}) > 0 and launch["block"][0] % 32 == 0
