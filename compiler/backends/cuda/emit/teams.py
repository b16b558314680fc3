"""Divides a block into teams of threads, each of which shares one point of a kernel's outer loops."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from zyxc.compiler.backends.cuda.emit.point import Point, Vector, unit_indices, units
from zyxc.compiler.backends.cuda.emit.writer import WARP, Writer
from zyxc.compiler.ir.sizes import ceil_div
from zyxc.compiler.kernel.description import Loops

BUSY_THREADS = 1 << 16
"""About how many threads keep a large GPU's memory busy."""
SMALL_BLOCK = 128


class TeamThread(NamedTuple):
    """A thread's place. A team that is left over repeats the last point, so that it can join in barriers."""

    vector: Vector
    team: str
    member: str
    is_needed: str | None


@dataclass(frozen=True)
class Teams:
    """Both numbers are powers of two. Teams of more than a warp that are not `interleaved` have a block each."""

    count: int
    size: int
    interleaved: bool = False
    """Whether neighbouring threads belong to neighbouring teams, as suits columns."""

    @classmethod
    def of_rows(cls, size: int) -> "Teams":
        return cls(SMALL_BLOCK // size if size <= WARP else 1, size)

    def __str__(self) -> str:
        unit = "column" if self.interleaved else "row"
        return f"{self.count} {unit}{'s' * (self.count > 1)} x {self.size} threads"

    @property
    def threads(self) -> int:
        return self.count * self.size

    @property
    def spacing(self) -> int:
        """From one member's thread to the next one's."""
        return self.count if self.interleaved else 1

    @property
    def warps(self) -> int:
        """How many warps one team reaches over."""
        return 1 if self.size == 1 else ceil_div(self.size * self.spacing, WARP)

    @contextmanager
    def assign(self, w: Writer, outer: Loops, lanes: int = 1) -> Iterator[TeamThread]:
        """`lanes` divides the last loop."""
        wanted = units(outer, lanes)
        with w.blocks(ceil_div(wanted, self.count)) as block:
            team = w.integer(f"threadIdx.x / {1 if self.interleaved else self.size} % {self.count}", "team")
            member = w.integer(f"threadIdx.x / {self.spacing} % {self.size}", "member")
            unit, is_needed = w.integer(f"{block} * {self.count} + {team}"), None
            if wanted % self.count != 0:
                is_needed = w.let("bool", f"{unit} < {w.size(wanted)}", "needed")
                unit = w.integer(f"{is_needed} ? {unit} : {w.size(wanted - 1)}")
            point = Point(w).at(unit_indices(w, outer, unit, lanes))
            yield TeamThread(point.vector_in(outer, lanes), team, member, is_needed)
