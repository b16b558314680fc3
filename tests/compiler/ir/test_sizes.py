"""Size and index expressions against plain integer arithmetic, at every point of their ranges."""

import itertools
import math
import operator
import random

import numpy as np
import pytest

from zyxc.compiler.ir.sizes import (
    Quotient,
    Symbol,
    bounds,
    divisions,
    flatten,
    index_symbol,
    never_negative,
    product,
    recombine,
    stride,
    substitute,
    terms,
    typical,
    unflatten,
)
from zyxc.compiler.ir.typecheck.extents import always_at_least

N, M = Symbol("n", 1, 4, 2), Symbol("m", 2, 3, 3)
n, m = N.expr, M.expr
ROW, COLUMN, STEP = index_symbol("i", 3), index_symbol("j", 4), index_symbol("k", n)
i, j, k = ROW.expr, COLUMN.expr, STEP.expr
POINTS = [
    {N: a, M: b, ROW: row, COLUMN: column, STEP: step}
    for a, b, row, column in itertools.product(range(1, 5), (2, 3), range(3), range(4))
    for step in range(a)
]
GRID = {symbol: np.array([point[symbol] for point in POINTS]) for symbol in POINTS[0]}


def value(size, point=GRID):
    """Evaluates a size with nothing but Python's operators."""

    def atom(x):
        if isinstance(x, Symbol):
            return point[x]
        divide = operator.floordiv if isinstance(x, Quotient) else operator.mod
        return divide(value(x.dividend, point), value(x.divisor, point))

    return sum((factor * math.prod(map(atom, atoms)) for atoms, factor in terms(size)), 0 * point[N])


def random_size(rng, depth, leaves):
    """An expression as the operators simplify it, and its values as integers give them."""
    if depth == 0:
        leaf = rng.choice([*leaves, *leaves, -3, -1, 1, 2, 4, 6, 12])
        return leaf, value(leaf)
    a, a_values = random_size(rng, depth - 1, leaves)
    function = rng.choice(
        [operator.add, operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
    )
    if function in (operator.floordiv, operator.mod):
        b = rng.choice([1, 2, 3, 4, 6, 12, n, m, 2 * n, n * m, n + 1, n + m, (n + 1) // 2])
        return function(a, b), function(a_values, value(b))
    b, b_values = random_size(rng, rng.randrange(depth), leaves)
    return function(a, b), function(a_values, b_values)


def random_sizes(leaves=(n, m, i, j, k)):
    rng = random.Random(0)
    return [random_size(rng, rng.randint(1, 5), leaves) for _ in range(1500)]


@pytest.fixture(scope="module")
def sizes():
    return random_sizes()


def test_simplifying_keeps_the_value(sizes):
    for size, values in sizes:
        assert (value(size) == values).all(), size


def test_bounds_hold_every_value(sizes):
    for size, values in sizes:
        low, high = bounds(size)
        assert low <= values.min() <= values.max() <= high, size
        assert not never_negative(size) or values.min() >= 0, size


def test_what_is_said_to_hold_always_does():
    for size, values in random_sizes((n, m)):
        assert not always_at_least(size, int(values.min()) + 1), size
    assert always_at_least(n, n // 2 * 2)
    assert always_at_least(n * n * m, n * m)


def test_recombining_keeps_the_value(sizes):
    for size, values in sizes:
        assert (value(recombine(size)) == values).all(), size
        assert (value(recombine(size // 3 * 3 + size % 3)) == values).all(), size


def test_substituting_numbers_gives_the_value(sizes):
    for number, (size, values) in enumerate(sizes):
        assert substitute(size, POINTS[number % len(POINTS)]) == values[number % len(POINTS)], size


def test_stride_is_the_difference_of_every_step(sizes):
    inside = GRID[COLUMN] < COLUMN.high
    for size, values in sizes:
        if (step := stride(size, COLUMN)) is not None:
            moved = value(size, GRID | {COLUMN: GRID[COLUMN] + 1})
            assert (moved - values == value(step))[inside].all(), size
    assert stride(i * n + j * m, COLUMN) == m
    assert stride(j // 2, COLUMN) is None


def test_typical_is_the_value_at_the_typical_sizes():
    assert typical((n * m + 1) // 2) == 3


@pytest.mark.parametrize("source", [(3, 4, n), (n, 3, 4), (4, n, 3)], ids=str)
@pytest.mark.parametrize("target", [(12, n), (n, 2, 6), (1, 2 * n, 1, 6), (3 * n, 4), (12 * n,)], ids=str)
def test_index_through_a_reshape_is_numpys_and_flattens_back(source, target):
    index = tuple({3: i, 4: j, n: k}[size] for size in source)
    position = flatten(index, source)
    moved = unflatten(position, target)
    assert product(source) == product(target)
    assert flatten(moved, target) == position
    assert not divisions(position)
    for point in POINTS:
        here, old, new = ([value(size, point) for size in sizes] for sizes in (index, source, target))
        expected = np.unravel_index(np.ravel_multi_index(here, old), new)
        assert tuple(value(size, point) for size in moved) == expected


def test_division_that_the_ranges_decide_is_dropped():
    assert ((4 * i + j) // 4, (4 * i + j) % 4) == (i, j)
    assert ((n * i + k) // n, (n * i + k) % n) == (i, k)
    assert 6 * n * m // (2 * m) == 3 * n


def test_halving_twice_is_one_division():
    n = Symbol("n", 1, 999, 64).expr
    assert ((n + 1) // 2 + 1) // 2 == (n + 3) // 4
