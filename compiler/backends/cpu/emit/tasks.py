"""Shares a kernel's independent units of work among its tasks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from zyxc.compiler.backends.cpu.emit.emitter import Reg
from zyxc.compiler.backends.cpu.emit.point import Point
from zyxc.compiler.ir.sizes import Size, product, typical


class Tasks(NamedTuple):
    """There are `wanted` tasks, but at least one and at most `most`."""

    wanted: Size
    most: int

    def __str__(self) -> str:
        count = max(1, min(typical(self.wanted), self.most))
        return f"{count} task{'s' * (count > 1)}"


ONE_TASK = Tasks(1, 1)


class Unit(NamedTuple):
    coordinates: list[Reg]
    is_first: Reg
    """Whether it is the first of its task."""


@contextmanager
def each_unit(origin: Point, grid: Sequence[Size], tasks: Tasks) -> Iterator[Unit]:
    """Loops over this task's run of the points of `grid`, in row-major order."""
    f = origin.f
    units, count = origin.index(product(grid)), origin.index(tasks.wanted).at_most(tasks.most).at_least(1)
    start, stop = (task * units // count for task in (f.task, f.task + 1))
    extents = [origin.index(size).at_least(1) for size in grid]
    # The last long axis gets a loop of its own, so that small units do not each pay for all the divisions.
    slower = [axis for axis, size in enumerate(grid) if size != 1]
    fastest = slower.pop() if slower else None
    length = f.literal(1) if fastest is None else extents[fastest]
    with f.loop(start // length, stop.ceil_div(length)) as line:
        coordinates, rest, first = [f.literal(0)] * len(grid), line.index, line.index * length
        for axis in reversed(slower):
            coordinates[axis], rest = rest % extents[axis], rest // extents[axis]
        with f.loop((start - first).at_least(0), (stop - first).at_most(length)) as step:
            if fastest is not None:
                coordinates[fastest] = step.index
            yield Unit(coordinates, (first + step.index).equals(start))
