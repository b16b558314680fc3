"""Ops over named sizes: one graph must be right for every value in the range."""

import itertools

import numpy as np
import pytest
from op_case import sample

from zyxc.compiler.ir.builder import Builder
from zyxc.compiler.ir.canonical import canonicalize
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.ir.graph_json import read_graph, write_graph
from zyxc.compiler.ir.reference import evaluate
from zyxc.compiler.ir.sizes import Expr, substitute
from zyxc.compiler.transforms.gradient import gradients

HIGHEST = 9


def graph_of(op, shapes, attrs, lowest):
    inputs = [{"name": f"x{i}", "dtype": "float64", "shape": shape} for i, shape in enumerate(shapes)]
    node = {"name": "y", "op": op, "args": [entry["name"] for entry in inputs], "attrs": attrs}
    sizes = {"n": {"min": lowest, "max": HIGHEST, "typical": 5}}
    return read_graph(
        {"version": 1, "sizes": sizes, "inputs": inputs, "nodes": [node], "outputs": ["y"]}
    ).graph


def run_at(graph, n, arrays):
    def fix(value):
        if isinstance(value, Expr):
            return substitute(value, dict.fromkeys(value.symbols, n))
        return getattr(value, "_make", tuple)(map(fix, value)) if isinstance(value, tuple) else value

    nodes = tuple(node._replace(attrs=fix(node.attrs), type=fix(node.type)) for node in graph.nodes)
    [result] = evaluate(Graph(graph.inputs, nodes, graph.outputs), arrays)
    assert result.shape == nodes[graph.outputs[0]].type.shape
    return result


def slopes_of(graph):
    """For each input, the gradient of half the sum of the output's squares, which must survive the file."""
    builder = Builder()
    builder.inputs += graph.inputs
    values = [builder.add(node) for node in graph.nodes]
    y = values[graph.outputs[0]]
    for slope in gradients([y], [y], values[: len(graph.inputs)]) if y.dtype.is_float else ():
        sent = builder.finish([slope])
        assert canonicalize(read_graph(write_graph(sent)).graph).graph == canonicalize(sent).graph
        yield sent


over_the_range = pytest.mark.parametrize(
    ("op", "shapes", "attrs", "lowest", "oracle"),
    [
        ("reshape", [["n", 6]], {"shape": [2, -1]}, 0, lambda n, x: x.reshape(2, 3 * n)),
        ("reshape", [["n", 6]], {"shape": [-1, "n"]}, 1, lambda n, x: x.reshape(-1, n)),
        ("mean", [["n", 3]], {"axis": 0}, 1, lambda n, x: x.mean(0)),
        ("var", [["n", 3]], {"correction": 1}, 1, lambda n, x: x.var(ddof=1)),
        ("all", [["n", 3]], {"axis": 0}, 0, lambda n, x: x.all(0)),
        ("softmax", [["n"]], {}, 1, lambda n, x: np.exp(x) / np.exp(x).sum()),
        ("matmul", [["n", "n", 3], [3, 2]], {}, 0, lambda n, x, y: x @ y),
        ("concat", [["n"], [2], ["n"]], {}, 0, lambda n, *parts: np.concat(parts)),
        ("slice", [[HIGHEST]], {"axis": 0, "stop": "n"}, 0, lambda n, x: x[:n]),
        ("slice", [["n"]], {"axis": 0, "start": ["//", "n", 2]}, 0, lambda n, x: x[n // 2 :]),
        (
            "pad",
            [["n"]],
            {"pad_width": [[1, ["-", HIGHEST, "n"]]]},
            0,
            lambda n, x: np.pad(x, (1, HIGHEST - n)),
        ),
        ("flip", [["n"]], {}, 0, lambda n, x: x[::-1]),
        ("roll", [["n"]], {"shift": 4}, 0, lambda n, x: np.roll(x, 4)),
        ("tile", [[2]], {"repetitions": ["n"]}, 0, lambda n, x: np.tile(x, n)),
        ("repeat", [["n"]], {"repeats": 2}, 0, lambda n, x: x.repeat(2)),
        ("diff", [["n"]], {}, 1, lambda n, x: np.diff(x)),
        ("tril", [["n", "n"]], {}, 0, lambda n, x: np.tril(x)),
        ("eye", [], {"n_rows": "n"}, 0, lambda n: np.eye(n)),
        ("arange", [], {"start": "n", "stop": ["*", "n", 3], "step": 4}, 0, lambda n: np.arange(n, 3 * n, 4)),
        ("linspace", [], {"start": 1, "stop": 2, "num": "n"}, 0, lambda n: np.linspace(1, 2, n)),
        ("size", [], {"value": ["+", "n", 1], "dtype": "float32"}, 0, lambda n: np.float32(n + 1)),
        ("slice", [["n"]], {"axis": 0, "start": 1, "step": 3}, 1, lambda n, x: x[1::3]),
        ("slice", [["n"]], {"axis": 0, "step": -2}, 0, lambda n, x: x[::-2]),
        ("prod", [["n", 2]], {}, 0, lambda n, x: x.prod()),
        ("cumulative_sum", [["n"]], {}, 0, lambda n, x: x.cumsum()),
        ("cumulative_prod", [["n"]], {}, 0, lambda n, x: x.cumprod()),
        ("sort", [[2, "n"]], {"descending": True}, 1, lambda n, x: np.sort(x)[:, ::-1]),
        ("logsumexp", [["n"]], {}, 1, lambda n, x: np.logaddexp.reduce(x)),
        ("einsum", [["n", "n"], ["n", 2]], {"subscripts": "ii,ij->j"}, 0, lambda n, x, y: np.diag(x) @ y),
        ("getitem", [["n", "n"]], {"key": [-1, ["slice", 1, None, 2]]}, 1, lambda n, x: x[-1, 1::2]),
        ("setitem", [["n"], []], {"key": [-1]}, 1, lambda n, x, y: np.append(x[:-1], y)),
        (
            "conv1d",
            [[1, "n"], [1, 1, 3]],
            {"stride": 2, "padding": 1},
            1,
            lambda n, x, w: np.correlate(np.pad(x[0], 1), w[0, 0])[None, ::2],
        ),
        (
            "conv_transpose1d",
            [[1, "n"], [1, 1, 3]],
            {},
            1,
            lambda n, x, w: sum(np.pad(x * w[0, 0, k], [(0, 0), (k, 2 - k)]) for k in range(3)),
        ),
        (
            "avg_pool1d",
            [[1, "n"]],
            {"kernel_size": 2, "ceil_mode": True},
            1,
            lambda n, x: np.array([[x[0, i : i + 2].mean() for i in range(0, n, 2)]]),
        ),
        ("adaptive_avg_pool1d", [[2, "n"]], {"output_size": 1}, 1, lambda n, x: x.mean(1, keepdims=True)),
    ],
)


def arrays_at(n, shapes):
    return [sample("float64", *(n if size == "n" else size for size in shape)) for shape in shapes]


@over_the_range
def test_op_is_right_over_the_whole_range(op, shapes, attrs, lowest, oracle):
    graph = graph_of(op, shapes, attrs, lowest)
    for n in range(lowest, HIGHEST + 1):
        arrays = arrays_at(n, shapes)
        np.testing.assert_allclose(run_at(graph, n, arrays), oracle(n, *arrays), 1e-13, strict=True)


@over_the_range
def test_gradient_is_right_over_the_whole_range(op, shapes, attrs, lowest, oracle):
    for i, slope in enumerate(slopes_of(graph_of(op, shapes, attrs, lowest))):
        for n in range(lowest, HIGHEST + 1):
            arrays = arrays_at(n, shapes)
            direction = sample("float64", *arrays[i].shape, seed=1)
            above, below = (
                oracle(n, *arrays[:i], arrays[i] + h * direction, *arrays[i + 1 :]) for h in (1e-6, -1e-6)
            )
            expected = np.sum(oracle(n, *arrays) * (above - below)) / 2e-6
            assert np.sum(run_at(slope, n, arrays) * direction) == pytest.approx(expected, 1e-6, 1e-7)


def test_slice_is_pythons_for_every_size_or_else_refused():
    bounds = [(None, lambda n: None), *((k, lambda n, k=k: k) for k in (0, 1, 3, -1, -3, 20, -20))]
    bounds += [("n", lambda n: n), (["-", "n", 2], lambda n: n - 2), (["//", "n", 2], lambda n: n // 2)]
    accepted = 0
    for lowest, (start, first), (stop, last), step in itertools.product(
        (0, 4), bounds, bounds, (1, 2, -1, -3)
    ):
        try:
            graph = graph_of(
                "slice", [["n"]], {"axis": 0, "start": start, "stop": stop, "step": step}, lowest
            )
        except BadValueError as error:
            assert "named sizes" in str(error)
            continue
        accepted += 1
        assert read_graph(write_graph(graph)).graph == graph
        [slope] = slopes_of(graph)
        for n in range(lowest, HIGHEST + 1):
            assert run_at(graph, n, [np.arange(n)]).tolist() == list(range(n))[first(n) : last(n) : step]
            x, expected = np.arange(1.0, n + 1), np.zeros(n)
            expected[first(n) : last(n) : step] = x[first(n) : last(n) : step]
            assert run_at(slope, n, [x]).tolist() == expected.tolist()
    assert accepted > 500


@pytest.mark.parametrize(
    ("op", "shapes", "attrs", "words"),
    [
        ("add", [["n"], [5]], {}, r"float64\[n\] and float64\[5\]"),
        ("reshape", [["n"]], {"shape": [2, -1]}, "cannot be reshaped"),
        ("slice", [[4]], {"axis": 0, "stop": "n"}, "n may lie outside 0 to 4"),
        ("unstack", [["n"]], {"index": 0}, "must have a fixed size"),
        ("arange", [], {"stop": "n", "step": 0.5}, "takes integers"),
    ],
)
def test_op_that_is_wrong_for_some_size_is_refused(op, shapes, attrs, words):
    with pytest.raises(BadValueError, match=words):
        graph_of(op, shapes, attrs, 1)
