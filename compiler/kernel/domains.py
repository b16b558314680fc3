"""Follows the result of a reduction or a matmul through the nodes that share its kernel.

Most nodes can be computed at any index that is asked of them. These cannot: each element exists at one point
of the kernel's loops. An iteration domain says which, and a node can join the kernel only if it has one too.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.graph import Node, Primitive, Role
from zyxc.compiler.ir.primitives.attention import WITH_TOTALS
from zyxc.compiler.ir.primitives.attributes import Axes, Axis, Form, NewShape, Permutation
from zyxc.compiler.ir.sizes import Shape, Size, flatten, index_symbol, never_negative, product, unflatten
from zyxc.compiler.kernel.description import Kind, Loops

_WIDTHS = range(2, 513)
"""Attention keeps whole rows of its queries, keys and values in scratch memory."""
_ALONG_AN_AXIS = {Role.SCATTER: Kind.SCATTER, Role.SCAN: Kind.SCAN, Role.SORT: Kind.SORT}


class IterationDomain(NamedTuple):
    kind: Kind
    outer: Loops
    inner: Loops
    at: Shape
    """The element that is at hand, in terms of the loops."""
    in_row: bool = False
    """Whether `at` runs over the inner loops as well."""
    is_final: bool = False
    """Whether the kernel must end here."""


class UnfusibleError(Exception):
    """A node cannot share a kernel with arguments in these domains."""


def loops_over(prefix: str, shape: Shape) -> tuple[Loops, Shape]:
    """A loop for each axis but those of size 1, and the index that they give."""
    loops: Loops = ()
    index: Shape = ()
    for extent in shape:
        if extent != 1:
            loops += (index_symbol(f"{prefix}{len(loops)}", extent),)
        index += (0 if extent == 1 else loops[-1].expr,)
    return loops, index


def interleave(kept: Shape, axes: Sequence[int], placed: Shape) -> Shape:
    """`kept`, with the entries at `axes` replaced by those of `placed`."""
    replacements = dict(zip(axes, placed, strict=True))
    return tuple(replacements.get(axis, entry) for axis, entry in enumerate(kept))


def domain_of(
    node: Node, domains: tuple[IterationDomain | None, ...], shapes: tuple[Shape, ...]
) -> IterationDomain | None:
    """The domain of a node, if it has one, from the domains and shapes of its arguments."""
    if (domain := _domain_of(node.op, node.attrs, node.type.shape, domains, shapes)) is False:
        raise UnfusibleError(node.op.name)
    return domain


@lru_cache(maxsize=1 << 13)
def _domain_of(
    op: Primitive[Any],
    attrs: tuple[object, ...],
    shape: Shape,
    domains: tuple[IterationDomain | None, ...],
    shapes: tuple[Shape, ...],
) -> IterationDomain | Literal[False] | None:
    """False stands for `UnfusibleError`, which the cache would not keep."""
    if op.role is Role.ATTENTION:
        return _attention(op, attrs, domains, shapes) or False
    in_domain = {domain: operand for domain, operand in zip(domains, shapes, strict=True) if domain}
    if not in_domain:
        return _start(op, attrs, shapes[0], shape) if shapes else None
    [(domain, operand), *others] = in_domain.items()
    return False if others else _follow(domain, op, attrs, operand) or False


def _attention(
    op: Primitive[Any],
    attrs: tuple[object, ...],
    domains: tuple[IterationDomain | None, ...],
    shapes: tuple[Shape, ...],
) -> IterationDomain | None:
    """The scores must be a matmul's, in its own rows and columns, and the other operands narrow."""
    scored = 1 if op is prims.ATTEND else 2
    scores = domains[0]
    if not scores or scores.kind is not Kind.CONTRACTION:
        return None
    if set(domains[:scored]) != {scores} or any(domains[scored:]):
        return None
    *batch, rows, columns = scores.outer
    depth, features = scores.inner[0].extent, shapes[-1][-1]
    # The scores of a single query are so few that its gradient may as well store them.
    is_inference = isinstance(attrs, Form) and attrs.form != WITH_TOTALS
    row = 0 if rows.extent == 1 and is_inference else rows.expr
    if scores.at[-2:] != (row, columns.expr) or not all(n in _WIDTHS for n in (depth, features)):
        return None
    if not isinstance(attrs, Form):  # It is `attend_back`.
        return (
            IterationDomain(Kind.ATTENTION, tuple(batch), (), (), is_final=True)
            if depth == features
            else None
        )
    along = index_symbol("j", features)
    at = (*scores.at[:-1], along.expr)
    return IterationDomain(
        Kind.ATTENTION, tuple(batch), (rows, along), at, in_row=True, is_final=attrs.form == WITH_TOTALS
    )


def _start(
    op: Primitive[Any], attrs: tuple[object, ...], operand: Shape, shape: Shape
) -> IterationDomain | None:
    """The domain of a node whose arguments have none. `operand` is the shape of the first."""
    if isinstance(attrs, Axes):
        outer, index = loops_over("i", shape)
        return IterationDomain(
            Kind.ROW, outer, loops_over("k", tuple(operand[axis] for axis in attrs.axes))[0], index
        )
    if op.role is Role.CONTRACTION:
        batch, index = loops_over("i", shape[:-2])
        tile = (index_symbol("m", shape[-2]), index_symbol("n", shape[-1]))
        index += tuple(0 if loop.extent == 1 else loop.expr for loop in tile)
        return IterationDomain(Kind.CONTRACTION, batch + tile, (index_symbol("k", operand[-1]),), index)
    if op.role in _ALONG_AN_AXIS and isinstance(attrs, Axis):
        outer, index = loops_over("i", interleave(shape, [attrs.axis], (1,)))
        inner, along = loops_over("k", (shape[attrs.axis],))
        at = interleave(index, [attrs.axis], along)
        return IterationDomain(
            _ALONG_AN_AXIS[op.role], outer, inner, at, in_row=True, is_final=op.role is not Role.SCAN
        )
    return None


def _follow(
    domain: IterationDomain, op: Primitive[Any], attrs: tuple[object, ...], operand: Shape
) -> IterationDomain | None:
    """The domain of a node that has an argument of shape `operand` in `domain`, if it can have one."""
    if domain.is_final:
        return None
    if op.role is Role.ELEMENTWISE:
        return domain
    if op is prims.RESHAPE and isinstance(attrs, NewShape):
        return domain._replace(at=reshape_index(domain.at, operand, attrs.shape))
    if isinstance(attrs, Permutation):
        return domain._replace(at=tuple(domain.at[axis] for axis in attrs.axes))
    if domain.kind is not Kind.ROW:
        return None
    row = tuple(loop.expr for loop in domain.inner)
    if isinstance(attrs, NewShape) and not domain.in_row:
        axes = [axis for axis, extent in enumerate(attrs.shape) if extent != operand[axis]]
        if [attrs.shape[axis] for axis in axes] == [loop.extent for loop in domain.inner]:
            return domain._replace(at=interleave(domain.at, axes, row), in_row=True)
    if isinstance(attrs, Axes) and tuple(domain.at[axis] for axis in attrs.axes) == row:
        return domain._replace(at=interleave(domain.at, attrs.axes, (0,) * len(row)), in_row=False)
    return None


def reshape_index(index: Shape, shape: Shape, new_shape: Shape) -> Shape:
    """The index, in `new_shape`, of the element at `index` in `shape`.

    Runs of axes with equal products are mapped one by one, so that most reshapes need no division.
    """
    result: list[Size] = []
    old = new = 0
    while new < len(new_shape):
        old_end, new_end = old, new + 1
        while (have := product(shape[old:old_end])) != (want := product(new_shape[new:new_end])):
            if new_end == len(new_shape) or (old_end < len(shape) and never_negative(want - have)):
                old_end += 1
            else:
                new_end += 1
        result += unflatten(flatten(index[old:old_end], shape[old:old_end]), new_shape[new:new_end])
        old, new = old_end, new_end
    return tuple(result)
