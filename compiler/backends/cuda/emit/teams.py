"""Divides a block into teams of threads, each of which shares one point of a kernel's outer loops."""

from dataclasses import dataclass
from typing import NamedTuple

from zyxc.compiler.backends.cuda.emit.access import accesses
from zyxc.compiler.backends.cuda.emit.point import Point, Vector, unit_indices, units
from zyxc.compiler.backends.cuda.emit.split import GridSplit
from zyxc.compiler.backends.cuda.emit.writer import WARP, Writer
from zyxc.compiler.backends.cuda.occupancy import H100, MULTIPROCESSORS, parts_to_fill
from zyxc.compiler.ir.sizes import Size, ceil_div, typical
from zyxc.compiler.kernel.description import Kernel, Loops

BUSY_THREADS = 1 << 16
"""About how many threads keep a large GPU's memory busy."""
SMALL_BLOCK = 128
_SPLIT_MICROSECONDS = 4.0
"""An estimate, for a few round trips to the L2 cache."""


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

    def blocks(self, outer: Loops, lanes: int = 1) -> Size:
        """How many give a team to each vector of `outer`. `lanes` divides its last loop."""
        return ceil_div(units(outer, lanes), self.count)

    def assign(self, w: Writer, outer: Loops, block: str, lanes: int = 1) -> TeamThread:
        wanted = units(outer, lanes)
        team = w.integer(f"threadIdx.x / {1 if self.interleaved else self.size} % {self.count}", "team")
        member = w.integer(f"threadIdx.x / {self.spacing} % {self.size}", "member")
        unit, is_needed = w.integer(f"{block} * {self.count} + {team}"), None
        if wanted % self.count != 0:
            is_needed = w.let("bool", f"{unit} < {w.size(wanted)}", "needed")
            unit = w.integer(f"{is_needed} ? {unit} : {w.size(wanted - 1)}")
        point = Point(w).at(unit_indices(w, outer, unit, lanes))
        return TeamThread(point.vector_in(outer, lanes), team, member, is_needed)


def filling_split(blocks: Size, most_parts: int, blocks_each: int = 2) -> GridSplit:
    """If `blocks` leave multiprocessors idle, with the parts that give each of those `blocks_each`."""
    wanted = parts_to_fill(blocks, blocks_each) if typical(blocks) < MULTIPROCESSORS else 1
    return GridSplit(blocks, max(1, min(wanted, most_parts)))


def is_worth_splitting(kernel: Kernel, blocks: Size) -> bool:
    """Whether so few blocks take longer over the kernel's arrays than it costs to combine the results of more."""
    count, moved = typical(blocks), sum(access.nbytes for access in accesses(kernel))
    return count < MULTIPROCESSORS and H100.least_microseconds(count, moved, 0) > _SPLIT_MICROSECONDS
