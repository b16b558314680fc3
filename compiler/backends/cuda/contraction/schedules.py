"""Picks the tiles that are worth timing, for contractions and attention. The first is the largest that fills a GPU."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from zyxc.compiler.backends.cuda.attention_kernel import AttentionSchedule
from zyxc.compiler.backends.cuda.contraction.byte_dots import BYTES, ByteTile, byte_operands
from zyxc.compiler.backends.cuda.contraction.cublas import cublas_variant
from zyxc.compiler.backends.cuda.contraction.matmul_kernel import MatmulSchedule, operand_loaders, tile_loops
from zyxc.compiler.backends.cuda.contraction.operand_loads import common_half
from zyxc.compiler.backends.cuda.contraction.ranking import quickest_first
from zyxc.compiler.backends.cuda.contraction.tiles import (
    FRAGMENT,
    Matrix,
    ScalarTile,
    TensorTile,
    Tile,
    sum_dtype,
)
from zyxc.compiler.backends.cuda.emit.access import PACK_BYTES
from zyxc.compiler.backends.cuda.emit.split import GridSplit
from zyxc.compiler.backends.cuda.emit.writer import MOST_SHARED_BYTES, WARP, Schedule
from zyxc.compiler.backends.cuda.reduction_schedules import reduction_schedules
from zyxc.compiler.backends.interface import Variant
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Symbol, bounds, ceil_div, fixed, typical
from zyxc.compiler.kernel.description import Kernel
from zyxc.compiler.kernel.packing import SubKernel, can_pack, pack_right
from zyxc.compiler.kernel.shares import even_share, power_of_two
from zyxc.compiler.kernel.work import points, volume

_ENOUGH_BLOCKS = 96
"""Nearly as many as an A100 or an H100 has multiprocessors. To fill the rest is not worth a smaller tile."""
_FIRST_WITH_MMA = 80
_THREADS = 256
_SHAPES = ((128, 128), (128, 64), (64, 64), (32, 32), (16, 16), (8, 8))
_MOST_OFFERED = 4
_MOST_STAGES = 4
_SHORT_SLAB_BYTES = 64
"""Of a line. One more stage is not worth shorter slabs, which are a third padding and need more barriers."""
_MOST_SLOTS = 12
"""Loads that a thread has in flight. Each holds registers."""
_MOST_STEPS = 64
"""Of a slab, for one thread. Their code is unrolled."""
_DEEP = 8192
"""A float32 sum of more terms than this has two levels."""
_TINY = 1024
"""A product of no more multiplies than this is too little for a block."""
_FEW = 8
_RESULT_BYTES = 256
"""How much of a tile's results a thread may keep in registers."""

_S = TypeVar("_S")


def contraction_variants(kernel: Kernel, architecture: str) -> list[Variant]:
    """cuBLAS comes last, so that only a timing can choose it."""
    packer, main = _packed(kernel) or (None, SubKernel.whole(kernel))
    packers = (packer,) if packer else ()
    variants = [Variant(main, each, packers) for each in _contraction_schedules(main.kernel, architecture)]
    return [*variants, library] if (library := cublas_variant(kernel)) else variants


def _packed(kernel: Kernel) -> tuple[SubKernel, SubKernel] | None:
    """The kernel that prepares a frozen right operand and the one that then reads it, if that helps."""
    parts, right = kernel.contraction, operand_loaders(kernel)[1]
    if not can_pack(kernel) or (right.is_plain and not (right.is_transposed and byte_operands(kernel))):
        return None
    if kernel.values[kernel.uncast(parts.right)].dtype in BYTES:
        # Bytes stay bytes, and those of one column lie side by side, as `dp4a` takes them.
        return pack_right(kernel, 1, _planned(parts.depth))
    return pack_right(kernel, power_of_two(_planned(parts.columns), _SHAPES[0][1]))


def _contraction_schedules(kernel: Kernel, architecture: str) -> list[Schedule]:
    parts = kernel.contraction
    rows, columns, depth = map(_planned, (parts.rows, parts.columns, parts.depth))
    half = _half(kernel, architecture, (parts.left, parts.right)) if max(rows, columns) >= _FEW else None
    dtype, least = half or sum_dtype(kernel.values[parts.total].dtype), FRAGMENT if half else 1
    dtypes = byte_operands(kernel) or (dtype, dtype)
    shapes = [(max(least, power_of_two(rows, m)), max(least, power_of_two(columns, n))) for m, n in _SHAPES]
    copies_ahead = _generation(architecture) >= _FIRST_WITH_MMA
    tiled = [
        each for shape in dict.fromkeys(shapes) if (each := _matmul(kernel, dtypes, *shape, copies_ahead))
    ]

    # The plain loops of a reduction need no shared memory, and waste nothing on a tile's edges.
    plain = reduction_schedules(kernel)[:1]
    if rows * columns * depth <= _TINY or min(rows, columns) * depth <= WARP or not tiled:
        return [*plain, *tiled[:1]]
    return [*quickest_first(tiled, depth)[:_MOST_OFFERED], *(plain if min(rows, columns) <= 2 else ())]


def attention_variants(kernel: Kernel, architecture: str) -> list[Variant]:
    parts = kernel.attention
    rows, columns = _planned(parts.rows), _planned(parts.columns)
    lines = rows if parts.softmax else max(rows, columns)
    # Totals are kept for a gradient, whose scores must round as these did. Its weights are too wide for halves.
    is_inference = bool(parts.softmax) and all(parts.features in store.loops for store in kernel.stores)
    operands = (*(id for p in parts.scores for id in (p.left, p.right)), parts.results[0].right)
    half = _half(kernel, architecture, operands) if is_inference else None
    sizes = dict.fromkeys(max(FRAGMENT, power_of_two(lines, most)) for most in (64, 32, 16))
    found = [each for kept in sizes if (each := next(_attention(kernel, half, kept), None))]

    def blocks(schedule: AttentionSchedule) -> int:
        return points(kernel.outer) * ceil_div(lines, schedule.score_tile.rows)

    return [Variant.of(kernel, schedule) for schedule in _likeliest_first(found, blocks)]


def _likeliest_first(shrinking: list[_S], blocks: Callable[[_S], int]) -> list[_S]:
    counts = list(map(blocks, shrinking))
    first = next(n for n, count in enumerate(counts) if count >= min(_ENOUGH_BLOCKS, max(counts)))
    return [shrinking[n] for n in sorted(range(len(counts)), key=lambda n: abs(n - first))[:_MOST_OFFERED]]


def _planned(loop: Symbol) -> int:
    """The extent to choose tiles for. One that is named may well be more than its typical 0 or 1."""
    return max(typical(loop.extent), min(bounds(loop.extent)[1], _FEW), 1)


def _half(kernel: Kernel, architecture: str, operands: Iterable[int]) -> DType | None:
    """The dtype in which tensor cores can take these operands, if there is one."""
    return common_half(kernel, operands) if _generation(architecture) >= _FIRST_WITH_MMA else None


def _generation(architecture: str) -> int:
    return int("".join(filter(str.isdigit, architecture)))


def _matmul(
    kernel: Kernel, dtypes: tuple[DType, DType], rows: int, columns: int, copies_ahead: bool
) -> MatmulSchedule | None:
    """With the most splits, and then the longest slabs, that registers and shared memory hold."""
    (left, right), depth = operand_loaders(kernel, copies_ahead), kernel.contraction.depth
    dtype, sums = dtypes[0], sum_dtype(dtypes[0])
    # With fewer lines, a warp holds so many splits that they would meet in the banks of a transposed matrix.
    transposed = [
        x.is_transposed and dtype not in BYTES and n >= _FEW for x, n in ((left, rows), (right, columns))
    ]
    tile = _tile(dtype, rows, columns, transposed)
    grid = GridSplit(volume(tile_loops(kernel, tile)))
    at_once, longest = tile.steps_at_once(dtype), power_of_two(_planned(depth), _THREADS * PACK_BYTES)
    for splits in _halvings(max(1, min(_THREADS // tile.threads, longest // at_once))):
        is_deep = sums is DType.FLOAT32 and bounds(depth.extent)[1] > _DEEP * splits
        if tile.share[0] * tile.share[1] * sums.itemsize * (1 + is_deep) > _RESULT_BYTES:
            return None
        for steps in _halvings(max(at_once, min(longest, _MOST_STEPS * splits)), splits * at_once):
            a = Matrix(dtypes[0], rows, steps, transposed[0])
            b = Matrix(dtypes[1], columns, steps, transposed[1])
            are_copied = left.copies_ahead(a), right.copies_ahead(b)
            schedule = MatmulSchedule(replace(tile, splits=splits), a, b, is_deep, grid, any(are_copied))
            stages = min(MOST_SHARED_BYTES // schedule.slab_bytes, _MOST_STAGES if all(are_copied) else 2)
            slots = left.slots(a, schedule.threads) + right.slots(b, schedule.threads)
            is_shortest = steps == splits * at_once
            is_ahead = stages > 2 or not all(are_copied) or steps * dtype.itemsize <= _SHORT_SLAB_BYTES
            if stages >= 2 and ((is_ahead and slots <= _MOST_SLOTS) or is_shortest):
                return replace(
                    schedule, stages=min(stages, ceil_div(max(bounds(depth.extent)[1], 1), steps) + 1)
                )
    return None


def _tile(dtype: DType, rows: int, columns: int, transposed: Iterable[bool]) -> Tile:
    if dtype.is_half:
        warps_down = 2 if rows == columns == 128 else ceil_div(rows, 32)
        return TensorTile(rows, columns, warps_down, ceil_div(columns, 32), 1)
    # Eight threads along the longer side read eight lines at once, which is what shared memory can deliver.
    longer, shorter = max(rows, columns), min(rows, columns)
    many = 16 if longer >= 64 else min(longer, 8)
    few = 16 if shorter >= 64 else ceil_div(shorter, 4)
    down, across = (many, few) if rows > columns else (few, many)
    if dtype in BYTES:
        return ByteTile(rows, columns, down, across, 1)
    pack = PACK_BYTES // dtype.itemsize
    shares = zip((rows // down, columns // across), transposed, strict=True)
    row_run, column_run = (min(share, pack) if is_transposed else 1 for share, is_transposed in shares)
    return ScalarTile(rows, columns, down, across, 1, (row_run, column_run))


def _attention(kernel: Kernel, half: DType | None, kept: int) -> Iterator[AttentionSchedule]:
    """Those that keep this many lines and fit, with the longest slabs first."""
    parts = kernel.attention
    dtype, features = half or kernel.values[parts.scores[0].total].dtype, fixed(parts.features.extent)
    scores: Tile
    results: Tile
    if half:
        scores = TensorTile(kept, 2 * WARP, kept // FRAGMENT, 1, 1)
        results = replace(scores, columns=even_share(features, 128, FRAGMENT))
    else:
        scores = ScalarTile(kept, WARP, 16, 8, 1)
        run = power_of_two(ceil_div(features, scores.across), PACK_BYTES // dtype.itemsize)
        each = _RESULT_BYTES // dtype.itemsize // scores.share[0] // (1 if parts.softmax else 2)
        widest = min(each * scores.across, 512 // dtype.itemsize)
        if kept > FRAGMENT and widest < min(features, 512 // dtype.itemsize):
            return  # Fewer lines are better than computing the scores for each part of the features.
        results = replace(scores, columns=even_share(features, widest, scores.across * run), runs=(1, run))
    totals_bytes = 2 * kept * dtype.widened.itemsize
    for longest in _halvings(1024 // dtype.itemsize, FRAGMENT):
        slab = even_share(fixed(parts.depth.extent), longest, scores.steps_at_once(dtype))
        schedule = AttentionSchedule(scores, results, dtype, slab)
        if schedule.shared_bytes(parts) + totals_bytes <= MOST_SHARED_BYTES:
            yield schedule


def _halvings(first: int, last: int = 1) -> Iterator[int]:
    while first >= last:
        yield first
        first //= 2
