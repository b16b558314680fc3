"""Writes a long reduction with few results as two: one of many parts, which threads can share, and one of those.

The parts depend on shapes alone, so a result does not depend on how many threads there are. The rule
`reduce-in-parts` offers the search both forms.
"""

from math import isqrt

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Builder, Value
from zyxc.compiler.ir.graph import Node, Primitive, Role
from zyxc.compiler.ir.ops.creation import positions
from zyxc.compiler.ir.ops.indexing import take_along_axis
from zyxc.compiler.ir.primitives.attributes import Axes
from zyxc.compiler.ir.sizes import fixed, product, typical, with_axis
from zyxc.compiler.kernel.description import is_order_bound

MOST_RESULTS = 128
LEAST_LENGTH = 1024
LEAST_ELEMENTS = 1 << 16
"""One thread is done with fewer before a second launch could pay."""
LEAST_PART = 4096
"""A part reads this many elements, over all results."""
MOST_TRIED_LENGTHS = 1 << 16


def in_parts(builder: Builder, node: Node) -> Value | None:
    """The other form of a node, if it has one."""
    if (reduction := _as_reduction(builder, node)) and (split := _in_parts(*reduction)):
        return split.astype(node.type.dtype)
    return None


def is_dot_product(node: Node) -> bool:
    return node.op is prims.MATMUL and node.type.shape[-2:] == (1, 1)


def _as_reduction(builder: Builder, node: Node) -> tuple[Primitive[Axes], Value, tuple[int, ...]] | None:
    """The op, operand and axes of a node, if it is a reduction or a dot product that is worth splitting."""
    is_dot = is_dot_product(node)
    if not (is_dot or node.op.role is Role.REDUCTION) or is_order_bound(node.op, node.type.dtype):
        return None
    x, results = builder.value(node.args[0]), typical(node.type.elements)
    axes = (x.ndim - 1,) if is_dot else node.axes
    length = product(x.shape[axis] for axis in axes)
    if not isinstance(length, int) or length < LEAST_LENGTH:
        return None
    if results > MOST_RESULTS or results * length < LEAST_ELEMENTS:
        return None
    x = x.astype(x.dtype.widened)
    if is_dot:
        return prims.SUM, x * builder.value(node.args[1]).astype(x.dtype).reshape(x.shape), axes
    return node.op, x, axes


def _in_parts(op: Primitive[Axes], x: Value, axes: tuple[int, ...]) -> Value | None:
    """Parts are runs of the first axis. What they leave over joins their results as it is."""
    axis, *others = axes
    extent = fixed(x.shape[axis])
    run = _run_length(extent, typical(x.type.elements) // extent)
    count, left = divmod(extent, run)
    if count < 2:
        return None
    parts = x.slice(axis, 0, count * run).reshape(with_axis(x.shape, axis, count, run))
    partly = _reduced(op, parts, [each + 1 for each in axes])
    partly = partly.reshape(with_axis(partly.shape, axis + 1))

    def and_the_rest(results: Value, rest: Value) -> Value:
        if not left:
            return results
        leftovers = _reduced(op, rest.slice(axis, count * run, left), others)
        return results.along(prims.CONCAT, leftovers, axis=axis)

    if (extreme := op.reduction) is None:
        return _reduced(op, and_the_rest(partly, x), [axis])
    counter = _counter(x, axis)
    places = and_the_rest(partly + counter.slice(axis, 0, count, run), counter)
    bests = take_along_axis(x, places, axis=axis)
    # A NaN beats any number, and of equals the first wins.
    nowhere = x.builder.fill(places.type, extent)
    wins = bests.equals(_reduced(extreme, bests, [axis]).broadcast_to(bests.shape))
    return _reduced(prims.MIN, bests.equals(bests).select(wins.select(places, nowhere), places), [axis])


def _run_length(extent: int, step: int) -> int:
    """For an axis whose every step covers `step` elements: a power of two, unless one near it divides the axis."""
    wanted = max(isqrt(extent * step), LEAST_PART) // step
    run = 1 << max(wanted - 1, 0).bit_length()
    lengths = range(run, 2 * run, max(run // MOST_TRIED_LENGTHS, 1))
    divisors = (length for length in lengths if extent % length == 0)
    return max(divisors, key=lambda length: length & -length, default=run)


def _reduced(op: Primitive[Axes], x: Value, axes: list[int]) -> Value:
    if long := tuple(axis for axis in axes if x.shape[axis] != 1):
        return x.reduce(op, long)
    return x


def _counter(x: Value, axis: int) -> Value:
    """Each element's position along an axis."""
    return positions(x.builder, x.shape, axis).broadcast_to(x.shape)
