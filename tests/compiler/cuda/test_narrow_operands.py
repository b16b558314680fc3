"""Products of 8-bit integers and of quantised weights are exact on the emulated GPU, and their weights stay narrow."""

import re
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from compiling import compile_document, document
from network_cases import quantized_blocks

from bench.gpu.schedules import under_each_schedule
from zyxc.compiler.backends.cuda import nvrtc

TARGET = "cuda:sm_90"
SIGNS = list(product(["int8", "uint8"], repeat=2))


def each_schedule(graph):
    """Each program, with the schedule of its last matmul."""
    for program in under_each_schedule(partial(compile_document, graph, TARGET)):
        yield program, [k["schedule"] for k in program.report["kernels"] if k["kind"] == "contraction"][-1]


def extreme(dtype, *shape):
    """Its first row and column hold the lowest value, and its last the highest."""
    limits = np.iinfo(dtype)
    x = np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)
    x[0] = x[:, 0] = limits.min
    x[-1] = x[:, -1] = limits.max
    return x


def widened(op, **attrs):
    casts = [(f"wide {name}", "astype", [name], {"dtype": "int32"}) for name in "ab"]
    return [*casts, ("y", op, ["wide a", "wide b"], attrs)]


def built(program):
    code = next(code for code in program._plan.kernels if code.name.startswith("contraction"))
    return nvrtc.build(code.source, code.name, "sm_80")


@pytest.mark.parametrize(
    ("left", "right", "m", "k", "n", "frozen"),
    [
        ("uint8", "int8", 35, 144, 48, "b"),
        ("int8", "uint8", 19, 131, 37, ""),
        ("int8", "int8", 1, 600, 40, ""),
        ("uint8", "uint8", 24, 70, 3, "b"),
    ],
)
def test_products_of_bytes_are_exact_with_any_signs(left, right, m, k, n, frozen):
    x = {"a": extreme(left, m, k), "b": extreme(right, k, n)}
    for program, schedule in each_schedule(document(x, widened("matmul"), frozen=frozen)):
        assert "dp4a" in schedule or "tiles" not in schedule
        assert program._plan.gpu_prepared_bytes < 2 * x["b"].nbytes + 512
        np.testing.assert_array_equal(program(x)["y"], x["a"].astype(np.int64) @ x["b"], schedule)


def test_a_cast_that_changes_a_sign_is_no_mere_widening():
    x = {"signed": extreme("int8", 16, 48), "b": extreme("int8", 48, 16)}
    graph = document(x, [("a", "astype", ["signed"], {"dtype": "uint16"}), *widened("matmul")])
    expected = x["signed"].astype(np.uint16).astype(np.int64) @ x["b"]
    np.testing.assert_array_equal(compile_document(graph, TARGET)(x)["y"], expected)


def test_a_convolution_of_bytes_is_exact():
    x = {"a": extreme("uint8", 2, 16, 7, 6), "b": extreme("int8", 24, 16, 3, 3)}
    expected = torch.nn.functional.conv2d(
        *(torch.from_numpy(each).double() for each in x.values()), padding=1
    )
    for program, schedule in each_schedule(document(x, widened("conv2d", padding=1), frozen="b")):
        assert "dp4a" in schedule
        assert program._plan.gpu_prepared_bytes < 2 * x["b"].nbytes
        np.testing.assert_array_equal(program(x)["y"], expected)


def test_the_sizes_of_a_product_of_bytes_may_be_named():
    graph = document({"a": extreme("uint8", 1, 1), "b": extreme("int8", 1, 1)}, widened("matmul"))
    graph["inputs"][0]["shape"], graph["inputs"][1]["shape"] = ["m", "k"], ["k", 24]
    graph["sizes"] = {"m": {"min": 1, "max": 50, "typical": 16}, "k": {"min": 1, "max": 300, "typical": 64}}
    for program, schedule in each_schedule(graph):
        assert "dp4a" in schedule
        for m, k in [(1, 1), (16, 64), (50, 131)]:
            x = {"a": extreme("uint8", m, k), "b": extreme("int8", k, 24)}
            np.testing.assert_array_equal(program(x)["y"], x["a"].astype(np.int64) @ x["b"])


@pytest.mark.parametrize(("left", "right"), SIGNS)
def test_nvrtc_builds_the_instruction_of_each_pair_of_signs(left, right):
    x = {"a": np.empty((1024, 1024), left), "b": np.empty((1024, 1024), right)}
    kernel = built(compile_document(document(x, widened("matmul"), frozen="b"), TARGET))
    types = ".".join({"int8": "s32", "uint8": "u32"}[dtype] for dtype in (left, right))
    assert set(re.findall(r"dp4a\.(\w+\.\w+)", kernel.ptx)) == {types}
    assert re.search(r"cp\.async\.cg.* 16,", kernel.ptx)
    assert not kernel.spilled_bytes and ".local" not in kernel.ptx


def quantized_layer(rows, depth, columns, bits, block, zero_points=None, rounds=False):
    """A graph, its weights, and the matrix that they stand for. Whole scales keep its sums exact."""
    (words, scales, *zeros), matrix = quantized_blocks(depth, columns, bits, block, "float16", zero_points)
    k, n = np.indices((depth, columns))
    whole = np.ceil(scales.astype(np.float32))
    matrix = np.rint(matrix / scales[n // 16, k // block, n % 16]) * whole[n // 16, k // block, n % 16]
    weights = dict(zip("qsz", [words, whole.astype(scales.dtype), *zeros], strict=False))
    attrs = {"shape": [depth, columns], "bits": bits, "block": block, "rounds": rounds}
    nodes = [("w", "dequantize", list(weights), attrs), ("y", "matmul", ["x", "w"])]
    graph = document(weights | {"x": np.empty((1, depth), np.float32)}, nodes, frozen=weights)
    graph["inputs"][-1]["shape"][0] = rows
    return graph, weights, matrix


def on_the_grid(rows, depth):
    """Rounding to 8 bits leaves these as they are."""
    return 127 * np.random.default_rng(0).integers(-1, 2, (rows, depth)).astype(np.float32)


def test_a_product_with_quantised_weights_reads_them_in_place():
    graph, weights, matrix = quantized_layer(3, 200, 37, 8, 16, "uint8", rounds=True)
    x = on_the_grid(3, 200)
    for program, schedule in each_schedule(graph):
        stored = program._plan.gpu_prepared_bytes + program._plan.call.gpu_arena_bytes
        assert stored < matrix.size * 2 + x.nbytes
        np.testing.assert_array_equal(program(weights | {"x": x})["y"], x @ matrix, schedule)


def test_the_rows_of_a_product_with_quantised_weights_may_be_named():
    graph, weights, matrix = quantized_layer("m", 45, 20, 4, 12, "uint8")
    graph["sizes"] = {"m": {"min": 1, "max": 50, "typical": 8}}
    for program, _ in each_schedule(graph):
        for x in (on_the_grid(rows, 45) for rows in (1, 8, 35)):
            np.testing.assert_array_equal(program(weights | {"x": x})["y"], x @ matrix)


@pytest.mark.parametrize("rows", [1, 512])
def test_the_words_of_quantised_weights_are_loaded_in_vectors_along_their_panels(rows):
    program = compile_document(quantized_layer(rows, 1024, 1024, 4, 32)[0], TARGET)
    [kernel] = program.report["kernels"]
    assert {"dequantize", "matmul"} <= set(kernel["ops"]) and not program.report["prepare"]
    [code] = program._plan.kernels
    [words] = re.findall(r"void __launch_bounds__.*const unsigned int\* (in\d)", code.source)
    assert f"load_pack<4>({words} + " in code.source and f"{words}[" not in code.source
    assert not built(program).spilled_bytes
