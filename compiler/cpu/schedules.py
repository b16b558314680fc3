"""Proposes the few schedules of a kernel that are worth timing on a CPU, the likeliest first."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod

from zyxc.compiler.cpu import loop_kernel, matmul_kernel
from zyxc.compiler.cpu.loop_kernel import LoopSchedule
from zyxc.compiler.cpu.matmul_kernel import Feed, TileSchedule
from zyxc.compiler.cpu.sort_kernel import SortSchedule
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Size, Symbol, fixed, index_symbol, stride, substitute, symbols, terms
from zyxc.compiler.kernel.description import Kernel, Kind, Load
from zyxc.compiler.kernel.packing import can_pack
from zyxc.compiler.kernel.work import body_cost, points
from zyxc.compiler.plan import ALIGNMENT
from zyxc.compiler.target import Target

TASK_INSTRUCTIONS = 6000
"""A task should hold at least this many vector instructions, or handing it over costs more than it saves."""
TASKS_PER_THREAD = 8
GATHER_PRICE = 16
STREAMING_BYTES = 4 << 20
BLOCK_BYTES = 384 << 10
"""Each operand's block takes at most this much of a core's second-level cache."""


@dataclass(frozen=True)
class Core:
    vector_bytes: int
    registers: int
    threads: int

    @classmethod
    def of(cls, target: Target) -> Core:
        if "avx512f" in target.features:
            return cls(64, 32, target.threads)
        if target.architecture == "aarch64":
            return cls(16, 32, target.threads)
        return cls(32 if "avx2" in target.features else 16, 16, target.threads)

    def lanes(self, dtypes: Iterable[DType]) -> int:
        return self.vector_bytes // (8 if DType.FLOAT64 in dtypes else 4)

    def tasks(self, instructions: float, units: int) -> int:
        most = min(units, int(instructions // TASK_INSTRUCTIONS), TASKS_PER_THREAD * self.threads)
        if self.threads == 1 or most < 2:
            return 1
        return most if most == units or most < self.threads else most - most % self.threads


def schedules(kernel: Kernel, core: Core) -> list[LoopSchedule | TileSchedule | SortSchedule]:
    if kernel.kind is Kind.SORT:
        rows, length = points(kernel.outer), points(kernel.stores[0].loops)
        return [SortSchedule(core.tasks(rows * length * length.bit_length() * GATHER_PRICE, rows))]
    if kernel.kind is not Kind.CONTRACTION:
        return [*_loop_schedules(kernel, core)]
    parts = kernel.contraction
    tiled = _tile_schedules(kernel, core)
    if min(points((parts.rows,)), points((parts.columns,))) > 2:
        return [*tiled]
    # A matrix times a vector uses each element once, so it may as well be a row of dot products.
    plain = _loop_schedules(kernel, core)[:2]
    is_dot = plain[0].vector_loop != parts.columns and tiled[0].right is not Feed.PREPARED
    return [*plain, *tiled] if is_dot or parts.columns.extent == 1 else [*tiled, *plain]


def _step(index: Size, loop: Symbol, lanes: int) -> Size | None:
    """How far `index` moves from lane to lane when `loop` runs in vectors."""
    lane = index_symbol("lane", lanes)
    return stride(
        substitute(index, {loop: index_symbol("block", loop.extent).expr * lanes + lane.expr}), lane
    )


def _gathers(kernel: Kernel, ids: Iterable[int], loop: Symbol, lanes: int) -> int:
    """How many of the loads among `ids` would fetch each lane from a place of its own."""
    loads = [(id, value) for id in ids if isinstance(value := kernel.values[id], Load)]
    return sum(
        _step(load.index, loop, lanes) not in (0, 1)
        or any(loop in kernel.varies_with[n] for n in kernel.needs[id])
        for id, load in loads
    )


def _loop_schedules(kernel: Kernel, core: Core) -> list[LoopSchedule]:
    native = core.lanes({value.dtype for value in kernel.values})
    inner = max((each.loops for each in kernel.passes), key=points)
    instructions = points(kernel.outer) * points(inner) * body_cost(kernel) / native

    def price(loop: Symbol) -> float:
        extent = fixed(loop.extent)
        lanes = min(native, _power_of_two_above(extent))
        scatters = sum(
            _step(store.index, loop, lanes) not in (0, 1) for store in kernel.stores if store.loops == inner
        )
        gathers = len(kernel.passes) * _gathers(kernel, range(len(kernel.values)), loop, lanes)
        work = body_cost(kernel) + GATHER_PRICE * (scatters + gathers)
        folding = 12 * len(kernel.passes) / points(inner) if loop in inner else 0
        return work * -(-extent // lanes) / extent + folding

    def schedule(loop: Symbol | None, lanes: int) -> LoopSchedule:
        lanes = min(lanes, _power_of_two_above(fixed(loop.extent))) if loop else 1
        units = prod(loop_kernel.unit_grid(kernel, loop, lanes))
        return LoopSchedule(loop, lanes, core.tasks(instructions, units))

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
    best, extent = ranked[0], fixed(ranked[0].extent)
    # Several vectors at once hide the latency of a reduction, and read longer runs of a column's rows.
    unrolls = [1] if kernel.kind is Kind.MAP else [4, 1] if best in inner else [4, 8, 1]
    unrolls = [u for u in unrolls if u == 1 or extent % (u * native) == 0 or extent >= 4 * u * native]
    found = [schedule(best, unroll * native) for unroll in unrolls]
    if _can_stream(kernel, found[0]):
        found.insert(1, replace(found[0], streaming=True))
    found += [schedule(other, native) for other in ranked[1:2] if price(other) < 2 * price(best)]
    if kernel.kind in (Kind.SCAN, Kind.SCATTER) and price(best) > body_cost(kernel) / 2:
        found.append(schedule(None, 1))
    if 1 < found[0].tasks <= 2 * core.threads:
        found.append(replace(found[0], tasks=1))
    return list(dict.fromkeys(found))


def _can_stream(kernel: Kernel, schedule: LoopSchedule) -> bool:
    """Whether the outputs are large, and each store of a vector fills cache lines."""
    loop = schedule.vector_loop
    for store in kernel.stores:
        dtype, elements, _ = kernel.outputs[store.output]
        if loop in symbols(store.index):
            others = terms(substitute(store.index, {loop: 0}))
            steps = [schedule.lanes, *(factor for _, factor in others)]
            is_large = fixed(elements) * dtype.itemsize >= STREAMING_BYTES
            is_aligned = all(step * dtype.itemsize % ALIGNMENT == 0 for step in steps)
            if store.scatter or stride(store.index, loop) != 1 or not (is_large and is_aligned):
                return False
    return any(loop in symbols(store.index) for store in kernel.stores)


def _tile_schedules(kernel: Kernel, core: Core) -> list[TileSchedule]:
    parts = kernel.contraction
    m, n, k = (fixed(loop.extent) for loop in (parts.rows, parts.columns, parts.depth))
    dtype = kernel.values[parts.total].dtype
    lanes = core.vector_bytes // max(dtype.itemsize, 4)
    lefts, rights = _left_feeds(kernel), _right_feeds(kernel, lanes)

    def cycles(tile: tuple[int, int]) -> float:
        """For one step of the depth, on a core that starts two multiply-adds and two loads in a cycle."""
        rows, vectors = tile
        each = max(rows * vectors / 2, (rows + vectors) / 2, 4) + (rows + 2 * vectors) / 32
        return -(-m // rows) * -(-n // (vectors * lanes)) * each

    def schedule(tile: tuple[int, int], left: Feed, right: Feed) -> TileSchedule:
        rows, vectors = tile
        columns, batch = vectors * lanes, points(parts.batch)
        depth = (
            _even_share(k, min(2048, BLOCK_BYTES // (columns * dtype.itemsize)), lanes) if k > lanes else k
        )
        depth = min(depth, k)
        chunk_rows = _even_share(m, max(64, min(256, 2 * BLOCK_BYTES // (depth * dtype.itemsize))), rows)
        panels = batch * -(-n // columns)
        while chunk_rows > 2 * rows and not _shares_evenly(panels * -(-m // chunk_rows), core.threads):
            chunk_rows = _even_share(m, chunk_rows - rows, rows)
        units = prod(matmul_kernel.unit_grid(kernel, chunk_rows, columns))
        tasks = core.tasks(batch * m * -(-n // lanes) * (k + body_cost(kernel)), units)
        if left is Feed.PACKED and units // -(-n // columns) < tasks:
            tasks = min(tasks, max(core.threads, units // -(-n // columns)))
        return TileSchedule(rows, vectors, lanes, chunk_rows, depth, left, right, tasks)

    tiles = [
        (rows, vectors)
        for vectors in range(1, min(8, -(-n // lanes)) + 1)
        for rows in range(1, min(m, 12) + 1)
        if (rows + 1) * vectors + 2 <= core.registers + (core.registers == 16)
    ]
    best_for_width = {vectors: (rows, vectors) for rows, vectors in sorted(tiles, key=cycles, reverse=True)}
    first, *others = sorted(best_for_width.values(), key=cycles)[:3]
    found = [schedule(first, lefts[0], rights[0])]
    found += [schedule(first, lefts[0], right) for right in rights[1:]]
    found += [schedule(tile, lefts[0], rights[0]) for tile in others if cycles(tile) < 1.15 * cycles(first)]
    found += [schedule(first, left, rights[0]) for left in lefts[1:]]
    return found


def _is_plain(kernel: Kernel, id: int, *loops: Symbol) -> bool:
    """Whether a value is just a load, at even steps of `loops`."""
    value = kernel.values[id]
    is_load = isinstance(value, Load) and not value.margins and not kernel.needs[id]
    return (
        is_load and isinstance(value, Load) and all(stride(value.index, loop) is not None for loop in loops)
    )


def _left_feeds(kernel: Kernel) -> list[Feed]:
    parts = kernel.contraction
    return [Feed.DIRECT] if _is_plain(kernel, parts.left, parts.depth) else [Feed.PACKED]


def _right_feeds(kernel: Kernel, lanes: int) -> list[Feed]:
    parts = kernel.contraction
    if can_pack(kernel):
        return [Feed.PREPARED]
    cone = kernel.cone([parts.right])
    if gathers := _gathers(kernel, cone, parts.columns, lanes):
        is_small = len(cone) <= 4  # Its code is written once for each lane.
        return [
            Feed.TURNED if is_small and _gathers(kernel, cone, parts.depth, lanes) < gathers else Feed.PACKED
        ]
    if not _is_plain(kernel, parts.right, parts.depth):
        return [Feed.PACKED]
    is_reused = points((parts.rows,)) > 16 and points((parts.columns,)) > 4 * lanes
    return [Feed.PACKED, Feed.DIRECT] if is_reused else [Feed.DIRECT, Feed.PACKED]


def _shares_evenly(units: int, threads: int) -> bool:
    return units % threads == 0 or units >= 8 * threads


def _even_share(total: int, most: int, multiple: int) -> int:
    """The size, a multiple of `multiple`, that cuts `total` into the fewest even pieces of about `most`."""
    pieces = -(-total // most)
    return -(-total // (pieces * multiple)) * multiple


def _power_of_two_above(extent: int) -> int:
    return 1 << (extent - 1).bit_length()
