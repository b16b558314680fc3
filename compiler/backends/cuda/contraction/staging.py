"""Shares a tile among a block's threads, so that neighbouring threads move neighbouring elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from zyxc.compiler.backends.cuda.contraction.tiles import Matrix
from zyxc.compiler.backends.cuda.emit.access import PACK_BYTES, SECTOR_BYTES, Access, packing
from zyxc.compiler.backends.cuda.emit.writer import Writer
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Symbol
from zyxc.compiler.kernel.description import Kernel
from zyxc.compiler.kernel.shares import is_ragged


class Span(NamedTuple):
    """The stretch of a loop that a tile covers. It starts on a multiple of its length."""

    loop: Symbol
    start: str
    length: int

    @property
    def is_whole(self) -> bool:
        return not is_ragged(self.loop, self.length)

    def holds(self, w: Writer, offset: str) -> str:
        return "true" if self.is_whole else f"{self.start} + {offset} < {w.size(self.loop.extent)}"

    def clamped(self, w: Writer, offset: str, lanes: int = 1) -> dict[Symbol, str]:
        index = w.integer(f"{self.start} + {offset}")
        if self.is_whole:
            return {self.loop: index}
        last = w.size(self.loop.extent - lanes)
        return {self.loop: f"{index} < {last} ? {index} : {last}"}


def staged_lanes(kernel: Kernel, accesses: Sequence[Access], loop: Symbol, length: int, dtype: DType) -> int:
    """The longest vector that divides a loop and a tile's length of it, and with which some access is packed."""
    for lanes in (16, 8, 4, 2):
        fits = lanes * dtype.itemsize <= PACK_BYTES and length % lanes == 0 and not is_ragged(loop, lanes)
        if fits and any(packing(kernel, a, loop, lanes) is not None for a in accesses):
            return lanes
    return 1


def place_in(w: Writer, matrix: Matrix, number: str, lanes: int, is_transposed: bool) -> tuple[str, str]:
    """The line and the step of the vector with that number. Vectors run along lines if their source `is_transposed`."""
    width, height = (matrix.lines, matrix.steps) if is_transposed else (matrix.steps, matrix.lines)
    if (
        is_transposed != matrix.is_transposed
        and width % (sector := SECTOR_BYTES // matrix.dtype.itemsize) == 0
    ):
        # Lanes along the source would all write to one bank, so they take only a sector of it at a time.
        across = sector // lanes
        slow = w.let("int", f"{number} / {across} % {height}")
        fast = w.let("int", f"{number} / {across * height} * {sector} + {number} % {across} * {lanes}")
        return (fast, slow) if is_transposed else (slow, fast)
    slow = w.let("int", f"{number} / {width // lanes}")
    fast = w.let("int", f"{number} % {width // lanes} * {lanes}")
    if width == 4 * lanes and lanes * matrix.dtype.itemsize == PACK_BYTES and height % 8 == 0:
        # Eight threads cover two rows. With a pitch of five packs, only rows four apart share no bank.
        slow = w.let("int", f"{slow} / 8 * 8 + {slow} % 2 * 4 + {slow} % 8 / 2")
    return (fast, slow) if is_transposed else (slow, fast)
