"""Estimates a kernel's time from its nodes, without lowering it.

The estimate is a roofline, and so is optimistic: measurement replaces it, and an untimed candidate gets its turn
for as long as it might win.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import NamedTuple

from zyxc.compiler.backends.interface import Roofline
from zyxc.compiler.egraph.egraph import EGraph
from zyxc.compiler.extract.candidate import in_order
from zyxc.compiler.extract.magnitudes import ARITHMETIC, averaged_axis
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.graph import Node, Role, TensorType
from zyxc.compiler.ir.primitives.attributes import Blocks, Windows
from zyxc.compiler.ir.primitives.views import moves_last_axis
from zyxc.compiler.ir.sizes import Size, bounds, ceil_div, round_up, typical

MAX_VALUES = 192
"""A node read through several views is computed for each. This bounds the code that comes of it."""

# Instructions for each element, unless they say otherwise.
_PACKING_OPS = 8
_TURNING_OPS = 12
_SOFTMAX_OPS = 6
"""Beside the `exp`."""
_GATHER_OPS = 6
"""For each lane, since it fetches them one by one: 2 cycles, at 3 instructions a cycle."""
_WIDE_INTEGER_SPEEDUP = 0.5
"""No instruction multiplies and adds them at once."""
_WEIGHT_TERMS = 3
"""Tensor cores take each of attention's float32 weights as so many halves."""
_ATTENTION_ROWS = 96
"""In a block of scores."""
_LEAST_SHARED = 1 << 16
"""Elements of a reduction. One thread is done with fewer before others could help, so `parts.egg` splits none."""


class _Consumer(Enum):
    LOOP = auto()
    LEFT = auto()
    """A matmul's left operand."""
    RIGHT = auto()
    THIN = auto()
    """The right operand of a product with so few rows that it is read where it lies."""
    PREPARED = auto()
    """A matmul's frozen right operand, which costs a call nothing but its bytes."""


class _Use(NamedTuple):
    """One way in which a node is read. Uses that came through the same views are computed once."""

    views: int
    """Stands for the views on the way. Only whether two are equal matters."""
    reader: _Consumer
    repeats: int = 1
    """How often each element is computed, beyond what it counts for as traffic."""


class Estimate(NamedTuple):
    microseconds: float
    moved: float
    """Bytes read and written."""


def estimate(
    egraph: EGraph, members: Mapping[int, Node], in_domain: Collection[int], roofline: Roofline
) -> Estimate | None:
    """For the kernel that stores the last of `members`, or None if it would be too large."""
    *_, root = members
    # For each class, how many of its elements are read in each way.
    uses: defaultdict[int, dict[_Use, float]] = defaultdict(dict)
    uses[root][_Use(0, _Consumer.LOOP)] = _elements(members[root].type)
    ops = flops = 0.0
    values = 0
    for id in reversed(list(in_order(members, [root]))):
        node = members[id]
        own = uses.pop(id)
        if id in in_domain:
            own = {_Use(0, _Consumer.LOOP): _elements(node.type)}
        values += len(own)
        if values > MAX_VALUES:
            return None
        for use, count in own.items():
            # A map can go block by block, and turn what it reads as a matmul turns its right operand.
            reader = _Consumer.RIGHT if node.op is prims.PERMUTE_DIMS and not in_domain else use.reader
            ops += count * _price(egraph, node, use._replace(reader=reader), members, roofline)
            for position, arg in enumerate(node.args):
                arg_use, arg_count = _passed_on(egraph, node, position, use, count, roofline)
                uses[arg][arg_use] = max(arg_count, uses[arg].get(arg_use, 0))
        flops += _flops(egraph, node, members, roofline)

    # A scatter in place touches only the rows of its updates.
    stored = egraph.classes[members[root].args[2] if root in egraph.overwrites else root].type
    uses.pop(egraph.overwrites.get(root, -1), None)
    moved, waiting = float(typical(stored.nbytes)), storing_time(stored, roofline)
    for leaf, leaf_uses in uses.items():
        type = egraph.classes[leaf].type
        nbytes = sum(leaf_uses.values()) * type.dtype.itemsize
        if typical(type.nbytes) <= roofline.cache_bytes:  # Reading it again is as good as free.
            nbytes = min(nbytes, typical(type.nbytes))
        moved, waiting = moved + nbytes, waiting + _moving_time(nbytes, roofline)
    if any(members[id].op is prims.PERMUTE_DIMS and moves_last_axis(members[id]) for id in in_domain):
        # What follows a transposed result meets its other operands out of order too.
        scattered = sum(egraph.classes[leaf].type.shape == members[root].type.shape for leaf in uses)
        ops += 2 * scattered * _elements(members[root].type) * _GATHER_OPS * roofline.lanes
    times = (waiting, flops / roofline.flops + ops / roofline.ops)
    # Memory and arithmetic overlap, but never so well that the lesser is free.
    busy = min((_busy_share(egraph, members[id], roofline) for id in in_domain), default=1.0)
    return Estimate(roofline.launch_microseconds + (max(times) + min(times) / 2) / busy, moved)


def _busy_share(egraph: EGraph, node: Node, roofline: Roofline) -> float:
    """The share of the threads that have work, if `node` is a reduction or a dot product: a result has just one."""
    is_dot_product = node.op is prims.MATMUL and node.type.shape[-2:] == (1, 1)
    if not (is_dot_product or node.op.role is Role.REDUCTION):
        return 1.0
    operand, units = egraph.classes[node.args[0]].type, _elements(node.type)
    if _elements(operand) < _LEAST_SHARED:
        return 1.0
    if operand.shape[-1] == node.type.shape[-1]:
        units /= min(_extent(operand.shape[-1]), roofline.columns)
    return min(1.0, units / roofline.threads)


def guarding_time(egraph: EGraph, node: Node, roofline: Roofline) -> float:
    """What the accuracy guard spends on a regrouped term. It reads the result, and what a call sums for it, again."""
    if node.op not in ARITHMETIC:
        return 0
    summed = [egraph.classes[arg] for arg in node.args if node.op in (prims.SUM, prims.MATMUL)]
    frozen = [eclass.frozen for eclass in summed]
    first = (
        averaged_axis(node.type.shape, frozen) - len(node.type.shape) + 2 if node.op is prims.MATMUL else 0
    )
    read = [node.type, *(eclass.type for n, eclass in enumerate(summed) if n != first or not eclass.frozen)]
    return sum(roofline.launch_microseconds + storing_time(type, roofline) for type in read)


def storing_time(type: TensorType, roofline: Roofline) -> float:
    return _moving_time(typical(type.nbytes), roofline)


def handover_time(type: TensorType, roofline: Roofline) -> float:
    """What the timings of an array's writer and reader miss, since a kernel that runs alone keeps to its own lines.

    In a plan, most of what a thread touches was last in another's cache, which can be as far away as memory.
    """
    nbytes = typical(type.nbytes)
    return 0 if roofline.spills(nbytes) else (1 - 1 / roofline.threads) * nbytes / roofline.far_bytes


def _moving_time(nbytes: float, roofline: Roofline) -> float:
    return nbytes / (roofline.far_bytes if roofline.spills(nbytes) else roofline.bytes)


def _elements(type: TensorType) -> float:
    return float(_extent(type.elements))


def _extent(size: Size) -> int:
    """Its typical value, which may be 0, as a number to divide by."""
    return max(typical(size), 1)


def _flops(egraph: EGraph, node: Node, members: Mapping[int, Node], roofline: Roofline) -> float:
    """What a node asks of the tiles, whose vectors are padded, in operations on float32."""
    if node.op.role is Role.CONTRACTION:
        columns, depth = _extent(node.type.shape[-1]), typical(egraph.classes[node.args[0]].type.shape[-1])
        padded = round_up(columns, roofline.lanes) if columns > 2 else columns
        flops = 2 * _elements(node.type) / columns * padded * depth * _width(node.type)
        return flops / _speedup(egraph, node, members, roofline)
    if node.op.role is Role.ATTENTION:
        scores, narrow = (egraph.classes[arg].type for arg in (node.args[0], node.args[-1]))
        padded = round_up(typical(narrow.shape[-1]), roofline.lanes)
        products = 1 if node.op is prims.ATTEND else 3
        is_half = _narrow_dtype(egraph, node.args[-1], members).is_half
        speedup = max(roofline.half_speedup / _WEIGHT_TERMS, 1) if is_half else 1
        return 2 * _elements(scores) * padded * _width(scores) * products / speedup
    return 0


def _speedup(egraph: EGraph, node: Node, members: Mapping[int, Node], roofline: Roofline) -> float:
    if isinstance(node.attrs, Blocks):
        return roofline.scaled_speedups.get(node.attrs.bits, 1)
    left, right = (_narrow_dtype(egraph, arg, members) for arg in node.args)
    if node.type.dtype.is_integer:
        speedups = roofline.integer_speedups if node.type.dtype is DType.INT32 else {}
        return speedups.get((left, right), _WIDE_INTEGER_SPEEDUP)
    return roofline.half_speedup if left.is_half and right.is_half else 1


def _narrow_dtype(egraph: EGraph, id: int, members: Mapping[int, Node]) -> DType:
    """That of an operand before the kernel widens it."""
    while id in members and (members[id].op is prims.ASTYPE or members[id].op.role is Role.VIEW):
        if egraph.classes[id].type.dtype.itemsize < 4:
            break
        id = members[id].args[0]
    return egraph.classes[id].type.dtype


def _width(type: TensorType) -> float:
    return max(type.dtype.itemsize, 4) / 4


def _price(egraph: EGraph, node: Node, use: _Use, members: Mapping[int, Node], roofline: Roofline) -> float:
    """Instructions for each element of `node` that is computed."""
    role, reader = node.op.role, use.reader
    if reader is _Consumer.PREPARED or role is Role.SOURCE:
        return 0
    if role is Role.REDUCTION:
        return _elements(egraph.classes[node.args[0]].type) / _elements(node.type) * 2
    if role is Role.ATTENTION:
        scores, narrow = (egraph.classes[arg].type for arg in (node.args[0], node.args[-1]))
        # The keys and values are packed again for each block of rows, however few those are.
        packing = _TURNING_OPS * typical(narrow.shape[-1]) / min(_extent(scores.shape[-2]), _ATTENTION_ROWS)
        packing *= not _is_thin(egraph, node, roofline)
        return _elements(scores) / _elements(node.type) * (prims.EXP.cost + _SOFTMAX_OPS + packing)
    gather = _GATHER_OPS * roofline.lanes
    if role in (Role.SCAN, Role.SORT):
        return gather * (1 if role is Role.SCAN else typical(node.type.shape[node.axis]).bit_length())
    if role is Role.SCATTER:
        return 4 * _elements(egraph.classes[node.args[2]].type) / _elements(node.type)
    if role is Role.GATHER:
        return gather if node.axis == len(egraph.classes[node.args[0]].type.shape) - 1 else 1
    if node.op is prims.PERMUTE_DIMS and moves_last_axis(node) and not _is_windows(node.args[0], members):
        return {_Consumer.LOOP: gather, _Consumer.LEFT: 2, _Consumer.RIGHT: _TURNING_OPS}.get(reader, 0)
    is_right = reader in (_Consumer.RIGHT, _Consumer.THIN)
    if is_right and _merges_view(egraph, node, members):
        return node.op.cost * _width(node.type) + _PACKING_OPS
    is_free = node.op.is_free_view
    is_free |= node.op is prims.PAD and reader is _Consumer.LOOP and _is_stencil(node, members, roofline)
    # Comparing two counters, as a causal mask does, is less work than fetching the answer.
    is_free |= node.type.dtype is DType.BOOL and all(_is_counter(arg, members) for arg in node.args)
    if is_free:
        return 0
    if reader is _Consumer.LEFT and node.type.dtype.is_integer and node.op is prims.ASTYPE:
        return 1  # It is widened, if at all, as whole vectors of bytes are copied.
    if is_right and node.op is prims.ASTYPE and egraph.classes[node.args[0]].type.dtype.is_half:
        return 1  # Likewise.
    return use.repeats * node.op.cost * _width(node.type) + (
        _PACKING_OPS if reader in (_Consumer.LEFT, _Consumer.RIGHT) else 0
    )


def _is_stencil(image: Node, members: Mapping[int, Node], roofline: Roofline) -> bool:
    """Whether windows slide over an image whose channels are last. A loop that reads them is likely to reduce them."""
    *axes, channels = image.type.shape
    slides = (node.attrs.axis for node in members.values() if isinstance(node.attrs, Windows))
    is_wide = roofline.has_stencils and typical(channels) >= roofline.lanes
    return is_wide and max(slides, default=None) == len(axes) - 1


def _is_thin(egraph: EGraph, node: Node, roofline: Roofline) -> bool:
    left = egraph.classes[node.args[0]].type
    is_forward = node.op in (prims.MATMUL, prims.ATTEND) and left.dtype.is_float
    return is_forward and bounds(left.shape[-2])[1] <= roofline.thin_rows


def _merges_view(egraph: EGraph, node: Node, members: Mapping[int, Node]) -> bool:
    """Whether it reshapes what is not stored into other matrices, whose rows may then lie anywhere."""
    if node.op is not prims.RESHAPE or node.args[0] not in members:
        return False
    return egraph.classes[node.args[0]].type.shape[-2:] != node.type.shape[-2:]


def _is_counter(id: int, members: Mapping[int, Node]) -> bool:
    while id in members and members[id].op.keeps_order:
        [id] = members[id].args
    return id in members and members[id].op is prims.IOTA


def _is_windows(id: int, members: Mapping[int, Node]) -> bool:
    """Their last axis is not the one that runs along memory."""
    return id in members and members[id].op is prims.WINDOWS


def _passed_on(
    egraph: EGraph, node: Node, position: int, use: _Use, count: float, roofline: Roofline
) -> tuple[_Use, float]:
    """How `node` reads one of its arguments, and how many times."""
    role, arg = node.op.role, egraph.classes[node.args[position]]
    if role is Role.ELEMENTWISE:
        return use, count
    if role is Role.DECODE:
        return use, count * _elements(arg.type) / _elements(node.type)
    repeats = _repeats(node, position, roofline)
    if role is Role.CONTRACTION:
        if position == 0 or (node.op is prims.SCALED_MATMUL and position == 1):
            # Each thread that has a share of the columns reads the left operand for itself.
            return _Use(1, _Consumer.LEFT, ceil_div(repeats, 2)), 2 * _elements(arg.type)
        if arg.frozen:
            return _Use(2, _Consumer.PREPARED), _elements(arg.type)
    if role in (Role.CONTRACTION, Role.ATTENTION):
        reader = _Consumer.THIN if _is_thin(egraph, node, roofline) else _Consumer.RIGHT
        return _Use(2, reader, repeats), _elements(arg.type)
    if role in (Role.REDUCTION, Role.SCATTER, Role.SCAN, Role.SORT):
        return _Use(position, _Consumer.LOOP), _elements(arg.type)
    # What is the same all along the last axis is computed once for it, but as a scalar.
    is_stretched = node.op is prims.BROADCAST_TO and arg.type.shape[-1] != node.type.shape[-1]
    if is_stretched:
        count *= min(1, roofline.lanes / _extent(node.type.shape[-1]))
    return use._replace(views=hash((use.views, node.op, node.attrs, position))), count


def _repeats(node: Node, position: int, roofline: Roofline) -> int:
    """How many tiles of a matmul's result need each element of this operand."""
    if node.op is not prims.MATMUL or not roofline.tile:
        return 1
    return ceil_div(_extent(node.type.shape[-1 - position]), roofline.tile)
