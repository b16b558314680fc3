"""Each schedule of contractions and attention is right on the emulated GPU, in every order of its threads."""

import itertools
import re

import numpy as np
import pytest
import torch
from compiling import MadeUpProfiler, compile_document, document, error
from emulated_gpu import GUARDS, ORDERS, EmulatedGpu
from ml_dtypes import bfloat16

import zyxc
from zyxc.compiler.backends.cuda import nvrtc
from zyxc.compiler.backends.cuda.backend import CudaBackend
from zyxc.compiler.backends.cuda.contraction import schedules as tile_schedules
from zyxc.compiler.extract import cost_model
from zyxc.compiler.ir.builder import Builder
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Input, TensorType
from zyxc.compiler.ir.graph_json import write_graph
from zyxc.compiler.ir.ops import apply_op
from zyxc.compiler.kernel.description import Kind
from zyxc.compiler.transforms.gradient import gradients, without_markers

TARGET = "cuda:sm_90"
PLAIN = [("y", "matmul", ["a", "b"])]


@pytest.fixture
def each_schedule(monkeypatch):
    """Gives a graph's program under each schedule of its tiled kernels, and the schedules' descriptions."""
    offered = CudaBackend.variants

    def programs(graph):
        counts = [1]
        for pick in itertools.takewhile(lambda pick: pick < max(counts), itertools.count()):

            def only_one(self, kernel, pick=pick):
                variants = offered(self, kernel)
                if kernel.kind not in (Kind.CONTRACTION, Kind.ATTENTION):
                    return variants
                counts.append(len(variants))
                return [variants[pick % len(variants)]]

            monkeypatch.setattr(CudaBackend, "variants", only_one)
            gpu = EmulatedGpu(guard=GUARDS[pick % 2])
            program = compile_document(graph, TARGET, gpu=gpu)

            def in_each_order(inputs, gpu=gpu, program=program):
                results = [list(program(inputs).values()) for gpu.order in ORDERS]
                assert len({b"".join(x.tobytes() for x in each) for each in results}) == 1
                return results[0]

            yield in_each_order, [f"{k['kind']}: {k['schedule']}" for k in program.report["kernels"]]

    return programs


@pytest.fixture
def always_tiled(monkeypatch):
    """Makes every other kernel with a matmul look dear, so that even small attention is tiled."""
    usual = cost_model.estimate

    def estimate(egraph, members, *rest):
        found, ops = usual(egraph, members, *rest), {node.op.name for node in members.values()}
        is_plain = "matmul" in ops and ops.isdisjoint(["attend", "attend_back"])
        return found._replace(microseconds=found.microseconds + 1000) if found and is_plain else found

    monkeypatch.setattr(cost_model, "estimate", estimate)


def whole_numbers(dtype=np.float32, **shapes):
    rng = np.random.default_rng(0)
    return {name: rng.integers(-3, 4, shape).astype(dtype) for name, shape in shapes.items()}


def product(a, b):
    exact = np.float64 if DType.of(a.dtype).is_float else np.int64
    return (a.astype(exact) @ b.astype(exact)).astype(a.dtype)


def turned(name, is_turned):
    return (f"{name}2", "matrix_transpose" if is_turned else "positive", [name])


@pytest.mark.parametrize(
    ("dtype", "m", "k", "n", "turns"),
    [
        (np.float32, 68, 72, 72, ""),
        (np.float32, 72, 40, 68, "aby"),
        (np.float32, 35, 37, 67, "b"),
        (np.float32, 1, 600, 72, "b"),
        (np.float32, 3, 300, 68, ""),
        (np.float32, 70, 301, 1, "a"),
        (np.float64, 70, 22, 66, "a"),
        (np.int8, 36, 100, 20, ""),
        (np.int64, 9, 33, 35, "b"),
        (np.float16, 72, 72, 72, "b"),
        (np.float16, 1, 200, 37, ""),
        (bfloat16, 72, 40, 72, "ay"),
        (bfloat16, 35, 41, 19, "b"),
    ],
)
def test_products_of_whole_numbers_are_exact_however_they_lie_in_memory(
    monkeypatch, each_schedule, dtype, m, k, n, turns
):
    # Or only a huge product gets the largest tiles.
    monkeypatch.setattr(tile_schedules, "quickest_first", lambda schedules, depth: schedules)
    x = whole_numbers(dtype, a=(k, m) if "a" in turns else (m, k), b=(n, k) if "b" in turns else (k, n))
    nodes = [*(turned(name, name in turns) for name in "ab"), ("y", "matmul", ["a2", "b2"])]
    expected = product(*(x[name].T if name in turns else x[name] for name in "ab"))
    for run, schedules in each_schedule(document(x, [*nodes, turned("y", "y" in turns)])):
        np.testing.assert_array_equal(run(x)[0], expected.T if "y" in turns else expected, str(schedules))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_batch_with_a_prologue_an_epilogue_and_operands_that_are_not_aligned(each_schedule, dtype):
    x = whole_numbers(dtype, flat=(1 + 2 * 24 * 40,), b=(2, 40, 16), c=(16,))
    nodes = [
        ("rest", "slice", ["flat"], {"axis": 0, "start": 1}),
        ("a", "reshape", ["rest"], {"shape": [2, 24, 40]}),
        ("l", "abs", ["a"]),
        ("p", "matmul", ["l", "b"]),
        ("y", "subtract", ["p", "c"]),
    ]
    expected = product(abs(x["flat"][1:].reshape(2, 24, 40)), x["b"]) - x["c"]
    for run, schedules in each_schedule(document(x, nodes)):
        assert len(schedules) == 1
        np.testing.assert_array_equal(run(x)[0], expected)


@pytest.mark.parametrize(("dtype", "channels", "frozen"), [(np.float32, 3, ()), (np.float16, 8, ("w",))])
def test_a_padded_convolution(each_schedule, dtype, channels, frozen):
    x = whole_numbers(dtype, x=(2, 7, 6, channels), w=(24, channels, 3, 3))
    nodes = [
        ("t", "permute_dims", ["x"], {"axes": [0, 3, 1, 2]}),
        ("y", "conv2d", ["t", "w"], {"padding": 1}),
    ]
    image, weight = (torch.from_numpy(array).double() for array in x.values())
    expected = torch.nn.functional.conv2d(image.permute(0, 3, 1, 2), weight, padding=1)
    for run, schedules in each_schedule(document(x, nodes, frozen=frozen)):
        assert ("tensor-core" in str(schedules)) == (dtype is np.float16)
        np.testing.assert_array_equal(run(x)[0], expected)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_named_sizes_may_be_anything_in_their_range(each_schedule, dtype):
    graph = document(whole_numbers(dtype, a=(1, 1), b=(1, 1)), PLAIN)
    graph["inputs"][0]["shape"], graph["inputs"][1]["shape"] = ["m", "k"], ["k", 24]
    graph["sizes"] = {"m": {"min": 0, "max": 50, "typical": 16}, "k": {"min": 0, "max": 300, "typical": 32}}
    for run, _ in each_schedule(graph):
        for m, k in [(0, 5), (3, 0), (1, 1), (16, 32), (50, 131)]:
            x = whole_numbers(dtype, a=(m, k), b=(k, 24))
            np.testing.assert_array_equal(run(x)[0], product(x["a"], x["b"]))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_an_infinity_at_an_edge_reaches_only_its_own_row_and_column(each_schedule, dtype):
    x = {name: abs(array) + 1 for name, array in whole_numbers(dtype, a=(9, 35), b=(35, 11)).items()}
    x["a"][8, 34] = x["b"][34, 10] = np.inf
    for run, _ in each_schedule(document(x, PLAIN)):
        np.testing.assert_array_equal(run(x)[0], (x["a"][:, None] * x["b"].T).sum(-1))


@pytest.mark.parametrize(
    ("dtype", "m", "k", "n"),
    [(np.float32, 16, 9000, 16), (np.float16, 40, 6001, 24), (np.int8, 3, 40000, 20)],
)
def test_blocks_that_share_a_depth_give_one_result_in_every_order(each_schedule, dtype, m, k, n):
    x = whole_numbers(dtype, a=(m, k), b=(k, n), c=(n,))
    nodes, seen = [("p", "matmul", ["a", "b"]), ("y", "subtract", ["p", "c"])], []
    for run, schedules in itertools.islice(each_schedule(document(x, nodes)), 3):
        np.testing.assert_array_equal(run(x)[0], product(x["a"], x["b"]) - x["c"], str(schedules))
        seen += schedules
    assert "across" in str(seen)


def test_a_shared_depth_follows_named_sizes():
    graph = document(whole_numbers(a=(1, 1), b=(1, 1)), PLAIN)
    graph["inputs"][0]["shape"], graph["inputs"][1]["shape"] = ["m", "k"], ["k", 8]
    graph["sizes"] = {
        "m": {"min": 0, "max": 9999, "typical": 8},
        "k": {"min": 0, "max": 99999, "typical": 65536},
    }
    program = compile_document(graph, TARGET)
    assert "across" in program.report["kernels"][0]["schedule"]
    for m, k in [(0, 5), (3, 0), (1, 1), (8, 20001), (50, 700), (2500, 130)]:
        x = whole_numbers(a=(m, k), b=(k, 8))
        np.testing.assert_array_equal(program(x)["y"], product(x["a"], x["b"]))


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
def test_a_deep_product_fills_a_gpu_and_is_copied_ahead_where_that_can_be(architecture):
    graph = document({"a": np.empty((16, 65536), np.float32), "b": np.empty((65536, 16), np.float32)}, PLAIN)
    [code] = compile_document(graph, f"cuda:{architecture}")._plan.kernels
    assert code.tasks >= 132
    assert ("cp.async.cg" in nvrtc.build(code.source, code.name, architecture).ptx) == (
        architecture != "sm_75"
    )


def test_a_deep_product_keeps_small_terms_that_follow_a_large_one():
    x = {"a": np.ones((3, 1 << 20), np.float32), "b": np.ones((1 << 20, 3), np.float32)}
    x["a"][:, :4096] = 2.0**24
    y = compile_document(document(x, PLAIN), TARGET)(x)["y"]
    assert error(y, product(x["a"], x["b"])) < 2e-6


def test_cublas_is_chosen_only_by_a_timing_and_only_for_a_plain_product():
    x = whole_numbers(a=(2, 40, 40))
    square = [("t", "matrix_transpose", ["a"]), ("y", "matmul", ["a", "t"])]
    favouring = MadeUpProfiler(lambda trial: 1.0 if trial.code.gemm else 1.5)
    assert not any(code.gemm for code in compile_document(document(x, square), TARGET)._plan.kernels)
    program = compile_document(document(x, square), TARGET, favouring)
    assert [bool(code.gemm) for code in program._plan.kernels] == [True]
    np.testing.assert_array_equal(program(x)["y"], product(x["a"], x["a"].mT))
    program = compile_document(document(x, [*square, ("z", "negative", ["y"])]), TARGET, favouring)
    np.testing.assert_array_equal(program(x)["z"], -product(x["a"], x["a"].mT))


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


@pytest.mark.usefixtures("always_tiled")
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


@pytest.mark.usefixtures("always_tiled")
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


@pytest.mark.usefixtures("always_tiled")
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


@pytest.mark.usefixtures("always_tiled")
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


@pytest.mark.usefixtures("always_tiled")
def test_attention_of_named_lengths(each_schedule):
    graph = attention(heads(1, 1, 8, 8))
    for spec, length in zip(graph["inputs"], "mnn", strict=True):
        spec["shape"][1] = length
    graph["sizes"] = {name: {"min": 1, "max": 100, "typical": 30} for name in "mn"}
    for run, [schedule] in each_schedule(graph):
        assert schedule.startswith("attention")
        for x in (heads(m, n, 8, 8) for m, n in [(1, 1), (1, 100), (65, 33)]):
            assert error(run(x)[0], attended(*x.values())) < 2e-6


@pytest.mark.usefixtures("always_tiled")
@pytest.mark.parametrize(
    ("dtype", "m", "n", "width", "is_causal"),
    [(np.float32, 70, 45, 12, True), (np.float64, 16, 15, 130, False)],
)
def test_the_gradient_of_attention_agrees_with_pytorch(each_schedule, dtype, m, n, width, is_causal):
    x, builder = heads(m, n, width, width, dtype), Builder()
    x["g"] = x["q"][:, ::-1].copy()
    q, k, v, g = (builder.input(Input(TensorType(DType.of(each.dtype), each.shape))) for each in x.values())
    y = apply_op(builder, "scaled_dot_product_attention", [q, k, v], {"is_causal": is_causal})
    graph = write_graph(without_markers(builder.finish([y, *gradients([y], [g], [q, k, v])])), list(x))
    q, k, v, g = (torch.from_numpy(each).double().requires_grad_() for each in x.values())
    y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
    expected = [y, *torch.autograd.grad(y, [q, k, v], g)]
    for run, schedules in each_schedule(graph):
        assert str(schedules).count("attention") == 2
        for actual, right in zip(run(x), expected, strict=True):
            assert error(actual, right.detach()) < 20 * np.finfo(dtype).eps


def built(graph, architecture):
    """The likeliest schedule of the last kernel, so that no other can have taken its place."""
    code = compile_document(graph, f"cuda:{architecture}")._plan.kernels[-1]
    return nvrtc.build(code.source, code.name, architecture)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize(("dtype", "name"), [(np.float16, "f16"), (bfloat16, "bf16")])
def test_half_precision_matmuls_use_tensor_cores_where_there_are_such(dtype, name, architecture):
    kernel = built(document({x: np.empty((2048, 2048), dtype) for x in "ab"}, PLAIN), architecture)
    assert (f"mma.sync.aligned.m16n8k16.row.col.f32.{name}.{name}.f32" in kernel.ptx) == (
        architecture != "sm_75"
    )
    assert re.search(
        r"ld\.global(\.nc)?\.v[24]" if architecture == "sm_75" else r"cp\.async\.cg.* 16,", kernel.ptx
    )
    assert not kernel.spilled_bytes and ".local" not in kernel.ptx


@pytest.mark.parametrize(("dtype", "architecture"), [(np.float32, "sm_80"), (np.float16, "sm_90")])
def test_wide_attention_stays_in_registers_and_float32_off_the_tensor_cores(dtype, architecture):
    kernel = built(attention({x: np.empty((32, 1024, 128), dtype) for x in "qkv"}), architecture)
    assert ("mma.sync" in kernel.ptx) == (dtype is np.float16)
    assert kernel.registers and not kernel.spilled_bytes and ".local" not in kernel.ptx
