"""Proposes the few ways to run a kernel's loops in vectors that are worth timing, the likeliest first."""

from dataclasses import replace

from zyxc.compiler.cpu import transpose_kernel
from zyxc.compiler.cpu.access import gathers, is_scattered, plain_stride
from zyxc.compiler.cpu.core import Core
from zyxc.compiler.cpu.loop_kernel import LoopSchedule, unit_grid
from zyxc.compiler.cpu.sort_kernel import SortSchedule
from zyxc.compiler.cpu.tasks import ONE_TASK
from zyxc.compiler.cpu.transpose_kernel import TransposeSchedule
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Symbol, bounds, product, stride, substitute, symbols, terms, typical
from zyxc.compiler.kernel.description import Kernel, Kind, Load
from zyxc.compiler.kernel.work import body_cost, points, volume
from zyxc.compiler.plan import ALIGNMENT

GATHER_PRICE = 64
MERGE_PRICE = 16
FOLD_PRICE = 12
TURN_PRICE = 8
STREAMING_BYTES = 4 << 20
"""A smaller output is better left in cache for its reader."""
UNCACHEABLE_BYTES = 32 << 20
"""A larger one is streamed without timing it, which is all that a plan can do for sizes that are not typical."""


def sort_schedules(kernel: Kernel, core: Core) -> list[SortSchedule]:
    rows, row = volume(kernel.outer), kernel.stores[0].loops
    return [SortSchedule(core.tasks(rows * volume(row) * points(row).bit_length() * MERGE_PRICE, 1, rows))]


def map_schedules(kernel: Kernel, core: Core) -> list[LoopSchedule | TransposeSchedule]:
    plain, lanes = loop_schedules(kernel, core), core.lanes({value.dtype for value in kernel.values})
    long = [loop for loop in kernel.outer if typical(loop.extent) >= lanes // 2]
    columns = next((loop for loop in long if all(stride(s.index, loop) == 1 for s in kernel.stores)), None)
    if columns is None:
        return [*plain]
    loads = [
        (id, v) for id, v in enumerate(kernel.values) if isinstance(v, Load) and v.dtype is not DType.BOOL
    ]
    across = [(id, load) for id, load in loads if is_scattered(load.index, columns, lanes)]
    for rows in long:
        if turned := tuple(id for id, _ in across if plain_stride(kernel, id, rows) == 1):
            units = product(transpose_kernel.unit_grid(kernel, rows, columns))
            tasks = core.tasks(
                volume(kernel.outer) * (body_cost(kernel) + TURN_PRICE * len(turned)), lanes, units
            )
            return [TransposeSchedule(rows, columns, turned, lanes, tasks), plain[0]]
    return [*plain]


def loop_schedules(kernel: Kernel, core: Core) -> list[LoopSchedule]:
    native = core.lanes({value.dtype for value in kernel.values})
    inner = max((each.loops for each in kernel.passes), key=points)
    ops = volume(kernel.outer) * volume(inner) * body_cost(kernel)

    def price(loop: Symbol) -> float:
        """Instructions for each point, if this loop runs in vectors."""
        extent, lanes = max(typical(loop.extent), 1), _fitted(native, loop)
        scatters = sum(
            is_scattered(store.index, loop, lanes) for store in kernel.stores if store.loops == inner
        )
        loads = len(kernel.passes) * gathers(kernel, range(len(kernel.values)), loop, lanes)
        folding = FOLD_PRICE * len(kernel.passes) / max(points(inner), 1) if loop in inner else 0
        return (body_cost(kernel) + GATHER_PRICE * (scatters + loads)) * -(
            -extent // lanes
        ) / extent + folding

    def schedule(loop: Symbol | None, lanes: int) -> LoopSchedule:
        lanes = _fitted(lanes, loop) if loop else 1
        return LoopSchedule(
            loop, lanes, core.tasks(ops, min(lanes, native), product(unit_grid(kernel, loop, lanes)))
        )

    choices = [*(inner[-1:] if kernel.kind in (Kind.ROW, Kind.CONTRACTION) else ()), *reversed(kernel.outer)]
    if kernel.kind is Kind.SCATTER:
        # Lanes must not meet in one place, so they may not differ in their index.
        choices = [
            loop
            for loop in choices
            if not any(loop in kernel.varies_with[i] for i in kernel.lookups.values())
        ]
    ranked = sorted((loop for loop in choices if loop.extent != 1), key=price)
    if not ranked:
        return [schedule(None, 1)]
    best = ranked[0]
    # Several vectors at once hide the latency of a reduction, and read longer runs of a column's rows.
    unrolls = [1] if kernel.kind is Kind.MAP else [4, 1] if best in inner else [4, 8, 1]
    widths = [unroll * native for unroll in unrolls]
    found = [
        schedule(best, width)
        for width in widths
        if width == native or best.extent % width == 0 or typical(best.extent) >= 4 * width
    ]
    sizes = [operand.elements * operand.dtype.itemsize for operand in kernel.outputs]
    if max(bounds(size)[1] for size in sizes) >= UNCACHEABLE_BYTES:
        found = [replace(each, streaming=UNCACHEABLE_BYTES * _can_stream(kernel, each)) for each in found]
    if max(map(typical, sizes)) >= STREAMING_BYTES and _can_stream(kernel, found[0]):
        found.insert(
            1,
            replace(
                found[0], streaming=0 if max(map(typical, sizes)) >= UNCACHEABLE_BYTES else STREAMING_BYTES
            ),
        )
    found += [schedule(other, native) for other in ranked[1:2] if price(other) < 2 * price(best)]
    if kernel.kind in (Kind.SCAN, Kind.SCATTER) and price(best) > body_cost(kernel) / 2:
        found.append(schedule(None, 1))
    if found[0].tasks.wanted in range(2, 2 * core.threads + 1):
        found.append(replace(found[0], tasks=ONE_TASK))
    return list(dict.fromkeys(found))


def _fitted(lanes: int, loop: Symbol) -> int:
    """No more lanes than the power of two that holds the whole loop."""
    return min(lanes, 1 << (bounds(loop.extent)[1] - 1).bit_length())


def _can_stream(kernel: Kernel, schedule: LoopSchedule) -> bool:
    """Whether each store of a vector fills cache lines."""
    loop = schedule.vector_loop
    for store in kernel.stores:
        dtype = kernel.outputs[store.output].dtype
        if loop in symbols(store.index):
            steps = [schedule.lanes, *(factor for _, factor in terms(substitute(store.index, {loop: 0})))]
            is_aligned = all(step * dtype.itemsize % ALIGNMENT == 0 for step in steps)
            if store.scatter or stride(store.index, loop) != 1 or not is_aligned:
                return False
    return any(loop in symbols(store.index) for store in kernel.stores)
