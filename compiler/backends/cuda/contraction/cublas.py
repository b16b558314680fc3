"""Recognises a contraction that cuBLAS can compute as it stands: strided operands, and no epilogue."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from zyxc.compiler.backends.interface import Variant
from zyxc.compiler.ir.sizes import Size, Symbol, bounds, never_negative, stride
from zyxc.compiler.kernel.description import Kernel, Loops
from zyxc.compiler.kernel.packing import SubKernel
from zyxc.compiler.kernel.work import volume
from zyxc.compiler.plan import Gemm, KernelCode

_LIMIT = 1 << 31
"""cuBLAS takes sizes as 32-bit integers."""


@dataclass(frozen=True)
class CublasSchedule:
    gemm: Gemm

    def __str__(self) -> str:
        return "cuBLAS"

    def code(self, name: str) -> KernelCode:
        return KernelCode(name, "cuda", f"// {name} is a call of cuBLAS.\n", b"", 1, gemm=self.gemm)


class _BlasLayout(NamedTuple):
    is_transposed: bool
    leading: Size
    batch_stride: Size


def cublas_variant(kernel: Kernel) -> Variant | None:
    """Its inputs are the left operand and the right one, also if those are one array."""
    parts, dtype = kernel.contraction, kernel.outputs[0].dtype
    if not dtype.is_float or len(parts.batch) > 1 or len(kernel.stores) > 1 or parts.left == parts.right:
        return None
    [store] = kernel.stores
    if kernel.values[parts.total].dtype is not dtype.widened:
        return None
    # A product of halves has casts on its way in and out.
    ends = (store.value, parts.left, parts.right)
    stored, *ids = map(kernel.uncast, ends) if dtype.is_half else ends
    left, right = (kernel.loads.get(id) for id in ids)
    if stored != parts.total or not left or not right or {left.dtype, right.dtype} != {dtype}:
        return None
    first = _layout(left.index, parts.batch, parts.rows, parts.depth)
    second = _layout(right.index, parts.batch, parts.depth, parts.columns)
    rows, columns = parts.rows.extent, parts.columns.extent
    result = _layout(store.index, parts.batch, parts.rows, parts.columns)
    if not first or not second or left.predicates or right.predicates:
        return None
    if result != _BlasLayout(False, columns, rows * columns if parts.batch else 0):
        return None
    sizes = (volume(parts.batch), rows, columns, parts.depth.extent)
    ranges = map(bounds, (*sizes, first.leading, second.leading))
    if not all(low > 0 and high < _LIMIT for low, high in ranges):
        return None
    gemm = Gemm(
        dtype,
        *sizes,
        transposed=(first.is_transposed, second.is_transposed),
        leading=(first.leading, second.leading),
        strides=(first.batch_stride, second.batch_stride),
    )
    loads = dict(zip(ids, (replace(left, operand=0), replace(right, operand=1)), strict=True))
    values = tuple(loads.get(id, value) for id, value in enumerate(kernel.values))
    operands = (left.operand, right.operand)
    main = replace(kernel, inputs=tuple(kernel.inputs[operand] for operand in operands), values=values)
    return Variant(SubKernel(main, operands), CublasSchedule(gemm))


def _layout(index: Size, batch: Loops, rows: Symbol, columns: Symbol) -> _BlasLayout | None:
    """How `index` runs through matrices whose stored rows are contiguous and do not overlap, if it does."""
    steps = {loop: step for loop in (*batch, rows, columns) if (step := stride(index, loop)) is not None}
    if len(steps) < len(batch) + 2 or index != sum(loop.expr * step for loop, step in steps.items()):
        return None
    batch_stride = steps[batch[0]] if batch else 0
    for is_transposed, slow, fast in ((False, rows, columns), (True, columns, rows)):
        leading = fast.extent if slow.extent == 1 else steps[slow]
        is_contiguous = fast.extent == 1 or steps[fast] == 1
        if is_contiguous and never_negative(leading - fast.extent) and never_negative(batch_stride):
            return _BlasLayout(is_transposed, leading, batch_stride)
    return None
