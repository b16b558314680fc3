"""Runs one rule by itself on a small random graph, and compares all the terms of every class.

A case is a function from a `Sketch` to a graph's outputs, which `@case` files under the rules that must match it.
"""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache, partialmethod

import numpy as np

from zyxc import rules
from zyxc.compiler.egraph.engine import load
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Builder, infer
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Input, Node, Role, TensorType
from zyxc.compiler.ir.ops import apply_op
from zyxc.compiler.ir.reference import evaluate_node
from zyxc.compiler.ir.unmarking import without_markers
from zyxc.compiler.passes.simplify import fold

CASES = defaultdict(list)
ROUNDS = 4
SPECIAL_VALUES = ([0.0, -0.0], [0.0, -0.0, np.nan], [0.0, -0.0, np.inf, -np.inf], [np.nan, np.inf, -np.inf])
EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
ROUNDINGS = 32
"""The tolerance of a reordering, in units of the dtype's epsilon."""
EIGHT_BITS = 2 / 127
"""That of a rule which rounds an operand to steps of a 127th of its largest element."""


@dataclass(frozen=True)
class Case:
    build: object
    skips: bool = False
    """The rule skips terms that a mask makes zero, so it may give a number where the graph gives NaN."""
    after: tuple = ()
    """Rules that must run as well, because this one matches only what they add."""


def case(*names, **options):
    def register(build):
        for name in names:
            CASES[name].append(Case(build, **options))
        return build

    return register


class Array:
    """A value of a sketch. Each op is a method, with the op's attributes as keywords."""

    def __init__(self, sketch, value):
        self.sketch, self.value, self.shape = sketch, value, value.shape

    def __getattr__(self, op):
        return lambda *others, **attrs: self.sketch.op(op, self, *others, **attrs)

    def _binary(self, op, other):
        return self.sketch.op(op, self, other)

    __add__ = partialmethod(_binary, "add")
    __sub__ = partialmethod(_binary, "subtract")
    __mul__ = partialmethod(_binary, "multiply")
    __truediv__ = partialmethod(_binary, "divide")
    __matmul__ = partialmethod(_binary, "matmul")

    @property
    def T(self):
        return self.matrix_transpose()

    def view(self, *shape):
        return self.reshape(shape=list(shape))


class Sketch:
    def __init__(self, seed=0, dtype="float32"):
        self.random, self.dtype = random.Random(seed), dtype
        self._builder, self._ranges = Builder(), {}

    def sizes(self, count, low=2, high=7):
        """Often some are equal, which is where rules confuse axes."""
        return [self.random.randint(low, high) for _ in range(count)]

    def input(self, *shape, frozen=False, dtype=None):
        spec = Input(TensorType(DType(dtype or self.dtype), shape), frozen)
        return Array(self, self._builder.input(spec))

    def weight(self, *shape):
        return self.input(*shape, frozen=True)

    def indices(self, low, high, *shape, dtype="int64"):
        self._ranges[len(self._builder.inputs)] = low, high
        return self.input(*shape, dtype=dtype)

    def op(self, name, *args, **attrs):
        values = [arg.value if isinstance(arg, Array) else arg for arg in args]
        return Array(self, apply_op(self._builder, name, values, attrs))

    def graph(self, outputs):
        outputs = outputs if isinstance(outputs, (list, tuple)) else [outputs]
        return fold(without_markers(self._builder.finish([output.value for output in outputs])))[0]

    def values(self, special, is_coarse):
        """Random inputs, in which a few floats are among `special`.

        A matmul or a sum may add in any order. The reference adds in float64, so that its order shows only in
        that dtype, and not in coarse values, whose sums are exact.
        """
        rng = np.random.default_rng(self.random.getrandbits(32))
        arrays = []
        for position, spec in enumerate(self._builder.inputs):
            dtype, shape = spec.type
            if dtype.is_float:
                x = np.array(rng.standard_normal(shape))
                if is_coarse and dtype is DType.FLOAT64:
                    x = np.array(np.round(x * 2**16) / 2**16)
                for _ in range(rng.integers(4) if special else 0):
                    x.flat[rng.integers(x.size)] = rng.choice(special)
            elif dtype is DType.BOOL:
                x = rng.integers(0, 2, shape)
            else:
                x = rng.integers(*self._ranges.get(position, (dtype.lowest, dtype.highest)), shape)
            arrays.append(np.asarray(x).astype(dtype.numpy))
        return arrays


def without(text, is_dropped):
    for rule in rules.named_rules(text):
        if is_dropped(rule):
            text = text.replace(rule.text, "")
    return text


@cache
def sources_of(names):
    """The library with only these rules, as far as the last file that has one."""
    texts = [without(rules.source(file), lambda rule: rule.name not in names) for file in rules.FILES]
    while not rules.named_rules(texts[-1]):
        texts.pop()
    return texts


def run_rules(graph, sources):
    """The e-graph that these rules make of `graph`, with its cycles, and how often each matched."""
    matches = Counter()
    with load(graph, sources) as engine:
        engine.analyse()
        for ruleset in ("exact", "reordering", "rounding", "regrouping") * ROUNDS:
            matches += engine.run(ruleset)[1]
            engine.analyse()
        return engine.read(), matches


def equal_pairs(graph, contents, inputs):
    """Each term's value beside that of its class, which is the written one if the graph has the class."""

    def evaluate(op, args, attrs):
        if op is prims.INPUT:
            return inputs[attrs.position]
        if op.role is Role.REDUCTION:
            assert all(args[0].shape[axis] != 1 for axis in attrs.axes), "no kernel reduces an axis of size 1"
        types = tuple(TensorType(DType.of(arg.dtype), arg.shape) for arg in args)
        return evaluate_node(Node(op, (), attrs, infer(op, types, attrs)), args)

    written, values = [], {}
    for node, owner in zip(graph.nodes, contents.node_classes, strict=True):
        written.append(evaluate(node.op, [written[arg] for arg in node.args], node.attrs))
        if owner in values:
            yield values[owner], written[-1]
        values.setdefault(owner, written[-1])
    waiting = contents.terms
    while waiting:
        ready = [term for term in waiting if all(arg in values for arg in term[2])]
        assert ready, "a shorthand was never spelled out"
        waiting = [term for term in waiting if term not in ready]
        for owner, op, args, attrs in ready:
            value = evaluate(op, [values[arg] for arg in args], attrs)
            yield values.setdefault(owner, value), value


def assert_same_bits(expected, actual):
    """But for which NaN it is, which no two processors agree on."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))
    is_number = expected == expected
    assert actual[is_number].tobytes() == expected[is_number].tobytes()


def assert_reordered(expected, actual, skips, least_tolerance=0):
    """Regrouping may turn an infinity into NaN or back, but only skipping may make either a number."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.name not in EPSILON:
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = max(ROUNDINGS * EPSILON[expected.dtype.name], least_tolerance)
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    finite = np.isfinite(expected)
    assert np.isfinite(actual[finite]).all()
    assert skips or not np.isfinite(actual[~finite]).any()
    is_zero = (expected == 0) & (actual == 0)
    assert (np.signbit(actual) == np.signbit(expected))[is_zero].all(), "a zero has changed its sign"
    # The inputs are about 1, so a result near 0 is what a sum of larger terms left.
    scale = max(np.linalg.norm(expected[finite]), np.sqrt(finite.sum()))
    assert np.linalg.norm(actual[finite] - expected[finite]) <= tolerance * scale


def check(rule, case, sketch, sources=None):
    """Checks what `rule` makes of one case, and says whether it matched."""
    graph = sketch.graph(case.build(sketch))
    contents, matches = run_rules(graph, sources or sources_of((rule.name, *case.after)))
    for special in ((), *SPECIAL_VALUES):
        for expected, actual in equal_pairs(graph, contents, sketch.values(special, rule.tag == "exact")):
            if rule.tag == "exact":
                assert_same_bits(expected, actual)
            else:
                assert_reordered(expected, actual, case.skips, EIGHT_BITS * (rule.tag == "rounding"))
    return rule.name in matches
