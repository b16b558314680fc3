"""Graphs that are large enough for the schedules that fill a GPU, and plans that the host has to drive.

The tests run only the small cases on the emulator, where these would take minutes.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import zyxc
from bench.gpu.case import HALF_TOLERANCES, INDICES, Array, Case, Node, Shape, body, in_half, of_one_op
from bench.gpu.cases import scatter_add, softmax

_STEPS = 5
_HEADS = (2, 4, 523, 32)
_SHOWN = -0.5
"""A guarded attention hides each score whose gate is below this, and each row whose first gate is."""


def _in_float16(case: Case) -> Case:
    """With inputs of that dtype, which a kernel can copy as they are."""
    return replace(case, floats="float16", tolerance=HALF_TOLERANCES["float16"])


def _product(rows: int, depth: int, columns: int) -> Case:
    return Case({"a": (rows, depth), "b": (depth, columns)}, [("y", "matmul", ["a", "b"])], np.matmul)


def _shifted_product(rows: int, depth: int, columns: int) -> Case:
    """The left operand starts one element into its array, which a kernel learns only from its address."""
    nodes: list[Node] = [
        ("rest", "slice", ["line"], {"axis": 0, "start": 1}),
        ("a", "reshape", ["rest"], {"shape": [rows, depth]}),
        ("y", "matmul", ["a", "b"]),
    ]
    shapes = {"line": (1 + rows * depth,), "b": (depth, columns)}
    return Case(shapes, nodes, lambda line, b: line[1:].reshape(rows, depth) @ b)


def _weights(q: Array, k: Array, bias: Any = 0.0) -> Any:
    return softmax(q @ k.mT / np.sqrt(q.shape[-1]) + bias)


def _decoding(length: int | str, **sizes: int) -> Case:
    """Each of two heads of the cache serves two heads of one query."""
    shapes: dict[str, Shape] = {"q": (4, 1, 64), "k": (2, length, 64), "v": (2, length, 64)}
    nodes: list[Node] = [("y", "scaled_dot_product_attention", ["q", "k", "v"], {"enable_gqa": True})]
    return Case(shapes, nodes, lambda q, k, v: _weights(q, k.repeat(2, 0)) @ v.repeat(2, 0), sizes=sizes)


def _guarded(q: Any, k: Any, v: Any, gates: Any) -> Any:
    q, k, v = (x.astype("float32") for x in (q, k, v))
    is_shown = (gates >= _SHOWN) & (gates[:, :1] >= _SHOWN)
    scores = zyxc.where(is_shown, q @ k.mT * _HEADS[-1] ** -0.5, -np.inf)
    return zyxc.where(scores.max(axis=-1, keepdims=True) == -np.inf, 0, zyxc.softmax(scores)) @ v


def _guarded_in_numpy(q: Array, k: Array, v: Array, gates: Array) -> Any:
    return _weights(q, k, np.where(gates >= _SHOWN, 0, -np.inf)) @ v * (gates[:, :1] >= _SHOWN)


def _gradients(q: Any, k: Any, v: Any, g: Any) -> Any:
    """After the attention itself, which a step of training needs too."""

    def attend(heads: list[Any]) -> Any:
        return zyxc.scaled_dot_product_attention(*heads, is_causal=True)

    wide = [x.astype("float32") for x in (q, k, v)]
    gradients = zyxc.grad(lambda heads: (attend(heads) * g.astype("float32")).sum())(wide)
    return zyxc.stack([attend(wide), *gradients])


def _gradients_in_numpy(q: Array, k: Array, v: Array, g: Array) -> Any:
    weights = _weights(q, k, np.where(np.tri(q.shape[-2]), 0, -np.inf))
    by_weights = g @ v.mT
    by_scores = weights * (by_weights - (weights * by_weights).sum(-1, keepdims=True)) / np.sqrt(q.shape[-1])
    return np.stack([weights @ v, by_scores @ k, by_scores.mT @ q, weights.mT @ g])


def _along_named_rows(op: str, oracle: Callable[..., Any], tolerance: float = 2e-6) -> Case:
    """No rewrite can cut a named length into two kernels, so blocks must share each row."""
    return replace(of_one_op((3, "n"), op, oracle, tolerance, axis=1), sizes={"n": 300_007}, typical=1 << 18)


def _pool(op: str, reduce: Callable[..., Any], border: float, stride: int) -> Case:
    def oracle(x: Array) -> Any:
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], constant_values=border)
        return reduce(sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::stride, ::stride], (4, 5))

    attrs = {"kernel_size": 3, "stride": stride, "padding": 1}
    return Case({"x": (2, 24, 57, 112)}, [("y", op, ["x"], attrs)], oracle)


def _loop_of_branches() -> Case:
    """The first step takes one branch, and leaves a total that sends the second down the other."""
    branches = {
        "then": body(["z"], [("p", "softmax", ["z"]), ("lower", "negative", ["p"])]),
        "else": body(["z"], [("higher", "sigmoid", ["z"])]),
    }
    step: list[Node] = [
        ("total", "sum", ["state"]),
        ("is_positive", "greater", ["total", 0]),
        ("product", "matmul", ["state", "matrix"]),
        ("branch", "cond", ["is_positive", "product"], branches),
        ("next", "result", ["branch"], {"index": 0}),
    ]

    def oracle(x: Array, w: Array) -> Any:
        for _ in range(_STEPS):
            x = -softmax(x @ w) if x.sum() > 0 else 1 / (1 + np.exp(-x @ w))
        return x

    attrs = {"index": "i", "trips": _STEPS, "carried": 1, "body": body(["state", "matrix"], step)}
    nodes: list[Node] = [("steps", "loop", ["x", "w"], attrs), ("y", "result", ["steps"], {"index": 0})]
    return Case({"x": (37, 40), "w": (40, 40)}, nodes, oracle)


def _loop_until_small() -> Case:
    step: list[Node] = [
        ("next", "multiply", ["state", 0.5]),
        ("highest", "max", ["next"]),
        ("is_large", "greater", ["highest", 0.01]),
    ]

    def oracle(x: Array) -> Any:
        return oracle(x / 2) if x.max() > 0.01 else x

    halve = body(["goes_on", "state"], step, ["is_large", "next"])
    attrs = {"index": "i", "trips": 100, "carried": 2, "conditional": True, "body": halve}
    nodes: list[Node] = [
        ("starts", "constant", [], {"value": True}),
        ("steps", "loop", ["starts", "x"], attrs),
        ("y", "result", ["steps"], {"index": 1}),
    ]
    return Case({"x": (37, 131)}, nodes, oracle, 0)


_DEEP = _product(16, 65_536, 16)
_ALIGNED = _product(264, 520, 136)
_SHIFTED = _shifted_product(264, 520, 136)
_DECODING = _decoding(8195)
_GRADIENTS = Case(dict.fromkeys("qkvg", _HEADS), _gradients, _gradients_in_numpy)

LARGE_CASES: dict[str, Case] = {
    "attention_gradient": _GRADIENTS,
    "attention_gradient_float16": replace(_GRADIENTS, floats="float16"),
    "guarded_attention_float16": Case(
        dict.fromkeys("qkv", _HEADS) | {"gates": (_HEADS[2], _HEADS[2])},
        _guarded,
        _guarded_in_numpy,
        floats="float16",
    ),
    "one_query": _DECODING,
    "one_query_float16": _in_float16(_DECODING),
    "one_query_named_length": _decoding("n", n=3001),
    "deep_product": _DEEP,
    "deep_product_float16": _in_float16(_DEEP),
    "deep_product_bfloat16": in_half("bfloat16", _DEEP),
    "aligned_copies": _ALIGNED,
    "aligned_copies_float16": _in_float16(_ALIGNED),
    "unaligned_copies": _SHIFTED,
    "unaligned_copies_float16": _in_float16(_SHIFTED),
    "odd_rows_float16": _in_float16(_product(131, 515, 69)),
    "matmul_float64": replace(_product(67, 264, 72), floats="float64", tolerance=1e-14),
    "packed_weights": Case(
        {"x": (37, 264), "weights": (136, 264)},
        [("t", "matrix_transpose", ["weights"]), ("y", "matmul", ["x", "t"])],
        lambda x, weights: x @ weights.T,
    ),
    "histogram": Case(
        {"x": (INDICES,), "indices": (1_000_003,), "updates": (1_000_003,)},
        [("y", "scatter_add", ["x", "indices", "updates"])],
        scatter_add,
    ),
    "few_row_sums": of_one_op((3, 1_000_003), "sum", np.sum, axis=1),
    "few_column_sums": of_one_op((200_003, 12), "sum", np.sum, axis=0),
    "long_named_sums": _along_named_rows("sum", np.sum),
    "long_named_argmax": _along_named_rows("argmax", np.argmax, 0),
    "some_column_sums": of_one_op((4099, 260), "sum", np.sum, axis=0),
    "long_argmax": of_one_op((2, 1_000_003), "argmax", np.argmax, 0, axis=1),
    "long_scan": of_one_op((2, 1_000_003), "cumulative_sum", np.cumsum, axis=1),
    "long_scan_down_columns": of_one_op((20_003, 36), "cumulative_sum", np.cumsum, axis=0),
    "max_pool": _pool("max_pool2d", np.max, -np.inf, stride=1),
    "strided_pool": _pool("max_pool2d", np.max, -np.inf, stride=2),
    "average_pool": _pool("avg_pool2d", np.mean, 0, stride=1),
    "loop_of_branches": _loop_of_branches(),
    "loop_until_small": _loop_until_small(),
    "two_devices": Case(
        {"a": (137, 72), "b": (72, 136)},
        [
            ("p", "matmul", ["a", "b"], {}, "cuda"),
            ("t", "tanh", ["p"], {}, "cpu"),
            ("s", "softmax", ["t"], {}, "cuda"),
            ("y", "add", ["s", "t"], {}, "cpu"),
        ],
        lambda a, b: softmax(np.tanh(a @ b)) + np.tanh(a @ b),
    ),
}
