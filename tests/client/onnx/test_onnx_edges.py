"""What ONNX's specification says of empty axes and of ties."""

import numpy as np
import onnx
import onnxruntime
import pytest

import zyxc


def over_an_axis_that_may_be_empty(parse, save, body, dtype="float"):
    axes = "axes = Constant <value = int64[1] {2}> ()"
    model = parse(f"g ({dtype}[2, 3, n] x) => ({dtype}[?, ?, ?] y) {{ {axes} {body} }}", opset=20)
    program = zyxc.compile(save(model), sizes={"n": (0, 4, 40)}, budget=0)
    return lambda x: program({"x": x})["y"]


@pytest.mark.parametrize(
    ("body", "dtype", "reduce", "of_nothing"),
    [
        ("y = ReduceMax (x, axes)", "float", np.max, -np.inf),
        ("y = ReduceMax (x, axes)", "float16", np.max, -np.inf),
        ("y = ReduceMin (x, axes)", "double", np.min, np.inf),
        ("y = ReduceMax (x, axes)", "int32", np.max, -(2**31)),
        ("y = ReduceMin (x, axes)", "uint8", np.min, 255),
        ("y = ReduceMax (x, axes)", "bool", np.max, False),
        ("y = ReduceMin (x, axes)", "bool", np.min, True),
        ("y = GlobalMaxPool (x)", "float", np.max, -np.inf),
    ],
)
def test_the_extremum_of_an_empty_named_axis_is_the_far_end(parse, save, body, dtype, reduce, of_nothing):
    run = over_an_axis_that_may_be_empty(parse, save, body, dtype)
    numpy_dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, dtype.upper()))
    for n in (3, 0, 37):
        x = np.random.default_rng(n).integers(-9, 9, (2, 3, n)).astype(numpy_dtype)
        np.testing.assert_array_equal(run(x), reduce(x, 2, keepdims=True, initial=of_nothing), strict=True)


@pytest.mark.parametrize(
    ("op", "of_two_ties"), [("Softmax", [0.5, 0.5]), ("LogSoftmax", np.log([0.5, 0.5])), ("Hardmax", [1, 0])]
)
def test_a_softmax_of_an_empty_named_axis_is_empty(parse, save, op, of_two_ties):
    run = over_an_axis_that_may_be_empty(parse, save, f"y = {op} (x)")
    assert run(np.ones((2, 3, 0), np.float32)).shape == (2, 3, 0)
    np.testing.assert_allclose(run(np.ones((2, 3, 2), np.float32))[1, 2], of_two_ties, rtol=1e-6)


@pytest.mark.parametrize("storage_order", [0, 1])
@pytest.mark.parametrize("sides", [(7,), (4, 5), (3, 4, 5)])
def test_of_equal_maxima_a_pool_takes_the_first_by_rows_in_either_storage_order(parse, sides, storage_order):
    rank = len(sides)
    settings = f"kernel_shape = {[2] * rank}, pads = {[1, 0] * rank}, strides = {[1, 2, 1][:rank]}"
    axes, unknown = ", ".join("nchwd"[: rank + 2]), ", ".join("?" * (rank + 2))
    model = parse(f"""g (float[{axes}] x) => (float[{unknown}] y, int64[{unknown}] i) {{
        y, i = MaxPool <{settings}, storage_order = {storage_order}> (x) }}""")
    inputs = {"x": np.random.default_rng(0).integers(0, 2, (2, 3, *sides)).astype(np.float32)}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    for ours, theirs in zip(zyxc.onnx.Backend.prepare(model, budget=0).run(inputs), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
