"""NVIDIA's compiler takes every kernel, each by itself."""

import json

import pytest
from compiling import SAMPLES
from cuda.bindings import nvrtc
from op_cases import op_cases
from random_graphs import RandomGraph

import zyxc


def assert_builds(graph):
    program = zyxc.compile(graph, target="cuda:sm_90")
    assert {(kernel["device"], kernel["cost"]) for kernel in program.report["kernels"]} <= {
        ("cuda", "estimated")
    }
    for code in program._plan.kernels:
        _, unit = nvrtc.nvrtcCreateProgram(code.source.encode(), f"{code.name}.cu".encode(), 0, [], [])
        [status] = nvrtc.nvrtcCompileProgram(unit, 1, [b"--gpu-architecture=sm_90"])
        log = b" " * nvrtc.nvrtcGetProgramLogSize(unit)[1]
        nvrtc.nvrtcGetProgramLog(unit, log)
        assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
        assert nvrtc.nvrtcGetCUBINSize(unit)[1] > 0
        nvrtc.nvrtcDestroyProgram(unit)


@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.json")), ids=lambda path: path.stem)
def test_the_samples_build_for_sm_90(path):
    assert_builds(json.loads(path.read_text()))


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_build(seed):
    assert_builds(RandomGraph(seed).document)


@pytest.mark.parametrize("op", ["astype", "floor_divide", "remainder", "pow", "nextafter", "argmax"])
def test_the_ops_with_helpers_build_in_each_dtype(op):
    cases = {
        (case.expected.dtype, *(x.dtype for x in case.inputs.values()))[:2]: case
        for case in op_cases()
        if case.op == op
    }
    for case in list(cases.values())[:: len(cases) // 13 or 1]:
        assert_builds(case.document)
