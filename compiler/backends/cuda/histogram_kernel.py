"""Scatters that add many updates into few elements: each warp sums its share of them into bins of its own.

The bins are in shared memory. Lanes with the same bin add their updates up first, and then the warps' bins and the
blocks' are added in order. So there are no atomics on the results, and they have the same bits on every call.
"""

from __future__ import annotations

from dataclasses import dataclass

from zyxc.compiler.backends.cuda.emit import expressions
from zyxc.compiler.backends.cuda.emit.accumulators import combine, combiner
from zyxc.compiler.backends.cuda.emit.point import Point, unit_indices
from zyxc.compiler.backends.cuda.emit.split import BlockShare, GridSplit, Reader
from zyxc.compiler.backends.cuda.emit.teams import filling_split
from zyxc.compiler.backends.cuda.emit.writer import WARP, Writer
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Size, bounds, ceil_div, index_symbol
from zyxc.compiler.kernel.description import Kernel, Store
from zyxc.compiler.kernel.shares import even_share
from zyxc.compiler.kernel.work import points, volume

_BINS_BYTES = 32 << 10
_FEWEST_WARPS, _MOST_WARPS = 4, 32
_LOADS_IN_FLIGHT = 4
_LEAST_UPDATES = 1024

# A tree over the ranks of the peers: in each round those of odd rank hand their sums down, and leave.
_SUM_PEERS = """
template <class T, class Both> __device__ inline bool sum_peers(int key, T& term, Both both) {
  const unsigned peers = __match_any_sync(~0u, key), lane = threadIdx.x % 32;
  const int rank = __popc(peers & ((1u << lane) - 1));
  unsigned later = key < 0 ? 0 : peers & ~1u << lane;
  for (int round = 0; __any_sync(~0u, later); ++round) {
    const T other = __shfl_sync(~0u, term, later ? __ffs(later) - 1 : lane);
    if (later) term = both(term, other);
    later &= __ballot_sync(~0u, !(rank >> round & 1));
  }
  return key >= 0 && rank == 0;
}
"""


def histogram_schedules(kernel: Kernel) -> list[HistogramSchedule]:
    """None for a dtype whose every sum is rounded to half precision, since the order would then matter."""
    copy, scatter = kernel.stores
    dtype, length = kernel.outputs[0].dtype, volume(copy.loops)
    bins, updates = max(points(copy.loops), 1), points(scatter.loops)
    if scatter.scatter is not prims.SCATTER_ADD or dtype.is_half or updates < max(bins, _LEAST_UPDATES):
        return []
    room = _BINS_BYTES // dtype.itemsize
    # Each tile of bins reads all the updates, so a named length gets tiles for the most that it may be.
    tile = even_share(max(bounds(length)[1], 1), room // _FEWEST_WARPS)
    warps = max(_FEWEST_WARPS, min(room // tile, updates // _LEAST_UPDATES, _MOST_WARPS))
    # A block should have more updates than it has bins to clear and to sum.
    most_parts = updates // (warps * max(tile // 4, WARP * _LOADS_IN_FLIGHT))
    grid = filling_split(volume(kernel.outer) * ceil_div(length, tile), most_parts, blocks_each=1)
    return [HistogramSchedule(tile, warps, grid)]


@dataclass(frozen=True)
class HistogramSchedule:
    tile: int
    """How many bins a block has. It skips the updates of all others."""
    warps: int
    grid: GridSplit

    def __str__(self) -> str:
        return f"{self.warps} warps with {self.tile} bins each{self.grid}"

    @property
    def threads(self) -> int:
        return self.warps * WARP

    def generate(self, w: Writer) -> None:
        copy, scatter = w.kernel.stores
        dtype, length = w.kernel.outputs[0].dtype, volume(copy.loops)
        type, stretch = expressions.register_type(dtype), index_symbol("stretch", ceil_div(length, self.tile))
        bins = w.shared(type, dtype.itemsize, self.warps * self.tile, "bins")

        def store_partials(partials: str) -> None:
            with w.loop(self.tile, "threadIdx.x", self.threads) as bin:
                w.line(f"{partials}[{bin}] = {bins}[{bin}];")

        def sum_partials(read: Reader) -> None:
            self._gather(w, bins, dtype, share.parts, read)

        with self.grid.blocks(w, self._steps(scatter)) as share:
            point = Point(w).at(unit_indices(w, (*w.kernel.outer, stretch), share.unit))
            first = w.integer(f"{point.names[stretch]} * {self.tile}", "first")
            w.barrier_between_shares()
            with w.loop(self.warps * self.tile, "threadIdx.x", self.threads) as bin:
                w.line(f"{bins}[{bin}] = {_nothing(dtype)};")
            w.barrier()
            self._add_updates(point, scatter, share, f"({bins} + threadIdx.x / {WARP} * {self.tile})", first)
            w.barrier()
            self._sum_warps(w, bins, dtype, self.warps)
            with (
                share.combined(type, self.tile, store_partials, sum_partials),
                w.loop(self.tile, "threadIdx.x", self.threads) as bin,
                w.only_if(f"{first} + {bin} < {w.size(length)}"),
            ):
                element = point.at(unit_indices(w, copy.loops, w.integer(f"{first} + {bin}")))
                total = combine(prims.SUM, dtype, element.value(copy.value), f"{bins}[{bin}]")
                element.given({copy.value: w.let(type, total)}).store(copy)

    def _steps(self, scatter: Store) -> Size:
        return ceil_div(volume(scatter.loops), self.threads * _LOADS_IN_FLIGHT)

    def _add_updates(self, point: Point, scatter: Store, share: BlockShare, bins: str, first: str) -> None:
        w, dtype = point.w, point.w.kernel.outputs[0].dtype
        [lookup] = w.kernel.looked_up(scatter.index)
        type, stride = expressions.register_type(dtype), self.threads * _LOADS_IN_FLIGHT
        updates = w.size(volume(scatter.loops))
        w.helpers["sum_peers"] = _SUM_PEERS
        begin, end = share.steps(self._steps(scatter))
        with w.loop(end, begin, unroll=1) as step:
            loaded = []
            for slot in range(_LOADS_IN_FLIGHT):
                # One past the end repeats the last, so that no branch keeps the loads from overlapping.
                number = w.integer(f"{step} * {stride} + {slot * self.threads} + threadIdx.x")
                clamped = w.integer(f"{number} < {updates} ? {number} : {updates} - 1")
                update = point.at(unit_indices(w, scatter.loops, clamped)).computed([lookup, scatter.value])
                bin = w.integer(f"{update.known[lookup]} - {first}", "bin")
                key = w.let(
                    "int", f"{number} < {updates} && {bin} >= 0 && {bin} < {self.tile} ? {bin} : -1", "key"
                )
                loaded.append((key, w.variable(type, update.known[scatter.value], "term")))
            for key, term in loaded:
                with w.scope(f"if (sum_peers({key}, {term}, {combiner(prims.SUM, dtype)}))"):
                    w.line(f"{bins}[{key}] = {combine(prims.SUM, dtype, f'{bins}[{key}]', term)};")
                w.line("__syncwarp();")

    def _gather(self, w: Writer, bins: str, dtype: DType, parts: str, read: Reader) -> None:
        """Leaves the sums of all blocks in the first warp's bins. Threads that are left over share the parts."""
        groups = max(1, min(self.threads // self.tile, self.warps))
        with w.loop(groups * self.tile, "threadIdx.x", self.threads) as place:
            total = w.variable(expressions.register_type(dtype), _nothing(dtype), "total")
            with w.loop(parts, f"{place} / {self.tile}", groups, unroll=8) as part:
                w.line(f"{total} = {combine(prims.SUM, dtype, total, read(part, f'{place} % {self.tile}'))};")
            w.line(f"{bins}[{place}] = {total};")
        w.barrier()
        self._sum_warps(w, bins, dtype, groups)

    def _sum_warps(self, w: Writer, bins: str, dtype: DType, count: int) -> None:
        """Adds the bins of the first `count` warps into the first one's. Each thread has the bins that it stores."""
        with w.loop(self.tile, "threadIdx.x", self.threads) as bin, w.loop(count, 1) as warp:
            total = combine(prims.SUM, dtype, f"{bins}[{bin}]", f"{bins}[{warp} * {self.tile} + {bin}]")
            w.line(f"{bins}[{bin}] = {total};")


def _nothing(dtype: DType) -> str:
    """Adding it changes no value. For floats that is -0.0, since 0.0 would change -0.0."""
    return expressions.number(-0.0 if dtype.is_float else 0, dtype)
