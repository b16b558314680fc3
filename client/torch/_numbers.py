"""Tells apart the numbers that an ATen op computes with, which may be a user's data, from its sizes and axes.

Dynamo writes arguments, attributes and literals into a graph alike. A number counts as a literal only if it
stands in the traced code, on the line that the op comes from.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias

from torch import fx
from torch._guards import TracingContext
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from zyxc._privacy.literals import literals_in
from zyxc.compiler.ir.coarse import is_coarse_number

Literals: TypeAlias = Mapping[tuple[str, int], Collection[float]]
"""By file and line."""

_LITERALS = "zyxc_literals"
_FRAME = re.compile(r'^ *File "(.+)", line (\d+)', re.MULTILINE)
_TYPES_OF_VALUES = re.compile("number|float|Tensor")
_WITH_INTEGER_VALUES = ("aten.randint", "prims.iota")
"""Their schemas type the bounds of their values as they do sizes."""


def traced_literals() -> Literals:
    """Those of the code that Dynamo has just traced."""
    literals = defaultdict(list)
    for code in TracingContext.get_traced_code() or ():
        for (line, _), number in literals_in(code):
            literals[code.co_filename, line].append(number)
    return literals


def mark_literals(graph: fx.Graph, literals: Literals) -> None:
    for node in graph.nodes:
        for file, line in _FRAME.findall(node.stack_trace or "")[-1:]:
            node.meta[_LITERALS] = literals.get((file, int(line)), ())


def has_private_numbers(node: fx.Node, arguments: Mapping[fx.Node, object]) -> bool:
    """`arguments` are the numbers and named sizes that nodes stand for."""
    given = (arguments.get(x) if isinstance(x, fx.Node) else x for x, is_value in _leaves(node) if is_value)
    literals = node.meta.get(_LITERALS, ())
    return any(x is not None and not is_coarse_number(x) and x not in literals for x in given)


def structural_arguments(node: fx.Node) -> list[fx.Node]:
    """The nodes that give the op a size, a position or the like."""
    return [x for x, is_value in _leaves(node) if isinstance(x, fx.Node) and not is_value]


def _leaves(node: fx.Node) -> Iterator[tuple[Any, bool]]:
    """What an op is given, and for each whether it computes with that."""
    if isinstance(node.target, OpOverload):
        parameters = node.target._schema.arguments
        given = dict(zip((each.name for each in parameters), node.args, strict=False)) | node.kwargs
        has_integer_values = str(node.target).startswith(_WITH_INTEGER_VALUES)
        for parameter in parameters:
            is_value = bool(_TYPES_OF_VALUES.search(str(parameter.type)))
            is_value |= has_integer_values and parameter.name in ("low", "high", "start", "step")
            yield from ((leaf, is_value) for leaf in tree_leaves(given.get(parameter.name)))
