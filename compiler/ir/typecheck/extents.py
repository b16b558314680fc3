"""What ops ask about axes and sizes: valid axes, broadcast shapes, a slice's bounds, and limits."""

import math
from functools import lru_cache

from zyxc.compiler.ir.builder import Value
from zyxc.compiler.ir.errors import BadAxisError, BadValueError, TooLargeError
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.local_sizes import locals_in, without_innermost
from zyxc.compiler.ir.sizes import (
    Atom,
    Expr,
    Quotient,
    Remainder,
    Shape,
    Size,
    Symbol,
    bounds,
    ceil_div,
    divisions,
    never_negative,
    product,
    substitute,
    symbols,
    terms,
)

MAX_RULES = 64
MAX_RANK = 64
"""NumPy's limit."""
MAX_BYTES = 2**62
"""Leaves a byte offset room in an int64."""
MAX_EXPANDED_DEGREE = 6
"""Multiplying out a product of sums doubles its terms with each factor."""
MAX_SIZE_DEPTH = 64
MAX_SIZE_FACTORS = 1024
"""An op may double the length of a size's expression, and so a short graph could make one of any length."""
MAX_SHAPE_TERMS = 1024
"""Of the number of elements, which is the product of the sizes."""


def axis_of(axis: int, rank: int) -> int:
    """`axis` counted from the front."""
    if not -rank <= axis < rank:
        raise BadAxisError(f"axis {axis} is out of range for an array of rank {rank}")
    return axis % rank


def axes_of(axes: tuple[int, ...] | None, rank: int) -> tuple[int, ...]:
    """`axes` counted from the front, in their given order. None stands for all."""
    if axes is None:
        return tuple(range(rank))
    result = tuple(axis_of(axis, rank) for axis in axes)
    if len(set(result)) < len(result):
        raise BadValueError(f"an axis is repeated in {list(axes)}")
    return result


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    """The shape that all of `shapes` stretch to, if there is one."""
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                return None
    return tuple(result)


def mismatch(problem: str, *operands: Value) -> BadValueError:
    return BadValueError(f"{problem}: {' and '.join(str(operand.type) for operand in operands)}")


def common_shape(*operands: Value) -> Shape:
    shape = broadcast_shapes(*(operand.shape for operand in operands))
    if shape is None:
        raise mismatch("the shapes do not broadcast", *operands)
    return shape


def stretch(x: Value, shape: Shape) -> Value:
    """`x` broadcast to `shape`, which the user chose."""
    if broadcast_shapes(x.shape, shape) != shape:
        raise BadValueError(f"{x.type} does not broadcast to {TensorType(x.dtype, shape)}")
    return x.broadcast_to(shape)


def always_at_least(size: Size, least: Size) -> bool:
    """Whether `size >= least` is certain, whatever the named sizes are."""
    excess = size - least
    if isinstance(excess, int):
        return excess >= 0
    if never_negative(excess) or never_negative(_from_lowest(excess)):
        return True
    if (lowest := without_innermost(excess, _is_never_negative)) is not None and always_at_least(lowest, 0):
        return True
    # Dividing by a common factor rounds the constant down, which the steps below would lose.
    if (common := math.gcd(*(factor for monomial, factor in terms(excess) if monomial))) > 1:
        return always_at_least(excess // common, 0)
    if (cofactor := _without_common_atom(excess)) is not None and always_at_least(cofactor, 0):
        return True
    # Ranges alone cannot show that n // 2 <= n. Scale by the divisor, and put the dividend in its place.
    for term in terms(excess):
        match term:
            case ((Quotient(dividend, divisor),), factor) if (number := _content(divisor)) > 1:
                dividend = dividend // (divisor // number)  # a // (2 * b) is (a // b) // 2.
                worst = dividend - (number - 1) if factor > 0 else dividend
                return always_at_least((excess - Expr((term,))) * number + factor * worst, 1 - number)
            case ((Remainder(dividend, _),), factor) if factor < 0 and never_negative(dividend):
                if always_at_least(excess - Expr((term,)) + factor * dividend, 0):
                    return True
    return False


def _is_never_negative(size: Size) -> bool:
    return always_at_least(size, 0)


def upper_bound(size: Size) -> Size:
    """One that holds no local size, and is never negative."""
    while locals_in(size):
        lowest = without_innermost(-size, _is_never_negative)
        size = _highest_by_terms(size) if lowest is None else -lowest
    return size if always_at_least(size, 0) else size - bounds(size)[0]


def _highest_by_terms(size: Size) -> Size:
    """Without its innermost local size. A term that only rises or only falls with that is highest at one end."""
    symbol = max(locals_in(size), key=lambda each: (each.depth, each.name))
    total: Size = 0
    for monomial, factor in terms(size):
        term = Expr(((monomial, factor),)) if monomial else factor
        if symbol not in symbols(term):
            total += term
        elif _rises(Expr(((monomial, 1),)), symbol):
            total += substitute(term, {symbol: symbol.high if factor > 0 else 0})
        else:
            total += bounds(term)[1]
    return total


def _rises(size: Size, symbol: Symbol) -> bool:
    """Whether it never falls as the symbol grows."""

    def is_rising(atom: Symbol | Quotient | Remainder) -> bool:
        if not never_negative(alone := Expr((((atom,), 1),))):
            return False
        if isinstance(atom, Quotient) and symbol not in symbols(atom.divisor):
            return _rises(atom.dividend, symbol)
        return atom == symbol or symbol not in alone.symbols

    own = [
        (monomial, n) for monomial, n in terms(size) if monomial and symbol in Expr(((monomial, 1),)).symbols
    ]
    return all(factor > 0 and all(map(is_rising, monomial)) for monomial, factor in own)


def _content(size: Size) -> int:
    """The largest number that divides each of its terms."""
    return math.gcd(*(factor for _, factor in terms(size)))


def _without_common_atom(size: Expr) -> Size | None:
    """`size` over a factor of all its terms that is never negative, if it has one."""
    for atom in size.terms[0][0]:
        factor = Expr((((atom,), 1),))
        if all(atom in monomial for monomial, _ in size.terms) and never_negative(factor):
            return size // factor
    return None


def _from_lowest(size: Size) -> Size:
    """`size` over each factor's distance from its lowest value, which shows that n * n - n >= 0."""
    if any(len(monomial) > MAX_EXPANDED_DEGREE for monomial, _ in terms(size)):
        return size
    shifted: dict[Atom, Size] = {}
    for number, atom in enumerate(dict.fromkeys(atom for monomial, _ in terms(size) for atom in monomial)):
        low, high = bounds(Expr((((atom,), 1),)))
        shifted[atom] = Symbol(f"above{number}", 0, high - low, 0).expr + low
    return sum(factor * product(shifted[atom] for atom in monomial) for monomial, factor in terms(size))


def clamp(size: Size, low: Size, high: Size | None = None) -> Size:
    """The nearest size to `size` from `low` to `high`. It must be one expression over the whole range."""
    if always_at_least(size, low) and (high is None or always_at_least(high, size)):
        return size
    if always_at_least(low, size):
        return low
    if high is not None and always_at_least(size, high):
        return high
    limits = f"below {low}" if high is None else f"outside {low} to {high}"
    raise BadValueError(f"{size} may lie {limits} for some values of the named sizes; narrow their ranges")


def slice_bounds(extent: Size, start: Size | None, stop: Size | None, step: int) -> tuple[Size, int, Size]:
    """The start, step and length of a Python slice, in the one form that equal slices share."""
    if step == 0:
        raise BadValueError("the step must not be 0")
    longest = max(bounds(extent)[1], 1)  # Any longer step takes the same element, and might not fit 64 bits.
    step = max(-longest, min(step, longest))
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def position(bound: Size | None, default: Size) -> Size:
        if bound is None:
            return default
        if always_at_least(bound, 0):
            return clamp(bound, low, high)
        if always_at_least(-1, bound):
            return clamp(bound + extent, low, high)
        raise BadValueError(f"the bound {bound} may count from either end, depending on the named sizes")

    first = position(start, low if step > 0 else high)
    length = range_length(first, position(stop, high if step > 0 else low), step)
    return 0 if length == 0 else first, 1 if length in (0, 1) else step, length


def range_length(start: Size, stop: Size, step: int) -> Size:
    return clamp(ceil_div(stop - start if step > 0 else start - stop, abs(step)), 0)


def check_shape_limits(shape: Shape) -> Shape:
    """`shape`, if its sizes can be multiplied together in little time."""
    if len(shape) > MAX_RANK:
        raise TooLargeError(f"an array of rank {len(shape)} passes the limit of {MAX_RANK}")
    named = [size for size in shape if isinstance(size, Expr)]
    for factors, depth in map(_factors_and_depth, named):
        if depth > MAX_SIZE_DEPTH:
            raise TooLargeError(f"a size's divisions are nested past the limit of {MAX_SIZE_DEPTH} levels")
        if factors > MAX_SIZE_FACTORS:
            raise TooLargeError(f"a size's expression passes the limit of {MAX_SIZE_FACTORS:,} factors")
    if math.prod(len(size.terms) for size in named) > MAX_SHAPE_TERMS:
        raise TooLargeError(f"the product of a shape's sizes passes the limit of {MAX_SHAPE_TERMS:,} terms")
    return shape


@lru_cache(maxsize=1 << 12)
def _factors_and_depth(size: Size) -> tuple[int, int]:
    """Of `size` as it would be spelt out."""
    inner = [_factors_and_depth(part) for atom in divisions(size) for part in (atom.dividend, atom.divisor)]
    factors = sum(len(monomial) for monomial, _ in terms(size)) + sum(count for count, _ in inner)
    return factors, max((depth + 1 for _, depth in inner), default=0)


@lru_cache(maxsize=1 << 12)
def check_limits(type: TensorType) -> None:
    check_shape_limits(type.shape)
    # An empty axis counts as 1, because the strides of an empty array must fit as well.
    nbytes = type.dtype.itemsize
    for size in type.shape:
        nbytes *= max(bounds(size)[1], 1)
    if nbytes > MAX_BYTES:
        raise TooLargeError(f"{type} is too large: it passes the limit of 2**62 bytes")


def check_rule_count(count: int) -> None:
    if count > MAX_RULES:
        raise TooLargeError(f"{count:,} rules are past the limit of {MAX_RULES}")
