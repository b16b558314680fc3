"""The range and the typical value that a new symbol gets. One rule gives them all, and a policy holds its numbers."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from zyxc.compiler.ir.sizes import Symbol, typical

LARGEST_SIZE = 1 << 62
HEADROOM = 16
"""A range reaches at least this many times the largest value seen."""
SMALL_ARRAY = 1 << 20
"""A plan is tuned for more than was seen only while its inputs stay within so many elements."""
UNBOUNDED = 1 << 31
"""A bound that was inferred says nothing if it is this large."""
PRIVATE_HIGHS = (1 << 12, 1 << 31, LARGEST_SIZE)
"""The ends of the ranges of a private number. They are few, so that they say little of its value."""


@dataclass(frozen=True)
class RangePolicy:
    """What a kind of size is taken to be. The values seen may raise `typical` and `highs`."""

    low: int
    typical: int
    highs: tuple[int, ...]
    """For a graph with one symbol, with two, and so on. The last holds for any more."""
    rounds_up: bool = False
    """Whether the headroom is counted from the next power of two."""


AXIS = RangePolicy(1, 32, (1 << 24, 1 << 16, 1 << 12), rounds_up=True)
"""Wide, yet a batch of squares of lengths stays far within a graph's limits. The first sizes seen are often tiny."""
POSITION = replace(AXIS, low=0)
"""An int that is used as an index, a bound or a size."""
ATTRIBUTE = replace(POSITION, typical=1)
"""An int in an op's attributes, of which it is not known how many elements it stands for."""
INFERRED = RangePolicy(0, 0, (4096,))
"""A size that another tracer, such as PyTorch's, has already made symbolic."""

BATCH = RangePolicy(1, 1, (1024,))
IMAGE_SIDE = RangePolicy(1, 224, (4096,))
LENGTH = RangePolicy(1, 128, (8192,))
PAST_LENGTH = replace(LENGTH, low=0)


class SizeRequest(NamedTuple):
    """A front end's wish for a symbol, with all that it knows. The policy supplies what is None."""

    name: str
    policy: RangePolicy
    low: int | None = None
    typical: int | None = None
    high: int | None = None
    seen: tuple[int, ...] = ()
    """Its values in the calls so far, with the present one last."""
    stride: int = 1
    """The most elements that one more of this size adds to an input."""


def new_symbol(request: SizeRequest, count: int) -> Symbol:
    """The symbol for a size that is one of `count` in its graph."""
    name, policy, low, usual, high, seen, stride = request
    low = policy.low if low is None else low
    largest = max(low, usual or 0, *seen)
    if high is None:
        base = 1 << largest.bit_length() if policy.rounds_up else largest
        high = max(policy.highs[min(count, len(policy.highs)) - 1], HEADROOM * base)
    if usual is None:
        usual = max(largest, min(policy.typical, SMALL_ARRAY // max(stride, 1)))
    return _symbol(name, min(low, high), usual, high)


def request_by_name(name: str, axis: int) -> SizeRequest:
    """For an axis of a model that has had no call, so that its name is the only clue."""
    words = name.lower()
    if "past" in words:
        return SizeRequest(name, PAST_LENGTH)
    if "height" in words or "width" in words:
        return SizeRequest(name, IMAGE_SIDE)
    is_length = "seq" in words or "len" in words
    return SizeRequest(name, BATCH if "batch" in words or (axis == 0 and not is_length) else LENGTH)


def request_within(name: str, value: int, lower: float, upper: float) -> SizeRequest:
    """For a size with inferred bounds, which may be infinite."""
    high = max(int(upper), value, 0) if upper < UNBOUNDED else None
    return SizeRequest(name, INFERRED, int(max(min(lower, value), 0)), None, high, (value,))


def request_private(name: str, value: int) -> SizeRequest:
    """For an int that shapes nothing, and whose value therefore stays in this process."""
    high = next((high for high in PRIVATE_HIGHS if value <= high), LARGEST_SIZE)
    return SizeRequest(name, INFERRED, 0, 1, high, (value,))


def is_ordered(*low_typical_high: int) -> bool:
    """Whether the numbers that a user gave for a range make one."""
    numbers = [0, *low_typical_high, LARGEST_SIZE]
    return numbers == sorted(numbers)


def within(symbol: Symbol, low: int, high: int, *, avoids_low: bool = True) -> Symbol:
    """`symbol` over a narrower range.

    At a raised lowest value, the slice that asked for it is likely to be empty. With `avoids_low`, the plan is not
    tuned for that.
    """
    usual = typical(symbol.expr)
    if avoids_low and low > symbol.low and low >= usual:
        usual = 2 * low
    return _symbol(symbol.name, low, usual, high)


def _symbol(name: str, low: int, usual: int, high: int) -> Symbol:
    return Symbol(name, low, high, min(max(usual, low), high))
