"""Refuses a rule that cannot be matched, and one that random inputs show to be false."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

import zyxc.rules as library
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.canonical import named_sizes
from zyxc.compiler.ir.dtypes import Array, DType, from_bytes
from zyxc.compiler.ir.errors import BadInputError, BadValueError
from zyxc.compiler.ir.graph import Graph, Role, TensorType, UserRule
from zyxc.compiler.ir.primitives.attributes import FunctionCall
from zyxc.compiler.ir.reference import evaluate
from zyxc.compiler.ir.sizes import Symbol, fixed, value_of
from zyxc.compiler.ir.typecheck.extents import check_rule_count
from zyxc.compiler.ir.typecheck.messages import describe
from zyxc.compiler.options import Numerics
from zyxc.compiler.user_rules.pattern import LEFT, RIGHT, side_of

LONGEST_NAME = 80
SPREADS = (1, 2, 3, 4, 6, 9, 40)
"""In each round, sizes are drawn from this many of their lowest values. So a counter-example is small."""
KERNEL_SIZES = (128, 1024)
"""A user's function is also tried just past these, since no trace shows its tiles or its branches on a size."""
MOST_ELEMENTS = 1 << 22
"""Of any array in a trial."""
WIDE_SCALE, WIDE_TOLERANCE = 8, 0.05
"""Inputs this large reach past a clip. They may also cost the written side its digits, so only gross errors count."""
INTEGER_SCALE = 1000
"""Integers this large do not fit a byte."""
UNSPELLED = (
    "it may use only its arguments and the numbers that its code spells out: "
    "make an argument of any other array or number, such as the square root of a size"
)

_TESTS = (prims.LESS, prims.LESS_EQUAL, prims.EQUAL, prims.MAXIMUM, prims.MINIMUM)


class _Outcome(NamedTuple):
    inputs: Sequence[Array]
    left: Array
    right: Array
    counts: Array
    """Which elements must agree."""
    tolerance: float


def check_rules(rules: Sequence[UserRule], numerics: Numerics) -> None:
    """What can be seen without running them."""
    check_rule_count(len(rules))
    if rules and numerics == "strict":
        raise BadValueError(
            "strict numerics keep every bit, which no trial can show of a rule: leave one of them out"
        )
    for name, count in Counter(rule.name for rule in rules).items():
        if count > 1:
            raise BadValueError(f"{count} different rules are called {describe(name)}")


def validate(rule: UserRule, *examples: Sequence[Array]) -> None:
    """A rule that calls a function which is not in this process cannot be tried here."""
    try:
        _check_form(rule)
        calls = (node.attrs for node in rule.sides.nodes if isinstance(node.attrs, FunctionCall))
        if all(call.foreign is None or call.foreign.function for call in calls):
            trials = [*_random_trials(rule.sides), *((inputs, _tolerance(rule.sides)) for inputs in examples)]
            _compare([*_run(rule, trials)], rule.sides.output_types[LEFT].dtype)
    except BadInputError as error:
        raise error.at(f"rule {describe(rule.name)}") from None


def _check_form(rule: UserRule) -> None:
    left, right = side_of(rule.sides, LEFT), side_of(rule.sides, RIGHT)
    if not (rule.name.isprintable() and 0 < len(rule.name) <= LONGEST_NAME):
        raise BadValueError(f"its name must have 1 to {LONGEST_NAME} printable characters")
    if rule.name in (each.name for each in library.library((*library.FILES, library.INVERSES))):
        raise BadValueError("one of zyxc's own rules has that name")
    if left.output_types != right.output_types:
        raise BadValueError(
            f"its left side is {left.output_types[0]}, but its right side is {right.output_types[0]}"
        )
    if left.has_control_flow:
        raise BadValueError("its left side cannot hold a loop, a branch, a selection or a library's call")
    if any(
        x.op.role in (Role.CONTROL, Role.UPDATE) and x.op not in (prims.CALL, prims.RESULT)
        for x in right.nodes
    ):
        raise BadValueError(
            "its right side cannot hold a loop, a branch or a selection: put that in a custom_call"
        )
    if any(node.op is prims.PRIVATE for node in rule.sides.nodes):
        raise BadValueError(UNSPELLED)
    read = {arg for node in left.nodes for arg in node.args}
    if not left.inputs or any(x.op is prims.INPUT and id not in read for id, x in enumerate(left.nodes)):
        raise BadValueError("its left side must compute something from every argument that the rule uses")


def _random_trials(sides: Graph) -> Iterator[tuple[list[Array], float]]:
    """Inputs, each with its tolerance."""
    random, thresholds, usual = np.random.default_rng(0), _thresholds(sides), _tolerance(sides)
    rounds = [*product([0], SPREADS, ("whole", "signed", "positive", "wide", "ones", "edges"))]
    if any(isinstance(node.attrs, FunctionCall) and node.attrs.foreign for node in sides.nodes):
        rounds += product(KERNEL_SIZES, SPREADS[-1:], ["positive"])
    for least, spread, draw in rounds:
        sizes = {
            x: min(x.low + least + int(random.integers(spread)), fixed(x.high)) for x in named_sizes(sides)
        }
        if all(value_of(node.type.elements, sizes) <= MOST_ELEMENTS for node in sides.nodes):
            inputs = [_drawn(spec.type, sizes, draw, thresholds, random) for spec in sides.inputs]
            yield inputs, max(WIDE_TOLERANCE, usual) if draw in ("wide", "edges") else usual


def _tolerance(sides: Graph) -> float:
    """A float64 result that comes from float32 arguments has only their digits."""
    types = (*(spec.type for spec in sides.inputs), sides.output_types[LEFT])
    steps = (float(np.spacing(x.dtype.real.numpy.type(1))) for x in types if x.dtype.is_inexact)
    return math.sqrt(max(steps, default=0))


def _spelled(graph: Graph, id: int) -> list[float]:
    """The real number that the node repeats, if it does."""
    while (node := graph.nodes[id]).op.role is Role.VIEW:
        id = node.args[0]
    is_number = node.op in (prims.CONSTANT, prims.FILL) and not node.type.dtype.is_complex
    return [float(x) for x in from_bytes(node.data, node.type.dtype)[:1]] if is_number else []


def _thresholds(sides: Graph) -> list[float]:
    """The numbers at which a side changes its behaviour. NaN is one of them if a side tests for it."""
    found = [
        x for node in sides.nodes if node.op in _TESTS for arg in node.args for x in _spelled(sides, arg)
    ]
    return found + [math.nan] * any(x.op is prims.EQUAL and x.args[0] == x.args[1] for x in sides.nodes)


def _drawn(
    type: TensorType,
    sizes: dict[Symbol, int],
    draw: str,
    thresholds: list[float],
    random: np.random.Generator,
) -> Array:
    """Whole numbers give ties and zeros, and positive ones suit a logarithm or an index."""
    parts = random.standard_normal((2, *(value_of(size, sizes) for size in type.shape)))
    edges = [scale * x for x in thresholds for scale in (1, 1, 2, -2)]
    plain = parts if type.dtype.is_inexact else INTEGER_SCALE * parts
    values = {
        "whole": np.round(2 * parts) + 0,
        "signed": parts,
        "positive": abs(parts),
        "wide": WIDE_SCALE * parts,
        "ones": np.ones_like(parts),
        "edges": np.where(random.random(parts.shape) < 0.5, random.choice(edges or [0], parts.shape), plain),
    }[draw]
    with np.errstate(all="ignore"):  # A threshold may not fit this argument's dtype.
        if not type.dtype.is_inexact:
            whole = values[0] > 0 if type.dtype.kind == "b" else values[0].astype(np.int64)
            return np.asarray(whole).astype(type.dtype.numpy)
        return np.asarray(
            values[0] + 1j * values[1] if type.dtype.is_complex else values[0], type.dtype.numpy
        )


def _run(rule: UserRule, trials: Iterable[tuple[Sequence[Array], float]]) -> Iterator[_Outcome]:
    """Leaves out the inputs that the left side refuses."""
    sides = side_of(rule.sides, LEFT), side_of(rule.sides, RIGHT)
    masks = any(math.isinf(x) for id in range(len(sides[LEFT].nodes)) for x in _spelled(sides[LEFT], id))
    for inputs, tolerance in trials:
        try:
            [left] = evaluate(sides[LEFT], inputs)
        except BadInputError:
            continue
        try:
            [right] = evaluate(sides[RIGHT], inputs)
        except Exception as error:  # A user's own function may raise anything.
            raise _false(inputs, left, f"raises {type(error).__name__}: {error}") from None
        # An infinity is taken for an overflow, which the right side may mend, unless the left side spells one out.
        counts = np.isfinite(left) | (masks & np.isinf(left) & np.isfinite(right))
        yield _Outcome(inputs, left, right, counts, tolerance)


def _compare(outcomes: Sequence[_Outcome], dtype: DType) -> None:
    """A result that cancels is held to the scale of the others, or to 1 if that is less."""
    if not any(x.counts.any() for x in outcomes):
        raise BadValueError("it cannot be tried, since its left side had no finite value on any input")
    scale = min(max(_norm(x.right[np.isfinite(x.right)]) for x in outcomes), 1) or 1
    for inputs, left, right, counts, tolerance in outcomes:
        if dtype.is_inexact:
            expected = left[counts].astype(np.complex128)
            error = _norm(right[counts].astype(np.complex128) - expected)
            agrees = math.isfinite(error) and error <= tolerance * (scale + _norm(expected))
        else:
            agrees = np.array_equal(left, right)
        if not agrees:
            raise _false(inputs, left, f"gives {_shown(right)}")


def _norm(values: Array) -> float:
    """By `hypot`, since the square of a large float64 would overflow."""
    return float(np.hypot.reduce(abs(values.astype(np.complex128)), initial=0))


def _false(inputs: Sequence[Array], left: Array, outcome: str) -> BadValueError:
    given = ", ".join(map(_shown, inputs))
    return BadValueError(
        f"it is false: on ({given}), the left side gives {_shown(left)} and the right side {outcome}"
    )


def _shown(array: Array) -> str:
    return " ".join(np.array2string(array, separator=", ", threshold=32, edgeitems=2).split())
