"""Each schedule of attention is right on the emulated GPU, in every order of its threads."""

import itertools
import re

import numpy as np
import pytest
import torch
from compiling import compile_document, document, error
from ml_dtypes import bfloat16

import zyxc
from zyxc.compiler.backends.cuda import nvrtc
from zyxc.compiler.backends.cuda.occupancy import H100
from zyxc.compiler.extract import cost_model
from zyxc.compiler.ir.builder import Builder
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Input, TensorType
from zyxc.compiler.ir.graph_json import write_graph
from zyxc.compiler.ir.ops import apply_op
from zyxc.compiler.transforms.gradient import gradients, without_markers

TARGET = "cuda:sm_90"


@pytest.fixture(autouse=True)
def always_tiled(monkeypatch):
    """Makes every other kernel with a matmul look dear, so that even small attention is tiled."""
    usual = cost_model.estimate

    def estimate(egraph, members, *rest):
        found, ops = usual(egraph, members, *rest), {node.op.name for node in members.values()}
        is_plain = "matmul" in ops and ops.isdisjoint(["attend", "attend_back"])
        return found._replace(microseconds=found.microseconds + 1000) if found and is_plain else found

    monkeypatch.setattr(cost_model, "estimate", estimate)


def heads(m, n, depth, features, dtype=np.float32):
    rng = np.random.default_rng(0)
    shapes = {"q": (2, m, depth), "k": (2, n, depth), "v": (2, n, features)}
    return {name: rng.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


def attended(q, k, v, bias=0.0):
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    with np.errstate(invalid="ignore"):
        scores = q @ k.mT / np.sqrt(q.shape[-1]) + bias
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True) @ v


def attention(x, **attrs):
    return document(x, [("y", "scaled_dot_product_attention", list(x), attrs)])


@pytest.mark.parametrize(
    ("dtype", "m", "n", "depth", "features", "tolerance"),
    [
        (np.float32, 70, 75, 64, 64, 2e-6),
        (np.float32, 5, 40, 3, 2, 2e-6),
        (np.float32, 20, 35, 300, 130, 2e-6),
        (np.float64, 9, 35, 512, 70, 1e-14),
        (np.float16, 70, 75, 40, 24, 3e-4),
        (bfloat16, 20, 70, 300, 136, 2.5e-3),
    ],
)
def test_causal_attention_of_any_width(each_schedule, dtype, m, n, depth, features, tolerance):
    x = heads(m, n, depth, features, dtype)
    expected = attended(*x.values(), np.where(np.tri(m, n), 0, -np.inf))
    for run, [schedule] in each_schedule(attention(x, is_causal=True)):
        assert schedule.startswith("attention")
        assert ("tensor-core" in schedule) == DType.of(x["q"].dtype).is_half
        assert error(run(x)[0], expected) < tolerance


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_tensor_cores_lose_none_of_the_weights_precision(dtype):
    x = heads(16, 200, 16, 16, dtype)
    x["q"] *= 3
    wide = [(f"{name}2", "astype", [name], {"dtype": "float32"}) for name in x]
    program = compile_document(
        document(x, [*wide, ("y", "scaled_dot_product_attention", ["q2", "k2", "v2"])]), TARGET
    )
    assert "tensor-core" in program.report["kernels"][0]["schedule"]
    assert error(program(x)["y"], attended(*x.values())) < 2e-6


def test_masked_rows_and_special_scores_are_as_in_numpy_and_masked_tiles_are_not_read(each_schedule):
    x = heads(24, 140, 8, 8) | {"bias": np.zeros((24, 140), np.float32)}
    bias = x["bias"]
    bias[3] = bias[4, :40] = bias[16:] = bias[:, 64:128] = -np.inf
    bias[5, 130], bias[6, 0], bias[7, 139] = np.nan, np.inf, 1e30
    expected = attended(*x.values())
    x["v"][:, 64:128] = np.nan
    for run, [schedule] in each_schedule(attention(x)):
        assert schedule.startswith("attention")
        np.testing.assert_allclose(run(x)[0], expected, atol=1e-5)


def test_a_guard_against_wholly_masked_rows_joins_the_kernel(each_schedule):
    def attend(q, k, v, bias):
        scores = q @ k.mT / 8**0.5 + bias
        return zyxc.where(scores.max(axis=-1, keepdims=True) == -np.inf, 0, zyxc.softmax(scores) @ v)

    x = heads(24, 140, 8, 8) | {"bias": np.zeros((24, 140), np.float32)}
    x["bias"][3] = x["bias"][4, :40] = -np.inf
    expected = np.nan_to_num(attended(*x.values()))
    for run, [schedule] in each_schedule(zyxc.jit(attend).trace(*x.values()).to_dict()):
        assert schedule.startswith("attention")
        np.testing.assert_allclose(run(x)[0], expected, atol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 3e-4), (bfloat16, 2.5e-3)])
def test_a_guard_in_half_precision_joins_a_kernel_on_the_tensor_cores(each_schedule, dtype, tolerance):
    def attend(q, k, v, keep):
        scores = zyxc.where(keep, q @ k.mT / 4, -np.inf)
        return zyxc.where((scores == -np.inf).all(axis=-1, keepdims=True), 0, zyxc.softmax(scores)) @ v

    x = heads(24, 140, 16, 16, dtype) | {"keep": np.tri(24, 140, 70, bool) & (np.arange(24) != 3)[:, None]}
    x["q"], x["k"] = (np.rint(x[name]) for name in "qk")  # So the scores are exact in half precision.
    expected = np.nan_to_num(attended(x["q"], x["k"], x["v"], np.where(x["keep"], 0, -np.inf)))
    run, [schedule] = next(each_schedule(zyxc.jit(attend).trace(*map(zyxc.asarray, x.values())).to_dict()))
    assert "tensor-core tiles of scores" in schedule
    assert error(run(x)[0], expected) < tolerance


def test_attention_of_named_lengths(each_schedule):
    graph = attention(heads(1, 1, 8, 8))
    for spec, length in zip(graph["inputs"], "mnn", strict=True):
        spec["shape"][1] = length
    graph["sizes"] = {name: {"min": 1, "max": 100, "typical": 30} for name in "mn"}
    for run, [schedule] in each_schedule(graph):
        assert schedule.startswith("attention")
        for x in (heads(m, n, 8, 8) for m, n in [(1, 1), (1, 100), (65, 33)]):
            assert error(run(x)[0], attended(*x.values())) < 2e-6


def with_gradients(x, attend, dtype):
    """A graph of the result and the gradients of q, k and v, all in `dtype`."""
    builder = Builder()
    inputs = [builder.input(Input(TensorType(DType.of(each.dtype), each.shape))) for each in x.values()]
    q, k, v, g = (each.astype(DType.of(np.dtype(dtype))) for each in inputs[:4])
    y = attend(lambda name, *args, **attrs: apply_op(builder, name, args, attrs), q, k, v, *inputs[4:])
    return write_graph(without_markers(builder.finish([y, *gradients([y], [g], [q, k, v])])), list(x))


def from_pytorch(x, **options):
    q, k, v, g = (torch.from_numpy(x[name].astype(np.float64)).requires_grad_() for name in "qkvg")
    y = torch.nn.functional.scaled_dot_product_attention(q, k, v, **options)
    return [y.detach().numpy(), *(each.numpy() for each in torch.autograd.grad(y, [q, k, v], g))]


@pytest.mark.parametrize(
    ("dtype", "g_dtype", "m", "n", "width", "is_causal"),
    [
        (np.float32, np.float32, 70, 45, 12, True),
        (np.float64, np.float64, 16, 15, 130, False),
        (bfloat16, bfloat16, 15, 16, 32, True),
        (np.float16, np.float32, 15, 16, 32, False),
    ],
)
def test_the_gradient_of_attention_agrees_with_pytorch(each_schedule, dtype, g_dtype, m, n, width, is_causal):
    x, wide = heads(m, n, width, width, dtype), np.promote_types(g_dtype, np.float32)
    x["g"] = x["q"][:, ::-1].astype(g_dtype)
    graph = with_gradients(
        x, lambda op, *qkv: op("scaled_dot_product_attention", *qkv, is_causal=is_causal), wide
    )
    for run, schedules in each_schedule(graph):
        on_tensor_cores = ["tensor-core" in each for each in schedules if each.startswith("attention")]
        assert on_tensor_cores == [DType.of(x["q"].dtype).is_half] * 2
        for actual, expected in zip(run(x), from_pytorch(x, is_causal=is_causal), strict=True):
            assert error(actual, expected) < 20 * np.finfo(wide).eps


def test_a_guarded_float16_gradient_keeps_weights_far_outside_the_range_of_float16(each_schedule):
    def attend(op, q, k, v, keep):
        scores = op("where", keep, op("matmul", q, op("matrix_transpose", k)) * 0.25, -np.inf)
        is_hidden = op("equal", op("max", scores, axis=-1, keepdims=True), -np.inf)
        return op("matmul", op("where", is_hidden, 0.0, op("softmax", scores)), v)

    x = heads(48, 112, 16, 16, np.float16)
    x["g"] = (x["q"][:, ::-1] * np.geomspace(1e-6, 1e4, 48)[:, None]).astype(np.float16)
    x["v"] *= np.array([1e-3, 1e3], np.float16)[:, None, None]
    x["keep"] = np.tri(48, 112, 20, bool) & (np.arange(48) != 5)[:, None]
    expected = from_pytorch(x, attn_mask=torch.from_numpy(x["keep"]))
    tolerance, are_shared = 20 * np.finfo(np.float32).eps, []
    for run, schedules in itertools.islice(each_schedule(with_gradients(x, attend, np.float32)), 2):
        tiled = [each for each in schedules if each.startswith(("attention", "contraction"))]
        assert all("tensor-core tiles of scores" in each for each in tiled)
        are_shared.append("across" in tiled[-1])
        _, dq, _, _ = results = run(x)
        for actual, right in zip(results, expected, strict=True):
            assert max(map(error, actual, right)) < tolerance
        assert max(map(error, dq.reshape(-1, 16), expected[1].reshape(-1, 16))) < tolerance
    assert are_shared == [True, False]


def grouped(group, m, n, depth, features, dtype=np.float32):
    """Each of two heads of keys and values serves a group of heads of queries."""
    x = heads(group * m, n, depth, features, dtype)
    return x | {"q": x["q"].reshape(2 * group, m, depth)}


def attended_in_groups(q, k, v, bias=0.0):
    return attended(q, *(np.repeat(x, len(q) // 2, axis=0) for x in (k, v)), bias)


@pytest.mark.parametrize(
    ("dtype", "group", "m", "n", "depth", "features", "tolerance"),
    [
        (np.float32, 1, 1, 300, 64, 64, 2e-6),
        (np.float16, 2, 2, 270, 80, 24, 3e-4),
        (np.float64, 1, 3, 50, 67, 130, 1e-14),
    ],
)
def test_blocks_share_the_keys_of_a_few_queries(
    each_schedule, dtype, group, m, n, depth, features, tolerance
):
    x, seen = grouped(group, m, n, depth, features, dtype), []
    for run, [schedule] in each_schedule(attention(x, enable_gqa=True)):
        assert error(run(x)[0], attended_in_groups(*x.values())) < tolerance
        seen.append(schedule)
    assert "across" in seen[0]
    assert any(re.search(rf"{group * m} quer.* across", schedule) for schedule in seen)


def test_masked_rows_and_special_scores_of_a_few_queries_are_as_in_numpy(each_schedule):
    x = heads(6, 600, 16, 16) | {"bias": np.zeros((6, 600), np.float32)}
    bias = x["bias"]
    bias[0] = bias[1, :599] = bias[:, 128:384] = -np.inf
    bias[2, 590], bias[3, 0], bias[4, 400] = np.nan, np.inf, 1e30
    expected = attended(*x.values())
    x["v"][:, 128:384] = np.nan
    for run, _ in each_schedule(attention(x)):
        np.testing.assert_allclose(run(x)[0], expected, atol=1e-5)


def cache_of_named_length(*shape):
    graph = attention(grouped(*shape), enable_gqa=True)
    graph["inputs"][1]["shape"][1] = graph["inputs"][2]["shape"][1] = "n"
    return graph | {"sizes": {"n": {"min": 0, "max": 4096, "typical": 10}}}


def test_a_cache_may_grow_from_nothing(each_schedule):
    run, [schedule] = next(each_schedule(cache_of_named_length(3, 1, 1, 64, 64)))
    assert "across" in schedule
    np.testing.assert_array_equal(run(grouped(3, 1, 0, 64, 64))[0], np.zeros((6, 1, 64)))
    for x in (grouped(3, 1, n, 64, 64) for n in (1, 33, 2500)):
        assert error(run(x)[0], attended_in_groups(*x.values())) < 2e-6


def built(graph, architecture):
    """The likeliest schedule of the last attention, so that no other can have taken its place."""
    kernels = compile_document(graph, f"cuda:{architecture}")._plan.kernels
    *_, code = (each for each in kernels if each.name.startswith("attention"))
    kernel = nvrtc.build(code.source, code.name, architecture)
    assert kernel.registers and not kernel.spilled_bytes and ".local" not in kernel.ptx
    return code, kernel.ptx


@pytest.mark.parametrize(("dtype", "architecture"), [(np.float32, "sm_80"), (np.float16, "sm_90")])
def test_wide_attention_stays_in_registers_and_float32_off_the_tensor_cores(dtype, architecture):
    _, ptx = built(attention({x: np.empty((32, 1024, 128), dtype) for x in "qkv"}), architecture)
    assert ("mma.sync" in ptx) == (dtype is np.float16)


def test_a_half_precision_gradient_multiplies_on_the_tensor_cores_what_it_copied_ahead():
    x = {name: np.empty((32, 1024, 32), np.float16) for name in "qkvg"}
    _, ptx = built(
        with_gradients(x, lambda op, *qkv: op("scaled_dot_product_attention", *qkv), np.float16), "sm_80"
    )
    assert "mma.sync" in ptx and "cp.async" in ptx


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_a_step_of_decoding_fills_an_h100(architecture):
    code, _ = built(cache_of_named_length(3, 1, 1, 64, 64), architecture)
    assert code.tasks >= H100.multiprocessors


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
def test_an_infinite_value_stays_infinite_on_the_tensor_cores(dtype):
    x = heads(16, 40, 16, 16, dtype)
    x["v"][:, 3, 0], x["v"][:, 39, 1], x["v"][:, 7, 2] = np.inf, -np.inf, np.nan
    program = compile_document(attention(x), TARGET)
    assert "tensor-core" in program.report["kernels"][0]["schedule"]
    np.testing.assert_allclose(program(x)["y"].astype(np.float64), attended(*x.values()), atol=1e-2)
    [code] = program._plan.kernels
    assert all(nvrtc.build(code.source, code.name, each).cubin for each in ("sm_80", "sm_90"))
