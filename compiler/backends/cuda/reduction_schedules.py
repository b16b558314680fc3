"""Chooses the teams and vectors that are worth timing for a kernel of reductions."""

from collections.abc import Sequence
from dataclasses import replace

from zyxc.compiler.backends.cuda.emit.access import (
    SECTOR_BYTES,
    bytes_along,
    in_memory_order,
    whole_lanes,
    widest_lanes,
)
from zyxc.compiler.backends.cuda.emit.teams import (
    BUSY_THREADS,
    SMALL_BLOCK,
    Teams,
    filling_split,
    is_worth_splitting,
)
from zyxc.compiler.backends.cuda.emit.writer import WARP, Schedule
from zyxc.compiler.backends.cuda.reduction_kernel import ReductionSchedule, kept_values
from zyxc.compiler.backends.cuda.window_kernel import window_schedules
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import ceil_div
from zyxc.compiler.kernel.description import Kernel, Loops
from zyxc.compiler.kernel.shares import is_ragged, power_of_two
from zyxc.compiler.kernel.work import points, volume

_STEPS = 4
"""A thread should have about this many loads in flight."""
_MOST_HELD_STEPS = 8
_MOST_HELD_REGISTERS = 64
_BLOCK_HELD_REGISTERS = 1 << 15
_SHORT_ROW = 16
_SECTOR_LANES = SECTOR_BYTES // DType.FLOAT32.itemsize
_BUSY_BLOCKS = 128
_THREAD_EACH = Teams(SMALL_BLOCK, 1, interleaved=True)


def reduction_schedules(kernel: Kernel) -> Sequence[Schedule]:
    """The last asks least of a device, for when the others do not fit."""
    outer = in_memory_order(kernel, kernel.outer)
    inner = next((each.loops for each in kernel.passes if each.loops), ())
    if kernel.is_serial:
        return [ReductionSchedule(outer, inner, _THREAD_EACH)]
    inner = in_memory_order(kernel, inner)
    across, along = (bytes_along(kernel, loops[-1]) if loops else -1 for loops in (outer, inner))
    if not inner or across > along or (across == along and points(inner) <= _SHORT_ROW):
        windows = _packed_window_schedules(kernel, outer, inner) or window_schedules(kernel, outer, inner)
        return [*windows, *_column_schedules(kernel, outer, inner)]
    return _row_schedules(kernel, outer, inner)


def _packed_window_schedules(kernel: Kernel, outer: Loops, inner: Loops) -> list[ReductionSchedule]:
    """A thread for each result, if each row of its window is one vector, as in a pool of 2 x 2."""
    if not inner or (lanes := whole_lanes(kernel, inner[-1])) == 1 or lanes != inner[-1].extent:
        return []
    return [ReductionSchedule(outer, inner, Teams.of_rows(1), lanes)] if points(inner) <= _SHORT_ROW else []


def _row_schedules(kernel: Kernel, outer: Loops, inner: Loops) -> list[ReductionSchedule]:
    lanes = (widest_lanes if len(inner) == 1 else whole_lanes)(kernel, inner[-1])
    vectors = ceil_div(points(inner), lanes)
    steps = max(1, min(_STEPS, points(outer) * vectors // BUSY_THREADS))
    # A team's step should take whole sectors. If its row is not made of those, a warp's should take whole rows.
    coalescing = min(vectors, WARP if is_ragged(inner[-1], _SECTOR_LANES) else _SECTOR_LANES // lanes)
    likeliest = power_of_two(max(ceil_div(vectors, steps), coalescing), 1024)
    sizes = [likeliest, max(likeliest // 4, 1), power_of_two(vectors, min(likeliest * 4, 1024))]
    if likeliest > WARP and vectors <= _MOST_HELD_STEPS * WARP:
        sizes.insert(0 if points(outer) * WARP >= BUSY_THREADS else 1, WARP)
    schedules = [_holding(kernel, ReductionSchedule(outer, inner, Teams.of_rows(n), lanes)) for n in sizes]
    modest = ReductionSchedule(outer, inner, Teams.of_rows(min(likeliest, 256)))
    return [*_split(kernel, schedules[0], replace(modest, lanes=lanes)), *schedules, modest]


def _column_schedules(kernel: Kernel, outer: Loops, inner: Loops) -> list[ReductionSchedule]:
    def schedule(lanes: int, most_teams: int) -> ReductionSchedule:
        vectors = max(points(outer) // lanes, 1)
        count = power_of_two(vectors, most_teams)
        most_threads = 1024 if lanes == 1 else 512
        size = power_of_two(min(points(inner) // _STEPS, BUSY_THREADS // vectors), most_threads // count)
        teams = _THREAD_EACH if size == 1 else Teams(count, max(size, WARP // count), True)
        return _holding(kernel, ReductionSchedule(outer, inner, teams, lanes))

    lanes = min(whole_lanes(kernel, outer[-1]), 4) if outer else 1
    shapes = [(lanes, WARP), (lanes, _SECTOR_LANES), (1, _SECTOR_LANES)]
    shapes.sort(key=lambda shape: -min(points(outer) // (shape[0] * shape[1]), _BUSY_BLOCKS))
    schedules = [schedule(*shape) for shape in shapes]
    split = _split(kernel, schedules[0], schedule(lanes, _SECTOR_LANES))
    return [*split, *schedules, ReductionSchedule(outer, inner, _THREAD_EACH)]


def _split(kernel: Kernel, likeliest: ReductionSchedule, basis: ReductionSchedule) -> list[ReductionSchedule]:
    """`basis` with its rows shared among blocks, if `likeliest` has too few and nothing else runs along a row."""
    sweeps = [each for each in kernel.passes if each.loops]
    if len(sweeps) != 1 or not sweeps[0].reductions or not is_worth_splitting(kernel, likeliest.grid.units):
        return []
    steps = points(basis.inner) // (basis.inner_lanes * basis.teams.size)
    parts = filling_split(basis.grid.units, ceil_div(steps, _STEPS)).typical_parts
    return [replace(basis, holds=False, parts=parts)] if parts > 1 else []


def _holding(kernel: Kernel, schedule: ReductionSchedule) -> ReductionSchedule:
    """The schedule with its row in registers, if that saves work and there is room."""
    inner = schedule.inner
    if not (inner and isinstance(volume(inner), int)) or is_ragged(inner[-1], schedule.inner_lanes):
        return schedule
    words = sum(ceil_div(kernel.values[id].dtype.itemsize, 4) for ids in kept_values(kernel) for id in ids)
    room = min(_MOST_HELD_REGISTERS, _BLOCK_HELD_REGISTERS // schedule.threads)
    needed = words * schedule.lanes * schedule.most_steps
    return replace(schedule, holds=schedule.most_steps <= _MOST_HELD_STEPS and 0 < needed <= room)
