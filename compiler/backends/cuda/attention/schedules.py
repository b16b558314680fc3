"""Picks the schedules of attention that are worth timing. The first has the largest tiles that fill a GPU."""

from collections.abc import Iterator
from dataclasses import replace

from zyxc.compiler.backends.cuda.attention.decoding_kernel import DecodingSchedule, Width, band_loops
from zyxc.compiler.backends.cuda.attention.grouped_queries import with_groups_as_rows
from zyxc.compiler.backends.cuda.attention.layout import (
    Tiling,
    distinct,
    mask_loads,
    sum_dtype_of,
    vector_lanes,
)
from zyxc.compiler.backends.cuda.attention.sweeps import SweepAhead
from zyxc.compiler.backends.cuda.attention.tiled_kernel import (
    TiledSchedule,
    block_loops,
    layouts,
    shared_bytes,
)
from zyxc.compiler.backends.cuda.contraction.operand_loads import OperandLoader
from zyxc.compiler.backends.cuda.contraction.schedules import (
    RESULT_BYTES,
    halvings,
    planned,
    tensor_core_dtype,
)
from zyxc.compiler.backends.cuda.contraction.tiles import FRAGMENT, ScalarTile, TensorTile, Tile
from zyxc.compiler.backends.cuda.emit.access import PACK_BYTES
from zyxc.compiler.backends.cuda.emit.split import GridSplit
from zyxc.compiler.backends.cuda.emit.writer import MOST_SHARED_BYTES, WARP, Schedule
from zyxc.compiler.backends.cuda.occupancy import (
    MULTIPROCESSORS,
    is_ampere_or_later,
    parts_that_fit,
    parts_to_fill,
)
from zyxc.compiler.backends.interface import Variant
from zyxc.compiler.ir.sizes import Size, bounds, ceil_div, fixed, typical
from zyxc.compiler.kernel.description import Kernel
from zyxc.compiler.kernel.shares import even_share, power_of_two
from zyxc.compiler.kernel.work import volume

_KEPT_LINES = (64, 32, 16)
_LONGEST_SLAB = 512
_MOST_STAGED = 8
"""Vectors that a thread holds in registers while it loads a tile ahead."""
_FEW_QUERIES = 8
_FEW_FOR_TENSOR_CORES = 4
"""More queries than this keep the ordinary cores too busy to read halves at the speed of memory."""
_QUERY_BYTES, _KEY_BYTES = 288, 128
"""Of a decoding thread's registers: for its queries and their sums, and for the keys and values that it loads."""
_MOST_KEYS, _MOST_LANES = 4, 8
_DECODING_WAVES = 3
"""A multiprocessor holds so many decoding blocks, and needs the loads of several to keep its memory busy."""
_LEAST_SHARED_STEPS = 4
"""Fewer take less time than to hand their results to another block."""
_LONG_CACHE = 8192
"""A cache grows, so a named length is planned for at this or at its limit, however short it typically is."""


def attention_variants(kernel: Kernel, architecture: str) -> list[Variant]:
    if kernel.attention.softmax and bounds(kernel.attention.rows.extent)[1] < _KEPT_LINES[0]:
        kernel = with_groups_as_rows(kernel)
    parts = kernel.attention
    # A gradient must round each score as the forward kernel did, so only the score's own operands decide this.
    on_tensor_cores = any(tensor_core_dtype(kernel, architecture, (p.left, p.right)) for p in parts.scores)
    tiled, decoding = _tiled(kernel, architecture, on_tensor_cores), _decoding(kernel)
    prefers_tiles = on_tensor_cores and bounds(parts.rows.extent)[1] > _FEW_FOR_TENSOR_CORES
    schedules: list[Schedule] = [*tiled, *decoding] if prefers_tiles else [*decoding, *tiled]
    return [Variant.of(kernel, schedule) for schedule in dict.fromkeys(schedules)]


def _grid(kernel: Kernel, units: Size, step: int, waves: int = 1) -> GridSplit:
    """Shares the columns, which a block takes `step` at a time, among enough blocks to fill so many waves."""
    length = kernel.attention.columns.extent
    steps = ceil_div(max(typical(length), min(bounds(length)[1], _LONG_CACHE)), step)
    parts = max(parts_to_fill(units), min(parts_that_fit(units, waves), steps // 2))
    return GridSplit(units, min(parts, steps) if steps >= _LEAST_SHARED_STEPS else 1)


def _decoding(kernel: Kernel) -> list[DecodingSchedule]:
    """There are none if totals are kept, since the gradient's tiles would round the scores in another way."""
    parts, itemsize = kernel.attention, sum_dtype_of(kernel).itemsize
    queries, keys, values = bounds(parts.rows.extent)[1], parts.scores[0].right, parts.results[0].right
    keeps_totals = any(parts.features not in store.loops for store in kernel.stores)
    if not parts.softmax or keeps_totals or not 0 < queries <= _FEW_QUERIES:
        return []
    operands = {parts.depth: keys, parts.features: values}
    if any(OperandLoader(kernel, id, parts.columns, loop).is_transposed for loop, id in operands.items()):
        return []
    lanes = {
        loop: min(vector_lanes(kernel, id, loop, fixed(loop.extent)), _MOST_LANES)
        for loop, id in operands.items()
    }
    team = power_of_two(max(fixed(loop.extent) // lanes[loop] for loop in lanes), WARP)
    depth, features = (Width(loop, lanes[loop], team) for loop in lanes)
    line_bytes = (depth.elements * len(parts.scores) + features.elements) * itemsize
    rows = even_share(queries, max(1, _QUERY_BYTES // (line_bytes + 2 * itemsize)))
    at_once = max(1, min(_MOST_KEYS, _KEY_BYTES // line_bytes))
    units = volume(band_loops(kernel, rows))
    whole = DecodingSchedule(rows, depth, features, at_once, GridSplit(units))
    return [*(replace(whole, grid=_grid(kernel, units, whole.step, n)) for n in (_DECODING_WAVES, 1)), whole]


def _tiled(kernel: Kernel, architecture: str, on_tensor_cores: bool) -> list[TiledSchedule]:
    parts = kernel.attention
    lines = max(map(planned, (parts.rows,) if parts.softmax else (parts.rows, parts.columns)))
    shrinking = []
    for kept in dict.fromkeys(max(FRAGMENT, power_of_two(lines, most)) for most in _KEPT_LINES):
        tilings = _tilings(kernel, kept, on_tensor_cores, is_ampere_or_later(architecture))
        if tiling := next((each for each in tilings if _fits(kernel, each)), None):
            shrinking.append(TiledSchedule(tiling, GridSplit(volume(block_loops(kernel, tiling)))))
    least = shrinking[-1]
    shrinking.append(replace(least, grid=_grid(kernel, least.grid.units, least.tiling.score_tile.columns)))
    counts = [each.grid.typical_blocks for each in shrinking]
    first = next(n for n, count in enumerate(counts) if count >= min(MULTIPROCESSORS, max(counts)))
    return [shrinking[n] for n in sorted(range(len(counts)), key=lambda n: abs(n - first))]


def _tilings(kernel: Kernel, kept: int, on_tensor_cores: bool, may_copy_ahead: bool) -> Iterator[Tiling]:
    """Those that keep this many lines. The first load ahead, and the others have ever shorter slabs."""
    parts, dtype = kernel.attention, sum_dtype_of(kernel)
    tiles = list(_tensor_tiles(kernel, kept) if on_tensor_cores else _scalar_tiles(kernel, kept))
    depth, masks = fixed(parts.depth.extent), mask_loads(kernel).values()
    slabs = list(halvings(_LONGEST_SLAB, FRAGMENT))
    choices = [(each, depth, True) for each in tiles] + [
        (each, n, False) for each in tiles[:1] for n in slabs
    ]
    # The eight threads of a row of scalar tiles read whole sectors of a float32 mask where it lies.
    is_coalesced = parts.softmax and not on_tensor_cores and all(load.dtype.itemsize >= 4 for load in masks)
    for stages_masks in (False,) if is_coalesced or not masks else (True, False):
        for (scores, results), longest, loads_ahead in choices:
            slab = even_share(depth, longest, scores.steps_at_once(dtype))
            yield Tiling(scores, results, slab, loads_ahead, stages_masks, may_copy_ahead)


def _tensor_tiles(kernel: Kernel, kept: int) -> Iterator[tuple[Tile, Tile]]:
    """Of the scores and of the results. A gradient has two of each, which leaves registers for fewer scores."""
    parts = kernel.attention
    features = even_share(fixed(parts.features.extent), 128, FRAGMENT)
    for swept in (64, 32) if parts.softmax else (32 if features <= 64 else 16,):
        scores = TensorTile(kept, swept, kept // FRAGMENT, 1, 1)
        yield scores, replace(scores, columns=features)


def _scalar_tiles(kernel: Kernel, kept: int) -> Iterator[tuple[Tile, Tile]]:
    parts, itemsize = kernel.attention, sum_dtype_of(kernel).itemsize
    scores, features = ScalarTile(kept, WARP, 16, 8, 1), fixed(parts.features.extent)
    in_runs = all(OperandLoader(kernel, p.right, parts.features, p.over).is_transposed for p in parts.results)
    run = power_of_two(ceil_div(features, scores.across), PACK_BYTES // itemsize) if in_runs else 1
    each = RESULT_BYTES // itemsize // scores.share[0] // (1 if parts.softmax else 2)
    widest = min(each * scores.across, 512 // itemsize)
    # Fewer lines are better than computing the scores for each part of the features.
    if kept == FRAGMENT or widest >= min(features, 512 // itemsize):
        columns = even_share(features, widest, scores.across * run)
        yield scores, replace(scores, columns=columns, runs=(1, run))


def _fits(kernel: Kernel, tiling: Tiling) -> bool:
    if shared_bytes(kernel, tiling) > MOST_SHARED_BYTES:
        return False
    return not tiling.loads_ahead or all(
        SweepAhead.suits(layout)
        and all(
            loader.copies_ahead(matrix) or loader.slots(matrix, tiling.score_tile.threads) <= _MOST_STAGED
            for loader, matrix in distinct(layout.swept.values())
        )
        for layout in layouts(kernel, tiling)
    )
