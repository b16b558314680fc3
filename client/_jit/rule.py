"""`zyxc.Rule`: an identity, stated as two NumPy functions and traced into two graphs."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from zyxc._api.graph import save_document
from zyxc._api.rules import StatedRule
from zyxc._jit.declared import Size
from zyxc._jit.function import jit
from zyxc._jit.tracers.number import is_computed
from zyxc._privacy.functions import without_functions
from zyxc.compiler.ir.canonical import canonicalize
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.errors import BadTypeError, BadValueError, Error
from zyxc.compiler.ir.graph import Graph, UserRule
from zyxc.compiler.ir.graph_json import write_graph
from zyxc.compiler.ir.sizes import bounds
from zyxc.compiler.ir.typecheck.messages import describe
from zyxc.compiler.user_rules.identity import identity
from zyxc.compiler.user_rules.validation import UNSPELLED, validate

SIZE_BITS = 56
"""The axes of a rule's largest array share these."""
FEWEST_BITS, MOST_BITS = 9, 40
_NUMBERS = (int, float, complex)


class Rule(StatedRule):
    """Says that `left(*args)` equals `right(*args)`. The search uses it where it measures faster.

    It is first tried on random inputs, and a false one raises a ValueError with a counter-example.

    Args:
        name: What reports call it. A server sees this name, and the ops of both sides.
        left: What to look for: a function of arrays, without loops or branches on data, that returns one array.
        right: What may take its place. It may use `custom_call`.
        example: Arguments for both. They fix ranks and dtypes, and an axis of 1 stays 1. Other axes may have any size.
    """

    def __init__(
        self, name: str, left: Callable[..., Any], right: Callable[..., Any], *, example: Sequence[Any]
    ) -> None:
        if not (isinstance(name, str) and callable(left) and callable(right)):
            raise BadTypeError("a Rule takes a name and two functions")
        if not isinstance(example, list | tuple):
            raise BadTypeError(
                f"rule {describe(name)}: example must be a list with an array for each argument"
            )
        args = _arguments(example)
        longest = max((size for x in args for size in x.shape), default=1)
        try:
            draft, _ = _trace(left, right, args, narrow := max(1 << FEWEST_BITS, longest))
            widest = max(narrow, _widest(draft, narrow))
            sides, positions = _trace(left, right, args, widest)
        except Error as error:
            raise error.at(f"rule {describe(name)}") from None
        self._rule = UserRule(name, sides, widest)
        validate(self._rule, [args[position] for position in positions])

    @property
    def name(self) -> str:
        return self._rule.name

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as JSON, for `--rules` or `rules=`. A function that it calls leaves only its name there."""
        document = write_graph(without_functions(Graph((), (), (), rules=(self._rule,)))[0])
        save_document({key: document[key] for key in ("version", "rules")}, path)

    def __repr__(self) -> str:
        return f"<zyxc.Rule {self.name!r}: {identity(self._rule)}>"


def _arguments(example: Sequence[Any]) -> list[Array]:
    """Copies, since one array that is given twice must be two arguments. A Python number takes the arrays' dtype."""
    dtypes = [np.asarray(x).dtype for x in example if type(x) not in _NUMBERS]
    return [np.array(x, np.result_type(*dtypes, x) if type(x) in _NUMBERS else None) for x in example]


def _widest(draft: Graph, narrow: int) -> int:
    """As large as the limits allow, since no trace sees a branch or a slice at a size beyond its ranges."""
    most = max(bounds(node.type.elements)[1] for node in draft.nodes)
    axes = max(math.ceil(math.log(max(most, 1), narrow) - 0.5), 1)
    return 1 << min(SIZE_BITS // axes, MOST_BITS)


def _trace(
    left: Callable[..., Any], right: Callable[..., Any], args: Sequence[Any], widest: int
) -> tuple[Graph, Sequence[int]]:
    """Both sides in one canonical graph, so that they learn the same of their sizes, and the argument of each input."""
    for side, function in {"left": left, "right": right}.items():
        if not isinstance(result := function(*(x.copy() for x in args)), np.ndarray | np.generic):
            raise BadTypeError(f"its {side} side must return one array, not {type(result).__name__}")
    names = (f"n{number}" for number in count())
    sizes = [tuple(Size(next(names), max=widest) if size > 1 else None for size in x.shape) for x in args]

    def both(*args: Any) -> tuple[Any, ...]:
        """Stacking them makes their sizes agree. Each side is then an output, even if it is an argument."""
        results = [side(*args) for side in (left, right)]
        if args and not np.ndim(results[1]) and not is_computed(results[1]):
            known = np.asarray(results[1])
            results[1] = np.full_like(args[0], known.item(), known.dtype, shape=())
        if np.ndim(results[0]) == np.ndim(results[1]):
            np.stack(results)
        return tuple(np.copy(x) for x in results)

    traced = jit(both, sizes=sizes, fallback=False).trace(*args)._named
    labels = {f"args[{position}]": position for position in range(len(args))}
    canonical = canonicalize(replace(traced.graph, outputs=traced.graph.outputs[:2]))
    used = [traced.input_names[origin] for origin in canonical.input_origins]
    if len(canonical.graph.outputs) < 2 or not labels.keys() >= set(used):
        raise BadValueError(UNSPELLED)
    if any(spec.donate is not None for spec in traced.graph.inputs):
        raise BadValueError("it must write to no argument")
    return canonical.graph, [labels[name] for name in used]
