"""PyTorch's symbolic integers as zyxc's sizes."""

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import TypeAlias

import sympy
import torch
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

from zyxc._shapes.ranges import SizeRequest, request_within
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.sizes import Size
from zyxc.compiler.ir.typecheck.extents import clamp

Sizes: TypeAlias = Mapping[sympy.Symbol, Size]
"""What each of PyTorch's symbols stands for: a named size or a number."""

_OPERATORS: dict[type, Callable[[Size, Size], Size]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    FloorDiv: operator.floordiv,
    Mod: operator.mod,
    PythonMod: operator.mod,
    Max: clamp,
    Min: lambda a, b: -clamp(-a, -b),
}


def to_size(size: int | torch.SymInt, sizes: Sizes) -> Size:
    return size if isinstance(size, int) else _convert(size.node.expr, sizes)


def _convert(expression: sympy.Expr, sizes: Sizes) -> Size:
    values = {symbol: sizes[symbol] for symbol in expression.free_symbols}
    if all(isinstance(value, int) for value in values.values()):
        return int(expression.xreplace({symbol: sympy.Integer(value) for symbol, value in values.items()}))
    if expression.is_Symbol:
        return sizes[expression]
    if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
        return reduce(operator.mul, [_convert(expression.base, sizes)] * int(expression.exp))
    combine = next((f for kind, f in _OPERATORS.items() if isinstance(expression, kind)), None)
    if combine is None or not all(term.is_integer for term in expression.args):
        raise BadValueError(f"{expression} cannot be written in named sizes")
    return reduce(combine, (_convert(term, sizes) for term in expression.args))


def symbols_in(example: object) -> set[sympy.Symbol]:
    """Those of a node's example value: of itself if it is a number, or of the sizes of its tensors."""
    parts = (n for x in tree_leaves(example) for n in (x.shape if isinstance(x, torch.Tensor) else [x]))
    numbers = (n for n in parts if isinstance(n, torch.SymInt | torch.SymFloat | torch.SymBool))
    return {symbol for number in numbers for symbol in number.node.expr.free_symbols}


def size_request(size: torch.SymInt, value: int, name: str) -> SizeRequest:
    """For one of PyTorch's symbols, with the bounds that PyTorch knows."""
    known = size.node.shape_env.bound_sympy(size.node.expr)
    return request_within(name, value, float(known.lower), float(known.upper))
