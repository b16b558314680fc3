"""Reductions, scans and histograms that are shared among blocks give the same, right bits in every order of blocks."""

import numpy as np
import pytest
from compiling import compile_document, document, error, evaluate
from emulated_gpu import GUARDS, ORDERS, EmulatedGpu
from emulated_kernels import POISON, load_kernels
from named_size_cases import Case

from zyxc.compiler.backends.cuda import nvrtc
from zyxc.compiler.backends.cuda.emit import teams

RANDOM = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def splitting_small_arrays(monkeypatch):
    monkeypatch.setattr(teams, "_SPLIT_MICROSECONDS", 0)


def check(graph, *cases, split):
    """Each case is inputs and sizes. `split` kernels must be shared among blocks, and they build for both GPUs."""
    gpu = EmulatedGpu()
    program = compile_document(graph, "cuda:sm_90", gpu=gpu)
    shared = {kernel["name"] for kernel in program.report["kernels"] if "across" in kernel["schedule"]}
    assert len(shared) == split
    for inputs, sizes in cases:
        results = []
        for number, gpu.order in enumerate(ORDERS):
            gpu.guard = GUARDS[number % 2]
            results.append(program(inputs))
        for name, wanted in evaluate(graph, inputs, sizes).items():
            assert len({each[name].tobytes() for each in results}) == 1, name
            assert error(results[0][name], wanted) <= (1e-6 if wanted.dtype.kind == "f" else 0), name
    code = next(code for code in program._plan.kernels if code.name in shared)
    for architecture in ("sm_80", "sm_90"):
        assert not nvrtc.build(code.source, code.name, architecture).spilled_bytes
    return results[0]


def outputs(nodes):
    return [name for name, *_ in nodes]


def test_reductions_with_few_results():
    ties = RANDOM.integers(0, 9, (2, 9001)).astype(np.float32)
    ties[1, [8500, 4100]] = np.nan
    inputs = {"ties": ties, "tall": RANDOM.random((1500, 12), np.float32)}
    nodes = [("first", "argmax", ["ties"], {"axis": 1}), ("means", "mean", ["tall"], {"axis": 0})]
    check(document(inputs, nodes, outputs(nodes)), (inputs, None), split=2)


def test_scans_of_few_rows_and_of_columns():
    inputs = {"rows": RANDOM.random((2, 12804), np.float32), "columns": RANDOM.integers(-9, 9, (21, 130))}
    nodes = [
        ("a", "cumulative_sum", ["rows"], {"axis": 1}),
        ("b", "cumulative_sum", ["columns"], {"axis": 0}),
    ]
    check(document(inputs, nodes, outputs(nodes)), (inputs, None), split=2)


def test_histograms_with_one_tile_of_bins_and_with_several():
    count = 5003
    inputs = {"few": np.array([1, 2, 3, 4, 5, -0.0], np.float32), "many": RANDOM.integers(0, 9, 1100)}
    inputs |= {
        "crowded": RANDOM.integers(0, 9, count) ** 2 % 5,
        "spread": RANDOM.integers(-1100, 1100, count),
    }
    inputs |= {"weights": RANDOM.random(count, np.float32), "counts": RANDOM.integers(-9, 9, count)}
    nodes = [
        ("sums", "scatter_add", ["few", "crowded", "weights"]),
        ("totals", "scatter_add", ["many", "spread", "counts"]),
    ]
    results = check(
        document(inputs, nodes, outputs(nodes)), (inputs, None), split=3
    )  # One checks the indices.
    assert np.signbit(results["sums"][-1])


def test_named_sizes_from_nothing_to_more_rows_than_are_split():
    nodes = [("sums", "sum", ["x"], {"axis": 1}), ("running", "cumulative_sum", ["line"])]
    sizes = {"m": (1, 2, 99), "n": (0, 8192, 20000)}
    case = Case(sizes, {"x": ["m", "n"], "line": ["n"]}, nodes, outputs(nodes))
    cases = [
        ({"x": RANDOM.random((m, n), np.float32), "line": RANDOM.random(n, np.float32)}, {"m": m, "n": n})
        for m, n in [(1, 0), (1, 3), (2, 4099), (9, 300)]
    ]
    check(case.document(), *cases, split=2)


def test_a_call_with_one_step_of_work_hands_nothing_from_block_to_block():
    nodes = [
        ("sum", "sum", ["x"]),
        ("histogram", "scatter_add", ["bins", "places", "x"]),
        ("product", "matmul", ["a", "b"]),
    ]
    shapes = {"x": ["n"], "bins": [5], "places": ("int64", ["n"]), "a": [8, "n"], "b": ["n", 8]}
    graph = Case({"n": (0, 1 << 16, 1 << 17)}, shapes, nodes, outputs(nodes)).document()
    program = compile_document(graph, "cuda:sm_90", gpu=EmulatedGpu())
    inputs = {"x": np.arange(3), "bins": np.zeros(5), "a": np.ones((8, 3)), "b": np.ones((3, 8))}
    inputs = {name: x.astype(np.float32) for name, x in inputs.items()} | {"places": np.array([4, 1, 1])}
    results = program(inputs)
    for name, wanted in evaluate(graph, inputs, {"n": 3}).items():
        np.testing.assert_array_equal(results[name], wanted)
    workspaces = [kernel.workspace for kernel in load_kernels(program._plan.kernels)]
    partials = [array.raw for each in workspaces for name, array in each.items() if "partials" in name]
    assert len(partials) >= len(nodes)
    assert all(set(each) == {POISON} for each in partials)


def test_an_unpadded_pool_of_named_sides_builds_without_a_workspace():
    sizes = dict.fromkeys("hw", (3, 40, 400))
    case = Case(sizes, {"x": [1, 2, "h", "w"]}, [("y", "max_pool2d", ["x"], {"kernel_size": 3, "stride": 1})])
    [code] = compile_document(case.document(), "cuda:sm_90")._plan.kernels
    assert "workspace" not in code.source
    assert nvrtc.build(code.source, code.name, "sm_90").cubin
