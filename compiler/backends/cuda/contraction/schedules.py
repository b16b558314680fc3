"""Picks the tiles that are worth timing, for a contraction."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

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
from zyxc.compiler.backends.cuda.occupancy import is_ampere_or_later
from zyxc.compiler.backends.cuda.reduction_schedules import reduction_schedules
from zyxc.compiler.backends.interface import Variant
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Symbol, bounds, ceil_div, typical
from zyxc.compiler.kernel.description import Kernel
from zyxc.compiler.kernel.packing import SubKernel, can_pack, pack_right
from zyxc.compiler.kernel.shares import power_of_two
from zyxc.compiler.kernel.work import volume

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
RESULT_BYTES = 256
"""How much of a tile's results a thread may keep in registers."""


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
        return pack_right(kernel, 1, planned(parts.depth))
    return pack_right(kernel, power_of_two(planned(parts.columns), _SHAPES[0][1]))


def _contraction_schedules(kernel: Kernel, architecture: str) -> list[Schedule]:
    parts = kernel.contraction
    rows, columns, depth = map(planned, (parts.rows, parts.columns, parts.depth))
    half = (
        tensor_core_dtype(kernel, architecture, (parts.left, parts.right))
        if max(rows, columns) >= _FEW
        else None
    )
    dtype, least = half or sum_dtype(kernel.values[parts.total].dtype), FRAGMENT if half else 1
    dtypes = byte_operands(kernel) or (dtype, dtype)
    shapes = [(max(least, power_of_two(rows, m)), max(least, power_of_two(columns, n))) for m, n in _SHAPES]
    copies_ahead = is_ampere_or_later(architecture)
    tiled = [
        each for shape in dict.fromkeys(shapes) if (each := _matmul(kernel, dtypes, *shape, copies_ahead))
    ]

    # The plain loops of a reduction need no shared memory, and waste nothing on a tile's edges.
    plain = reduction_schedules(kernel)[:1]
    if rows * columns * depth <= _TINY or min(rows, columns) * depth <= WARP or not tiled:
        return [*plain, *tiled[:1]]
    return [*quickest_first(tiled, depth)[:_MOST_OFFERED], *(plain if min(rows, columns) <= 2 else ())]


def planned(loop: Symbol) -> int:
    """The extent to choose tiles for. One that is named may well be more than its typical 0 or 1."""
    return max(typical(loop.extent), min(bounds(loop.extent)[1], _FEW), 1)


def tensor_core_dtype(kernel: Kernel, architecture: str, operands: Iterable[int]) -> DType | None:
    """The dtype in which tensor cores can take these operands, if there is one."""
    return common_half(kernel, operands) if is_ampere_or_later(architecture) else None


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
    at_once, longest = tile.steps_at_once(dtype), power_of_two(planned(depth), _THREADS * PACK_BYTES)
    for splits in halvings(max(1, min(_THREADS // tile.threads, longest // at_once))):
        is_deep = sums is DType.FLOAT32 and bounds(depth.extent)[1] > _DEEP * splits
        if tile.share[0] * tile.share[1] * sums.itemsize * (1 + is_deep) > RESULT_BYTES:
            return None
        for steps in halvings(max(at_once, min(longest, _MOST_STEPS * splits)), splits * at_once):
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


def halvings(first: int, last: int = 1) -> Iterator[int]:
    while first >= last:
        yield first
        first //= 2
