"""Names the fusion rules that a kernel rests on. They only mark edges, so the kernel's own edges tell which."""

from collections.abc import Iterator

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.graph import Graph, Node, Role
from zyxc.compiler.ir.walk import postorder
from zyxc.compiler.kernel.banded import BandedGroup
from zyxc.compiler.report.formula import is_free

_REDUCING = (Role.REDUCTION, Role.CONTRACTION, Role.ATTENTION)
_BY_PRIMITIVE = {
    prims.ATTEND: "fuse-attend",
    prims.ATTEND_BACK: "fuse-attend-back",
    prims.SCALED_MATMUL: "fuse-scaled-matmul",
}
_BY_ROLE = {
    Role.REDUCTION: "fuse-reduce",
    Role.SCATTER: "fuse-scatter",
    Role.SCAN: "fuse-along",
    Role.SORT: "fuse-along",
}


def fusion_rules(group: Graph) -> set[str]:
    """Reading an array through a view does not count as fusion."""
    if isinstance(group, BandedGroup):
        return {"fuse-bands"}
    return {*_edge_rules(group), *["fuse-siblings"] * _has_siblings(group)}


def _edge_rules(group: Graph) -> Iterator[str]:
    computed: set[int] = set()
    reduced: set[int] = set()
    for id, node in enumerate(group.nodes):
        for position, arg in enumerate(node.args):
            if arg in reduced and node.op is prims.BROADCAST_TO:
                yield "fuse-row-broadcast"
            elif arg in computed and not is_free(node):
                yield _rule(node, position, is_reduced=arg in reduced)
        if not is_free(node) or computed.intersection(node.args):
            computed.add(id)
        if node.op.role in _REDUCING or reduced.intersection(node.args):
            reduced.add(id)


def _rule(consumer: Node, position: int, *, is_reduced: bool) -> str:
    if consumer.op is prims.MATMUL:
        return ("fuse-matmul-left", "fuse-matmul-right")[position]
    if consumer.op in _BY_PRIMITIVE:
        return _BY_PRIMITIVE[consumer.op]
    if is_reduced:
        return "fuse-row-reduce" if consumer.op.role is Role.REDUCTION else "fuse-epilogue"
    return _BY_ROLE.get(consumer.op.role, "fuse-map")


def _has_siblings(group: Graph) -> bool:
    """Whether it stores an array that its first result does not need."""
    return not set(postorder(group.outputs[:1], lambda id: group.nodes[id].args)).issuperset(group.outputs)
