"""The hyperbolic functions and their inverses on whole vectors, in forms that neither cancel nor overflow early."""

import math

from zyxc.compiler.backends.cpu.emit.emitter import Reg
from zyxc.compiler.backends.cpu.math.elementary import exp, expm1, log, log1p

_FAR = 40.0
"""From here on, exp(-x) is nothing beside exp(x)."""
_HUGE = 2.0**28
"""From here on, 1 is nothing beside x * x."""


def sinh(x: Reg) -> Reg:
    size = x.intrinsic("fabs")
    grown = expm1(size)
    return _unless_far(size, (grown + grown / (grown + 1.0)) * 0.5).intrinsic("copysign", x)


def cosh(x: Reg) -> Reg:
    size = x.intrinsic("fabs")
    return _unless_far(size, exp(size) * 0.5 + x.like(0.5) / exp(size))


def asinh(x: Reg) -> Reg:
    size = x.intrinsic("fabs")
    near = log1p(size + size * size / ((size * size + 1.0).intrinsic("sqrt") + 1.0))
    return _unless_huge(size, near).intrinsic("copysign", x)


def acosh(x: Reg) -> Reg:
    above = x - 1.0
    near = log1p(above + (above * (x + 1.0)).intrinsic("sqrt"))
    return (x < 1.0).select(x.like(math.nan), _unless_huge(x, near))


def atanh(x: Reg) -> Reg:
    size = x.intrinsic("fabs")
    return (log1p(size * 2.0 / (1.0 - size)) * 0.5).intrinsic("copysign", x)


def _unless_far(size: Reg, near: Reg) -> Reg:
    root = exp(size * 0.5)
    return (size > _FAR).select(root * 0.5 * root, near)


def _unless_huge(size: Reg, near: Reg) -> Reg:
    return (size > _HUGE).select(log(size) + math.log(2), near)
