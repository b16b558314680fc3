"""Makes one trace with named sizes from several that differ only in their sizes.

Shapes on a tape are plain ints, so how one size follows from the others is a guess. No guess is trusted: every op
is typed again over the whole ranges, and the general trace serves another only if it gives every one of its sizes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from zyxc._shapes.automatic import Generaliser, History, NamingPolicy, ObservedAxis
from zyxc._shapes.env import Retrace, ShapeEnv
from zyxc._shapes.guards import ShapeGuard
from zyxc._tensor.outline import map_sizes, outline_of
from zyxc._tensor.signature import NumberType, Signature, can_type, lower_alone, symbols_in
from zyxc._tensor.trace import Trace
from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.graph import TensorType
from zyxc.compiler.ir.sizes import Size, fixed


def generalise(
    trace: Trace, seen: Sequence[Sequence[int]], policy: NamingPolicy
) -> tuple[Trace, ShapeGuard] | None:
    """`seen` are the sizes of outlines, the last being this trace's. The guard is over such sizes."""
    histories = list(zip(*seen, strict=True))
    generaliser: Generaliser[int] = Generaliser(policy)
    try:
        # The smallest go first, so that a product of two of them needs no symbol of its own.
        generaliser.name_axes(sorted(_leaf_axes(trace, histories), key=lambda x: (sum(x.history), -x.stride)))
        general, guard = generaliser.env.settle(_Retyper(trace, histories, generaliser).retype)
    except BadValueError:
        return None
    return (general, guard) if guard.solve(seen[-1]) else None


def _leaf_axes(trace: Trace, histories: Sequence[History]) -> Iterator[ObservedAxis[int]]:
    """The source of a size is its position in the outline."""
    position = 0
    for step in trace.steps:
        if isinstance(step, TensorType):
            for at, size in enumerate(step.shape, position):
                yield ObservedAxis(at, histories[at], fixed(step.elements) // max(fixed(size), 1))
            position += len(step.shape)
        else:
            position += len(outline_of(step[0]).sizes)


class _Retyper:
    """Takes the sizes of leaves and attributes from the generaliser. Those of results follow from them."""

    def __init__(self, trace: Trace, histories: Sequence[History], generaliser: Generaliser[int]) -> None:
        self._trace, self._histories, self._generaliser = trace, histories, generaliser
        self._sizes: list[Size] = []

    def retype(self, env: ShapeEnv[int]) -> tuple[Trace, ShapeGuard]:
        self._generaliser.restart(env)
        self._sizes = []
        steps: list[tuple[Any, ...]] = []
        types: list[TensorType] = []
        numbers = iter(self._trace.numbers)
        for step in self._trace.steps:
            if isinstance(step, TensorType):
                types.append(TensorType(step.dtype, tuple(map(self._next_size, step.shape))))
                steps.append(types[-1])
                continue
            signature: Signature = step[0]
            attrs = map_sizes(signature.attrs, self._next_size)
            arrays = (types[position] for position in step[1:])
            operands = [
                next(arrays)
                if isinstance(x, TensorType)
                else next(numbers)
                if isinstance(x, NumberType)
                else x
                for x in signature.operands
            ]
            if signature.op == "gradient":
                type = types[steps[step[1]][2 + attrs["index"]]]
            else:
                type = _result_type(signature, operands, attrs, env)
            for size in type.shape:
                self._note(size)
            types.append(type)
            steps.append((replace(signature, attrs=attrs, type=type), *step[1:]))
        return replace(self._trace, steps=steps), ShapeGuard(tuple(self._sizes))

    def _next_size(self, present: Size) -> Size:
        at = len(self._sizes)
        self._note(self._generaliser.size_of(at, self._histories[at]))
        return self._sizes[-1]

    def _note(self, size: Size) -> None:
        self._generaliser.note(self._histories[len(self._sizes)], size)
        self._sizes.append(size)


def _result_type(
    signature: Signature, operands: list[Any], attrs: dict[str, Any], env: ShapeEnv[int]
) -> TensorType:
    if not (used := symbols_in((operands, attrs))):
        return signature.type
    type: TensorType = operands[0] if operands else signature.type
    if signature.op not in ("watch", "gradients"):
        try:
            type = lower_alone(signature.op, operands, attrs)[1].type
        except Exception:  # Code that needs a number may fail in any way on an expression.
            raise Retrace(env.revised_for(used, partial(can_type, signature.op, operands, attrs))) from None
    if len(type.shape) != len(signature.type.shape):  # A squeeze took away a named axis of size 1.
        raise Retrace(env.specialised(used))
    return type
