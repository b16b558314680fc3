"""What the search needs of a back end."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.kernel.description import Kernel, Kind
from zyxc.compiler.kernel.packing import SubKernel
from zyxc.compiler.plan import KernelCode


@dataclass(frozen=True)
class Roofline:
    """The best that a device is expected to do, for each microsecond."""

    launch_microseconds: float
    bytes: float
    far_bytes: float
    """For an array of more than half of `cache_bytes`."""
    cache_bytes: int
    ops: float
    """Elements through a plain 32-bit instruction."""
    flops: float
    lanes: int
    kinds: frozenset[Kind]
    """The kinds of kernel that it has code for."""
    threads: int = 1
    """How many must have work to reach those rates."""
    columns: int = 1
    """How many results one thread takes at once, in a reduction down columns."""
    tile: int = 0
    """If set, a matmul packs no operand, but computes it anew for so many rows or columns of its result."""
    thin_rows: int = 0
    """A matmul or attention with no more rows than this reads its right operands in place, in either order."""
    has_stencils: bool = False
    """Whether a reduction over windows skips their padding without a test for each element."""
    half_speedup: float = 1.0
    """How much faster than `flops` a matmul is whose operands are both half precision."""
    integer_speedups: Mapping[tuple[DType, DType], float] = field(default_factory=dict)
    """Likewise for an int32 matmul that widens operands of these dtypes."""
    scaled_speedups: Mapping[int, float] = field(default_factory=dict)
    """And for a scaled matmul, by the bits of its weights."""

    def spills(self, nbytes: float) -> bool:
        """An array stays in cache only if that has room beside it for what is computed from it."""
        return 2 * nbytes > self.cache_bytes


@dataclass(frozen=True)
class Variant:
    """One way to run a kernel. Its `packers` run in the prepare stage, and each makes one more input."""

    main: SubKernel
    schedule: Hashable
    packers: tuple[SubKernel, ...] = ()

    @classmethod
    def of(cls, kernel: Kernel, schedule: Hashable) -> Variant:
        return cls(SubKernel.whole(kernel), schedule)


class UnfitError(Exception):
    """A variant does not suit its device. If it would run, though badly, `code` is the last resort."""

    def __init__(self, reason: str, code: KernelCode | None = None) -> None:
        super().__init__(reason)
        self.code = code


class CodeGenerator(Hashable, Protocol):
    """Its `repr` names all that decides the code of a variant."""

    @property
    def roofline(self) -> Roofline: ...

    def variants(self, kernel: Kernel) -> list[Variant]:
        """The ways worth timing, the likeliest first."""

    def build(self, variant: Variant, name: str) -> KernelCode:
        """May raise `UnfitError`."""
