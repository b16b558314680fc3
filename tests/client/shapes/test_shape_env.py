"""The shape environment alone: its ranges, its revisions and its guards, held against plain arithmetic."""

import math
from itertools import product

import pytest

from zyxc._shapes.automatic import EAGER, JIT, TAPE, Generaliser, ObservedAxis
from zyxc._shapes.env import Retrace, ShapeEnv, UnsettledError
from zyxc._shapes.guards import ShapeGuard
from zyxc._shapes.ranges import AXIS, SizeRequest, request_by_name, request_private, request_within
from zyxc.compiler.ir.sizes import Symbol, bounds, substitute
from zyxc.compiler.ir.typecheck.extents import always_at_least


def env_of(*requests):
    env = ShapeEnv()
    for request in requests:
        env.create_symbol([request.name], request, len(requests))
    return env


def called_with(**values):
    return env_of(*(SizeRequest(name, AXIS, seen=(value,)) for name, value in values.items()))


def ranges(env):
    return {source: bounds(size) for source, size in env.sizes.items()}


def generalised(policy, **histories):
    generaliser = Generaliser(policy)
    generaliser.name_axes([ObservedAxis(name, history, 1, name) for name, history in histories.items()])
    return generaliser.env


@pytest.mark.parametrize(
    ("wish", "count", "expected"),
    [
        (SizeRequest("n", AXIS, seen=(9, 5)), 1, (1, 32, 2**24)),
        (SizeRequest("n", AXIS, seen=(9, 5), stride=2**20), 2, (1, 9, 2**16)),
        (SizeRequest("n", AXIS, seen=(1000, 5)), 5, (1, 1000, 2**14)),
        (SizeRequest("n", AXIS, high=20, seen=(5,)), 1, (1, 20, 20)),
        (request_by_name("past_length", 2), 1, (0, 128, 8192)),
        (request_by_name("pixels_0", 0), 1, (1, 1, 1024)),
        (request_within("n", 1000, 2, math.inf), 1, (2, 1000, 16000)),
        (request_within("n", 10, 2, 77), 1, (2, 10, 77)),
        (request_private("n", 123_456), 1, (0, 1, 2**31)),
    ],
)
def test_a_symbol_gets_the_documented_range(wish, count, expected):
    symbol = ShapeEnv().create_symbol(["source"], wish, count)
    assert (symbol.low, symbol.typical, symbol.high) == expected


def test_a_value_that_no_range_holds_is_specialised():
    assert env_of(request_private("a", -3), request_private("b", 2**62 + 1)).sizes == {
        "a": -3,
        "b": 2**62 + 1,
    }


def test_with_a_call_ranges_narrow_around_its_values_and_no_further():
    env = called_with(a=10, b=30)
    total = env.sizes["a"] + env.sizes["b"]
    revised = env.revised_for(total.symbols, lambda changes: always_at_least(512, substitute(total, changes)))
    assert ranges(revised) == {"a": (1, 482), "b": (1, 30)}
    assert list(revised.values.values()) == [10, 30]


def test_without_a_call_ranges_narrow_evenly_but_for_the_rigid_ones():
    def trace(env):
        env.prefer(512, env.sizes["past"] + env.sizes["length"])
        return ranges(env)

    past = request_by_name("past", 1)
    assert env_of(past, request_by_name("length", 1)).settle(trace) == {"past": (0, 256), "length": (1, 256)}
    env = env_of(past, SizeRequest("length", AXIS, 1, 8, 12))
    env.rigid = frozenset({"length"})
    assert env.settle(trace) == {"past": (0, 500), "length": (1, 12)}


def test_a_branch_keeps_the_side_of_the_typical_value_and_is_remembered():
    taken, env = env_of(request_by_name("length", 1)).settle(
        lambda env: (env.at_least(env.sizes["length"], 100), env)
    )
    assert (taken, ranges(env), env.branching) == (True, {"length": (100, 8192)}, {"length"})


def test_where_no_range_helps_symbols_are_related_and_at_last_specialised():
    env = called_with(a=7, b=9)
    a, b = env.sizes.values()
    related = env.revised_for(env.values, lambda changes: substitute(b - a, changes) == 2)
    assert related.sizes["b"] - related.sizes["a"] == 2
    assert related.guard().passes((100, 102))
    assert not related.guard().passes((100, 103))
    assert env.revised_for(a.symbols, lambda changes: False).sizes == {"a": 7, "b": b}


def test_a_trace_that_always_asks_for_another_is_given_up():
    def trace(env):
        raise Retrace(env)

    with pytest.raises(UnsettledError):
        called_with(n=3).settle(trace)


def test_a_guard_passes_just_the_sizes_that_some_values_in_range_give():
    a, b = Symbol("a", 1, 3, 2), Symbol("b", 0, 2, 1)

    def sizes(a, b):
        return a + b, 2 * a - 1, (a + 3 * b) // 2, 4

    guard = ShapeGuard(sizes(a.expr, b.expr))
    served = {sizes(x, y): {a: x, b: y} for x in range(1, 4) for y in range(3)}
    for numbers in product(range(-1, 8), repeat=4):
        assert guard.solve(numbers) == served.get(numbers)
    assert not guard.passes((1, 1, 0))


def test_a_failed_guard_splits_a_shared_symbol_or_widens_its_range():
    shared = generalised(JIT, a=(3, 5), b=(3, 5), c=(4, 4)).guard()
    assert shared.passes((8, 8))
    assert not shared.passes((8, 6))
    split = generalised(JIT, a=(3, 5, 8), b=(3, 5, 6)).guard()
    assert split.passes((8, 6))
    assert not split.passes((100_000, 6))
    assert generalised(JIT, a=(3, 5, 8, 100_000), b=(3, 5, 6, 6)).guard().passes((1_000_000, 6))


@pytest.mark.parametrize(
    ("policy", "named"), [(JIT, ["a", "b", "product"]), (TAPE, ["a", "b", "one"]), (EAGER, [])]
)
def test_a_policy_says_which_changed_sizes_get_symbols(policy, named):
    env = generalised(policy, a=(2, 3), b=(5, 7), product=(10, 21), one=(9, 1), empty=(3, 0))
    assert [symbol.name for symbol in env.values] == named
