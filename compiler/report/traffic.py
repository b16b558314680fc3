"""Counts the arithmetic that a kernel's group asks for, and the bytes that it must move."""

from typing import NamedTuple

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.graph import Graph, Role
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.verify.unbundle import unbundle


class Traffic(NamedTuple):
    flops: int
    """Each op on floats, or of a matmul, is one, however many instructions it takes. What is recomputed counts once."""
    bytes: int
    """Each element that is read or written counts once."""


def traffic(group: Graph) -> Traffic:
    group = unbundle(group)[0]
    wanted = [0] * len(group.nodes)
    for output in group.outputs:
        wanted[output] = typical(group.nodes[output].type.elements)
    flops, moved = 0, sum(typical(type.nbytes) for type in group.output_types)
    for id, node in reversed(list(enumerate(group.nodes))):
        role, count = node.op.role, min(wanted[id], typical(node.type.elements))
        types = [group.nodes[arg].type for arg in node.args]
        is_pointwise = role in (Role.ELEMENTWISE, Role.VIEW, Role.GATHER)
        for arg, type in zip(node.args, types, strict=True):
            wanted[arg] += count if is_pointwise else typical(type.elements)
        if node.op is prims.INPUT:
            moved += count * node.type.dtype.itemsize
        elif node.op is prims.MATMUL:
            flops += 2 * count * typical(types[0].shape[-1]) * (4 if node.type.dtype.is_complex else 1)
        elif node.type.dtype.is_complex and role is Role.ELEMENTWISE and types[0].dtype.is_complex:
            flops += count * (6 if node.op is prims.MULTIPLY else 2)
        elif (
            not types or not types[0].dtype.is_float or node.op in (prims.ASTYPE, prims.WHERE, prims.SCATTER)
        ):
            continue
        elif role is Role.ELEMENTWISE:
            flops += count
        elif not is_pointwise:
            flops += typical(types[-1].elements)
    return Traffic(flops, moved)
