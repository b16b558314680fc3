"""The fused ops of ONNX Runtime's own domain give what ONNX Runtime gives."""

import numpy as np
import onnx
import onnxruntime
import pytest

import zyxc
from tests.client.onnx.nodes import Given, Nodes

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return Given(RANDOM.standard_normal(shape, np.float32))


def floats(values):
    return Given(np.array(values, np.float32))


def ints(values, dtype=np.int32):
    return Given(np.array(values, dtype))


def tables(length, half):
    angles = normal(length, half).array
    return np.cos(angles), np.sin(angles)


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options)


def run(nodes, folder):
    return zyxc.compile(nodes.save(folder), budget=0)(nodes.inputs)


def assert_agree(nodes, folder):
    actual, model = run(nodes, folder), onnx.load(folder / "nodes.onnx")
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    expected = session_of(model.SerializeToString()).run(None, nodes.inputs)
    for (name, ours), theirs in zip(actual.items(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, err_msg=name, strict=True)


def test_multi_head_attention(tmp_path):
    nodes, op = Nodes(), "ms.MultiHeadAttention"
    q, k, v = normal(2, 3, 8), normal(2, 5, 8), normal(2, 5, 12)
    nodes.add(op, q, k, v, normal(28), ints([5, 2]), num_heads=2, scale=0.3)
    nodes.add(op, q, k, v, None, ints([[1, 1, 0, 1, 0]] * 2), normal(1, 2, 3, 5), num_heads=2)
    nodes.add(op, q, normal(2, 2, 5, 4), normal(2, 2, 5, 4), normal(24), num_heads=2)
    nodes.add(op, q, normal(2, 3, 8), normal(2, 3, 8), num_heads=2, unidirectional=1)
    new, past = [normal(2, 3, 8) for _ in "kv"], [normal(2, 2, 4, 4) for _ in "kv"]
    nodes.add(op, q, *new, None, None, None, *past, num_heads=2, unidirectional=1, outputs=3)
    assert_agree(nodes, tmp_path)


def test_rotary_embedding(tmp_path):
    nodes, op, places = Nodes(), "ms.RotaryEmbedding", ints([[0, 1, 2], [7, 3, 3]], np.int64)
    nodes.add(op, normal(2, 3, 16), places, *tables(9, 4))
    nodes.add(op, normal(2, 3, 16), ints([4], np.int64), *tables(9, 4), interleaved=1)
    nodes.add(op, normal(2, 2, 3, 8), places, *tables(9, 4))
    nodes.add(op, normal(2, 3, 16), places, *tables(9, 2), num_heads=2, rotary_embedding_dim=4)
    assert_agree(nodes, tmp_path)


def test_group_query_attention(tmp_path):
    nodes = Nodes()

    def add(batch, length, room, lasts, total, *rest, is_packed=False, **settings):
        new = [normal(batch, length, width) for width in ((128,) if is_packed else (64, 32, 32))]
        past = [normal(batch, 2, room, 16) if room else None for _ in "kv"]
        args = *[*new, None, None][:3], *past, ints(lasts), ints(total), *rest
        nodes.add("ms.GroupQueryAttention", *args, num_heads=4, kv_num_heads=2, outputs=3, **settings)

    add(2, 3, 0, [2, 2], 3, *tables(9, 8), do_rotary=1, is_packed=True)
    add(2, 1, 4, [4, 2], 5, *tables(9, 8), do_rotary=1, rotary_interleaved=1, local_window_size=2)
    add(2, 4, 6, [3, 1], 4)
    add(1, 2, 8, [4], 5, softcap=1.5, scale=0.4, smooth_softmax=1)
    add(1, 2, 3, [4], 5, None, None, None, normal(1, 4, 2, 5), normal(4), softcap=2.0)
    add(1, 2, 3, [4], 5, *tables(9, 8), ints([[8, 1]], np.int64), do_rotary=1)
    assert_agree(nodes, tmp_path)


def test_forms_that_zyxc_lacks_run_in_onnx_runtime(tmp_path):
    nodes, x = Nodes(), normal(1, 3, 16)
    nodes.add("ms.MultiHeadAttention", x, x, x, None, ints([2, 0, 3, 0, 3]), num_heads=2)
    nodes.add(
        "ms.RotaryEmbedding", x, ints([2], np.int64), *tables(9, 4), num_heads=2, rotary_embedding_dim=4
    )
    args = x, x, x, None, None, ints([2]), ints(3)
    nodes.add("ms.GroupQueryAttention", *args, num_heads=1, kv_num_heads=1, k_quant_type="NONE", outputs=3)
    nodes.add("ms.FusedConv", x, normal(2, 3, 3), activation="HardSwish")
    with pytest.warns(
        UserWarning, match="FusedConv.*GroupQueryAttention.*MultiHeadAttention.*RotaryEmbedding"
    ):
        assert_agree(nodes, tmp_path)


@pytest.mark.parametrize("op", ["EmbedLayerNormalization", "RotaryEmbedding"])
def test_a_negative_id_does_not_count_from_the_end(tmp_path, op):
    nodes = Nodes()
    if op == "RotaryEmbedding":
        nodes.add(f"ms.{op}", normal(1, 2, 8), ints([[-1, 0]], np.int64), *tables(4, 4))
    else:
        nodes.add(f"ms.{op}", ints([[-1, 0]]), None, *tables(4, 4), None, normal(4), normal(4))
    with pytest.raises(IndexError):
        run(nodes, tmp_path)


def test_a_decoder_has_one_plan_as_its_cache_grows(parse, save):
    text = """g (float[batch, length, 32] x, float[batch, 1, past, 8] k, float[batch, 1, past, 8] v,
                 int32[batch] lasts, int32 total) => (float[?, ?, ?] y, float[?, ?, ?, ?] k2, float[?, ?, ?, ?] v2) {
        y, k2, v2 = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1> (x, , , k, v, lasts, total) }"""
    model = parse(text)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    program, session = zyxc.compile(path := save(model), budget=0), session_of(path)
    assert set(program.sizes) == {"batch", "length", "past"}
    k = v = np.zeros((1, 1, 0, 8), np.float32)
    for length in (4, 1, 1, 3):
        total = np.array(k.shape[2] + length, np.int32)
        inputs = {"x": normal(1, length, 32).array, "k": k, "v": v, "lasts": total[None] - 1, "total": total}
        _, k, v = actual = list(program(inputs).values())
        for ours, theirs in zip(actual, session.run(None, inputs), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)
    with pytest.raises(IndexError):
        program(inputs | {"lasts": np.array([99], np.int32)})


def test_norms_activations_and_convolutions(tmp_path):
    nodes, x = Nodes(), normal(2, 3, 8)
    nodes.add("SimplifiedLayerNormalization", x, normal(3, 8), axis=1, epsilon=0.1, outputs=2)
    nodes.add("ms.SkipSimplifiedLayerNormalization", x, normal(3, 8), normal(8), normal(8), outputs=4)
    nodes.add("ms.FastGelu", x, normal(8))
    nodes.add("ms.QuickGelu", x, alpha=1.5)
    nodes.add("ms.FusedMatMul", x, normal(2, 5, 8), transB=1, alpha=0.5)
    image, weights = normal(1, 2, 4, 4), (normal(3, 2, 3, 3), normal(3))
    nodes.add("ms.FusedConv", image, *weights, normal(1, 3, 4, 4), activation="Relu", pads=[1] * 4)
    for name, numbers in {"Clip": [-1.0, 2.0], "HardSigmoid": [0.2, 0.4], "LeakyRelu": [0.1]}.items():
        nodes.add("ms.FusedConv", image, *weights, activation=name, activation_params=numbers)
    assert_agree(nodes, tmp_path)


def test_a_window_counts_its_own_key_and_a_skip_norm_adds_its_bias_first(tmp_path):
    nodes, zeros = Nodes(), floats(np.zeros((1, 3, 1)))
    args = zeros, zeros, floats([[[1], [2], [4]]]), None, None, ints([2]), ints(3)
    y = nodes.add("ms.GroupQueryAttention", *args, num_heads=1, kv_num_heads=1, local_window_size=2)
    args = floats([[1, 0]]), floats([[0, 1]]), floats([1, 1]), floats([2, -4])
    normed = nodes.add("ms.SkipSimplifiedLayerNormalization", *args, outputs=4)
    outputs = run(nodes, tmp_path)
    np.testing.assert_allclose(outputs[y].ravel(), [1, 1.5, 3], rtol=1e-6)
    np.testing.assert_allclose(outputs[normed], [[1, -1]], rtol=1e-6)
    assert outputs[f"{normed}_3"].tolist() == [[3, -3]]


def test_an_input_that_is_an_output_keeps_its_value_after_later_runs(parse, save):
    program = zyxc.compile(
        save(parse("g (float[n] x) => (float[n] x, float[n] y) { y = Neg (x) }")), budget=0
    )
    x = np.array([1, 2], np.float32)
    first = program({"x": x})["x"]
    x[:] = 7
    assert (program({"x": x})["x"].tolist(), first.tolist()) == ([7, 7], [1, 2])
