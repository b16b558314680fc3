"""Small graphs that between them need every kind of kernel, at sizes that no tile divides, with NumPy's results."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bench.gpu.case import INDICES, Array, Case, Node, Shape, in_half, of_one_op


def softmax(x: Array, axis: int = -1) -> Any:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def causal_attention(q: Array, k: Array, v: Array) -> Any:
    scores = q @ k.mT / np.sqrt(q.shape[-1])
    return softmax(np.where(np.tri(*scores.shape[-2:], dtype=np.bool_), scores, -np.inf)) @ v


def _convolve(x: Array, w: Array) -> Any:
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), w.shape[2:], (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, w)


def scatter_add(x: Array, indices: Array, updates: Array) -> Array:
    np.add.at(x, indices, updates)
    return x


def _split_mix(seed: Array, positions: Array) -> Any:
    x = seed + (positions + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> 31


def _random_bits(key: Array) -> Any:
    return _split_mix(_split_mix(key[:1], key[1:]), np.arange(5003, dtype=np.uint64)) >> 32


def _of_bytes(op: str, shapes: Mapping[str, Shape], oracle: Callable[..., Any], **attrs: Any) -> Case:
    nodes: list[Node] = [(f"wide_{name}", "astype", [name], {"dtype": "int32"}) for name in shapes]
    nodes.append(("y", op, [name for name, *_ in nodes], attrs))
    return Case(shapes, nodes, lambda *arrays: oracle(*(x.astype(np.int64) for x in arrays)), 0)


def _with_quantized_weights(rows: int, bits: int) -> Case:
    """The depth and the columns leave a part of the last block and of the last panel unused."""
    depth, columns, block, blocks, panels = 150, 70, 32, 5, 5

    def oracle(x: Array, words: Array, scales: Array) -> Any:
        k, n = np.indices((depth, columns))
        codes = (words[n // 16, k * bits // 32, n % 16] >> k * bits % 32) % 2**bits
        return x @ ((codes - 2 ** (bits - 1)) * scales[n // 16, k // block, n % 16])

    shapes = {"x": (rows, depth), "words": (panels, blocks * bits, 16), "scales": (panels, blocks, 16)}
    attrs = {"shape": [depth, columns], "bits": bits, "block": block}
    return Case(
        shapes, [("w", "dequantize", ["words", "scales"], attrs), ("y", "matmul", ["x", "w"])], oracle
    )


LAYER: list[Node] = [("p", "matmul", ["a", "b"]), ("s", "add", ["p", "c"]), ("y", "relu", ["s"])]
ATTEND: list[Node] = [("y", "scaled_dot_product_attention", ["q", "k", "v"], {"is_causal": True})]
_MATMUL = Case({"a": (137, 72), "b": (72, 136), "c": (136,)}, LAYER, lambda a, b, c: np.maximum(a @ b + c, 0))
_ATTENTION = Case(dict.fromkeys("qkv", (2, 2, 75, 32)), ATTEND, causal_attention)

CASES: dict[str, Case] = {
    "map": Case(
        {"x": (37, 1032), "b": (1032,)},
        [("s", "add", ["x", "b"]), ("y", "tanh", ["s"])],
        lambda x, b: np.tanh(x + b),
    ),
    "map_with_tail": of_one_op((10_007,), "exp", np.exp),
    "transpose": of_one_op((3, 131, 70), "matrix_transpose", np.matrix_transpose, 0),
    "short_rows": of_one_op((301, 7), "softmax", softmax, axis=1),
    "rows": of_one_op((19, 1032), "softmax", softmax, axis=1),
    "long_rows": of_one_op((2, 40_003), "softmax", softmax, axis=1),
    "columns": of_one_op((301, 132), "softmax", softmax, axis=0),
    "column_sums": of_one_op((2051, 36), "sum", np.sum, axis=0),
    "total": of_one_op((200_003,), "sum", np.sum),
    "argmax": of_one_op((9, 1031), "argmax", np.argmax, 0, axis=1),
    "matmul": _MATMUL,
    "matmul_float16": in_half("float16", _MATMUL),
    "matmul_bfloat16": in_half("bfloat16", _MATMUL),
    "matrix_by_vector": Case({"a": (1, 300), "b": (300, 70)}, [("y", "matmul", ["a", "b"])], np.matmul),
    "batched_by_transpose": Case(
        {"a": (3, 37, 129), "b": (3, 67, 129)},
        [("t", "matrix_transpose", ["b"]), ("y", "matmul", ["a", "t"])],
        lambda a, b: a @ b.mT,
    ),
    "convolution": Case(
        {"x": (2, 16, 9, 11), "w": (24, 16, 3, 3)}, [("y", "conv2d", ["x", "w"], {"padding": 1})], _convolve
    ),
    "matmul_int8": _of_bytes("matmul", {"unsigned": (37, 144), "signed": (144, 70)}, np.matmul),
    "convolution_int8": _of_bytes(
        "conv2d", {"signed": (1, 16, 9, 11), "unsigned": (24, 16, 3, 3)}, _convolve, padding=1
    ),
    "int4_weights_one_row": _with_quantized_weights(1, 4),
    "int8_weights": _with_quantized_weights(37, 8),
    "attention_float32": _ATTENTION,
    "attention_float16": in_half("float16", _ATTENTION),
    "gather": Case(
        {"x": (INDICES, 132), "indices": (7, 11)},
        [("y", "take", ["x", "indices"], {"axis": 0})],
        lambda x, indices: x[indices],
        0,
    ),
    "scatter": Case(
        {"x": (INDICES, 33), "indices": (301,), "updates": (301, 33)},
        [("y", "scatter_add", ["x", "indices", "updates"])],
        scatter_add,
    ),
    "scan": of_one_op((5, 3001), "cumulative_sum", np.cumsum, axis=1),
    "scan_down_columns": of_one_op((67, 131), "cumulative_sum", np.cumsum, axis=0),
    "sort": of_one_op((5, 301), "argsort", lambda x: np.argsort(x, kind="stable"), 0),
    "long_sort": of_one_op((1, 9001), "argsort", lambda x: np.argsort(x, kind="stable"), 0),
    "random_bits": Case({"key": (2,)}, [("y", "random_bits", ["key"], {"shape": [5003]})], _random_bits, 0),
    "named_sizes": Case(
        {"a": ("m", 40), "b": (40, "n")},
        [("p", "matmul", ["a", "b"]), ("y", "softmax", ["p"])],
        lambda a, b: softmax(a @ b),
        sizes={"m": 67, "n": 201},
    ),
}
