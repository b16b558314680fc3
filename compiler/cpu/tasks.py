"""Shares a kernel's independent units of work among its tasks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from zyxc.compiler.cpu.emitter import Reg
from zyxc.compiler.cpu.point import Point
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
    with f.loop(start, stop) as unit:
        coordinates, rest = [], unit.index
        for extent in (origin.index(size).at_least(1) for size in reversed(grid)):
            coordinates.append(rest % extent)
            rest = rest // extent
        yield Unit(coordinates[::-1], unit.index.equals(start))
