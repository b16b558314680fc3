"""Refuses a rule that cannot be matched, and one that random inputs show to be false."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

import zyxc.rules as library
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.canonical import named_sizes
from zyxc.compiler.ir.dtypes import Array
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
MOST_ELEMENTS = 1 << 22
"""Of any array in a trial."""
WIDE_SCALE, WIDE_TOLERANCE = 8, 0.05
"""Inputs this large reach past a clip. They may also cost the written side its digits, so only gross errors count."""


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
            trials = [*_random_trials(rule.sides), *((inputs, None) for inputs in examples)]
            if not sum(_compare(rule, *trial) for trial in trials):
                raise BadValueError(
                    "it cannot be tried, since its left side had no finite value on any input"
                )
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
        raise BadValueError("it may use only its arguments and the numbers that its code spells out")
    read = {arg for node in left.nodes for arg in node.args}
    if not left.inputs or any(x.op is prims.INPUT and id not in read for id, x in enumerate(left.nodes)):
        raise BadValueError("its left side must compute something from every argument that the rule uses")


def _random_trials(sides: Graph) -> Iterator[tuple[list[Array], float | None]]:
    """Inputs, each with its tolerance if that is not the dtype's."""
    random = np.random.default_rng(0)
    for spread, draw in product(SPREADS, ("whole", "signed", "positive", "wide")):
        sizes = {x: min(x.low + int(random.integers(spread)), fixed(x.high)) for x in named_sizes(sides)}
        if all(value_of(node.type.elements, sizes) <= MOST_ELEMENTS for node in sides.nodes):
            inputs = [_drawn(spec.type, sizes, draw, random) for spec in sides.inputs]
            yield inputs, WIDE_TOLERANCE if draw == "wide" else None


def _drawn(type: TensorType, sizes: dict[Symbol, int], draw: str, random: np.random.Generator) -> Array:
    """Whole numbers give ties and zeros, and positive ones suit a logarithm or an index."""
    parts = random.standard_normal((2, *(value_of(size, sizes) for size in type.shape)))
    values = {
        "whole": np.round(2 * parts) + 0,
        "signed": parts,
        "positive": abs(parts),
        "wide": WIDE_SCALE * parts,
    }[draw]
    if not type.dtype.is_inexact:
        return np.asarray(values[0] > 0 if type.dtype.kind == "b" else values[0].astype(np.int64)).astype(
            type.dtype.numpy
        )
    return np.asarray(values[0] + 1j * values[1] if type.dtype.is_complex else values[0], type.dtype.numpy)


def _compare(rule: UserRule, inputs: Sequence[Array], tolerance: float | None) -> bool:
    """Says whether there was anything to compare. Where the left side is not finite, the right may be anything."""
    try:
        [left] = evaluate(side_of(rule.sides, LEFT), inputs)
    except BadInputError:
        return False
    try:
        [right] = evaluate(side_of(rule.sides, RIGHT), inputs)
    except Exception as error:  # A user's own function may raise anything.
        raise _false(inputs, left, f"raises {type(error).__name__}: {error}") from None
    finite, dtype = np.isfinite(left), rule.sides.output_types[LEFT].dtype
    if dtype.is_inexact:
        expected, got = left[finite].astype(np.complex128), right[finite].astype(np.complex128)
        allowed = (tolerance or float(np.spacing(dtype.real.numpy.type(1))) ** 0.5) * (
            1 + np.linalg.norm(expected)
        )
        agrees = bool(np.linalg.norm(got - expected) <= allowed)
    else:
        agrees = np.array_equal(left, right)
    if not agrees:
        raise _false(inputs, left, f"gives {_shown(right)}")
    return bool(finite.any())


def _false(inputs: Sequence[Array], left: Array, outcome: str) -> BadValueError:
    given = ", ".join(map(_shown, inputs))
    return BadValueError(
        f"it is false: on ({given}), the left side gives {_shown(left)} and the right side {outcome}"
    )


def _shown(array: Array) -> str:
    return " ".join(np.array2string(array, separator=", ", threshold=32, edgeitems=2).split())
