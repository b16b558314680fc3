"""Cuts the heavy parts out of a graph with control flow, as graphs that have none and are searched as any other."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Builder, infer
from zyxc.compiler.ir.errors import BadInputError
from zyxc.compiler.ir.graph import Graph, Input, Node, Role, can_be_frozen, dependencies, expressions
from zyxc.compiler.ir.local_sizes import LocalSize, is_unbounded
from zyxc.compiler.ir.primitives.attributes import Pad, Result, Slice
from zyxc.compiler.ir.primitives.control import ANY_ARITY, TOKEN, control
from zyxc.compiler.ir.sizes import Size, Symbol, bounds, typical
from zyxc.compiler.ir.substitution import Substitution
from zyxc.compiler.ir.typecheck.extents import always_at_least
from zyxc.compiler.ir.walk import postorder
from zyxc.compiler.loops.liveness import in_order

LEAST_PRODUCTS = 1 << 15
"""Of a matmul that is worth a search."""
LEAST_REDUCED = 1 << 17
LEAST_MAPPED = 1 << 20
"""Within a loop no map is: what a search could gain, it would lose by not writing in place."""


class Region(NamedTuple):
    graph: Graph


REGION = control("region", ANY_ARITY, Region, lambda *parts: TOKEN)


def outline(graph: Graph, frozen_inputs: Container[int], *, is_in_loop: bool) -> Graph:
    """`graph` with a `region` for the heavy work between each two of its barriers, such as loops and writes."""
    nodes, needs = list(graph.nodes), dependencies(graph.nodes, range(len(graph.nodes)))
    specs = [replace(spec, frozen=n in frozen_inputs) for n, spec in enumerate(graph.inputs)]
    frozen: set[int] = set()
    levels: list[int] = []
    barriers = _barriers(graph, is_in_loop)
    by_level: defaultdict[int, list[int]] = defaultdict(list)
    for id, node in enumerate(nodes):
        if frozen.issuperset(node.args) and can_be_frozen(node, specs):
            frozen.add(id)
        levels.append(max((levels[arg] for arg in needs(id)), default=0) + (id in barriers))
        if id not in barriers and node.op is not prims.INPUT:
            by_level[levels[id]].append(id)
    regions = [
        _grown(graph.nodes, ids, heavy)
        for ids in by_level.values()
        if (heavy := [id for id in ids if _is_heavy(graph.nodes, nodes[id], is_in_loop)])
    ]
    for members in regions:
        _cut_out(graph, nodes, members, frozen, barriers)
    return in_order(graph, nodes) if regions else graph


def plain_symbols(graph: Graph, *more: tuple[Size, ...]) -> dict[Symbol, Symbol]:
    """For each size, one whose range is in numbers. Its name tells that range, on which a kernel's code depends."""
    used = expressions((*(tuple(node.sizes) for node in graph.nodes), *more))
    found = dict.fromkeys(symbol for size in used for symbol in sorted(size.symbols, key=str))
    ranges = ((s, s.low, max(bounds(s.high)[1], s.low)) for s in found)
    return {s: Symbol(f"n{n}_{low}_{high}", low, high, s.typical) for n, (s, low, high) in enumerate(ranges)}


def _barriers(graph: Graph, is_in_loop: bool) -> set[int]:
    """The search tries each size anywhere in its range. So a size whose range holds another may make a node one."""
    apart = Substitution({old: new.expr for old, new in plain_symbols(graph).items()})

    def is_barrier(node: Node) -> bool:
        local = [symbol for symbol in node.symbols if isinstance(symbol, LocalSize)]
        is_moving = node.op is prims.SLICE and bool(local) and node.type.is_fixed
        if (
            node.op.role in (Role.CONTROL, Role.UPDATE)
            or is_moving
            or any(is_unbounded(x.high) for x in local)
        ):
            return True
        is_dependent = any(not isinstance(symbol.high, int) for symbol in local)
        return is_dependent and (is_in_loop or not _holds_apart(node, graph, apart))

    return {id for id, node in enumerate(graph.nodes) if is_barrier(node)}


def _holds_apart(node: Node, graph: Graph, apart: Substitution) -> bool:
    """Whether it is still valid once its sizes vary independently of each other."""
    node, types = apart.node(node), tuple(apart(graph.nodes[arg].type) for arg in node.args)
    margins = [size for type in (node.type, *types) for size in type.shape]
    match node.attrs:
        case Slice(axis, start, step, length):
            low, high = (start, start + (length - 1) * step)[:: 1 if step > 0 else -1]
            margins += [low, types[0].shape[axis] - 1 - high]
        case Pad(widths):
            margins += [width for pair in widths for width in pair]
    try:
        return all(always_at_least(x, 0) for x in margins) and infer(node.op, types, node.attrs) == node.type
    except BadInputError:
        return False


def _is_heavy(nodes: Sequence[Node], node: Node, is_in_loop: bool) -> bool:
    first = typical(nodes[node.args[0]].type.elements) if node.args else 0
    match node.op.role:
        case Role.CONTRACTION:
            return first * typical(node.type.shape[-1]) >= LEAST_PRODUCTS
        case Role.REDUCTION if _is_contraction(nodes, node):
            return first >= LEAST_PRODUCTS
        case Role.REDUCTION | Role.SCAN | Role.SORT:
            return first >= LEAST_REDUCED
        case Role.ELEMENTWISE:
            return first >= LEAST_MAPPED and not is_in_loop
    return node.op.role is Role.DECODE


def _is_contraction(nodes: Sequence[Node], node: Node) -> bool:
    """Whether it sums products of which both factors are used many times, as a matmul does."""

    def unviewed(id: int) -> Node:
        while nodes[id].op in (prims.RESHAPE, prims.PERMUTE_DIMS):
            [id] = nodes[id].args
        return nodes[id]

    terms = unviewed(node.args[0])
    is_product = node.op is prims.SUM and terms.op is prims.MULTIPLY
    return is_product and all(unviewed(arg).op is prims.BROADCAST_TO for arg in terms.args)


def _grown(nodes: Sequence[Node], level: Sequence[int], heavy: Iterable[int]) -> set[int]:
    """The heavy nodes, what follows from them, and the arrays that all those are computed from."""
    members, among = set(heavy), set(level)
    while True:
        size = len(members)
        for id in level:
            if not members.isdisjoint(nodes[id].args):
                members.add(id)
        for id in reversed(level):
            if id in members:
                members.update(x for x in nodes[id].args if x in among and _is_worth_fusing(nodes[x]))
        if len(members) == size:
            return members


def _is_worth_fusing(node: Node) -> bool:
    return node.type.elements != 1 and node.op.role is not Role.SOURCE


def _cut_out(
    graph: Graph, nodes: list[Node], members: set[int], frozen: Container[int], barriers: Container[int]
) -> None:
    """Appends a call to `nodes`, and makes its results of the members that others need."""
    old = graph.nodes

    def is_copied(id: int) -> bool:
        node = old[id]
        is_cheap = node.op.is_free_view or node.op.role in (Role.SOURCE, Role.DECODE) or id in frozen
        return id in members or (is_cheap and node.op is not prims.INPUT and id not in barriers)

    def stays(id: int) -> bool:
        return id not in members or old[id].op.is_free_view or old[id].op.role is Role.DECODE

    outside = [id for id in range(len(old)) if id not in members]
    wanted = postorder([*graph.outputs, *outside], lambda id: old[id].args if stays(id) else ())
    results = sorted(id for id in wanted if not stays(id))
    builder, numbers, args = Builder(), dict[int, int](), []
    for id in postorder(results, lambda id: old[id].args if is_copied(id) else ()):
        if is_copied(id):
            numbers[id] = builder.add(old[id]._replace(args=tuple(numbers[arg] for arg in old[id].args))).id
        else:
            numbers[id] = builder.input(Input(old[id].type, frozen=id in frozen)).id
            args.append(id)
    region = builder.finish([builder.value(numbers[id]) for id in results])
    for position, id in enumerate(results):
        result = Node(prims.RESULT, (len(nodes),), Result(position, old[id].type), old[id].type)
        nodes[id] = result.at(old[id].location)
    binders = [id for id, x in enumerate(old) if x.binds and any(x.binds in n.symbols for n in region.nodes)]
    nodes.append(Node(REGION, (*args, *binders), Region(region), TOKEN))
