"""Reductions of windows that slide along memory, such as pools and depthwise convolutions with their channels first.

Read in place, a window's elements would be misaligned or strided across a warp. So a block first copies the stretch
of the array that a tile's windows cover into shared memory. Each thread then reduces whole windows from there.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

from zyxc.compiler.backends.cuda.emit import expressions
from zyxc.compiler.backends.cuda.emit.access import SECTOR_BYTES, Access
from zyxc.compiler.backends.cuda.emit.accumulators import Accumulator
from zyxc.compiler.backends.cuda.emit.point import Point, unit_indices
from zyxc.compiler.backends.cuda.emit.tiling import Tiling
from zyxc.compiler.backends.cuda.emit.writer import WARP, Writer
from zyxc.compiler.ir.sizes import Size, Symbol, ceil_div, stride, typical
from zyxc.compiler.kernel.description import Kernel, Loops
from zyxc.compiler.kernel.shares import even_share
from zyxc.compiler.kernel.work import points, volume

_MOST_TERMS = 128
_TILE_RESULTS = 1024
_LEAST_RESULTS = 1 << 17
"""Fewer would not give a tile to each multiprocessor."""
_MOST_STAGED_BYTES = 24 << 10
_MOST_COPIED = 1.5
"""The bytes that all blocks copy, over those of the array. Neighbouring tiles overlap."""


def window_schedules(kernel: Kernel, outer: Loops, inner: Loops) -> list[WindowSchedule]:
    sweeps = [each for each in kernel.passes if each.loops or each.reductions]
    is_window = len(sweeps) == 1 and inner and not sweeps[0].stores and points(inner) <= _MOST_TERMS
    loads = [id for id in kernel.loads if not kernel.varies_with[id].isdisjoint(inner)]
    if not (is_window and loads and isinstance(volume(inner), int) and points(outer) >= _LEAST_RESULTS):
        return []
    id = max(loads, key=lambda id: Access.reading(kernel.loads[id]).nbytes)
    load, tiling = kernel.loads[id], _tiling(outer, kernel.loads[id].index)
    strides = {loop: stride(load.index, loop) for loop in (*tiling.loops, *inner)}
    steps = {loop: step for loop, step in strides.items() if isinstance(step, int) and step >= 0}
    if (
        steps != strides
        or kernel.looked_up(load.index)
        or steps[outer[-1]] not in (1, 2)
        or steps[inner[-1]] != 1
    ):
        return []
    lengths = {loop: typical(loop.extent) for loop in inner} | tiling.side
    span = 1 + sum(step * (lengths[loop] - 1) for loop, step in steps.items())
    copied = span * ceil_div(points(outer), tiling.elements)
    is_compact = copied <= _MOST_COPIED * typical(kernel.inputs[load.operand].elements)
    fits = span * load.dtype.itemsize <= _MOST_STAGED_BYTES
    return [WindowSchedule(tiling, inner, id, span, steps[outer[-1]] == 2)] if is_compact and fits else []


def _tiling(outer: Loops, index: Size) -> Tiling:
    """The last loop and then those of the shortest strides, each whole, until one is too long and is shared evenly."""

    def distance(loop: Symbol) -> float:
        return inf if (step := stride(index, loop)) is None else abs(typical(step))

    sides: dict[Symbol, int] = {}
    room = _TILE_RESULTS
    for loop in (outer[-1], *sorted(outer[:-1], key=distance)):
        if room > 1:
            sides = {loop: even_share(typical(loop.extent), room), **sides}
            room = room // sides[loop] if sides[loop] == loop.extent else 1
    return Tiling(tuple(sides), tuple(sides.values()))


@dataclass(frozen=True)
class WindowSchedule:
    tiling: Tiling
    inner: Loops
    staged: int
    """The load that goes through shared memory."""
    span: int
    """From the first element that a tile reads of it to the last."""
    is_skewed: bool
    """Whether a gap follows every 32 elements, which puts every second element in a bank of its own."""

    def __str__(self) -> str:
        return f"{self.threads} threads, windows of {self.tiling} in shared memory"

    @property
    def threads(self) -> int:
        return self.tiling.threads

    def generate(self, w: Writer) -> None:
        kernel, load, terms = w.kernel, w.kernel.loads[self.staged], points(self.inner)
        with self.tiling.blocks(w) as corner:
            stretch, first = self._stage(corner.at(dict.fromkeys(self.inner, "0")))
            with self.tiling.points(corner, self.tiling.loops) as (result, _):
                totals = {id: Accumulator(w, reduction, terms) for id, reduction in kernel.reductions.items()}
                with w.loop(terms, unroll=terms) as term:
                    point = result.at(unit_indices(w, self.inner, term))
                    place = self._place(w.integer(f"{point.index(load.index)} - {first}"))
                    element = expressions.from_memory(f"{stretch}[{place}]", load.dtype)
                    point = point.given({self.staged: w.let(w.type_of(self.staged), element)})
                    for id, total in totals.items():
                        total.take([point.value(kernel.reductions[id].arg)], [term])
                result.given({id: total.result() for id, total in totals.items()}).vector().store(
                    *kernel.stores
                )

    def _stage(self, corner: Point) -> tuple[str, str]:
        """Gives the copy, and the index of its first element. That starts a sector, and may lie in the padding."""
        w, load = corner.w, corner.w.kernel.loads[self.staged]
        sector = SECTOR_BYTES // load.dtype.itemsize
        length, type = self.span + sector - 1, expressions.memory_type(load.dtype)
        stretch = w.shared(type, load.dtype.itemsize, length + length // WARP, "stretch")
        first = w.integer(f"{corner.index(load.index)} & -{sector}", "first")
        w.barrier_between_shares()
        with w.loop(length, "threadIdx.x", self.threads, unroll=8) as offset:
            index = w.integer(f"{first} + {offset}")
            is_inside = f"{index} >= 0 && {index} < {w.size(w.kernel.inputs[load.operand].elements)}"
            w.line(f"{stretch}[{self._place(offset)}] = {is_inside} ? in{load.operand}[{index}] : 0;")
        w.barrier()
        return stretch, first

    def _place(self, offset: str) -> str:
        return f"{offset} + ({offset} >> 5)" if self.is_skewed else offset
