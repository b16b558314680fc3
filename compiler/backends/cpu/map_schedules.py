"""Proposes the ways to run a map: as any other loops, cut into pieces, or in blocks that are transposed."""

from dataclasses import replace

from zyxc.compiler.backends.cpu.core import Core
from zyxc.compiler.backends.cpu.emit.tasks import count_units
from zyxc.compiler.backends.cpu.emit.transpose import transposed_loads
from zyxc.compiler.backends.cpu.loop_kernel import LoopSchedule
from zyxc.compiler.backends.cpu.loop_schedules import STREAMING_BYTES, TRANSPOSE_PRICE, loop_schedules
from zyxc.compiler.backends.cpu.transpose_kernel import TransposeSchedule
from zyxc.compiler.ir.sizes import Symbol, stride, typical
from zyxc.compiler.kernel.description import Kernel
from zyxc.compiler.kernel.pieces import borders
from zyxc.compiler.kernel.work import body_cost, nbytes, points, volume

LEAST_PIECE = 4096


def map_schedules(kernel: Kernel, core: Core) -> list[LoopSchedule | TransposeSchedule]:
    plain, lanes = loop_schedules(kernel, core), core.lanes({value.dtype for value in kernel.values})
    if cut := _loop_to_cut(kernel, plain[0], lanes):
        plain.insert(int(plain[0].streaming != 0), replace(plain[0], cut=cut, streaming=0))
    blocked = _transpose_schedules(kernel, core, lanes)
    return [*blocked, plain[0]] if blocked else [*plain]


def _transpose_schedules(kernel: Kernel, core: Core, lanes: int) -> list[TransposeSchedule]:
    """If all stores run along one loop, and some loads that would have to be gathered there run along another."""
    long = [loop for loop in kernel.outer if typical(loop.extent) >= lanes // 2]
    columns = next((loop for loop in long if all(stride(s.index, loop) == 1 for s in kernel.stores)), None)
    if columns is None:
        return []
    found = []
    for rows in long:
        if transposed := tuple(transposed_loads(kernel, columns, rows, lanes)):
            ops = volume(kernel.outer) * (body_cost(kernel) + TRANSPOSE_PRICE * len(transposed))
            for block in _blocks(kernel, rows, columns):
                tasks = core.tasks(ops, lanes, count_units(kernel, {rows: block[0], columns: block[1]}))
                found.append(TransposeSchedule(rows, columns, transposed, block, lanes, tasks))
            break
    return found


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
    if loop is None or not counts[loop] or schedule.transposed:
        return None
    run = points(kernel.outer[kernel.outer.index(loop) :])
    return loop if counts[loop] < min(run // lanes, points(kernel.outer) // LEAST_PIECE) else None
