"""Reshapes a kernel's loops so that its indices are simple: splits remove divisions, and merges lengthen loops."""

from collections.abc import Iterator
from itertools import pairwise

from zyxc.compiler.ir.sizes import Size, Symbol, divisions, index_symbol, stride, symbols
from zyxc.compiler.kernel.description import Kernel, Kind, Loops


def normalize_loops(kernel: Kernel) -> Kernel:
    while simpler := _split_one(kernel) or _merge_one(kernel):
        kernel = simpler
    return kernel


def _nests(kernel: Kernel) -> list[Loops]:
    """The runs of loops that may be reshaped. A matmul's own loops may not, nor one that `argmax` counts."""
    if kernel.kind is Kind.CONTRACTION:
        return [kernel.outer[:-2]]
    counts_steps = any(each.running or each.op.finds_position for each in kernel.reductions.values())
    if kernel.kind is Kind.ATTENTION or counts_steps:
        return [kernel.outer]
    return [kernel.outer, *dict.fromkeys(each.loops for each in kernel.passes)]


def _split_points(kernel: Kernel) -> Iterator[tuple[Symbol, Size]]:
    """Loops that stand in a division, each with the number of steps after which its quotient changes."""
    loops = [loop for nest in _nests(kernel) for loop in nest]
    for division in (atom for index in kernel.expressions for atom in divisions(index)):
        for loop in loops:
            step = stride(division.dividend, loop)
            if isinstance(step, int) and step != 0 and division.divisor % abs(step) == 0:
                period = division.divisor // abs(step)
                if period not in (1, loop.extent) and loop.extent % period == 0:
                    yield loop, period


def _split_one(kernel: Kernel) -> Kernel | None:
    for loop, period in _split_points(kernel):
        slow, fast = index_symbol(f"{loop}a", loop.extent // period), index_symbol(f"{loop}b", period)
        split = kernel.reindexed({loop: slow.expr * period + fast.expr}, {loop: (slow, fast)})
        if _divided_loops(split) <= _divided_loops(kernel):
            return split
    return None


def _divided_loops(kernel: Kernel) -> int:
    return sum(len(symbols(atom.dividend)) for index in kernel.expressions for atom in divisions(index))


def _merge_one(kernel: Kernel) -> Kernel | None:
    expressions = kernel.expressions

    def runs_on(index: Size, slow: Symbol, fast: Symbol) -> bool:
        step = stride(index, fast)
        return step is not None and stride(index, slow) == step * fast.extent

    for slow, fast in (pair for nest in _nests(kernel) for pair in pairwise(nest)):
        if all(runs_on(index, slow, fast) for index in expressions):
            both = index_symbol(slow.name, slow.extent * fast.extent)
            return kernel.reindexed({slow: 0, fast: both.expr}, {slow: (), fast: (both,)})
    return None
