"""Attention becomes one tiled kernel however it is spelled, and so does its gradient."""

from functools import partial

import numpy as np
import pytest
import torch
from compiling import compile_document, document, error, evaluate, random_profiler
from cpu_kinds import cpu_of_kind
from cpu_schedules import each_schedule

import zyxc
from zyxc.compiler.ir.builder import Builder
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Input, TensorType
from zyxc.compiler.ir.graph_json import write_graph
from zyxc.compiler.ir.ops import apply_op
from zyxc.compiler.transforms.gradient import gradients, without_markers

ROW = {"axis": -1, "keepdims": True}
SCORES = [("kt", "matrix_transpose", ["k"]), ("s", "matmul", ["q", "kt"])]
LOWEST = ("lowest", "constant", [], {"value": "-inf", "dtype": "float32"})
POWERS = [
    *SCORES,
    ("m", "max", ["s"], ROW),
    ("d", "subtract", ["s", "m"]),
    ("e", "exp", ["d"]),
    ("t", "sum", ["e"], ROW),
]


def after(*nodes):
    return [*nodes, ("p", "softmax", [nodes[-1][0]]), ("y", "matmul", ["p", "v"])]


SPELLINGS = {
    "scaled after": after(*SCORES, ("z", "divide", ["s", 7.0])),
    "scaled before": after(("r", "multiply", ["q", 0.3]), SCORES[0], ("s", "matmul", ["r", "kt"])),
    "einsum": after(("s", "einsum", ["q", "k"], {"subscripts": "bhqd,bhkd->bhqk"})),
    "additive mask": after(*SCORES, ("z", "add", ["s", "bias"])),
    "boolean mask": after(*SCORES, LOWEST, ("z", "where", ["keep", "s", "lowest"])),
    "capped": after(*SCORES, ("z", "tanh", ["s"])),
    "causal": [("y", "scaled_dot_product_attention", ["q", "k", "v"], {"is_causal": True})],
    "grouped heads": [("y", "scaled_dot_product_attention", ["q", "k2", "v2"], {"enable_gqa": True})],
    "reciprocal": [
        *POWERS,
        ("r", "reciprocal", ["t"]),
        ("p", "multiply", ["e", "r"]),
        ("y", "matmul", ["p", "v"]),
    ],
    "divided late": [*POWERS, ("o", "matmul", ["e", "v"]), ("y", "divide", ["o", "t"])],
    "logarithm": [*SCORES, ("l", "log_softmax", ["s"]), ("p", "exp", ["l"]), ("y", "matmul", ["p", "v"])],
    "guarded": [
        *after(*SCORES, LOWEST, ("z", "where", ["some_rows", "s", "lowest"]))[:-1],
        ("hidden", "equal", ["z", "lowest"]),
        ("empty", "all", ["hidden"], ROW),
        ("g", "where", ["empty", 0.0, "p"]),
        ("y", "matmul", ["g", "v"]),
    ],
}


def arrays(m, n, d, dtype=np.float32):
    rng = np.random.default_rng(0)
    shapes = {"q": (2, 4, m, d), "k": (2, 4, n, d), "v": (2, 4, n, d), "k2": (2, 2, n, d), "v2": (2, 2, n, d)}
    inputs = {name: (rng.standard_normal(shape) / 2).astype(dtype) for name, shape in shapes.items()}
    keep = (rng.random((m, n)) < 0.8) & (np.arange(n) <= np.arange(m)[:, None] + 3) | (np.arange(n) == 1)
    bias = np.where(keep, rng.standard_normal((m, n)), -np.inf).astype(dtype)
    return inputs | {"keep": keep, "bias": bias, "some_rows": keep & (np.arange(m) % 7 > 0)[:, None]}


def kinds(program):
    return [kernel["kind"] for kernel in program.report["kernels"]]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_is_one_tiled_kernel(spelling):
    inputs = arrays(421, 531, 40)
    graph = document(inputs, SPELLINGS[spelling])
    program = compile_document(graph)
    assert kinds(program).count("attention") == 1
    assert "contraction" not in kinds(program)
    assert error(program(inputs)["y"], evaluate(graph, inputs)["y"]) < 2e-6


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("m", "n", "d"), [(2, 2, 2), (1, 50, 16), (97, 17, 3), (200, 300, 130)])
def test_any_size_under_any_timings(m, n, d, dtype, target):
    inputs = arrays(m, n, d, dtype)
    graph = document(inputs, SPELLINGS["additive mask"])
    program = compile_document(graph, target, random_profiler(m))
    assert error(program(inputs)["y"], evaluate(graph, inputs)["y"]) < 30 * np.finfo(dtype).eps


@pytest.mark.parametrize("spelling", ["boolean mask", "guarded"])
@pytest.mark.parametrize(
    ("m", "n", "d", "dtype"),
    [(3, 131, 64, np.float32), (7, 70, 21, np.float32), (2, 5, 3, np.float64), (8, 200, 80, np.float16)],
)
def test_a_few_rows_read_their_keys_and_values_in_place(m, n, d, dtype, spelling):
    inputs = arrays(m, n, d) | {name: arrays(m, n, d, dtype)[name] for name in "kv"}
    graph = document(inputs, SPELLINGS[spelling])
    program = compile_document(graph)
    [kernel] = (x for x in program.report["kernels"] if x["kind"] in ("attention", "contraction"))
    assert "dot products" in kernel["schedule"]
    assert error(program(inputs)["y"], evaluate(graph, inputs)["y"]) < 2e-6


def shared_heads(spelling, q, k, v):
    if spelling == "grouped":
        return zyxc.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    if spelling == "repeated":
        k, v = np.repeat(k, 2, axis=1) * 1, np.repeat(v, 2, axis=1)
    else:
        q, k, v = q.reshape(2, 2, 2, 1, -1), k[:, :, None], v[:, :, None]
    return (zyxc.softmax(q @ k.mT / 8) @ v).reshape(2, 4, 1, -1)


@pytest.mark.parametrize("spelling", ["grouped", "repeated", "broadcast"])
def test_single_queries_that_share_their_keys_are_the_rows_of_one_kernel(spelling):
    q, k, v = (arrays(1, 150, 64)[name] for name in ("q", "k2", "v2"))
    attend = zyxc.jit(partial(shared_heads, spelling), budget=0, fallback=False)
    actual = attend(*map(zyxc.asarray, (q, k, v))).numpy()
    assert kinds(attend.programs[0]) == ["attention"]
    tensors = (torch.from_numpy(x).double() for x in (q, k, v))
    assert error(actual, torch.nn.functional.scaled_dot_product_attention(*tensors, enable_gqa=True)) < 2e-6


def test_masked_rows_and_special_scores_are_as_in_the_plain_form():
    inputs = arrays(400, 600, 16)
    inputs["bias"][3] = inputs["bias"][200:] = -np.inf
    inputs["bias"][5, 550], inputs["bias"][6, 0], inputs["bias"][7, 599] = np.nan, np.inf, 1e30
    graph = document(inputs, SPELLINGS["additive mask"])
    program = compile_document(graph)
    assert kinds(program) == ["attention"]
    np.testing.assert_allclose(program(inputs)["y"], evaluate(graph, inputs)["y"], atol=1e-5)


@pytest.mark.parametrize("kind", ["avx512", "sse2"])
def test_a_special_score_counts_in_any_column_of_any_block(kind):
    inputs = {name: x[:1, :1] if x.ndim == 4 else x for name, x in arrays(630, 315, 8).items()}
    diagonal = np.eye(315, dtype=bool)
    inputs["bias"] = np.where(np.vstack([diagonal, diagonal]), 200, np.zeros((630, 315), np.float32))
    inputs["bias"][315:][diagonal] = np.nan
    graph = document(inputs, SPELLINGS["additive mask"])
    with cpu_of_kind(kind) as target:
        for program in each_schedule(graph, target):
            assert kinds(program) == ["attention"]
            y = program(inputs)["y"][0, 0]
            np.testing.assert_allclose(y[:315], inputs["v"][0, 0], atol=1e-6)
            assert np.isnan(y[315:]).all()


def test_blocks_that_are_wholly_masked_are_never_read():
    inputs = arrays(100, 1500, 16)
    program = compile_document(document(inputs, SPELLINGS["boolean mask"]))
    expected = program(inputs)["y"]
    inputs["v"][..., 112:, :] = np.nan  # The last row sees 103 columns, and the widest vectors have 16.
    np.testing.assert_array_equal(program(inputs)["y"], expected)


@pytest.mark.parametrize(
    ("scores", "softmax"), [("float32", "float64"), ("float64", "float32"), ("float16", "float32")]
)
def test_scores_in_another_dtype_than_their_softmax(scores, softmax):
    inputs = arrays(300, 400, 16, scores) | {"v": arrays(300, 400, 16, softmax)["v"]}
    graph = document(inputs, after(*SCORES, ("z", "astype", ["s"], {"dtype": softmax})))
    program = compile_document(graph)
    assert ("attention" in kinds(program)) == (scores != "float64")
    assert error(program(inputs)["y"], evaluate(graph, inputs)["y"]) < max(np.finfo(scores).eps, 2e-6)


def test_integer_scores_are_summed_exactly():
    inputs = arrays(300, 400, 16)
    inputs |= {name: (inputs[name] * 20_000).astype(np.int32) for name in "qk"}
    nodes = after(*SCORES, ("r", "bitwise_and", ["s", 3]), ("z", "astype", ["r"], {"dtype": "float32"}))
    graph = document(inputs, nodes)
    assert error(compile_document(graph)(inputs)["y"], evaluate(graph, inputs)["y"]) < 2e-6


@pytest.mark.parametrize("dtype", ["bool", "int32"])
def test_a_mask_hides_nothing_once_it_has_been_cast_to_another_kind(dtype):
    inputs = arrays(300, 400, 16)
    nodes = after(
        *SCORES,
        ("masked", "add", ["s", "bias"]),
        ("cast", "astype", ["masked"], {"dtype": dtype}),
        ("shifted", "add", ["cast", "keep"]),
        ("z", "astype", ["shifted" if dtype == "int32" else "cast"], {"dtype": "float32"}),
    )
    graph = document(inputs, nodes)
    program = compile_document(graph)
    assert "attention" in kinds(program)
    assert error(program(inputs)["y"], evaluate(graph, inputs)["y"]) < 2e-6


def test_strict_numerics_keep_the_plain_form():
    graph = document(arrays(400, 600, 16), SPELLINGS["causal"])
    assert "attention" not in kinds(compile_document(graph, numerics="strict"))


def forward_and_backward(shape, **attrs):
    builder = Builder()
    q, k, v, g = (builder.input(Input(TensorType(DType.FLOAT32, shape))) for _ in range(4))
    y = apply_op(builder, "scaled_dot_product_attention", [q, k, v], attrs)
    graph = without_markers(builder.finish([y, *gradients([y], [g], [q, k, v])]))
    return compile_document(write_graph(graph, list("qkvg")))


@pytest.mark.parametrize("shape", [(3, 1531, 40), (3, 1536, 24)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_gradient_recomputes_its_scores_and_agrees_with_pytorch(is_causal, shape):
    inputs = dict(zip("qkvg", np.random.default_rng(0).standard_normal((4, *shape), np.float32), strict=True))
    program = forward_and_backward(shape, is_causal=is_causal)
    assert kinds(program).count("attention") == 2
    q, k, v, g = (torch.from_numpy(x).double().requires_grad_() for x in inputs.values())
    y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
    for actual, expected in zip(
        program(inputs).values(), [y, *torch.autograd.grad(y, [q, k, v], g)], strict=True
    ):
        assert error(actual, expected.detach()) < 2e-6


@pytest.mark.parametrize("guard", ["by the scores", "by the mask"])
def test_the_gradient_recomputes_its_scores_past_a_guard_for_masked_rows(guard):
    shape, builder = (3, 1531, 24), Builder()
    inputs = dict(zip("qkvg", np.random.default_rng(0).standard_normal((4, *shape), np.float32), strict=True))
    inputs["keep"] = np.tri(shape[1], k=-200, dtype=bool)
    q, k, v, g, keep = (builder.input(Input(TensorType(DType.of(x.dtype), x.shape))) for x in inputs.values())

    def op(name, *args, **attrs):
        return apply_op(builder, name, args, attrs)

    scores = op("where", keep, op("matmul", q, op("matrix_transpose", k)) * 0.2, -np.inf)
    if guard == "by the scores":
        weights = op("where", op("all", op("equal", scores, -np.inf), **ROW), 0.0, op("softmax", scores))
    else:
        weights = op("where", op("any", keep, **ROW), op("softmax", scores), 0.0)
    y = op("matmul", weights, v)
    graph = write_graph(without_markers(builder.finish([y, *gradients([y], [g], [q, k, v])])), list(inputs))
    program = compile_document(graph)
    assert kinds(program).count("attention") == 2
    assert "contraction" not in kinds(program)
    for actual, expected in zip(program(inputs).values(), evaluate(graph, inputs).values(), strict=True):
        assert error(actual, expected) < 2e-6


def test_the_gradient_recomputes_scores_that_are_reshaped_for_their_softmax():
    rng, builder, length = np.random.default_rng(0), Builder(), 1231
    inputs = {x: rng.standard_normal((4, length, 24), np.float32) for x in "qkvg"}
    q, k, v, g = (builder.input(Input(TensorType(DType.FLOAT32, x.shape))) for x in inputs.values())

    def op(name, *args, **attrs):
        return apply_op(builder, name, args, attrs)

    scores = (op("matmul", q, op("matrix_transpose", k)) * 0.2).reshape((2, 2, length, length))
    keep = op("tril", op("ones", shape=[length, length], dtype="bool"))
    y = op("matmul", op("softmax", op("where", keep, scores, -np.inf)).reshape((4, length, length)), v)
    graph = write_graph(without_markers(builder.finish([y, *gradients([y], [g], [q, k, v])])), list(inputs))
    program = compile_document(graph)
    assert kinds(program).count("attention") == 2
    assert "contraction" not in kinds(program)
    for actual, expected in zip(program(inputs).values(), evaluate(graph, inputs).values(), strict=True):
        assert error(actual, expected) < 2e-6


def test_heads_that_share_one_key_and_value_are_tiled():
    inputs = arrays(421, 531, 40)
    inputs |= {"k": inputs["k"][:1, :1], "v": inputs["v"][:1, :1]}
    graph = document(inputs, SPELLINGS["causal"])
    program = compile_document(graph)
    assert kinds(program).count("attention") == 1
    assert "contraction" not in kinds(program)
    assert error(program(inputs)["y"], evaluate(graph, inputs)["y"]) < 2e-6


@pytest.mark.parametrize("is_causal", [False, True])
def test_memory_grows_linearly_with_length(is_causal):
    plans = [forward_and_backward((8, length, 64), is_causal=is_causal)._plan for length in (1024, 10240)]
    short, long = (
        p.call.arena_bytes + p.prepared_bytes + max(k.scratch_bytes for k in p.kernels) for p in plans
    )
    assert short < 8 * 1024 * 1024 * 4 / 2
    assert long <= 10 * short


def test_a_softmax_written_by_hand_has_the_tiled_gradient_too():
    def loss(xp, q, k, v):
        scores = q @ k.mT / 4
        powers = xp.exp(scores - xp.amax(scores, -1, keepdims=True))
        return ((powers / powers.sum(-1, keepdims=True) @ v) ** 2).sum()

    inputs = np.random.default_rng(0).standard_normal((3, 3, 1536, 16), np.float32)
    compiled = zyxc.jit(zyxc.grad(partial(loss, np), argnums=(0, 1, 2)), budget=0, fallback=False)
    tensors = [torch.from_numpy(x).double().requires_grad_() for x in inputs]
    for actual, expected in zip(
        compiled(*inputs), torch.autograd.grad(loss(torch, *tensors), tensors), strict=True
    ):
        assert error(actual, expected) < 1e-5
    assert kinds(compiled.programs[0]).count("attention") == 2


def test_what_is_added_to_the_result_may_be_an_output_too():
    inputs = arrays(300, 400, 16)
    graph = document(
        inputs, [*SPELLINGS["causal"], ("r", "tanh", ["q"]), ("z", "add", ["y", "r"])], ["z", "r"]
    )
    program = compile_document(graph)
    assert kinds(program) == ["attention"]
    for actual, expected in zip(program(inputs).values(), evaluate(graph, inputs).values(), strict=True):
        assert error(actual, expected) < 2e-6


def test_two_attentions_of_the_same_scores_may_be_added():
    inputs = arrays(5, 5, 4)
    nodes = [*SPELLINGS["causal"], ("x", "scaled_dot_product_attention", ["q", "k", "v", "bias"])]
    graph = document(inputs, [*nodes, ("z", "add", ["x", "y"])])
    assert error(compile_document(graph)(inputs)["z"], evaluate(graph, inputs)["z"]) < 2e-6


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_90"])
def test_an_array_that_the_scores_and_the_epilogue_both_read_can_be_stored_too(target):
    rng = np.random.default_rng(0)
    x = {
        name: rng.standard_normal((rows, 64), np.float32)
        for name, rows in {"h0": 32, "m": 32, "w": 64}.items()
    }
    nodes = [("mask", "exp", ["m"])]
    for n in range(5):
        nodes += [(f"p{n}", "matmul", [f"h{n}", "w"]), (f"a{n}", "add", [f"p{n}", "mask"])]
        nodes += [(f"h{n + 1}", "softmax", [f"a{n}"])]
    expected = x["h0"].astype(np.float64)
    for _ in range(5):
        powers = np.exp(expected @ x["w"] + np.exp(x["m"]))
        expected = powers / powers.sum(-1, keepdims=True)
    assert error(compile_document(document(x, nodes), target)(x)["h5"], expected) < 1e-4
