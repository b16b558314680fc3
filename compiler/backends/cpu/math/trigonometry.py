"""Sine, cosine, tangent and their inverses on whole vectors."""

import math
from fractions import Fraction

from zyxc.compiler.backends.cpu.emit.emitter import Reg
from zyxc.compiler.backends.cpu.math.elementary import library, multiply_add, polynomial

_LARGEST = 2.0**20
"""Beyond this, a multiple of a piece of pi / 2 is not exact, and the C library takes over."""
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472296153908")


def sin(x: Reg) -> Reg:
    quarter, sine, cosine = _reduced(x)
    return _unless_large("sin", x, x.equals(0.0).select(x, _in_quadrant(quarter, sine, cosine)))


def cos(x: Reg) -> Reg:
    quarter, sine, cosine = _reduced(x)
    return _unless_large("cos", x, _in_quadrant(quarter + 1, sine, cosine))


def tan(x: Reg) -> Reg:
    quarter, sine, cosine = _reduced(x)
    ratio = _in_quadrant(quarter, sine, cosine) / _in_quadrant(quarter + 1, sine, cosine)
    return _unless_large("tan", x, x.equals(0.0).select(x, ratio))


def atan(x: Reg) -> Reg:
    return atan2(x, x.like(1.0))


def asin(x: Reg) -> Reg:
    return atan2(x, ((1.0 - x) * (x + 1.0)).intrinsic("sqrt"))


def acos(x: Reg) -> Reg:
    return atan2(((1.0 - x) * (x + 1.0)).intrinsic("sqrt"), x)


def atan2(y: Reg, x: Reg) -> Reg:
    """The angle is brought to within an eighth of a half turn of 0, where a short series gives it."""
    rise, run = y.intrinsic("fabs"), x.intrinsic("fabs")
    is_steep = rise > run
    ratio = is_steep.select(run, rise) / is_steep.select(rise, run)
    ratio = rise.equals(run).select(rise.equals(0.0).select(rise, 1.0), ratio)
    is_wide = ratio > math.tan(math.pi / 8)
    r = is_wide.select((ratio - 1.0) / (ratio + 1.0), ratio)
    series = [(-1) ** n / (2 * n + 1) for n in range(1, 21 if x.element == "double" else 9)]
    angle = multiply_add(r * r * r, polynomial(r * r, series), r)
    angle = is_wide.select(angle + math.pi / 4, angle)
    angle = is_steep.select(math.pi / 2 - angle, angle)
    is_behind = x.like(1.0).intrinsic("copysign", x) < 0.0
    return is_behind.select(math.pi - angle, angle).intrinsic("copysign", y)


def _reduced(x: Reg) -> tuple[Reg, Reg, Reg]:
    """The nearest number of quarter turns, and the sine and cosine of what is left."""
    is_double, rest = x.element == "double", x.cast("fpext", "double")
    rounder = 1.5 * 2.0**52
    shifted = multiply_add(rest, 2 / math.pi, rounder)
    for piece in _pieces(4 if is_double else 2):
        rest = multiply_add(shifted - rounder, -piece, rest)
    r, terms = rest.cast("fptrunc", x.element), range(1, 9 if is_double else 5)
    square = r * r
    odd, even = ([(-1) ** n / math.factorial(2 * n + extra) for n in terms] for extra in (1, 0))
    sine = multiply_add(r * square, polynomial(square, odd), r)
    cosine = multiply_add(square, polynomial(square, even), 1.0)
    return shifted.cast("bitcast", "i64").cast("trunc", "i64" if is_double else "i32"), sine, cosine


def _pieces(count: int) -> list[float]:
    """Numbers that add up to pi / 2. All but the last have 33 bits."""
    pieces, rest = [], _HALF_PI
    for position in range(1, count):
        pieces.append(Fraction(int(rest * 2 ** (33 * position - 1)), 2 ** (33 * position - 1)))
        rest -= pieces[-1]
    return [*map(float, pieces), float(rest)]


def _in_quadrant(quarter: Reg, sine: Reg, cosine: Reg) -> Reg:
    value = (quarter & 1).equals(0).select(sine, cosine)
    return (quarter & 2).equals(0).select(value, -value)


def _unless_large(name: str, x: Reg, result: Reg) -> Reg:
    is_large = x.intrinsic("fabs") > _LARGEST
    with x.function.loop(0, is_large.any().cast("zext", "i64"), [result]) as slowly:
        slowly.carried = [is_large.select(library(name, x.function.here(x)), result)]
    return slowly.carried[0]
