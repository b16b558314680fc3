"""Proposes the few ways to run a kernel's loops in vectors that are worth timing, the likeliest first."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from zyxc.compiler.cpu import transpose_kernel
from zyxc.compiler.cpu.access import gathers, is_scattered, plain_stride
from zyxc.compiler.cpu.core import Core
from zyxc.compiler.cpu.loop_kernel import LoopSchedule, leaves_memory_idle, unit_grid, with_inner
from zyxc.compiler.cpu.sort_kernel import NetworkSchedule, RadixSchedule, key_bits, network_grid
from zyxc.compiler.cpu.tasks import ONE_TASK
from zyxc.compiler.cpu.transpose_kernel import TransposeSchedule
from zyxc.compiler.cpu.turning import is_interleaved, short_step, turned_loads, turned_stores
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import (
    Symbol,
    bounds,
    product,
    stride,
    substitute,
    symbols,
    terms,
    typical,
)
from zyxc.compiler.kernel.description import Kernel, Kind, Load, Loops, indices
from zyxc.compiler.kernel.pieces import borders
from zyxc.compiler.kernel.work import body_cost, nbytes, points, volume
from zyxc.compiler.plan import ALIGNMENT

GATHER_PRICE = 64
SORT_PRICE = 64
FOLD_PRICE = 48
"""Its steps wait for each other, and all that follows waits for them."""
TURN_PRICE = 8
MOST_TURNED = {Kind.ROW: 128, Kind.SCAN: 4096}
"""Longer rows fill vectors of their own, except in a scan."""
LEAST_PIECE = 4096
MOST_UNROLLED_COST = 400
MOST_NETWORKED = 64
"""For each lane that it fills, a sorting network suits rows of about this many elements."""
STREAMING_BYTES = 4 << 20
"""A smaller output is better left in cache for its reader."""
UNCACHEABLE_BYTES = 32 << 20
"""A larger one is streamed without timing it, which is all that a plan can do for sizes that are not typical."""


def sort_schedules(kernel: Kernel, core: Core) -> list[NetworkSchedule | RadixSchedule]:
    row, ops = kernel.stores[0].loops, volume(kernel.outer + kernel.stores[0].loops) * SORT_PRICE
    # Wider digits save passes, but their buckets take longer to clear than a short row takes to sort.
    widths = [11, 8] if points(row) >= 1 << 13 and key_bits(kernel) > 16 else [8]
    radix = [RadixSchedule(bits, core.tasks(ops, 1, volume(kernel.outer))) for bits in widths]
    rows = max(reversed(kernel.outer), key=lambda loop: min(typical(loop.extent), 32), default=None)
    lanes = _fitted(core.vector_bytes // 8, rows) if rows else 1
    network = NetworkSchedule(rows, lanes, core.tasks(ops, 1, product(network_grid(kernel, rows, lanes))))
    if bounds(volume(row))[1] > 8 * lanes * MOST_NETWORKED:
        return [*radix]
    return [network, *radix] if points(row) <= lanes * MOST_NETWORKED else [*radix, network]


def map_schedules(kernel: Kernel, core: Core) -> list[LoopSchedule | TransposeSchedule]:
    plain, lanes = loop_schedules(kernel, core), core.lanes({value.dtype for value in kernel.values})
    if cut := _loop_to_cut(kernel, plain[0], lanes):
        plain.insert(int(plain[0].streaming != 0), replace(plain[0], cut=cut, streaming=0))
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
            ops = volume(kernel.outer) * (body_cost(kernel) + TURN_PRICE * len(turned))
            blocked = []
            for block in _blocks(kernel, rows, columns):
                tasks = core.tasks(
                    ops, lanes, product(transpose_kernel.unit_grid(kernel, rows, columns, block))
                )
                blocked.append(TransposeSchedule(rows, columns, turned, block, lanes, tasks))
            return [*blocked, plain[0]]
    return [*plain]


def _blocks(kernel: Kernel, rows: Symbol, columns: Symbol) -> list[tuple[int, int]]:
    """Small squares suit arrays in cache. A block that spans a short side reads or writes one unbroken run."""
    squares = [(32, 32), (64, 64)] if nbytes(kernel.outputs) < 2 * STREAMING_BYTES else [(64, 64), (32, 32)]
    if typical(columns.extent) <= 128 < typical(rows.extent):
        return [(16, 128), *squares]
    if typical(rows.extent) <= 128 < typical(columns.extent):
        return [(128, 16), *squares]
    return squares


def _loop_to_cut(kernel: Kernel, schedule: LoopSchedule, lanes: int) -> Symbol | None:
    """The one with the most borders, if its pieces would be long enough to repay their code."""
    counts = {loop: len(borders(kernel, loop)) for loop in kernel.outer}
    loop = max(reversed(kernel.outer), key=counts.__getitem__, default=None)
    if loop is None or not counts[loop] or schedule.turned:
        return None
    run = points(kernel.outer[kernel.outer.index(loop) :])
    return loop if counts[loop] < min(run // lanes, points(kernel.outer) // LEAST_PIECE) else None


def loop_schedules(kernel: Kernel, core: Core) -> list[LoopSchedule]:
    native = core.lanes({value.dtype for value in kernel.values})
    inner = max((each.loops for each in kernel.passes), key=points)
    ops = volume(kernel.outer) * volume(inner) * body_cost(kernel)

    def price(way: _Way) -> float:
        return _price(kernel, inner, way, _fitted(native, way.loop))

    def schedule(way: _Way | None, lanes: int) -> LoopSchedule:
        loop, turned = way or (None, None)
        lanes = _fitted(lanes, loop) if loop else 1
        units = product(unit_grid(with_inner(kernel, turned), loop, lanes))
        return LoopSchedule(loop, lanes, core.tasks(ops, min(lanes, native), units), turned=turned)

    ranked = sorted(_ways(kernel, inner, native), key=price)
    if not ranked:
        return [schedule(None, 1)]
    best = ranked[0]
    found = [schedule(best, width) for width in _widths(kernel, best, native, core.threads)]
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
    everything = range(len(kernel.values))
    if best.loop in inner and any(leaves_memory_idle(kernel, each, everything) for each in kernel.passes):
        # It costs little unless stores already take all the bandwidth.
        rivals = found[: 2 * (max(map(typical, sizes)) >= STREAMING_BYTES)]
        found = [*(replace(each, prefetches=True) for each in found), *rivals]
    found += [schedule(other, native) for other in ranked[1:2] if price(other) < 2 * price(best)]
    if kernel.kind in (Kind.SCAN, Kind.SCATTER) and price(best) > body_cost(kernel) / 2:
        found.insert(0 if price(best) > body_cost(kernel) else len(found), schedule(None, 1))
    if found[0].tasks.wanted in range(2, 2 * core.threads + 1):
        found.append(replace(found[0], tasks=ONE_TASK))
    return list(dict.fromkeys(found))


class _Way(NamedTuple):
    """A loop to run in vectors, and a short one to turn, if any."""

    loop: Symbol
    turned: Symbol | None = None


def _ways(kernel: Kernel, inner: Loops, lanes: int) -> Iterator[_Way]:
    shares_rows = kernel.kind in (Kind.ROW, Kind.CONTRACTION) and not kernel.is_serial
    loops = [*(inner[-1:] if shares_rows else ()), *reversed(kernel.outer)]
    if kernel.kind is Kind.SCATTER:
        # Lanes must not meet in one place, so they may not differ in their index.
        loops = [
            loop for loop in loops if not any(loop in kernel.varies_with[i] for i in kernel.lookups.values())
        ]
    yield from (_Way(loop) for loop in loops if loop.extent != 1)
    if kernel.kind is Kind.MAP:
        short = [loop for loop in kernel.outer if bounds(loop.extent)[1] < lanes]
    elif kernel.kind in (Kind.ROW, Kind.SCAN) and len(inner) == 1:
        short = [loop for loop in inner if bounds(loop.extent)[1] <= MOST_TURNED[kernel.kind]]
    else:
        return
    for rows, along in itertools.product(reversed(kernel.outer), short):
        if typical(rows.extent) >= lanes and (
            turned_loads(kernel, rows, along, lanes) or turned_stores(kernel, rows, along, lanes)
        ):
            yield _Way(rows, along)


def _widths(kernel: Kernel, way: _Way, native: int, threads: int) -> list[int]:
    """Several vectors at once hide the latency of a reduction, and read longer runs of a column's rows."""
    if kernel.kind is Kind.MAP or way.turned:
        return [native]
    unrolls, extent = [4], typical(way.loop.extent)
    if way.loop in kernel.outer:
        wider = [n for n, each in ((16, 2), (8, 1)) if points(kernel.outer) >= n * native * each * threads]
        # Code grows with the width, and so does the time that it takes to build.
        short = [n for n in wider if n * body_cost(kernel) <= MOST_UNROLLED_COST]
        unrolls = [*short, 4] if short else [4, *wider[-1:]]
    return [*(n * native for n in unrolls if -extent % (n * native) <= extent // 4), native]


def _price(kernel: Kernel, inner: Loops, way: _Way, lanes: int) -> float:
    """Instructions for each point."""
    loop, turned = way
    extent = max(typical(loop.extent), 1)
    whole, vectors = extent // lanes, -(-extent // lanes)
    price = body_cost(kernel) + _access_price(kernel, inner, way, lanes)
    if turned:  # Rows that fill no vector are not turned.
        rest = (body_cost(kernel) + _access_price(kernel, inner, _Way(loop), lanes)) * (vectors - whole)
        return (price * whole + rest) / extent
    folds = sum(bool(each.reductions) for each in kernel.passes) if loop in inner else 0
    return price * vectors / extent + FOLD_PRICE * folds / max(points(inner), 1)


def _access_price(kernel: Kernel, inner: Loops, way: _Way, lanes: int) -> float:
    """Instructions for each vector, to reach the elements that are not side by side."""
    loop, along = way
    loads = turned_loads(kernel, loop, along, lanes) if along else []
    stores = turned_stores(kernel, loop, along, lanes) if along else []
    price = 0.0
    if along:
        length = max(typical(along.extent), 1)
        for index in (*(indices(kernel.values[id])[0] for id in loads), *(store.index for store in stores)):
            is_dense = is_interleaved(index, loop, along)
            price += length if is_dense else TURN_PRICE * (length + -length % lanes) / length
    for id in range(len(kernel.values)):
        if id not in loads and gathers(kernel, [id], loop, lanes):
            step = short_step(kernel, id, loop)
            price += len(kernel.passes) * (3 * abs(step) if step else GATHER_PRICE)
    scattered = (s for s in kernel.stores if s.loops == inner and is_scattered(s.index, loop, lanes))
    return price + GATHER_PRICE * sum(store not in stores for store in scattered)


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
