"""Orders a product's schedules by a model of a multiprocessor, and chooses how many blocks share each tile.

The model only decides what is timed first, and what is used where there is no GPU to time it on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from zyxc.compiler.backends.cuda.contraction.matmul_kernel import MatmulSchedule
from zyxc.compiler.backends.cuda.contraction.tiles import sum_dtype
from zyxc.compiler.backends.cuda.emit.writer import MOST_SHARED_BYTES
from zyxc.compiler.backends.cuda.occupancy import H100, MULTIPROCESSORS, parts_that_fit, parts_to_fill
from zyxc.compiler.ir.sizes import ceil_div

_MULTIPLIES, _BYTES = H100.flops_a_microsecond / 2 / MULTIPROCESSORS, 4e4
"""That one multiprocessor does in float32, and gets from the second level of cache, in a microsecond."""
_SPEEDUPS = {1: 2, 2: 8, 4: 1, 8: 0.5}
"""By the size of an operand's elements."""
_MULTIPLIES_FOR_A_READ = 3
"""A thread that does fewer for each operand that it reads from shared memory waits for that memory."""
_LATENCY = 0.5
"""The microseconds of a load from global memory."""
_RESIDENT = 2
"""Blocks on a multiprocessor, whose waits overlap."""
_WORTH_A_WAVE = 1.0
"""With microseconds of work for a whole GPU beyond this, a schedule that leaves part of it idle comes last."""
_MOST_WORKSPACE_BYTES = 4 << 20


def quickest_first(schedules: Sequence[MatmulSchedule], depth: int) -> list[MatmulSchedule]:
    """Each with its best number of blocks. One that keeps a tile in one block comes second at the latest."""
    least = min(x.grid.typical_blocks * _busy(x, depth) for x in schedules) / MULTIPROCESSORS

    def rank(schedule: MatmulSchedule) -> tuple[bool, float]:
        is_idle = least > _WORTH_A_WAVE and schedule.grid.typical_blocks < MULTIPROCESSORS
        return is_idle, _microseconds(schedule, depth)

    first, *others = sorted((min(_shared(x, depth), key=rank) for x in schedules), key=rank)
    whole = min(schedules, key=lambda schedule: _microseconds(schedule, depth))
    return list(dict.fromkeys([first, whole, *others]))


def _shared(schedule: MatmulSchedule, depth: int) -> Iterator[MatmulSchedule]:
    """The schedule itself, and with as many blocks for each tile as fill one wave, or two."""
    yield schedule
    tiles, slabs = schedule.grid.units, ceil_div(depth, schedule.left.steps)
    for parts in (min(parts_to_fill(tiles), slabs), min(parts_that_fit(tiles, _RESIDENT), slabs)):
        shared = replace(schedule, grid=replace(schedule.grid, typical_parts=max(parts, 1)))
        workspace = shared.grid.most_shared[1] * _sums_bytes(schedule)
        if workspace <= _MOST_WORKSPACE_BYTES and shared.partial_bytes <= MOST_SHARED_BYTES:
            yield shared


def _microseconds(schedule: MatmulSchedule, depth: int) -> float:
    parts, blocks = schedule.grid.typical_parts, schedule.grid.typical_blocks
    slabs = ceil_div(ceil_div(depth, schedule.left.steps), parts)
    busy = ceil_div(blocks, MULTIPROCESSORS) * _busy(schedule, slabs * schedule.left.steps)
    waiting = ceil_div(blocks, _RESIDENT * MULTIPROCESSORS) * ceil_div(slabs, schedule.stages - 1) * _LATENCY
    # The last block alone reads all the parts, after a store, a fence and an atomic.
    combining = 3 * _LATENCY + parts * _sums_bytes(schedule) / _BYTES if parts > 1 else 0
    return max(busy, waiting) + min(busy, waiting) / 2 + combining


def _busy(schedule: MatmulSchedule, steps: int) -> float:
    """The microseconds for which so many steps of one tile keep a multiprocessor at work."""
    tile, itemsize = schedule.tile, schedule.left.dtype.itemsize
    rows, columns = tile.share
    efficiency = min(1, rows * columns / (rows + columns) / _MULTIPLIES_FOR_A_READ)
    multiplying = tile.rows * tile.columns / (_MULTIPLIES * _SPEEDUPS[itemsize] * efficiency)
    return steps * max(multiplying, (tile.rows + tile.columns) * itemsize / _BYTES)


def _sums_bytes(schedule: MatmulSchedule) -> int:
    return schedule.tile.rows * schedule.tile.columns * sum_dtype(schedule.left.dtype).itemsize
