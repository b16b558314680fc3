"""Faults that compilers have shipped, each at sizes that reach the vector body, the tail and several threads."""

import ml_dtypes
import numpy as np
import pytest
from compiling import AVX2, BACK_ENDS, compile_document, document, error, run

import zyxc

nan, inf = np.nan, np.inf
ROWS = 1003

pytestmark = pytest.mark.parametrize("target", [*BACK_ENDS, AVX2])


def floats(values):
    return np.array(values, np.float32)


def many(values, dtype=np.float32):
    """`values` over and over, in rows that no vector width divides."""
    return np.tile(np.array(values, dtype), (ROWS, 67))


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_maximum_and_relu_keep_a_nan_in_either_operand(target):
    inputs = {"x": many([nan, 1, nan, -2]), "y": many([1, nan, nan, 3])}
    nodes = [("a", "maximum", ["x", "y"]), ("b", "minimum", ["x", "y"]), ("c", "relu", ["x"])]
    a, b, c = run(inputs, nodes, ["a", "b", "c"], target)
    assert_same(a, many([nan, nan, nan, 3]))
    assert_same(b, many([nan, nan, nan, -2]))
    assert_same(c, many([nan, 1, nan, 0]))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("op", ["max", "min", "argmax", "argmin"])
def test_a_nan_in_any_lane_wins_a_reduction(target, op, axis):
    x = np.random.default_rng(0).standard_normal((331, 331), np.float32)
    x[np.arange(330), np.arange(330)] = x[-1, 7] = x[7, -1] = nan
    assert_same(run({"x": x}, [("y", op, ["x"], {"axis": axis})], target=target), getattr(np, op)(x, axis))


@pytest.mark.parametrize("row", [[1, nan, nan], [3, 7, 7], [-inf, -inf, -inf]])
def test_argmax_takes_the_first_of_equals(target, row):
    x = many(row)
    assert_same(run({"x": x}, [("y", "argmax", ["x"], {"axis": 1})], target=target), x.argmax(1))


@pytest.mark.parametrize(
    "x", [floats([[1, 9, 2], [3, 4, 5]]), floats(np.arange(9900).reshape(99, 100) % 977)]
)
def test_argmax_counts_in_logical_order(target, x):
    assert (
        run({"x": x}, [("t", "matrix_transpose", ["x"]), ("y", "argmax", ["t"])], target=target)
        == x.T.argmax()
    )


def test_cancelling_keeps_nan_and_makes_it_of_infinity(target):
    nodes = [("a", "multiply", ["x", 0]), ("b", "subtract", ["x", "x"]), ("c", "divide", ["x", "x"])]
    a, b, c = run({"x": many([nan, inf, 1])}, nodes, ["a", "b", "c"], target)
    assert_same(a, many([nan, nan, 0]))
    assert_same(b, many([nan, nan, 0]))
    assert_same(c, many([nan, nan, 1]))


def test_the_two_zeros_are_different_constants(target):
    nodes = [
        ("both", "constant", [], {"value": [0.0, -0.0], "dtype": "float32"}),
        ("a", "divide", [1, "both"]),
        ("b", "divide", ["x", 0.0]),
        ("c", "divide", ["x", -0.0]),
    ]
    a, b, c = run({"x": many([1])}, nodes, ["a", "b", "c"], target)
    assert_same(a, floats([inf, -inf]))
    assert_same(b, many([inf]))
    assert_same(c, many([-inf]))


def test_strict_numerics_keep_the_sign_of_a_zero_sum(target):
    y = run({"x": many([-0.0])}, [("y", "add", ["x", 0.0])], target=target, numerics="strict")
    assert not np.signbit(y).any()


def test_softmax_of_masked_rows(target):
    x = many([-inf, -inf, 0, 0])
    x[5] = -inf
    expected = many([0, 0, 1 / 134, 1 / 134])
    expected[5] = nan
    np.testing.assert_allclose(run({"x": x}, [("y", "softmax", ["x"])], target=target), expected, 1e-6)


def test_a_recomputed_value_rounds_as_it_did_the_first_time(target):
    x = many([0.3])
    x[:, 40] = 1.1
    y = run({"x": x}, [("s", "multiply", ["x", 1e14]), ("y", "softmax", ["s"])], target=target)
    assert_same(y, floats(x > 1))


def test_integer_division_rounds_down_and_never_traps(target):
    inputs = {"x": many([7, -7, 5, -(2**31)], np.int32), "y": many([-2, 2, 0, -1], np.int32)}
    nodes = [("q", "floor_divide", ["x", "y"]), ("r", "remainder", ["x", "y"])]
    q, r = run(inputs, nodes, ["q", "r"], target)
    assert_same(q, many([-4, -4, 0, -(2**31)], np.int32))
    assert_same(r, many([-1, 1, 0, 0], np.int32))


def test_an_empty_contraction_is_zeros_and_an_empty_max_is_an_error(target):
    inputs = {"a": np.ones((2, 0), np.float32), "b": np.ones((0, 2), np.float32)}
    assert_same(run(inputs, [("y", "matmul", ["a", "b"])], target=target), np.zeros((2, 2), np.float32))
    with pytest.raises(ValueError, match="empty"):
        run(inputs, [("y", "max", ["a"])], target=target)


def test_adding_zero_still_broadcasts_and_promotes(target):
    nodes = [
        ("z", "zeros", [], {"shape": [1, 1], "dtype": "float32"}),
        ("a", "add", ["x", "z"]),
        ("b", "add", ["i", 0.0]),
    ]
    a, b = run({"x": floats([1, 2, 3]), "i": np.arange(3)}, nodes, ["a", "b"], target)
    assert_same(a, floats([[1, 2, 3]]))
    assert_same(b, np.arange(3.0))


def test_any_layout_of_an_input_is_as_its_contiguous_copy(target):
    x = np.random.default_rng(0).standard_normal((203, 203), np.float32)
    unaligned = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), offset=1)
    unaligned[...] = x
    read_only = x.copy()
    read_only.flags.writeable = False
    program = compile_document(document({"x": x}, [("y", "multiply", ["x", 2])]), target)
    for view in (x.T, x[::-1, ::-1], np.broadcast_to(x[0], x.shape), unaligned, read_only):
        assert_same(program({"x": view})["y"], view * 2)


def test_each_output_has_a_buffer_of_its_own(target):
    x = many([1, 2])
    nodes = [("a", "multiply", ["x", 1]), ("b", "exp", ["x"]), ("c", "exp", ["x"])]
    a, b, c, same = results = run({"x": x}, nodes, ["a", "b", "c", "x"], target)
    arrays = [x, *results]
    assert not any(np.shares_memory(p, q) for i, p in enumerate(arrays) for q in arrays[:i])
    assert_same(a, x)
    assert_same(same, x)
    assert_same(b, c)


def test_variance_does_not_cancel(target):
    y = run({"x": many([40000, 40001, 40002, 40003])}, [("y", "var", ["x"], {"axis": 1})], target=target)
    assert_same(y, np.full(ROWS, 1.25, np.float32))


@pytest.mark.parametrize(
    ("shape", "axis"), [((2**25,), 0), ((2**25, 2), 0), ((2, 2**25), 1), ((2**13, 2**12), None)]
)
def test_a_long_sum_keeps_counting(target, shape, axis):
    y = run({"x": np.ones(shape, np.float32)}, [("y", "sum", ["x"], {"axis": axis})], target=target)
    assert (y == 2**25).all()


def test_a_long_contraction_keeps_counting(target):
    inputs = {"a": np.ones((3, 2**25), np.float32), "b": np.ones((2**25, 3), np.float32)}
    assert (run(inputs, [("y", "matmul", ["a", "b"])], target=target) == 2**25).all()


@pytest.mark.parametrize(("dtype", "expected"), [("float16", [2048, inf]), ("bfloat16", [2048, 70144])])
def test_a_written_cast_always_rounds(target, dtype, expected):
    nodes = [("h", "astype", ["x"], {"dtype": dtype}), ("y", "astype", ["h"], {"dtype": "float32"})]
    assert_same(run({"x": many([2049, 70000])}, nodes, target=target), many(expected))


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_sums_do_not_round_at_each_step(target, half):
    inputs = {"x": np.ones(4096, half), "i": np.zeros(4096, np.int64), "z": np.zeros(1, half)}
    nodes = [("a", "sum", ["x"]), ("b", "matmul", ["x", "x"]), ("c", "scatter_add", ["z", "i", "x"])]
    assert [y.item() for y in run(inputs, nodes, ["a", "b", "c"], target)] == [4096] * 3


@pytest.mark.parametrize("node", [("divide", [2, "x"]), ("exp", ["x"]), ("log", ["x"])])
def test_a_border_is_the_pad_value_whatever_is_fused_before_it(target, node):
    nodes = [("f", *node), ("y", "pad", ["f"], {"pad_width": [[1, 2], [3, 20]], "value": 7})]
    y, inside = (
        run({"x": many([1, 2])}, nodes, target=target),
        run({"x": many([1, 2])}, nodes[:1], target=target),
    )
    assert_same(y, np.pad(inside, [[1, 2], [3, 20]], constant_values=7))


@pytest.mark.parametrize("frozen", [(), ("i",)])
@pytest.mark.parametrize("bad", [3, -4, 2**62, -(2**63)])
def test_an_index_out_of_range_is_an_error_and_a_negative_one_counts_from_the_end(target, bad, frozen):
    inputs = {"x": floats([10, 20, 30]), "i": many([-1, 0], np.int64)}
    nodes = [("y", "take", ["x", "i"]), ("s", "scatter_add", ["x", "i", "y"])]
    program = compile_document(document(inputs, nodes, ["y", "s"], frozen), target)
    assert_same(program(inputs)["y"], many([30, 10]))
    inputs["i"][-1, -1] = bad
    with pytest.raises(IndexError, match=f"index {bad} is out of range") as raised:
        program(inputs)
    assert isinstance(raised.value, zyxc.Error)


def test_a_negative_integer_exponent_is_an_error(target):
    with pytest.raises(ValueError, match="negative integer powers"):
        run({"x": np.array([2, 2]), "n": np.array([1, -1])}, [("y", "pow", ["x", "n"])], target=target)


@pytest.mark.parametrize("width", [1, 5000])
def test_scatter_add_adds_every_repeat(target, width):
    inputs = {
        "x": np.full((1, width), 10.0),
        "i": np.zeros(3, np.int32),
        "u": np.tile([[1.0], [2], [4]], width),
    }
    assert_same(
        run(inputs, [("y", "scatter_add", ["x", "i", "u"])], target=target), np.full((1, width), 17.0)
    )


def test_an_offset_past_two_to_the_31(target):
    x = np.zeros((2**16 + 1, 2**15), np.int8)  # Pages that are never touched take no memory.
    x[-1, -3:] = 1, 2, 3
    nodes = [("row", "take", ["x", "i"], {"axis": 0}), ("end", "slice", ["x"], {"axis": 1, "start": -1})]
    row, end = run({"x": x, "i": np.array([2**16])}, nodes, ["row", "end"], target)
    assert_same(row, x[-1:])
    assert_same(end, x[:, -1:])


def test_a_batch_of_65536(target):
    x = np.random.default_rng(0).standard_normal((65536, 2, 2), np.float32)
    assert error(run({"x": x}, [("y", "matmul", ["x", "x"])], target=target), x @ x) < 1e-6


def test_subnormals_are_kept_in_kernels_and_in_numpy_afterwards(target):
    y = run({"x": many([0.1875])}, [("y", "multiply", ["x", 2.0**-124])], target=target)
    assert_same(y, many([8.8162076e-39]))
    assert np.float32(0.1875) * np.float32(2.0**-124) == y[0, 0] != 0


def test_a_plan_gives_the_same_bits_on_every_call(target):
    inputs = {"x": np.random.default_rng(0).standard_normal((257, 129), np.float32)}
    nodes = [("t", "matrix_transpose", ["x"]), ("p", "matmul", ["x", "t"]), ("y", "sum", ["p"], {"axis": 0})]
    program = compile_document(document(inputs, nodes), target)
    assert len({program(inputs)["y"].tobytes() for _ in range(20)}) == 1


@pytest.mark.parametrize("length", [17, 33, 34])
def test_a_narrowing_store_ends_where_its_array_does(target, length):
    x = np.arange(2 * length, dtype=np.int64).reshape(2, length) + 2**40 + 2**20
    nodes = [(dtype, "astype", ["t"], {"dtype": dtype}) for dtype in ("int8", "int16", "int32")]
    nodes = [("t", "flip", ["x"], {"axis": 0}), *nodes]
    for y in run({"x": x}, nodes, ["int8", "int16", "int32"], target):
        assert_same(y, x[::-1].astype(y.dtype))


def test_the_mean_of_a_small_residual_is_not_a_difference_of_large_sums(target):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(100, 200, shape).astype(np.float32) for shape in ((2000, 300), (300, 400)))
    residual = rng.integers(0, 3, (2000, 400)).astype(np.float32)
    nodes = [("p", "matmul", ["a", "b"]), ("r", "add", ["p", "c"]), ("y", "sum", ["r"], {"axis": 0})]
    assert_same(run({"a": a, "b": b, "c": residual - a @ b}, nodes, target=target), residual.sum(0))


@pytest.mark.parametrize("shape", [(3, 200), (ROWS, 20), (1, 70_000)])
def test_a_product_overflows_only_where_its_running_product_does(target, shape):
    x = np.resize(floats([2.0**100, 2.0**-100]), shape)
    if shape[0] == 1:  # These would overflow a part, if the row were split into runs.
        x[0, :2], x[0, 2:], x[0, 20_000:20_003] = 2.0**-50, 1, 2.0**60
    assert_same(run({"x": x}, [("y", "prod", ["x"], {"axis": 1})], target=target), x.prod(1))


@pytest.mark.parametrize("depth", [1, 5])
def test_an_epilogue_may_repeat_the_term_of_a_matmul_by_frozen_weights(target, depth):
    a, b = np.arange(20, dtype=np.float32)[:, None], np.arange(40, dtype=np.float32)[None]
    nodes = [
        ("left", "broadcast_to", ["a"], {"shape": [20, depth]}),
        ("right", "broadcast_to", ["b"], {"shape": [depth, 40]}),
        ("product", "matmul", ["left", "right"]),
        ("term", "multiply", ["a", "b"]),
        ("y", "add", ["product", "term"]),
    ]
    y = run({"a": a, "b": b}, nodes, target=target, frozen=("b",), numerics="strict")
    assert_same(y, a * b * (depth + 1))
