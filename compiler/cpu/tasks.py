"""Shares a kernel's independent units of work among its tasks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import NamedTuple

from zyxc.compiler.cpu.emitter import Function, Reg


class Unit(NamedTuple):
    coordinates: list[Reg]
    is_first: Reg
    """Whether it is the first of its task."""


@contextmanager
def each_unit(f: Function, grid: Sequence[int], tasks: int) -> Iterator[Unit]:
    """Loops over this task's run of the points of `grid`, in row-major order."""
    share, extra = divmod(prod(grid), tasks)
    start, stop = (task * share + task.intrinsic("smin", extra) for task in (f.task, f.task + 1))
    with f.loop(start, stop) as unit:
        coordinates, rest = [], unit.index
        for extent in reversed(grid):
            coordinates.append(rest % extent if extent > 1 else f.literal(0))
            rest = rest // extent if extent > 1 else rest
        yield Unit(coordinates[::-1], unit.index.equals(start))
