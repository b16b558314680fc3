"""Writes a convolution so that it sums in the order in which its filters lie in memory: by channel, then by tap.

Filters that change between calls then need no reordering. The rule `convolve-in-filter-order` offers both forms.
"""

from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.builder import Value


def in_filter_order(y: Value) -> Value | None:
    """The other form of the matmul `y`, if it is a convolution with its channels last."""
    rows, columns = y.args
    reordered = rows.unreshaped(), columns.unreshaped()
    if y.ndim != 2 or any(each.node.op is not prims.PERMUTE_DIMS for each in reordered):
        return None
    [windows], [filters] = (each.args for each in reordered)
    if windows.node.op is not prims.WINDOWS or filters.ndim < 3 or filters.shape[0] != y.shape[1]:
        return None
    window = (filters.shape[1], *(size for size in filters.shape[2:] if size != 1))
    channels = windows.ndim - len(window)
    expected = (
        (*range(channels), *range(channels + 1, windows.ndim), channels),
        (*range(2, filters.ndim), 1, 0),
    )
    if windows.shape[channels:] != window or tuple(each.node.axes for each in reordered) != expected:
        return None
    return windows.reshape(rows.shape).apply(
        prims.MATMUL, filters.reshape(columns.shape[::-1]).permute((1, 0))
    )
