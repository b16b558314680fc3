"""Each schedule of maps, reductions, scans, sorts and scatters is right on the emulated GPU."""

import numpy as np
import pytest
from compiling import compile_document, document, error, evaluate
from emulated_gpu import GUARDS, ORDERS, EmulatedGpu
from named_size_cases import Case

from bench.gpu.schedules import under_each_schedule
from zyxc.compiler.backends.cuda import backend, map_kernel, window_kernel
from zyxc.compiler.backends.cuda.emit import writer


def each_schedule(graph, first_orders=1):
    """The first comes once for each of that many orders of warps."""
    gpu = EmulatedGpu()
    for pick, program in enumerate(
        under_each_schedule(lambda: compile_document(graph, "cuda:sm_90", gpu=gpu))
    ):
        for turn in [pick] if pick else range(first_orders):
            gpu.order, gpu.guard = ORDERS[turn % 3], GUARDS[turn % 2]
            yield program


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def integers(low, high, *shape, dtype=np.int64):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def results_of(nodes):
    return [name for name, *_ in nodes if all(name not in args for _, _, args, *_ in nodes)]


def assert_agree(actual, expected, tolerance):
    for name, wanted in expected.items():
        if tolerance and wanted.dtype.kind == "f":
            assert error(actual[name], wanted) < tolerance, name
        else:
            np.testing.assert_array_equal(actual[name], wanted, name)


def check(inputs, nodes, tolerance=1e-6, first_orders=1):
    """Compares every node that nothing reads with the reference. Returns the schedules that ran, as text."""
    graph, schedules = document(inputs, nodes, results_of(nodes)), []
    expected = evaluate(graph, inputs)
    for program in each_schedule(graph, first_orders):
        assert_agree(program(inputs), expected, tolerance)
        schedules += [kernel["schedule"] for kernel in program.report["kernels"]]
    return "\n".join(schedules)


def test_maps_with_tails_borders_and_lookups():
    inputs = {
        "long": normal(2051),
        "rows": normal(37, 68),
        "bias": normal(68),
        "half": normal(2061, dtype=np.float16),
        "bytes": integers(0, 99, 4115, dtype=np.uint8),
        "ids": integers(-37, 37, 50),
    }
    nodes = [
        ("doubled", "add", ["long", "long"]),
        ("biased", "add", ["rows", "bias"]),
        ("squared", "multiply", ["half", "half"]),
        ("wrapped", "multiply", ["bytes", "bytes"]),
        ("whole_border", "pad", ["rows"], {"pad_width": [[1, 2], [4, 8]]}),
        ("odd_border", "pad", ["rows"], {"pad_width": [[0, 0], [3, 1]]}),
        ("taken_rows", "take", ["rows", "ids"], {"axis": 0}),
        ("taken_columns", "take", ["rows", "ids"], {"axis": 1}),
    ]
    schedules = check(inputs, nodes, tolerance=0)
    assert all(f"vectors of {lanes}" in schedules for lanes in (1, 4, 8, 16))


def test_transposes():
    inputs = {"a": normal(3, 131, 70), "b": normal(70, 131), "c": normal(64, 96, dtype=np.float16)}
    nodes = [
        ("t", "matrix_transpose", ["a"]),
        ("y", "subtract", ["t", "b"]),
        ("z", "matrix_transpose", ["c"]),
    ]
    schedules = check(inputs, nodes, tolerance=0)
    assert "32 x 32" in schedules and "64 x 64" in schedules


def test_transposes_of_short_axes_and_maps_that_cannot_use_vectors(monkeypatch):
    monkeypatch.setattr(map_kernel, "BUSY_THREADS", 256)
    inputs = {"planes": normal(3, 300), "pixels": normal(2, 70, 6), "maps": normal(40, 49), "x": normal(1100)}
    nodes = [(f"of_{name}", "matrix_transpose", [name]) for name in ("planes", "pixels", "maps")]
    schedules = check(inputs, [*nodes, ("reversed", "flip", ["x"])], tolerance=0, first_orders=len(ORDERS))
    assert all(x in schedules for x in ("256 x 3 tiles", "6 x 96 tiles", "49 x 40 tiles", "4 elements each"))


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_of_short_long_and_odd_rows(axis):
    inputs = {
        "short": normal(131, 5),
        "even": normal(20, 200),
        "odd": normal(3, 1031),
        "long": normal(2, 9000),
    }
    inputs = {name: np.ascontiguousarray(np.moveaxis(x, 1, axis)) for name, x in inputs.items()}
    schedules = check(inputs, [(f"of_{name}", "softmax", [name], {"axis": axis}) for name in inputs])
    assert "in registers" in schedules and ("row" if axis else "column") in schedules


def test_reductions_over_several_axes_and_of_integers():
    inputs = {"x": normal(5, 6, 44), "line": normal(4099), "n": integers(-99, 99, 70, 36, dtype=np.int8)}
    nodes = [
        ("by_channel", "var", ["x"], {"axis": [0, 2]}),
        ("middle", "min", ["x"], {"axis": 1}),
        ("spread", "logsumexp", ["line"]),
        ("highest", "max", ["n"], {"axis": 1}),
        ("total", "sum", ["n"], {"axis": 0}),
    ]
    check(inputs, nodes)


def test_windows_that_slide_along_memory(monkeypatch):
    monkeypatch.setattr(window_kernel, "_LEAST_RESULTS", 0)
    inputs = {
        "x": normal(1, 3, 45, 52),
        "filters": normal(3, 1, 3, 3),
        "half": normal(2, 2100, dtype=np.float16),
    }
    nodes = [
        ("strided", "max_pool2d", ["x"], {"kernel_size": 3, "stride": 2, "padding": 1}),
        ("overlapping", "avg_pool2d", ["x"], {"kernel_size": 3, "stride": 1, "padding": 1}),
        ("depthwise", "conv2d", ["x", "filters"], {"padding": 1, "groups": 3}),
        ("apart", "max_pool2d", ["x"], {"kernel_size": 2}),
        ("along_a_line", "max_pool1d", ["half"], {"kernel_size": 5, "stride": 1}),
    ]
    schedules = check(inputs, nodes, first_orders=len(ORDERS))
    assert all(f"windows of {x} tiles" in schedules for x in ("23 x 26", "15 x 52", "699"))
    assert "1 threads, vectors of 2" in schedules


def test_argmax_finds_the_first_nan_or_else_the_first_of_equals():
    x = integers(0, 9, 40, 300, dtype=np.float32)
    x[3], x[:, 4], x[7, [299, 130]], x[[39, 17], 8] = -np.inf, -np.inf, np.nan, np.nan
    nodes = [(f"{op}{axis}", op, ["x"], {"axis": axis}) for op in ("argmax", "argmin") for axis in (0, 1)]
    check({"x": x}, nodes)


def test_a_long_sum_that_is_not_split_stays_accurate():
    case = Case({"n": (1, 16, 1 << 20)}, {"x": ["n", 2]}, [("y", "sum", ["x"], {"axis": 0})])
    x = np.full((1 << 17, 2), 0.1, np.float32)
    for program in each_schedule(case.document()):
        assert error(program({"x": x})["y"], x.astype(np.float64).sum(axis=0)) < 1e-6


def test_a_misaligned_operand_gives_the_bits_of_an_aligned_one():
    x = normal(6 * 264)
    inputs, nodes = {"x": x, "shifted": np.concatenate([x[:1], x])}, []
    nodes.append(("y", "slice", ["shifted"], {"axis": 0, "start": 1}))
    ops = [("softmax", {"axis": 1}), ("sum", {"axis": 0}), ("cumulative_sum", {"axis": 1}), ("exp", {})]
    for source in "xy":
        nodes.append((f"{source}s", "reshape", [source], {"shape": [6, 264]}))
        nodes += [(f"{source}_{op}", op, [f"{source}s"], attrs) for op, attrs in ops]
    graph = document(inputs, nodes, results_of(nodes))
    for program in each_schedule(graph):
        results = program(inputs)
        assert_agree(results, evaluate(graph, inputs), 1e-6)
        assert all(np.array_equal(results[f"x_{op}"], results[f"y_{op}"]) for op, _ in ops)


def test_scans():
    inputs = {"x": normal(3, 4500), "y": normal(130, 37), "n": integers(-3, 4, 5, 70, dtype=np.int32)}
    inputs["growing"] = np.array([0.0, *[1e30] * 99], np.float32)
    nodes = [
        ("long", "cumulative_sum", ["x"], {"axis": 1}),
        ("rows", "cumulative_sum", ["y"], {"axis": 1}),
        ("columns", "cumulative_sum", ["y"], {"axis": 0}),
        ("wrapping", "cumulative_prod", ["n"], {"axis": 1}),
        ("zeros", "cumulative_prod", ["growing"]),
    ]
    assert "1024 threads" in check(inputs, nodes)


def test_sorts_are_stable_within_a_tile_and_across_tiles():
    long = integers(0, 300, 2, 5003, dtype=np.float32)
    long[:, ::97] = np.nan
    inputs = {
        "long": long,
        "x": integers(0, 5, 70, 11, dtype=np.int8),
        "tile": normal(2048, dtype=np.float64),
    }
    nodes = [
        ("of_long", "argsort", ["long"]),
        ("rows", "argsort", ["x"], {"descending": True}),
        ("columns", "argsort", ["x"], {"axis": 0}),
        ("of_tile", "argsort", ["tile"]),
    ]
    check(inputs, nodes)


@pytest.mark.parametrize("op", ["scatter", "scatter_add"])
def test_scatters_apply_repeated_indices_in_order(op):
    inputs = {"ids": integers(-40, 40, 7, 11), "table": integers(0, 9, 40, 136, dtype=np.float32)}
    inputs |= {
        "line": integers(0, 9, 300, dtype=np.float16),
        "items": integers(0, 9, 7, 11, dtype=np.float16),
    }
    inputs |= {"few": np.zeros(5, np.float16), "bins": inputs["ids"] % 5}
    inputs |= {"rows": integers(0, 9, 7, 11, 136, dtype=np.float32)}
    inputs |= {"columns": integers(0, 9, 40, 7, 11, dtype=np.float32)}
    nodes = [
        ("by_row", op, ["table", "ids", "rows"]),
        ("by_column", op, ["table", "ids", "columns"], {"axis": 1}),
        ("by_item", op, ["line", "ids", "items"]),
        ("into_few", op, ["few", "bins", "items"]),
    ]
    check(inputs, nodes, tolerance=0)


def test_blocks_that_take_several_shares_with_64_bit_indices(monkeypatch):
    """As in a kernel over billions of elements."""
    monkeypatch.setattr(writer, "_NARROW", 0)
    monkeypatch.setattr(writer, "MOST_BLOCKS", 2)
    monkeypatch.setattr(backend, "MOST_BLOCKS", 2)
    nodes = [
        ("rows", "argmax", ["x"], {"axis": 1}),
        ("columns", "sum", ["x"], {"axis": 0}),
        ("turned", "matrix_transpose", ["x"]),
        ("running", "cumulative_sum", ["x"], {"axis": 1}),
        ("order", "argsort", ["x"]),
        ("added", "scatter_add", ["x", "ids", "x"]),
    ]
    check({"x": normal(19, 332), "ids": integers(0, 19, 19)}, nodes)


def test_named_sizes_from_nothing_to_several_blocks():
    nodes = [
        ("rows", "sum", ["x"], {"axis": 1}),
        ("columns", "var", ["x"], {"axis": 0}),
        ("turned", "matrix_transpose", ["x"]),
        ("scaled", "multiply", ["x", "scale"]),
        ("running", "cumulative_sum", ["x"], {"axis": 1}),
        ("order", "argsort", ["x"]),
    ]
    case = Case(
        {"m": (1, 40, 99), "n": (0, 64, 5000)}, {"x": ["m", "n"], "scale": ["n"]}, nodes, results_of(nodes)
    )
    graph = case.document()
    for program in each_schedule(graph):
        for m, n in [(1, 0), (1, 1), (40, 64), (35, 67), (2, 2050)]:
            inputs = {"x": normal(m, n), "scale": normal(n)}
            assert_agree(program(inputs), evaluate(graph, inputs, {"m": m, "n": n}), 1e-6)
