"""The ops that several front ends share keep the meaning of each framework, at the edges too."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import zyxc
import zyxc.onnx
from zyxc import nn

X = np.random.default_rng(0).standard_normal((2, 3, 4)).astype(np.float32)


def run_onnx(text, **inputs):
    """The outputs of zyxc, and those of ONNX Runtime."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 19]>\n{text}')
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    return zyxc.onnx.Backend.prepare(model, budget=0).run(list(inputs.values())), expected


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "wrap"])
def test_padding_may_be_wider_than_an_axis_even_of_one_element(mode):
    x, widths = X[:, :1], [(0, 1), (2, 3), (9, 11)]
    np.testing.assert_array_equal(np.pad(zyxc.asarray(x), widths, mode), np.pad(x, widths, mode))


def test_an_empty_axis_has_nothing_to_pad_with():
    with pytest.raises(ValueError, match="axis 1 is empty"):
        np.pad(zyxc.zeros((2, 0)), 1, "edge")


@pytest.mark.parametrize("width", [0, 1, 3])
def test_a_sliding_window_may_be_empty_or_span_its_whole_axis(width):
    windows = np.lib.stride_tricks.sliding_window_view
    np.testing.assert_array_equal(
        windows(zyxc.asarray(X), width, 1).numpy(), windows(X, width, 1), strict=True
    )


@pytest.mark.parametrize("offset", [-7, -1, 2, 9])
def test_a_diagonal_may_lie_outside_the_matrix(offset):
    np.testing.assert_array_equal(np.diagonal(zyxc.asarray(X), offset, 2, 1), np.diagonal(X, offset, 2, 1))


@pytest.mark.parametrize("function", [np.fmax, np.fmin])
def test_fmax_and_fmin_give_nan_only_for_two_nans(function):
    x, y = np.float32([np.nan, 1, np.nan, 3]), np.float32([2, np.nan, np.nan, -3])
    np.testing.assert_array_equal(function(zyxc.asarray(x), y), function(x, y), strict=True)
    np.testing.assert_array_equal(np.asarray(function(zyxc.asarray(x), 2.5)), function(x, 2.5), strict=True)


@pytest.mark.parametrize("reduction", ["mul", "max", "min", "add"])
def test_an_onnx_scatter_combines_repeated_and_negative_indices(reduction):
    actual, expected = run_onnx(
        f"""g (float[2, 3, 4] x, int64[1, 2, 5] i, float[1, 2, 5] u) => (float[2, 3, 4] y) {{
            y = ScatterElements <axis = -1, reduction = "{reduction}"> (x, i, u)
        }}""",
        x=X,
        i=np.int64([[[0, 0, -4, 3, -1], [2, 2, 2, 2, 1]]]),
        u=np.linspace(-2, 2, 10, dtype=np.float32).reshape(1, 2, 5),
    )
    np.testing.assert_allclose(actual[0], expected[0], rtol=1e-6)


def test_a_gather_whose_indices_overhang_another_axis_is_refused():
    text = """g (float[2, 3, 4] x, int64[1, 4, 1] i) => (float[1, 4, 1] y) { y = GatherElements <axis = 2> (x, i) }"""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 19]>\n{text}')
    with pytest.raises(IndexError, match="out of range"):
        zyxc.onnx.Backend.prepare(model, budget=0).run([X, np.zeros((1, 4, 1), np.int64)])


def test_pytorch_gathers_scatters_and_takes_diagonals_over_unrelated_named_sizes():
    def f(x, index):
        return x.gather(1, index), x.scatter_add(1, index, x), x.diagonal(-1)

    torch.compiler.reset()
    compiled = torch.compile(f, backend="zyxc", options={"budget": 0, "fallback": False})
    for rows in (7, 9):
        x, index = torch.randn(rows, 4), torch.randint(4, (rows - 2, 3))
        for tensor in (x, index):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        torch.testing.assert_close(compiled(x, index), f(x, index))


def test_onnx_numbers_the_maxima_of_a_pool_across_batches_and_channels():
    actual, expected = run_onnx(
        """g (float[2, 3, 4] x) => (float[2, 3, ?] y, int64[2, 3, ?] i) {
            y, i = MaxPool <kernel_shape = [3], strides = [2], pads = [0, 1], ceil_mode = 1> (x)
        }""",
        x=X,
    )
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_a_batch_norm_of_half_precision_rounds_once():
    x = (X * 100 + 2000).astype(np.float16)
    wide = x.astype(np.float64)
    expected = (wide - wide.mean((0, 2), keepdims=True)) / np.sqrt(wide.var((0, 2), keepdims=True) + 1e-5)
    y = nn.BatchNorm1d(3)(x).numpy()
    assert y.dtype == np.float16
    np.testing.assert_allclose(y, expected, rtol=1e-3)


def test_a_graph_file_cannot_name_an_internal_op(tmp_path):
    zyxc.jit(lambda x: np.fmax(x, 0)).trace(X).save(path := tmp_path / "graph.json")
    path.write_text(path.read_text().replace('"maximum"', '"fmax"'))
    with pytest.raises(ValueError, match="fmax"):
        zyxc.compile(path, budget=0)
