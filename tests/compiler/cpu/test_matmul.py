"""Each way of generating a matmul is exact on small whole numbers, and none loses a subnormal."""

import numpy as np
import pytest
from compiling import MadeUpProfiler, compile_document, document
from cpu_schedules import compile_choosing
from ml_dtypes import bfloat16

from zyxc.compiler.backends.cpu.core import Core
from zyxc.compiler.kernel.description import Kind
from zyxc.runtime.host.targets import host_target

PLAIN = [("y", "matmul", ["a", "b"])]
LINEAR = [("t", "matrix_transpose", ["b"]), ("p", "matmul", ["a", "t"]), ("y", "subtract", ["p", "c"])]
GRADIENT = [("t", "matrix_transpose", ["a"]), ("y", "matmul", ["t", "b"])]
PAIRED = "paired" if Core.of(host_target()).multiplies_pairs else "tiles"


def compile_as(words, graph, target="cpu"):
    """Compiles a graph with the first schedule for its matmul whose description has these words."""

    def choose(kernel, variants):
        wanted = words if kernel.kind is Kind.CONTRACTION else ""
        return next(variant for variant in variants if wanted in str(variant.schedule))

    return compile_choosing(choose, graph, target)


def whole_numbers(dtype=np.float32, **shapes):
    rng = np.random.default_rng(0)
    return {name: rng.integers(-3, 4, shape).astype(dtype) for name, shape in shapes.items()}


def product(a, b):
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(a.dtype)


@pytest.mark.parametrize(
    ("words", "batch", "m", "k", "n", "dtype"),
    [
        ("dot", (), 3, 64, 35, np.float32),
        ("dot", (2,), 11, 131, 67, np.float32),
        ("dot", (), 7, 77, 21, np.float64),
        ("dot", (), 5, 70, 18, np.float16),
        ("dot", (), 101, 67, 3, np.float32),
        ("mirrored", (), 9, 37, 1601, np.float32),
        ("mirrored", (2,), 70, 2101, 149, np.float32),
        ("mirrored", (), 19, 130, 101, np.float64),
        ("packed", (), 170, 1300, 203, np.float32),
    ],
)
def test_a_linear_layer_whose_weights_are_not_frozen(words, batch, m, k, n, dtype):
    x = whole_numbers(dtype, a=(*batch, m, k), b=(*batch, n, k), c=(n,))
    y = compile_as(words, document(x, LINEAR))(x)["y"]
    np.testing.assert_array_equal(y, product(x["a"], x["b"].mT) - x["c"])


@pytest.mark.parametrize("frozen", [(), ("b",)])
def test_few_columns_are_packed_again_for_each_of_a_batch(frozen):
    x = whole_numbers(a=(5, 41, 75), b=(5, 75, 3))
    y = compile_as("dot", document(x, PLAIN, frozen=frozen))(x)["y"]
    np.testing.assert_array_equal(y, product(x["a"], x["b"]))


@pytest.mark.parametrize("words", ["packed by packed", "direct by direct", "direct by packed"])
def test_panels_share_the_layers_of_a_transposed_left_operand(words):
    x = whole_numbers(a=(530, 301), b=(530, 421))
    y = compile_as(words, document(x, GRADIENT))(x)["y"]
    np.testing.assert_array_equal(y, product(x["a"].T, x["b"]))


@pytest.mark.parametrize("words", ["dot", "mirrored", "packed"])
def test_named_rows_and_depth_may_be_anything_in_their_range(words):
    graph = document(whole_numbers(a=(1, 1), b=(1, 1), c=(203,)), LINEAR)
    graph["inputs"][0]["shape"], graph["inputs"][1]["shape"] = ["m", ["*", 2, "k"]], [203, ["*", 2, "k"]]
    graph["sizes"] = {"m": {"min": 1, "max": 20, "typical": 8}, "k": {"min": 0, "max": 1500, "typical": 64}}
    program = compile_as(words, graph)
    for m, k in [(1, 0), (20, 2), (7, 130), (17, 3000)]:
        x = whole_numbers(a=(m, k), b=(203, k), c=(203,))
        np.testing.assert_array_equal(program(x)["y"], product(x["a"], x["b"].T) - x["c"])


def test_an_infinity_reaches_only_its_own_row_and_column_of_dot_products():
    x = whole_numbers(a=(5, 67), b=(19, 67), c=(19,))
    x["a"][4, 66] = x["b"][18, 0] = np.inf
    with np.errstate(invalid="ignore"):
        expected = (x["a"][:, None] * x["b"]).sum(-1) - x["c"]
    np.testing.assert_array_equal(compile_as("dot", document(x, LINEAR))(x)["y"], expected)


@pytest.mark.parametrize("frozen", [(), ("b",)])
def test_bfloat16_keeps_subnormal_operands_products_and_sums(frozen):
    x = whole_numbers(bfloat16, a=(37, 150), b=(150, 83))
    program = compile_as(PAIRED, document(x, PLAIN, frozen=frozen))
    for left, right in [(0, 0), (-56, -55), (-60, -60), (-66, -66), (-131, 40), (40, -131), (-126, -5)]:
        a, b = (
            (x[name].astype(np.float64) * 2.0**e).astype(bfloat16) for name, e in (("a", left), ("b", right))
        )
        np.testing.assert_array_equal(program({"a": a, "b": b})["y"], product(a, b))

    # Each of these is the only term of its sum, in a corner of operands that are otherwise ordinary.
    for row, step, column in [(0, 0, 0), (36, 149, 82), (20, 77, 50)]:
        for left, right in [(2.0**-130, 2.0**10), (2.0**10, -(2.0**-130)), (2.0**-64, 2.0**-64)]:
            a, b = x["a"].copy(), x["b"].copy()
            a[row] = 0
            a[row, step], b[step, column] = left, right
            assert float(program({"a": a, "b": b})["y"][row, column]) == left * right

    # Two normal products whose difference is subnormal.
    a, b = np.zeros_like(x["a"]), np.zeros_like(x["b"])
    a[5, :2] = np.array([129, -130]) * 2.0**-64
    b[:2, 7] = np.array([129, 128]) * 2.0**-63
    assert float(program({"a": a, "b": b})["y"][5, 7]) == 2.0**-127


@pytest.mark.parametrize(("m", "k", "n", "frozen"), [(13, 4200, 70, ("b",)), (70, 300, 203, ())])
def test_bfloat16_over_several_layers(m, k, n, frozen):
    x = whole_numbers(bfloat16, a=(m, k), b=(n, k), c=(n,))
    y = compile_as(PAIRED, document(x, LINEAR, frozen=frozen))(x)["y"]
    np.testing.assert_array_equal(y, product(x["a"], x["b"].T) - x["c"])


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_half_precision_weights_are_prepared_at_half_size(dtype):
    x = whole_numbers(dtype, a=(64, 256), b=(256, 384))
    assert compile_document(document(x, PLAIN, frozen=("b",)))._plan.prepared_bytes < 1.25 * x["b"].nbytes


@pytest.mark.parametrize("words", ["dot", "mirrored"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_narrowest_vectors_give_the_same(words, dtype):
    x = whole_numbers(dtype, a=(11, 75), b=(45, 75), c=(45,))
    target = "cpu:x86-64" if host_target().architecture == "x86_64" else "cpu"
    y = compile_as(words, document(x, LINEAR), target)(x)["y"]
    np.testing.assert_array_equal(y, product(x["a"], x["b"].T) - x["c"])


@pytest.mark.parametrize(("width", "is_cold"), [(64, False), (4096, True)])
def test_weights_that_are_not_frozen_are_timed_cold_if_no_cache_holds_them(width, is_cold):
    x = {"a": np.empty((4, width), np.float32), "b": np.empty((width, width), np.float32)}
    profiler = MadeUpProfiler(lambda trial: 1.0)
    compile_document(document(x, PLAIN), profiler=profiler)
    buffers = {(buffer.elements, buffer.cold) for trial in profiler.trials for buffer in trial.inputs}
    assert buffers == {(4 * width, False), (width * width, is_cold)}
