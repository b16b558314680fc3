"""Random well-typed graphs, with inputs for which their results can be compared closely.

Inputs are small whole numbers, on which most ops are exact in any order. A value that is not exact only goes
into ops that are continuous.
"""

import random
from dataclasses import dataclass
from math import prod

import numpy as np
from compiling import document

from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.errors import BadInputError
from zyxc.compiler.ir.graph import Input, TensorType
from zyxc.compiler.ir.ops import apply_op
from zyxc.compiler.ir.reference import evaluate

SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 16, 17, 31, 32, 48, 65, 130]
DTYPES = ["float32"] * 8 + ["float64", "float64", "int32", "int64", "int8", "uint16", "float16", "bfloat16"]
MOST_ELEMENTS = 60_000


@dataclass
class Known:
    name: str
    value: Value
    exact: bool


class RandomGraph:
    def __init__(self, seed, steps=14):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.builder, self.inputs, self.frozen, self.nodes, self.known = Builder(), {}, set(), [], []
        self.dtype = self.random.choice(DTYPES)
        self.input(self.shape())
        moves = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        while len(self.nodes) < steps:
            x = self.random.choice(self.known[-3:] if self.random.random() < 0.75 else self.known)
            self.random.choice(moves)(x)
        outputs = {self.known[-1].name, *(self.random.choice(self.known).name for _ in range(2))}
        self.exact = {known.name: known.exact for known in self.known}
        self.document = document(self.inputs, self.nodes, sorted(outputs), self.frozen)

    def shape(self):
        shape = [self.random.choice(SIZES) for _ in range(self.random.choice([1, 2, 2, 2, 3, 3, 4]))]
        return shape if prod(shape) < MOST_ELEMENTS else self.shape()

    def input(self, shape, dtype=None, low=-3, high=4):
        dtype, name = DType(dtype or self.dtype), f"x{len(self.inputs)}"
        low = max(low, 0) if dtype.kind == "u" else low
        self.inputs[name] = np.asarray(self.numbers.integers(low, high, shape)).astype(dtype.numpy)
        if self.random.random() < 0.3:
            self.frozen.add(name)
        self.known.append(Known(name, self.builder.input(Input(TensorType(dtype, tuple(shape)))), True))
        return self.known[-1]

    def apply(self, op, *args, exact=True, **attrs):
        """Adds a node, unless it is invalid, too large, or has values too large to be exact."""
        if any(arg is None for arg in args):
            return None
        arrays = [arg for arg in args if isinstance(arg, Known)]
        try:
            value = apply_op(self.builder, op, [getattr(arg, "value", arg) for arg in args], attrs)
        except BadInputError:
            return None
        exact = exact and all(arg.exact for arg in arrays)
        if value.type.elements > MOST_ELEMENTS or (value.dtype.is_half and not exact):
            return None
        [result] = evaluate(self.builder.finish([value]), list(self.inputs.values()))
        if value.dtype.is_float and not (abs(result.astype(float)) <= (200 if exact else 30)).all():
            return None
        name = f"n{len(self.nodes)}"
        self.nodes.append((name, op, [getattr(arg, "name", arg) for arg in args], attrs))
        self.known.append(Known(name, value, exact))
        return self.known[-1]

    def axis(self, x):
        return self.random.randrange(max(x.value.ndim, 1))

    def axes(self, x):
        if self.random.random() < 0.5:
            return [-1]
        return [axis for axis in range(x.value.ndim) if self.random.random() < 0.5]

    def partner(self, x):
        """A value that broadcasts with `x`."""
        alike = [known for known in self.known if known.value.shape == x.value.shape]
        if self.random.random() < 0.6:
            return self.random.choice(alike)
        shape = [size if self.random.random() < 0.6 else 1 for size in x.value.shape]
        return self.input(shape[self.random.randint(0, len(shape)) :])

    def add_arithmetic(self, x):
        other = self.partner(x) if self.random.random() < 0.8 else self.random.choice([0, 1, 2])
        self.apply(self.random.choice(["add", "subtract", "multiply", "maximum", "minimum"]), x, other)

    add_more_arithmetic = add_arithmetic

    def add_function(self, x):
        op = self.random.choice(["negative", "abs", "relu", "tanh", "sigmoid", "gelu", "sin"])
        self.apply(op, x, exact=op in ("negative", "abs", "relu"))

    def add_choice(self, x):
        other = self.partner(x)
        if x.exact and other.exact:
            self.apply(
                "where", self.apply(self.random.choice(["less", "equal"]), x, other), x, self.partner(x)
            )

    def add_cast(self, x):
        if x.exact:
            self.apply("astype", x, dtype=self.random.choice([self.dtype, "float32", "int32", "bool"]))

    def add_reduction(self, x):
        op = self.random.choice(["sum", "sum", "max", "min", "mean", "argmax"])
        keepdims = self.random.random() < 0.5
        if op != "argmax":
            self.apply(op, x, axis=self.axes(x), keepdims=keepdims, exact=op != "mean")
        elif x.exact:
            self.apply(op, x, axis=self.random.choice([None, self.axis(x)]), keepdims=keepdims)

    def add_row(self, x):
        if self.random.random() < 0.3:
            self.apply(self.random.choice(["softmax", "log_softmax"]), x, axis=self.axis(x), exact=False)
        else:
            self.apply(
                "subtract",
                x,
                self.apply(self.random.choice(["max", "sum"]), x, axis=self.axes(x), keepdims=True),
            )

    def add_matmul(self, x):
        shape, size = list(x.value.shape), self.random.choice(SIZES)
        batch = shape[:-2] if self.random.random() < 0.5 else []
        way = self.random.randrange(4)
        if len(shape) < 2:
            self.apply("matmul", x, self.input([*shape, size], low=-1, high=2))
        elif way == 0:
            self.apply("matmul", self.input([*batch, size, shape[-2]], low=-1, high=2), x)
        elif way == 1:
            self.apply(
                "matmul",
                x,
                self.apply("matrix_transpose", self.input([*batch, size, shape[-1]], low=-1, high=2)),
            )
        elif way == 2:
            self.apply("matmul", x, self.apply("matrix_transpose", self.partner(x)))
        else:
            self.apply("matmul", x, self.input([*batch, shape[-1], size], low=-1, high=2))

    add_another_matmul = add_matmul

    def add_reshape(self, x):
        rest, shape = x.value.type.elements, []
        for _ in range(self.random.randrange(3)):
            shape.append(
                self.random.choice([n for n in range(1, min(rest, 300) + 1) if rest % n == 0] or [1])
            )
            rest //= shape[-1]
        self.apply("reshape", x, shape=self.random.sample([*shape, rest], len(shape) + 1))

    def add_transpose(self, x):
        self.apply("permute_dims", x, axes=self.random.sample(range(x.value.ndim), x.value.ndim))

    def add_slice(self, x):
        start, stop = self.random.choice([None, None, 1, 2, -3]), self.random.choice([None, None, -1, 16])
        self.apply(
            "slice", x, axis=self.axis(x), start=start, stop=stop, step=self.random.choice([1, 1, 2, -1])
        )

    def add_pad(self, x):
        widths = [[self.random.choice([0, 0, 1, 3]) for _ in range(2)] for _ in x.value.shape]
        self.apply("pad", x, pad_width=widths, value=self.random.choice([0, 2]))

    def add_join(self, x):
        if self.random.random() < 0.3:
            self.apply(self.random.choice(["tril", "flip"]), x)
        else:
            self.apply(self.random.choice(["concat", "stack"]), x, self.partner(x), x, axis=self.axis(x))

    def add_scan(self, x):
        op = self.random.choice(["cumulative_sum", "sort", "argsort"])
        if x.exact or op != "argsort":
            self.apply(op, x, axis=self.axis(x))

    def add_window(self, x):
        shape, settings = (
            x.value.shape,
            {"stride": self.random.choice([1, 2]), "padding": self.random.choice([0, 1])},
        )
        if len(shape) in (3, 4) and self.random.random() < 0.5:
            self.apply("max_pool2d", x, kernel_size=self.random.choice([2, 3]), **settings)
        elif len(shape) in (3, 4):
            weight = self.input([self.random.choice(SIZES[:10]), shape[-3], 3, 2], low=-1, high=2)
            self.apply("conv2d", x, weight, **settings)

    def add_attention(self, x):
        if x.value.ndim >= 2:
            shape = [*x.value.shape[:-2], self.random.choice(SIZES), x.value.shape[-1]]
            key, value = self.input(shape, low=-1, high=2), self.input(shape)
            is_causal = self.random.random() < 0.5
            self.apply(
                "scaled_dot_product_attention", x, key, value, is_causal=is_causal, scale=0.01, exact=False
            )

    def add_lookup(self, x):
        axis, shape = self.axis(x), list(x.value.shape)
        if not shape or not shape[axis]:
            return
        places = [self.random.choice(SIZES[:10]) for _ in range(self.random.randrange(3))]
        indices = self.input(places, "int64", -shape[axis], shape[axis])
        self.known.pop()
        taken = self.apply("take", x, indices, axis=axis)
        if self.random.random() < 0.4:
            self.apply(self.random.choice(["scatter_add", "scatter"]), x, indices, taken, axis=axis)


def assert_agree(graph, actual, expected):
    for name, want in expected.items():
        got = actual[name]
        assert (got.dtype, got.shape) == (want.dtype, want.shape), name
        if graph.exact[name]:
            np.testing.assert_array_equal(got, want, name)
        else:
            difference = np.linalg.norm((got - want).ravel())
            assert difference <= 1e-5 * max(np.linalg.norm(want.ravel()), 30 * want.size**0.5), name
