"""Splits off a contraction's frozen right operand, so that the prepare stage can lay it out in panels."""

from __future__ import annotations

from dataclasses import dataclass, replace

from zyxc.compiler.ir.sizes import ceil_div, flatten, index_symbol, product
from zyxc.compiler.kernel.description import Apply, Kernel, Kind, Load, Lookup, Operand, Reduce, Store, Value


@dataclass(frozen=True)
class Part:
    """A kernel cut from another, and the positions there of the inputs that it still reads."""

    kernel: Kernel
    operands: tuple[int, ...]


def can_pack(kernel: Kernel) -> bool:
    parts = kernel.contraction
    if parts.depth not in kernel.varies_with[parts.right]:
        return False  # Panels would only repeat it, and the epilogue may share its product with the left operand.
    loads = [value for id in kernel.cone([parts.right]) if isinstance(value := kernel.values[id], Load)]
    is_fixed = all(isinstance(loop.extent, int) for loop in (parts.columns, parts.depth))
    is_fixed &= all(s.typical is None and isinstance(s.extent, int) for s in kernel.varies_with[parts.right])
    return is_fixed and bool(loads) and all(kernel.inputs[load.operand].frozen for load in loads)


def pack_right(kernel: Kernel, columns: int, steps: int = 1) -> tuple[Part, Part]:
    """A map that writes panels of `columns` columns, and the contraction with those as its last input.

    A row of a panel holds `steps` steps of the depth, side by side for each column. They must divide the depth.
    What fills up the last panel is never stored in a result. Half-precision weights stay half.
    """
    parts = kernel.contraction
    source, right = parts.right, kernel.values[parts.right]
    if (
        isinstance(right, Apply)
        and right.op == "astype"
        and kernel.values[right.args[0]].dtype.widened is right.dtype
    ):
        source = right.args[0]
    dtype, right_dtype = kernel.values[source].dtype, right.dtype

    batch = tuple(loop for loop in parts.batch if loop in kernel.varies_with[source])
    panel = index_symbol("panel", ceil_div(parts.columns.extent, columns))
    row, lane = index_symbol("row", parts.depth.extent // steps), index_symbol("column", columns * steps)
    loops = (*batch, panel, row, lane)
    shape = tuple(loop.extent for loop in loops)
    packed = Operand(dtype, product(shape), frozen=True)

    column, step = panel.expr * columns + lane.expr // steps, row.expr * steps + lane.expr % steps
    margins = () if parts.columns.extent % columns == 0 else (parts.columns.high - column,)
    values = tuple(
        replace(v, margins=v.margins + margins) if isinstance(v, Load) else v for v in kernel.values
    )
    packer = replace(kernel, values=values).reindexed({parts.columns: column, parts.depth: step}, {})
    store = Store(0, flatten(tuple(loop.expr for loop in loops), shape), source)
    packer = Kernel(Kind.MAP, kernel.inputs, (packed,), loops, packer.values, (store,))

    n, k = parts.columns.expr, parts.depth.expr
    place = (n // columns, k // steps, n % columns * steps + k % steps)
    index = flatten((*(loop.expr for loop in batch), *place), shape)
    reading: list[Value] = [Load(dtype, len(kernel.inputs), index)]
    if dtype is not right_dtype:
        reading.append(Apply(right_dtype, "astype", (0,)))
    shift = len(reading)
    numbers = {id: id + shift for id in range(len(kernel.values))}
    moved = [*reading, *(_renumbered(value, numbers) for value in kernel.values)]
    term = kernel.needs[parts.total][0] + shift
    moved[term] = Apply(right_dtype, "multiply", (parts.left + shift, shift - 1))
    stores = tuple(replace(store, value=store.value + shift) for store in kernel.stores)
    main = replace(kernel, inputs=(*kernel.inputs, packed), values=tuple(moved), stores=stores)
    return _pruned(packer), _pruned(main)


def _pruned(kernel: Kernel) -> Part:
    live = kernel.cone(store.value for store in kernel.stores)
    numbers = {id: number for number, id in enumerate(live)}
    operands = sorted({value.operand for id in live if isinstance(value := kernel.values[id], Load)})
    values = [_renumbered(kernel.values[id], numbers) for id in live]
    values = [replace(v, operand=operands.index(v.operand)) if isinstance(v, Load) else v for v in values]
    stores = tuple(replace(store, value=numbers[store.value]) for store in kernel.stores)
    inputs = tuple(kernel.inputs[operand] for operand in operands)
    return Part(replace(kernel, inputs=inputs, values=tuple(values), stores=stores), tuple(operands))


def _renumbered(value: Value, numbers: dict[int, int]) -> Value:
    if isinstance(value, Apply):
        return replace(value, args=tuple(numbers[arg] for arg in value.args))
    return replace(value, arg=numbers[value.arg]) if isinstance(value, Lookup | Reduce) else value
