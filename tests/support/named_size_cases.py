"""Graphs with named sizes, one for each kind of kernel and each way in which a size reaches one."""

from typing import NamedTuple


class Case(NamedTuple):
    """An input is a shape, a (dtype, shape), or a (dtype, shape, bound) for indices below a size."""

    sizes: dict
    inputs: dict
    nodes: list
    outputs: list | None = None
    frozen: tuple = ()

    def document(self):
        inputs = {name: x if isinstance(x, tuple) else ("float32", x) for name, x in self.inputs.items()}
        return {
            "version": 1,
            "sizes": {
                name: dict(zip(("min", "typical", "max"), ends, strict=True))
                for name, ends in self.sizes.items()
            },
            "inputs": [
                {"name": name, "dtype": x[0], "shape": x[1], "frozen": name in self.frozen}
                for name, x in inputs.items()
            ],
            "nodes": [dict(zip(("name", "op", "args", "attrs"), node, strict=False)) for node in self.nodes],
            "outputs": self.outputs or [self.nodes[-1][0]],
        }


ANY, SOME, FEW = (0, 64, 300), (1, 64, 300), (0, 4, 20)
N, N1, MN = {"n": ANY}, {"n": SOME}, {"m": FEW, "n": ANY}
ROWS, COLUMNS, KEEP = {"axis": -1}, {"axis": 0}, {"axis": -1, "keepdims": True}
MATMUL = [("y", "matmul", ["a", "b"])]
DENSE = [("p", "matmul", ["a", "b"]), ("q", "add", ["p", "c"]), ("y", "relu", ["q"])]
ATTEND = "scaled_dot_product_attention"

CASES = {
    "map": Case(N, {"x": ["n"], "z": ["n"]}, [("e", "tanh", ["x"]), ("y", "multiply", ["e", "z"])]),
    "long map": Case({"n": (0, 100_000, 200_003)}, {"x": ["n"]}, [("y", "exp", ["x"])]),
    "broadcasts": Case(
        MN,
        {"x": ["m", "n"], "r": ["n"], "c": ["m", 1]},
        [("s", "add", ["x", "r"]), ("y", "subtract", ["s", "c"])],
    ),
    "narrow map": Case(
        N, {"x": ("int8", ["n", 3])}, [("p", "greater", ["x", 0]), ("y", "where", ["p", "x", 5])], ["p", "y"]
    ),
    "transpose": Case(MN, {"x": ["m", 5, "n"]}, [("y", "permute_dims", ["x"], {"axes": [2, 1, 0]})]),
    "rows": Case(MN, {"x": ["m", "n"]}, [("e", "exp", ["x"]), ("y", "sum", ["e"], ROWS)]),
    "columns": Case(MN, {"x": ["n", "m"]}, [("e", "exp", ["x"]), ("y", "sum", ["e"], COLUMNS)]),
    "wide columns": Case(N, {"x": ["n", 70]}, [("e", "exp", ["x"]), ("y", "mean", ["e"], COLUMNS)]),
    "long sum": Case({"n": (0, 100_000, 200_003)}, {"x": ["n"]}, [("e", "abs", ["x"]), ("y", "sum", ["e"])]),
    "extremes": Case(
        {"m": (1, 4, 20), "n": SOME},
        {"x": ["m", "n"]},
        [
            ("a", "max", ["x"], ROWS),
            ("b", "argmax", ["x"], ROWS),
            ("c", "argmin", ["x"], COLUMNS),
            ("d", "min", ["x"]),
        ],
        ["a", "b", "c", "d"],
    ),
    "any and all": Case(
        N,
        {"x": [3, "n"]},
        [("p", "greater", ["x", 2]), ("a", "any", ["p"], ROWS), ("b", "all", ["p"], ROWS)],
        ["a", "b"],
    ),
    "softmax": Case(MN, {"x": ["m", "n"]}, [("y", "softmax", ["x"])]),
    "log of softmax": Case(
        N,
        {"x": ["n", 5]},
        [("a", "log_softmax", ["x"], COLUMNS), ("b", "logsumexp", ["x"], COLUMNS)],
        ["a", "b"],
    ),
    "layer norm": Case(
        MN,
        {"x": ["m", "n"], "w": ["n"], "b": ["n"]},
        [("y", "layer_norm", ["x", "w", "b"], {"eps": 0.1})],
        frozen=("w",),
    ),
    "matmul of named m": Case(
        {"m": ANY}, {"a": ["m", 40], "b": [40, 50], "c": [50]}, DENSE, frozen=("b", "c")
    ),
    "matmul of named n": Case(N, {"a": [13, 40], "b": [40, "n"], "c": ["n"]}, DENSE, frozen=("a",)),
    "matmul of named k": Case({"k": (0, 64, 1100)}, {"a": [13, "k"], "b": ["k", 50], "c": [50]}, DENSE),
    "matmul of all named": Case({"m": ANY, "n": ANY, "k": ANY}, {"a": ["m", "k"], "b": ["k", "n"]}, MATMUL),
    "matmul of one row or many": Case(
        {"m": (1, 1, 100)}, {"a": ["m", 64], "b": [64, 96]}, MATMUL, frozen=("b",)
    ),
    "batched and transposed matmul": Case(
        MN,
        {"a": ["m", "n", 24], "c": ["m", "n", 24]},
        [("b", "matrix_transpose", ["c"]), *MATMUL],
    ),
    "attention": Case(
        {"b": (0, 2, 3), "m": ANY, "n": ANY},
        {"q": ["b", "m", 16], "k": ["b", "n", 16], "v": ["b", "n", 16]},
        [("y", ATTEND, ["q", "k", "v"])],
    ),
    "attention of named width": Case(
        {"d": (0, 16, 70)},
        {"q": [2, 40, "d"], "k": [2, 50, "d"], "v": [2, 50, "d"]},
        [("y", ATTEND, ["q", "k", "v"])],
    ),
    "causal attention": Case(
        {"n": (0, 256, 300)},
        {"q": [2, "n", 32], "k": [2, "n", 32], "v": [2, "n", 32]},
        [("y", ATTEND, ["q", "k", "v"], {"is_causal": True})],
    ),
    "attention with a past": Case(
        {"past": ANY, "n": (1, 8, 70)},
        {
            "q": [2, "n", 16],
            "k": [2, "n", 16],
            "v": [2, "n", 16],
            "ks": [2, "past", 16],
            "vs": [2, "past", 16],
        },
        [
            ("keys", "concat", ["ks", "k"], {"axis": 1}),
            ("values", "concat", ["vs", "v"], {"axis": 1}),
            ("new", "arange", [], {"start": "past", "stop": ["+", "past", "n"]}),
            ("row", "expand_dims", ["new"], {"axis": 1}),
            ("column", "arange", [], {"stop": ["+", "past", "n"]}),
            ("seen", "less_equal", ["column", "row"]),
            ("y", ATTEND, ["q", "keys", "values", "seen"]),
        ],
        ["y", "keys", "values"],
    ),
    "slices": Case(
        N1,
        {"x": ["n", 3], "table": [300, 3]},
        [
            ("a", "slice", ["x"], {"axis": 0, "start": 1}),
            ("b", "slice", ["x"], {"axis": 0, "step": -2}),
            ("c", "slice", ["x"], {"axis": 0, "start": -1}),
            ("d", "slice", ["x"], {"axis": 0, "start": ["//", "n", 2]}),
            ("t", "slice", ["table"], {"axis": 0, "stop": "n"}),
            ("e", "add", ["t", "x"]),
        ],
        ["a", "b", "c", "d", "e"],
        frozen=("table",),
    ),
    "concat": Case(
        MN,
        {"x": [3, "n"], "z": [3, "m"], "w": [3, 2]},
        [("c", "concat", ["x", "w", "z"], {"axis": 1}), ("e", "exp", ["c"]), ("y", "sum", ["e"], ROWS)],
        ["c", "y"],
    ),
    "pad": Case(
        MN,
        {"x": ["n", 5]},
        [("e", "exp", ["x"]), ("y", "pad", ["e"], {"pad_width": [[2, "m"], ["m", 1]], "value": 7})],
    ),
    "reshape": Case(
        MN,
        {"x": ["m", ["*", 2, "n"], 3]},
        [
            ("t", "permute_dims", ["x"], {"axes": [1, 0, 2]}),
            ("r", "reshape", ["t"], {"shape": [["*", "m", "n"], 6]}),
            ("s", "reshape", ["t"], {"shape": [3, "m", 2, "n"]}),
            ("e", "exp", ["s"]),
            ("y", "sum", ["e"], {"axis": 1}),
        ],
        ["r", "y"],
    ),
    "arange and size": Case(
        MN,
        {"x": ["m"]},
        [
            ("a", "arange", [], {"stop": "n", "dtype": "float32"}),
            ("b", "arange", [], {"start": "m", "stop": ["+", "m", "n"], "step": 3}),
            ("s", "size", [], {"value": ["*", "m", "n"], "dtype": "float32"}),
            ("y", "multiply", ["x", "s"]),
        ],
        ["a", "b", "y"],
    ),
    "pads of one length": Case(
        {"n": (0, 4, 8)},
        {"w": [2, 64]},
        [
            ("ones", "ones", [], {"shape": [2], "dtype": "float32"}),
            ("a", "pad", ["ones"], {"pad_width": [["n", ["-", 8, "n"]]]}),
            ("p", "pad", ["w"], {"pad_width": [["n", ["-", 8, "n"]], [0, 0]]}),
            ("b", "cumulative_sum", ["p"], COLUMNS),
        ],
        ["a", "b"],
        frozen=("w",),
    ),
    "steps past 64 bits": Case(
        N,
        {"x": ["n", 3]},
        [
            ("a", "slice", ["x"], {"axis": 0, "step": 2**63}),
            ("b", "slice", ["x"], {"axis": 0, "step": -(2**63)}),
        ],
        ["a", "b"],
    ),
    "sum of shares": Case(
        N,
        {"x": ["n", 64], "w": [64, 64]},
        [
            ("p", "matmul", ["x", "w"]),
            ("count", "size", [], {"value": "n", "dtype": "float32"}),
            ("share", "reciprocal", ["count"]),
            ("m", "multiply", ["p", "share"]),
            ("y", "sum", ["m"], COLUMNS),
        ],
    ),
    "take": Case(
        {"m": ANY, "n": SOME},
        {"x": ["n", 20], "i": ("int32", ["m"], "n")},
        [("y", "take", ["x", "i"], COLUMNS)],
    ),
    "take from rows": Case(
        {"m": ANY, "n": SOME}, {"x": [3, "n"], "i": ("int64", ["m"], "n")}, [("y", "take", ["x", "i"], ROWS)]
    ),
    "scatter": Case(
        {"m": ANY, "n": SOME},
        {"x": ["n", 20], "i": ("int64", ["m"], "n"), "u": ["m", 20]},
        [("a", "scatter_add", ["x", "i", "u"]), ("b", "scatter", ["x", "i", "u"])],
        ["a", "b"],
    ),
    "scans": Case(
        MN,
        {"x": ["m", "n"]},
        [("e", "abs", ["x"]), ("a", "cumulative_sum", ["e"], ROWS), ("b", "cumulative_prod", ["x"], COLUMNS)],
        ["a", "b"],
    ),
    "sorts": Case(
        MN, {"x": ["m", "n"]}, [("a", "sort", ["x"], ROWS), ("b", "argsort", ["x"], COLUMNS)], ["a", "b"]
    ),
    "convolution": Case(
        {"m": FEW, "n": (3, 64, 300)},
        {"x": ["m", 4, "n"], "w": [6, 4, 3]},
        [("c", "conv1d", ["x", "w"], {"padding": 1}), ("y", "max_pool1d", ["c"], {"kernel_size": 2})],
        frozen=("w",),
    ),
}

DIFFERENTIATED = (
    "broadcasts",
    "softmax",
    "layer norm",
    "matmul of named m",
    "matmul of all named",
    "attention",
    "causal attention",
    "attention with a past",
    "slices",
    "take",
    "scans",
)
"""The cases whose gradients are tested too."""
