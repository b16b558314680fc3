"""Makes the heads that share their keys and values into rows of one attention, so that a block reads those once."""

from dataclasses import replace

from zyxc.compiler.ir.sizes import index_symbol, unflatten
from zyxc.compiler.kernel.description import Kernel
from zyxc.compiler.kernel.work import volume


def with_groups_as_rows(kernel: Kernel) -> Kernel:
    """For a forward kernel. The heads of one query become neighbours, which a causal mask treats alike."""
    parts = kernel.attention
    varying = {loop for each in (*parts.scores, *parts.results) for loop in kernel.varies_with[each.right]}
    group = tuple(loop for loop in kernel.outer if loop not in varying and isinstance(loop.extent, int))
    if volume(group) in (0, 1):
        return kernel
    nest = (parts.rows, *group)
    rows = index_symbol(parts.rows.name, volume(nest))
    indices = dict(zip(nest, unflatten(rows.expr, tuple(loop.extent for loop in nest)), strict=True))
    merged = kernel.reindexed(indices, dict.fromkeys(group, ()) | {parts.rows: (rows,)})
    return replace(merged, tiles=parts._replace(rows=rows))
