"""Whole ONNX models through `zyxc.compile` and `Backend`, against ONNX Runtime and NumPy."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest

import zyxc

RANDOM = np.random.default_rng(0)
HEADS = """heads (float[batch, length, 8] x) => (float[batch, 2, length, 4] y) {
    zero = Constant <value = int64[1] {0}> ()
    two = Constant <value = int64[1] {2}> ()
    shape = Shape (x)
    length = Shape <start = 1, end = 2> (x)
    width = Gather (shape, two)
    half = Div (width, two)
    leading = Slice (shape, zero, two)
    split = Concat <axis = 0> (leading, two, half)
    rows = Slice (table, zero, length)
    placed = Add (x, rows)
    parts = Reshape (placed, split)
    y = Transpose <perm = [0, 2, 1, 3]> (parts)
}"""
RESHAPE = "reshape (float[n, 6] x, int64[2] shape) => (float[?, ?] y) { y = Reshape (x, shape) }"


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def assert_as_in_onnx_runtime(model, run, inputs):
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    actual = run(inputs)
    for ours, theirs in zip(actual.values() if isinstance(actual, dict) else actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)


def prepare(model, **options):
    return zyxc.onnx.Backend.prepare(model, budget=0, **options)


@pytest.fixture
def heads(parse):
    return parse(HEADS, table=normal(20, 8))


def test_one_plan_serves_every_size_that_the_model_allows(heads, save):
    program = zyxc.compile(save(heads), budget=0)
    assert (program.sizes["length"].min, program.sizes["length"].max) == (1, 20)
    assert program.outputs[0].shape == ("batch", 2, "length", 4)
    for batch, length in [(1, 1), (3, 7), (2, 20)]:
        assert_as_in_onnx_runtime(heads, program, {"x": normal(batch, length, 8)})


def test_sizes_are_fixed_or_given_a_range(heads, save):
    program = zyxc.compile(save(heads), sizes={"batch": 2, "length": (3, 5, 9)}, budget=0)
    assert program.inputs[0].shape == (2, "length", 8)
    assert [(size.min, size.typical, size.max) for size in program.sizes.values()] == [(3, 5, 9)]


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"lenght": 3}, "did you mean 'length'"),
        ({"length": (1, 9, 5)}, "min <= typical <= max"),
        ({"length": (1, 5)}, "an integer, or three"),
        ({"length": (1, 5, 21)}, r"node 'rows' \(Slice\).*narrow"),
        ([3], "mapping"),
    ],
)
def test_bad_sizes_are_refused(heads, save, sizes, cause):
    with pytest.raises(zyxc.Error, match=cause):
        zyxc.compile(save(heads), sizes=sizes)


def test_a_dimension_may_be_a_sum_and_the_past_may_be_empty(parse, save):
    model = parse("""g (float[past, 2] old, float[n, 2] new, float["past + n", 1] mask) => (float[?, 2] y) {
        both = Concat <axis = 0> (old, new)
        y = Mul (both, mask)
    }""")
    program = zyxc.compile(save(model), budget=0)
    for past in (0, 5):
        inputs = {"old": normal(past, 2), "new": normal(3, 2), "mask": normal(past + 3, 1)}
        assert_as_in_onnx_runtime(model, program, inputs)


def test_unnamed_dimensions_that_meet_become_one_size(parse, save):
    model = parse("g (float[?, ?] a, float[?, 3] b) => (float[?, 3] y) { y = Sub (a, b) }")
    program = zyxc.compile(save(model), budget=0)
    assert [x.shape for x in program.inputs] == [("a_0", 3), ("a_0", 3)]
    assert_as_in_onnx_runtime(model, program, {"a": normal(5, 3), "b": normal(5, 3)})


def test_windows_raise_the_least_size_and_pad_by_the_size(parse, save):
    text = """g (float[1, 2, height, width] x) => (float[?, ?, ?, ?] y) {
        c = Conv <auto_pad = "SAME_LOWER", strides = [2, 2]> (x, w)
        y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, count_include_pad = 1> (c)
    }"""
    model = parse(text, 19, w=normal(3, 2, 3, 3))
    program = zyxc.compile(save(model), budget=0)
    assert 1 < program.sizes["height"].min <= 5
    for height, width in [(5, 8), (12, 11)]:
        assert_as_in_onnx_runtime(model, program, {"x": normal(1, 2, height, width)})


def test_weights_stay_out_of_the_plan(parse, save):
    programs = [zyxc.compile(save(parse(HEADS, table=normal(20, 8))), budget=0) for _ in range(2)]
    assert programs[0].report["hash"] == programs[1].report["hash"]
    assert [x.name for x in programs[0].inputs if x.frozen] == ["table"]


def test_a_plan_for_another_machine_is_saved_with_its_weights(heads, save, tmp_path):
    zyxc.compile(save(heads), target="cuda:sm_90", budget=0).save(tmp_path / "plan.zyxc", weights=True)
    assert (
        onnx.numpy_helper.to_array(heads.graph.initializer[0]).tobytes()
        in (tmp_path / "plan.zyxc").read_bytes()
    )


def test_the_backend_specialises_on_inputs_that_give_shapes(parse):
    prepared, shape = prepare(parse(RESHAPE)), np.zeros(2, np.int64)
    for rows, wanted in [(2, (3, 4)), (2, (4, 3)), (4, (4, -1)), (2, (3, 4))]:
        x, shape[:] = normal(rows, 6), wanted
        np.testing.assert_array_equal(prepared.run([x, shape])["y"], x.reshape(wanted), strict=True)


def test_a_size_that_a_reshape_bakes_in_becomes_fixed(parse, save):
    model = parse("g (float[n, 6] x) => (float[?, ?] y) { y = Reshape (x, shape) }", shape=np.int64([3, 4]))
    assert_as_in_onnx_runtime(model, zyxc.compile(save(model), budget=0), {"x": normal(2, 6)})


def test_a_half_precision_softmax_rounds_as_its_definition_does(parse):
    x = (normal(50, 6) * 3).astype(np.float16)
    powers = np.exp((x - x.max(-1, keepdims=True)).astype(np.float64)).astype(np.float16)
    total = powers.sum(-1, np.float64, keepdims=True).astype(np.float16)
    prepared = prepare(parse("g (float16[?, ?] x) => (float16[] y) { y = Softmax (x) }"))
    np.testing.assert_array_equal(prepared.run([x])["y"], powers / total, strict=True)
    assert (prepared.run([np.zeros((1, 2**17), np.float16)])["y"] == 2.0**-17).all()


def test_half_precision_attention_still_fuses(parse, save):
    model = parse("""g (float16[64, 16] q, float16[16, 64] k) => (float16[] y) {
        scores = MatMul (q, k)
        weights = Softmax (scores)
        y = MatMul (weights, q)
    }""")
    assert [kernel["kind"] for kernel in zyxc.compile(save(model), budget=0).report["kernels"]] == [
        "attention"
    ]


def test_the_backend_serves_sizes_outside_the_ranges_and_overridden_initialisers(parse):
    model = parse("g (float[n] a, float[n] b, float[1] c) => (float[n] y) { y = Sum (a, b, c) }", c=normal(1))
    prepared = prepare(model)
    for a, b in [(3, 3), (0, 0), (3, 1), (2000, 2000)]:
        assert_as_in_onnx_runtime(model, prepared.run, {"a": normal(a), "b": normal(b)})
    assert_as_in_onnx_runtime(model, prepared.run, {"a": normal(3), "b": normal(3), "c": normal(1)})


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ([normal(2, 6)], "takes 2 inputs"),
        ({"x": normal(2, 6)}, "'shape' is missing"),
        ({"x": normal(2, 5), "shape": [2, 5]}, r"expected shape \(n, 6\)"),
        ({"x": normal(2, 6), "shap": [2, 6]}, "did you mean 'shape'"),
        ({"x": normal(2, 6), "shape": [5, 5]}, "cannot be reshaped"),
    ],
)
def test_the_backend_refuses_bad_inputs(parse, inputs, cause):
    with pytest.raises(ValueError, match=cause):
        prepare(parse(RESHAPE)).run(inputs)


def test_a_node_runs_alone_and_integer_division_truncates():
    node = onnx.helper.make_node("Div", ["a", "b"], ["y"])
    a, b = np.int32([7, -7, 7, -7, -6, -(2**31)]), np.int32([2, 2, -2, -2, 2, 3])
    [y] = zyxc.onnx.Backend.run_node(node, [a, b], budget=0)
    assert y.tolist() == [3, -3, -3, 3, -3, -715827882]


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (11, "y = Softmax (x)"),
        (11, "s = Unsqueeze <axes = [0, -1]> (x) y = ReduceSum <axes = [2], keepdims = 0> (s)"),
        (11, "a, y = Split <axis = 1, split = [1, 2]> (x)"),
        (11, "y = HardSigmoid <alpha = 0.3> (x)"),
        (18, "y = Slice (x, before, before, last, last)"),
        (18, "y = Slice (x, last, lowest, last, last)"),
    ],
)
def test_forms_that_the_node_tests_lack(parse, opset, body):
    numbers = {"before": np.int64([-9]), "last": np.int64([-1]), "lowest": np.int64([-(2**63)])}
    model = parse(f"g (float[2, 3, 4] x) => (float[] y) {{ {body} }}", opset, **numbers)
    assert_as_in_onnx_runtime(model, prepare(model).run, {"x": normal(2, 3, 4)})


def test_a_bidirectional_lstm_stops_at_each_sequences_length(parse):
    text = """g (float[4, 3, 2] x, int32[3] lengths) => (float[] y, float[] h, float[] c) {
        y, h, c = LSTM <hidden_size = 2, direction = "bidirectional"> (x, w, r, b, lengths)
    }"""
    model = parse(text, w=normal(2, 8, 2), r=normal(2, 8, 2), b=normal(2, 16))
    assert_as_in_onnx_runtime(
        model, prepare(model).run, {"x": normal(4, 3, 2), "lengths": np.int32([4, 1, 2])}
    )


def test_functions_take_attributes_and_branches_follow_data(parse, save):
    model = parse("""g (float[n] x, bool flag) => (float[n] y) {
        y = If (flag) <
            then_branch = a () => (float[n] t) { t = own.Leak <slope = 0.5> (x) },
            else_branch = b () => (float[n] e) { e = own.Leak (x) }>
    }
    <domain: "own", opset_import: ["": 18]>
    Leak <slope: float = 0.25> (v) => (w) { w = LeakyRelu <alpha: float = @slope> (v) }""")
    program, x = zyxc.compile(save(model), budget=0), np.float32([-4, 4])
    assert [program({"x": x, "flag": flag})["y"].tolist() for flag in (True, False)] == [[-2, 4], [-1, 4]]


def test_attention_is_one_kernel_and_a_query_without_keys_gives_zeros(parse, save):
    model = parse(
        "g (float[1, 2, n, 16] q, bool[n, n] mask) => (float[] y) { y = Attention (q, q, q, mask) }", 23
    )
    program, mask = zyxc.compile(save(model), budget=0), np.tri(9, k=-1, dtype=bool)
    q = normal(1, 2, 9, 16)
    weights = np.exp(q.astype(np.float64) @ q.swapaxes(2, 3) / 4) * mask
    expected = weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ q
    np.testing.assert_allclose(program({"q": q, "mask": mask})["y"], expected, atol=1e-5)
    assert [kernel["kind"] for kernel in program.report["kernels"]].count("attention") == 1


def test_attention_with_pytorchs_guard_for_nan_fuses_and_keeps_its_meaning(parse, save):
    model = parse("""g (float[n, 16] q, float[16, n] k, float[n, 16] v, float[n, n] mask) => (float[] y) {
        products = MatMul (q, k)
        scores = Add (products, mask)
        weights = Softmax (scores)
        is_nan = IsNaN (weights)
        zero = Constant <value = float[1] {0}> ()
        guarded = Where (is_nan, zero, weights)
        y = MatMul (guarded, v)
    }""")
    program, v = zyxc.compile(save(model), budget=0), normal(9, 16)
    v[2, 3], v[4, 5] = np.nan, np.inf
    mask = normal(9, 9)
    mask[6] = -np.inf
    assert_as_in_onnx_runtime(model, program, {"q": normal(9, 16), "k": normal(16, 9), "v": v, "mask": mask})
    assert [kernel["kind"] for kernel in program.report["kernels"]].count("attention") == 1


def test_without_the_extra_the_error_says_what_to_install(heads, save, tmp_path):
    code = "import runpy, sys; sys.modules['onnx'] = None; runpy.run_module('zyxc', run_name='__main__')"
    result = subprocess.run(
        [sys.executable, "-c", code, "compile", save(heads)], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.stderr == "error: ONNX models need the onnx package: pip install 'zyxc[onnx]'\n"
