"""Fetches the next block of an operand a little at a time, while the arithmetic on this one hides the wait."""

from __future__ import annotations

from dataclasses import dataclass

from zyxc.compiler.backends.cpu.emit.access import plain_stride
from zyxc.compiler.backends.cpu.emit.blocks import Span
from zyxc.compiler.backends.cpu.emit.emitter import Reg
from zyxc.compiler.backends.cpu.emit.point import Point
from zyxc.compiler.ir.sizes import ceil_div, typical
from zyxc.compiler.plan import ALIGNMENT

MOST_LINES = 8
"""In one iteration. A loop that needs more is waiting for memory anyway, and the hardware sees its pattern."""
_FRACTION_BITS = 10


@dataclass(frozen=True)
class Prefetch:
    """A block of `runs` runs of `run_bytes`, which start `stride` bytes apart. Any address is safe."""

    start: Reg
    run_bytes: int
    runs: int = 1
    stride: Reg | int = 0

    @classmethod
    def of(cls, point: Point, id: int, first: Span, second: Span) -> Prefetch | None:
        """For a block of a value that is just a load, and is contiguous along one of the two spans."""
        kernel = point.kernel
        id = kernel.uncast(id)
        for along, across in ((first, second), (second, first)):
            step = plain_stride(kernel, id, across.loop)
            if step is not None and plain_stride(kernel, id, along.loop) == 1:
                load = kernel.loads[id]
                corner = point.at({span.loop: span.first for span in (along, across)})
                start, size = corner.address(load.operand, load.dtype, load.index)[0], load.dtype.itemsize
                run, runs = (min(span.length, typical(span.loop.extent)) for span in (along, across))
                if step == run:
                    return cls(start, runs * run * size)
                # Where a run starts inside a cache line, the block before it has fetched that line.
                return cls(start.offset("i8", ALIGNMENT - 1), run * size, runs, corner.index(step) * size)
        return None

    def fetch(self, iteration: Reg, iterations: int) -> None:
        """Fetches the share of the block that falls to one iteration of a loop."""
        run_lines = max(ceil_div(self.run_bytes, ALIGNMENT), 1)
        # Lines for each iteration, in fixed point.
        pace = ceil_div(min(self.runs * run_lines, MOST_LINES * iterations) << _FRACTION_BITS, iterations)
        first = iteration * pace >> _FRACTION_BITS
        for number in range(ceil_div(pace, 1 << _FRACTION_BITS)):
            line = first + number
            pointer = self.start.offset("i8", line * ALIGNMENT)
            if self.runs > 1:
                gap = line.like(self.stride) - run_lines * ALIGNMENT
                pointer = pointer.offset("i8", line // run_lines * gap)
            iteration.function.prefetch(pointer)
