"""The instructions that a contraction can multiply with. To add one, describe it here and list it in `MICROKERNELS`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from zyxc.compiler.backends.cpu.core import Core
from zyxc.compiler.backends.cpu.emit.emitter import Reg
from zyxc.compiler.backends.cpu.emit.scratch import Matrix
from zyxc.compiler.backends.cpu.math.elementary import multiply_add
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.kernel.description import Kernel

Accumulate: TypeAlias = Callable[[Reg, Reg, Reg], Reg]
"""Given the left factors, the right factors and a vector of sums: the sums with the products added."""


class Precondition(NamedTuple):
    """For an instruction that is wrong on some numbers. It is tested for each pair of packed blocks."""

    summarize: Callable[[Matrix, Reg, Reg, int], Reg]
    """Given a block, its rows, the vectors in a row and their lanes: what `holds` must know of it."""
    holds: Callable[[Reg, Reg], Reg]
    fallback: Accumulate


@dataclass(frozen=True, repr=False)
class Microkernel:
    name: str
    accumulate: Accumulate
    features: tuple[str, ...] = ()
    """LLVM's names for the CPU features that it needs."""
    left: DType | None = None
    right: DType | None = None
    sums: DType | None = None
    """The dtypes that it needs, if any. Its factors are then vectors of such numbers, as they lie in memory."""
    steps: int = 1
    """How many steps of the depth it adds to each sum. Their factors lie side by side, in the width of one sum."""
    precondition: Precondition | None = None

    def __repr__(self) -> str:
        return self.name

    def suits(self, kernel: Kernel, core: Core) -> bool:
        parts = kernel.contraction
        left, right = (kernel.values[kernel.uncast(id)].dtype for id in (parts.left, parts.right))
        return (
            core.features.issuperset(self.features)
            and self.sums in (None, kernel.values[parts.total].dtype)
            and _takes(self.left, left)
            and _takes(self.right, right)
            and parts.depth.extent % self.steps == 0
        )


def best_microkernel(kernel: Kernel, core: Core) -> Microkernel:
    return next(each for each in MICROKERNELS if each.suits(kernel, core))


def _takes(needed: DType | None, given: DType) -> bool:
    """Integers may be widened on their way to the instruction."""
    if needed and needed.is_integer and given.is_integer:
        return needed.lowest <= given.lowest and given.highest <= needed.highest
    return needed in (None, given)


# AVX-512's dot product of bfloat16 pairs treats subnormal operands and sums as zero, which no result may show.
# So a block that could meet a subnormal is multiplied in float32.

_LEAST_EXPONENT_SUM = 2 * (127 + 7) - 126
"""A number whose exponent field is at least e is a multiple of 2**(e - 127 - 7). If the operands' least fields add up
to this, then every product, and so every sum of them however rounded, is a multiple of the least normal number."""


def _add_bfloat16_pairs(left: Reg, right: Reg, sums: Reg) -> Reg:
    factors = [x.cast("bitcast", "bfloat") for x in (right, left)]
    name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * sums.lanes}"
    return sums.function.call(name, [sums, *factors], "float", sums.lanes)


def _add_widened_pairs(left: Reg, right: Reg, sums: Reg) -> Reg:
    left, right = left.reinterpret(32), right.reinterpret(32)
    for x, y in ((left & -0x10000, right & -0x10000), (left << 16, right << 16)):
        sums = multiply_add(x.cast("bitcast", "float"), y.cast("bitcast", "float"), sums)
    return sums


def _least_exponent(block: Matrix, rows: Reg, vectors: Reg, lanes: int) -> Reg:
    """The least exponent field among the numbers that are not zero, or one less."""
    f = rows.function
    with f.loop(0, rows, [f.literal(-1, "i16").stretch(lanes)]) as row:
        with f.loop(0, vectors, row.carried) as vector:
            # The shift drops the sign, and the subtraction makes zero the largest.
            size = (block.load(row.index, vector.index * lanes, lanes) << 1) - 1
            vector.carried = [vector.carried[0].intrinsic("umin", size)]
        row.carried = vector.carried
    [least] = row.carried
    return f.call(f"llvm.vector.reduce.umin.{least.mangled}", [least], "i16", 1).binary("lshr", 8)


def _meets_no_subnormal(left: Reg, right: Reg) -> Reg:
    return (left > 0) & (right > 0) & (left + right > _LEAST_EXPONENT_SUM - 1)


BFLOAT16_PAIRS = Microkernel(
    "vdpbf16ps",
    _add_bfloat16_pairs,
    features=("avx512bf16",),
    left=DType.BFLOAT16,
    right=DType.BFLOAT16,
    sums=DType.FLOAT32,
    steps=2,
    precondition=Precondition(_least_exponent, _meets_no_subnormal, _add_widened_pairs),
)
MULTIPLY_ADD = Microkernel("multiply-add", multiply_add)

MICROKERNELS = (BFLOAT16_PAIRS, MULTIPLY_ADD)
"""The quickest first. The last suits every contraction."""
