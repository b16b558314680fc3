"""The public ops, through the reference evaluator, against NumPy and PyTorch."""

import itertools
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from network_cases import functional_case
from op_case import DTYPES, edges, one_op, sample
from op_cases import (
    APPROXIMATE_BINARY,
    BINARY,
    ELEMENTARY,
    UNARY,
    binary_operands,
    op_cases,
    unary_operand,
)

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Builder
from zyxc.compiler.ir.errors import BadInputError
from zyxc.compiler.ir.graph_json import read_graph
from zyxc.compiler.ir.ops import OPS, apply_op, find_op
from zyxc.compiler.ir.reference import evaluate
from zyxc.compiler.transforms.gradient import without_markers

ERRORS = (OverflowError, IndexError, TypeError, ValueError)
SCALARS = (True, 0, 3, -1, 300, 2**63, -(2**70), 10**400, 2.5, -0.0, 1e300, float("nan"))


def run(op, *args, **attrs):
    document, inputs = one_op(op, args, attrs)
    return evaluate(read_graph(document).graph, list(inputs.values()))[0]


def primitives(op, *args, **attrs):
    graph = without_markers(read_graph(one_op(op, args, attrs)[0]).graph)
    return [node for node in graph.nodes if node.op is not prims.INPUT]


def assert_as_numpy(op, *args):
    """The same dtype and values, or the same class of error."""
    label = f"{op} of {[getattr(arg, 'dtype', arg) for arg in args]}"
    with np.errstate(all="ignore"):
        try:
            expected = np.asarray(getattr(np, op)(*args))
        except ERRORS as error:
            with pytest.raises(next(kind for kind in ERRORS if isinstance(error, kind))) as caught:
                run(op, *args)
            assert isinstance(caught.value, BadInputError), label
            return
    actual = run(op, *args)
    assert actual.dtype == expected.dtype, label
    if op in (*ELEMENTARY, *APPROXIMATE_BINARY) and expected.dtype.kind not in "iu":
        error = 6 * float(np.spacing(np.ones((), expected.dtype)))
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), error, error, err_msg=label)
    else:
        exact = float if expected.dtype.name == "bfloat16" else expected.dtype
        np.testing.assert_array_equal(actual.astype(exact), expected.astype(exact), label)


def test_every_op_has_a_case():
    assert {case.op for case in op_cases()} == set(OPS)


def test_cases_have_distinct_ids():
    assert [id for id, count in Counter(case.id for case in op_cases()).items() if count > 1] == []


@pytest.mark.parametrize("op", OPS)
def test_op_gives_what_its_oracle_gives(op):
    for case in op_cases():
        if case.op == op:
            case.check(evaluate(read_graph(case.document).graph, list(case.inputs.values()))[0])


@pytest.mark.parametrize("op", [*UNARY, *ELEMENTARY])
def test_unary_op_follows_numpy_on_every_dtype(op):
    for dtype in DTYPES:
        assert_as_numpy(op, unary_operand(op, dtype))


@pytest.mark.parametrize("op", [*BINARY, *APPROXIMATE_BINARY])
def test_binary_op_follows_numpy_on_every_pair_of_dtypes(op):
    for first, second in itertools.product(DTYPES, DTYPES):
        assert_as_numpy(op, *binary_operands(op, first, second))


@pytest.mark.parametrize("op", [*BINARY, *APPROXIMATE_BINARY])
def test_python_scalar_is_weak_on_either_side(op):
    for dtype, scalar in itertools.product(
        ("bool", "int8", "int64", "uint64", "float16", "float32"), SCALARS
    ):
        # NumPy takes some integers past int64 for objects, and has no one rule for those.
        if abs(scalar) >= 2**63 and isinstance(scalar, int) and (dtype == "bool" or op.startswith("logical")):
            continue
        assert_as_numpy(op, edges(dtype), scalar)
        assert_as_numpy(op, scalar, edges(dtype))


@pytest.mark.parametrize("scalar", [True, 3, 0.5])
def test_python_scalar_keeps_bfloat16(scalar):
    x = sample("bfloat16", 5)
    np.testing.assert_array_equal(run("multiply", x, scalar), x * np.array(scalar, x.dtype), strict=True)


def test_promotion_of_several_arrays_does_not_depend_on_their_order():
    for arrays in itertools.permutations(sample(dtype, 2) for dtype in ("int8", "uint8", "float16")):
        np.testing.assert_array_equal(run("concat", *arrays), np.concat(arrays), strict=True)


def test_slice_follows_python_for_every_bound():
    bounds = (None, -(2**63), -5, -4, -1, 0, 1, 3, 4, 2**63)
    for extent, start, stop, step in itertools.product((0, 1, 4), bounds, bounds, (None, 2, -1, -3, 2**63)):
        result = run("slice", np.arange(extent), axis=0, start=start, stop=stop, step=step)
        assert result.tolist() == list(range(extent))[start:stop:step]


matrix, vector = sample("float32", 2, 3), sample("float32", 3)


@pytest.mark.parametrize(
    ("op", "args", "attrs", "kind", "words"),
    [
        ("add", [matrix, vector[:2]], {}, ValueError, "float32[2, 3] and float32[2]"),
        ("greater", [matrix, vector[:2]], {}, ValueError, "float32[2, 3] and float32[2]"),
        ("add", [matrix], {}, TypeError, "takes 2 arguments, not 1"),
        ("add", [matrix, None], {}, TypeError, "argument x2"),
        ("add", [edges("int8"), 128], {}, OverflowError, "128 does not fit int8"),
        (
            "matmul",
            [matrix, matrix],
            {},
            ValueError,
            "contracted axes differ: float32[2, 3] and float32[2, 3]",
        ),
        ("matmul", [matrix, 2], {}, ValueError, "at least 1 axis"),
        ("sum", [matrix], {"axis": 2}, IndexError, "axis 2 is out of range"),
        ("sum", [matrix], {"axis": [0, -2]}, ValueError, "repeated"),
        ("sum", [matrix], {"axis": 0.5}, TypeError, "attribute 'axis': expected an integer, not 0.5"),
        ("sum", [matrix], {"keepdim": True}, TypeError, "did you mean 'keepdims'?"),
        ("max", [matrix[:0]], {}, ValueError, "empty"),
        ("argmax", [matrix[:0]], {"axis": 0}, ValueError, "empty"),
        ("reshape", [matrix], {}, TypeError, "attribute 'shape' is missing"),
        ("reshape", [matrix], {"shape": [4, -1]}, ValueError, "float32[2, 3] cannot be reshaped"),
        ("reshape", [matrix], {"shape": [-2, -3]}, ValueError, "negative"),
        ("reshape", [matrix[:0]], {"shape": [0, -1]}, ValueError, "cannot be reshaped"),
        ("squeeze", [matrix], {"axis": 0}, ValueError, "does not have size 1"),
        ("broadcast_to", [matrix], {"shape": [3]}, ValueError, "does not broadcast"),
        ("concat", [matrix, vector], {}, ValueError, "float32[2, 3] and float32[3]"),
        ("concat", [], {}, TypeError, "at least 1 argument"),
        ("slice", [matrix], {"axis": 0, "step": 0}, ValueError, "must not be 0"),
        ("pad", [matrix], {"pad_width": [[1, 1]]}, ValueError, "needs 2 pairs"),
        ("take", [vector, 3], {}, IndexError, "index 3 is out of range"),
        ("take", [vector, vector], {}, TypeError, "must be integers"),
        ("take", [vector, np.array([2**64 - 1], "uint64")], {}, IndexError, "out of range"),
        ("take_along_axis", [matrix, np.array([[3], [0]])], {}, IndexError, "index 3 is out of range"),
        ("take_along_axis", [matrix, np.array([[0], [-4]])], {}, IndexError, "index -4 is out of range"),
        ("scatter_add", [vector, -4, 1], {}, IndexError, "index -4 is out of range"),
        ("clip", [vector, 0], {"min": 1}, TypeError, "both as an argument and as an attribute"),
        ("gelu", [vector], {"approximate": "Tanh"}, ValueError, "did you mean 'tanh'?"),
        ("layer_norm", [matrix, vector[:2]], {}, ValueError, "float32[2, 3] and float32[2]"),
        ("constant", [], {"value": [[1], [2, 3]]}, ValueError, "ragged"),
        ("constant", [], {"value": "nan", "dtype": "int32"}, ValueError, "nan does not fit int32"),
        ("zeros", [], {"shape": [2**31, 2**31]}, ValueError, "too large"),
        ("unstack", [matrix], {"index": 2}, IndexError, "2 results"),
        ("cumulative_sum", [matrix], {}, ValueError, "'axis' is needed"),
        ("windows", [matrix], {"size": 2, "dilation": 3}, ValueError, "spans 4 does not fit"),
        ("getitem", [matrix], {"key": [0, 3]}, IndexError, "index 3 is out of range"),
        ("getitem", [matrix], {"key": [0, 0, 0]}, IndexError, "too many indices: 3 for float32[2, 3]"),
        ("getitem", [matrix], {"key": ["...", "..."]}, IndexError, "one ellipsis"),
        ("getitem", [matrix], {"key": ["array"]}, TypeError, "1 index array, not 0"),
        ("getitem", [matrix], {"key": [["slice", 1]]}, TypeError, "start, stop, step"),
        ("getitem", [matrix, vector], {"key": ["array"]}, IndexError, "must be integers"),
        ("getitem", [vector, vector > 0], {"key": ["array"]}, IndexError, "depends on data"),
        ("getitem", [matrix, 0, np.array(3)], {"key": ["array"] * 2}, IndexError, "3 is out of range"),
        ("getitem", [matrix, np.arange(2), np.arange(3)], {"key": ["array"] * 2}, IndexError, "broadcast"),
        ("setitem", [matrix, matrix], {"key": [0]}, ValueError, "float32[2, 3] does not broadcast"),
        ("einsum", [matrix], {"subscripts": "i,j"}, ValueError, "2 terms for 1 operand"),
        ("einsum", [matrix], {"subscripts": "ijk"}, ValueError, "does not match the rank"),
        ("einsum", [matrix], {"subscripts": "i1"}, ValueError, "letters"),
        ("einsum", [matrix], {"subscripts": "ii"}, ValueError, "sizes of 'i' differ"),
        ("einsum", [matrix], {"subscripts": "ij->k"}, ValueError, "'k' is in no operand"),
        ("einsum", [matrix], {"subscripts": "ij->ii"}, ValueError, "'i' is repeated"),
        ("einsum", [matrix], {"subscripts": "...j->j"}, ValueError, "needs an ellipsis"),
        ("conv1d", [matrix, matrix], {}, ValueError, "the weight needs"),
        ("conv1d", [matrix, matrix[:, None]], {}, ValueError, "float32[2, 3] and float32[2, 1, 3]"),
        ("conv1d", [matrix, matrix[None], vector], {}, ValueError, "bias"),
        ("conv1d", [matrix, matrix[None]], {"padding": "same", "stride": 2}, ValueError, "stride of 1"),
        ("conv2d", [matrix, matrix], {}, ValueError, "needs 3 axes, or 4"),
        ("max_pool1d", [matrix], {"kernel_size": 2, "padding": 2}, ValueError, "at most half"),
        ("avg_pool1d", [matrix], {"kernel_size": [2, 2]}, ValueError, "has 2 numbers"),
        ("scaled_dot_product_attention", [matrix, matrix.T, matrix], {}, ValueError, "differ in width"),
        ("random_bits", [vector], {"shape": [1]}, TypeError, "a key is uint64[2]"),
    ],
)
def test_misuse_raises_numpys_error_with_its_cause(op, args, attrs, kind, words):
    with pytest.raises(kind) as caught:
        run(op, *args, **attrs)
    assert isinstance(caught.value, BadInputError)
    assert words in str(caught.value)


def test_constant_indices_are_checked_before_anything_runs():
    builder = Builder()
    x, indices = builder.constant(matrix), builder.constant(np.array([[0], [3]], "uint8"))
    for op in ("take", "take_along_axis"):
        with pytest.raises(IndexError, match="index 3 is out of range for an axis of size 3"):
            apply_op(builder, op, [x, indices], {"axis": 1})


@pytest.mark.parametrize("op", OPS)
def test_no_attribute_value_raises_anything_but_bad_input(op):
    values = [
        None,
        True,
        -1,
        0,
        2**40,
        -(2**64),
        10**5000,
        0.5,
        1e308,
        float("nan"),
        "inf",
        "x",
        [],
        [[]],
        {},
    ]
    values += [[0, 0], [-1, 2**63], [[1, -1]], [None], ["//", 1, 0], [[0], [1, 2]], [1] * 70, "bool", "uint8"]
    cases = [case for case in op_cases() if case.op == op]
    for case, name, value in itertools.product((cases[0], cases[-1]), find_op(op).attributes, values):
        [node] = case.document["nodes"]
        document = case.document | {"nodes": [node | {"attrs": node["attrs"] | {name: value}}]}
        try:
            assert read_graph(document).output_names == ("y",)
        except BadInputError as error:
            assert str(error).startswith(f"node 'y' ({op}): ")


def test_op_with_several_results_gives_them_all_without_an_index():
    builder = Builder()
    rows = apply_op(builder, "unstack", [builder.constant(matrix)], {})
    np.testing.assert_array_equal(evaluate(builder.finish(rows), []), np.unstack(matrix))


def test_stack_of_matrices_times_one_matrix_is_one_plain_product():
    nodes = primitives("matmul", sample("float32", 2, 3, 4), sample("float32", 4, 5))
    assert [(n.op.name, n.type.shape) for n in nodes] == [
        ("reshape", (6, 4)),
        ("matmul", (6, 5)),
        ("reshape", (2, 3, 5)),
    ]


def test_concat_is_a_balanced_tree():
    nodes = primitives("concat", *(sample("float32", 1) for _ in range(8)))
    assert [node.type.shape[0] for node in nodes] == [2, 2, 2, 2, 4, 4, 8]


def test_layer_norm_takes_one_root_and_no_division_for_each_element():
    nodes = primitives("layer_norm", matrix, vector, vector)
    assert {node.type.shape for node in nodes if node.op in (prims.SQRT, prims.DIVIDE)} == {(2, 1)}


def test_convolution_is_one_product_of_the_weight_and_a_column_for_each_position():
    nodes = primitives("conv2d", sample("float32", 2, 3, 8, 8), sample("float32", 5, 3, 3, 3), padding=1)
    assert [node.type.shape for node in nodes if node.op is prims.MATMUL] == [(2, 5, 64)]
    nodes = primitives("conv2d", sample("float32", 2, 3, 8, 8), sample("float32", 3, 1, 3, 3), groups=3)
    assert "matmul" not in {node.op.name for node in nodes}


def test_einsum_contracts_a_chain_from_its_vector():
    square = sample("float32", 9, 9)
    nodes = primitives("einsum", square, square, square, square[0], subscripts="ij,jk,kl,l")
    assert [node.type.elements for node in nodes if node.op is prims.MATMUL] == [9, 9, 9]


def test_pools_follow_pytorch_for_every_small_geometry():
    for extent, size, stride, padding, ceil_mode in itertools.product(
        range(4, 8), range(1, 5), range(1, 5), range(3), (False, True)
    ):
        if padding <= size // 2:
            attrs = {"kernel_size": size, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
            x = sample("float64", 1, extent)
            for op, more in (
                ("max_pool1d", {}),
                ("avg_pool1d", {}),
                ("avg_pool1d", {"count_include_pad": False}),
            ):
                functional_case(op, x, **attrs, **more).check(run(op, x, **attrs, **more))


@pytest.mark.parametrize("op", ["softmax", "log_softmax", "layer_norm", "gelu", "sigmoid", "mean", "var"])
def test_composite_op_rounds_to_half_precision_once(op):
    nodes = primitives(op, sample("float16", 2, 3))
    assert [
        node.op.name for node in nodes if node.type.dtype == "float16" and node.op is not prims.RESHAPE
    ] == ["astype"]


def test_manual_lists_every_op_with_its_attributes():
    manual = (Path(__file__).parents[3] / "docs/reference/graph-format.md").read_text()
    section = manual.partition("## Ops")[2].partition("\n## ")[0]
    rows = [re.split(r" ?\| ?", line)[1:4] for line in section.splitlines() if line.startswith("| `")]
    listed = {op: row for row in rows for op in re.findall(r"`(\w+)`", row[0]) if op in OPS}
    assert set(listed) == set(OPS)
    for op, (_, args, attrs) in listed.items():
        assert all(f"`{name}`" in attrs or f"[{name}]" in args for name in find_op(op).attributes), op
