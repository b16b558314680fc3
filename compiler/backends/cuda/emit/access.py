"""Says how a kernel moves through memory along one of its loops."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import (
    Expr,
    Size,
    Symbol,
    ceil_div,
    index_symbol,
    product,
    stride,
    substitute,
    symbols,
    terms,
    typical,
)
from zyxc.compiler.kernel.description import Kernel, Load, Loops, Store
from zyxc.compiler.kernel.shares import is_ragged

PACK_BYTES = 16
SECTOR_BYTES = 32
"""The least that global memory delivers."""
_MOST_ASKED_AGAIN = 0.1


@dataclass(frozen=True)
class Access:
    dtype: DType
    index: Size
    predicates: tuple[Size, ...] = ()

    @classmethod
    def reading(cls, load: Load) -> Access:
        return cls(load.dtype, load.index, load.predicates)

    @classmethod
    def writing(cls, kernel: Kernel, store: Store) -> Access:
        return cls(kernel.outputs[store.output].dtype, store.index)

    @property
    def nbytes(self) -> int:
        """Roughly how many it moves in all."""
        elements = product(s.extent for s in symbols(self.index) if s.typical is None)
        return self.dtype.itemsize * typical(elements)


def accesses(kernel: Kernel) -> Iterator[Access]:
    yield from map(Access.reading, kernel.loads.values())
    yield from (Access.writing(kernel, store) for store in kernel.stores)


def packing(kernel: Kernel, access: Access, loop: Symbol, lanes: int) -> tuple[Size, ...] | None:
    """None unless a vector's elements lie side by side, and are all inside or all outside their predicates.

    Otherwise the named sizes that must be multiples of `lanes`, for every vector to start on such a multiple.
    """
    if any(loop in kernel.varies_with[id] for id in kernel.looked_up(access.index, *access.predicates)):
        return None
    return _packing(access.index, access.predicates, loop, lanes)


def widest_lanes(kernel: Kernel, loop: Symbol) -> int:
    """The most lanes along `loop` with which nearly all bytes move in packs, none longer than `PACK_BYTES`.

    Where a vector's elements move one by one, a warp asks for each sector once for each lane.
    """
    for lanes in (16, 8, 4, 2):
        packed = [each for each in accesses(kernel) if packing(kernel, each, loop, lanes) is not None]
        along = bytes_along(kernel, loop)
        asked_again = (along - sum(each.nbytes for each in packed)) * (lanes - 1)
        is_worth = asked_again <= _MOST_ASKED_AGAIN * along and lanes <= typical(loop.extent)
        if packed and is_worth and all(lanes * each.dtype.itemsize <= PACK_BYTES for each in packed):
            return lanes
    return 1


def whole_lanes(kernel: Kernel, loop: Symbol) -> int:
    """As `widest_lanes`, but no vector may hang over the end."""
    lanes = widest_lanes(kernel, loop)
    while is_ragged(loop, lanes):
        lanes //= 2
    return lanes


def runs_along(index: Size, loop: Symbol) -> bool:
    """Whether most steps of `loop` lead to a neighbouring element."""
    if (step := stride(index, loop)) is None:
        start = {symbol: 0 for symbol in symbols(index) if symbol.typical is None}
        step = substitute(index, {**start, loop: 1}) - substitute(index, start)
    return step in (-1, 1, 2)


def in_memory_order(kernel: Kernel, loops: Loops) -> Loops:
    """The loops, with the one last along which most bytes lie side by side."""
    if not loops:
        return loops
    last = max(reversed(loops), key=lambda loop: bytes_along(kernel, loop))
    return (*(loop for loop in loops if loop != last), last)


def bytes_along(kernel: Kernel, loop: Symbol) -> int:
    return sum(access.nbytes for access in accesses(kernel) if runs_along(access.index, loop))


@lru_cache(maxsize=1 << 12)
def _packing(index: Size, predicates: tuple[Size, ...], loop: Symbol, lanes: int) -> tuple[Size, ...] | None:
    vector, lane = index_symbol("vector", ceil_div(loop.extent, lanes)), index_symbol("lane", lanes)
    split = {loop: vector.expr * lanes + lane.expr}
    index = substitute(index, split)
    if stride(index, lane) != 1 or any(lane in symbols(substitute(m, split) // lanes) for m in predicates):
        return None
    multiples = []
    for monomial, factor in terms(index - lane.expr):
        if factor % lanes:
            atoms = (Expr((((atom,), 1),)) for atom in monomial)
            named = product(a for a in atoms if all(s.typical is not None for s in a.symbols))
            if named == 1:
                return None
            multiples.append(named * factor)
    return tuple(multiples)
