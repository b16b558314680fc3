"""Proposes the few tilings of a contraction that are worth timing, the likeliest first."""

from collections.abc import Iterator
from math import inf, isqrt, lcm

from zyxc.compiler.backends.cpu.contraction import matmul_kernel
from zyxc.compiler.backends.cpu.contraction.dot_kernel import DotSchedule
from zyxc.compiler.backends.cpu.contraction.matmul_kernel import Feed, TileSchedule
from zyxc.compiler.backends.cpu.contraction.mirror_kernel import MirrorSchedule
from zyxc.compiler.backends.cpu.contraction.pair_kernel import PairSchedule
from zyxc.compiler.backends.cpu.contraction.tile_model import best_tiles, tuned_for
from zyxc.compiler.backends.cpu.contraction.tiles import Tile
from zyxc.compiler.backends.cpu.core import Core
from zyxc.compiler.backends.cpu.emit.access import gathers, plain_index, plain_stride, run_length
from zyxc.compiler.backends.cpu.loop_kernel import LoopSchedule
from zyxc.compiler.backends.cpu.loop_schedules import loop_schedules
from zyxc.compiler.ir.dtypes import DType
from zyxc.compiler.ir.sizes import Size, Symbol, bounds, ceil_div, product, round_up, typical
from zyxc.compiler.kernel.description import Apply, Kernel
from zyxc.compiler.kernel.packing import can_pack
from zyxc.compiler.kernel.shares import even_share, power_of_two
from zyxc.compiler.kernel.work import body_cost, op_cost, points, volume

BLOCK_BYTES = 384 << 10
"""An operand's block takes about this much of a core's second-level cache."""
MOST_BLOCK_DEPTH = 2048
LEAST_RUN = 192
CHUNK_ROWS = range(64, 257)
UNPREPARED_DEPTHS = ((2, 16), (16, 32), (48, 64), (160, 128), (inf, 256))
"""For at most so many rows, the depth of a block of a right operand that is not laid out in panels."""
TURNED_BLOCK_ELEMENTS = 96 << 10
"""If that is stored transposed, it is read in longer runs: as long as leave the left block about this large."""
TRANSPOSED_LEFT_DEPTH = 128
"""Each step of such a left operand is a run of its own too, and the runs of both compete for the cache's sets."""
MOST_MIRRORED_ROWS = 256
"""More rows repay the turning of the right operand."""
MIRRORED_CHUNK_ROWS = 768
READING_PRICE = 4
PACKING_PRICE = 10
TURNING_PRICE = 16
STRAGGLING = 0.06
"""Threads end this share of a unit apart."""
FEW_ROWS = 8
"""Up to here a product waits for its right operand's memory, and not for its arithmetic."""
MOST_DOT_ROWS = 24
MOST_UNPACKED_ROWS = 48
MOST_DOT_DEPTH = 1 << 15
"""A dot product's lanes add up all their terms in one run, which must not be so long that it loses accuracy."""


def contraction_schedules(kernel: Kernel, core: Core) -> list[LoopSchedule | TileSchedule | DotSchedule]:
    parts = kernel.contraction
    lanes = core.lanes([kernel.values[parts.total].dtype])
    m, n = points((parts.rows,)), tuned_for(parts.columns)
    tiled, dots = _tile_schedules(kernel, core, lanes), _dot_schedules(kernel, core, lanes)
    if min(bounds(parts.rows.extent)[1], bounds(parts.columns.extent)[1]) > 2:
        return [*dots, *tiled[:2]] if dots and (m <= FEW_ROWS or n <= lanes // 2) else [*tiled, *dots]
    # A matrix times a vector uses each element once, so it may as well be a row of dot products.
    plain = loop_schedules(kernel, core)[:2]
    is_dot = plain[0].vector_loop != parts.columns and tiled[0].right is not Feed.PREPARED
    if is_dot or parts.columns.extent == 1:
        return [*plain, *dots, *tiled[:1]] if min(m, n) == 1 else [*dots, *plain, *tiled[:1]]
    return [*tiled, *plain[:1]]


def _tile_schedules(kernel: Kernel, core: Core, lanes: int) -> list[TileSchedule]:
    parts = kernel.contraction
    m, n = tuned_for(parts.rows), tuned_for(parts.columns)
    lefts, rights = _left_feeds(kernel), _right_feeds(kernel, lanes)
    best, *close = best_tiles(core, lanes, m, n)
    found = [
        *(_blocked(kernel, core, best, lefts[0], right) for right in rights),
        *(_blocked(kernel, core, best, left, rights[0]) for left in lefts[1:]),
        *(_blocked(kernel, core, tile, lefts[0], rights[0]) for tile in close),
    ]
    if core.multiplies_pairs and m > FEW_ROWS // 2 and _has_pairs(kernel):
        right = Feed.PREPARED if Feed.PREPARED in rights else Feed.PACKED
        paired = [_blocked(kernel, core, tile, Feed.PACKED, right, PairSchedule) for tile in (best, *close)]
        return [*paired, found[0]] if m > FEW_ROWS else [*found, paired[0]]
    if mirrored := _mirror_schedules(kernel, core, lanes):
        is_full = m <= 2 * lanes or m > 0.9 * round_up(m, mirrored[0].tile.columns)
        return [*mirrored, found[0]] if is_full else [*found[:2], mirrored[0]]
    return found


def _has_pairs(kernel: Kernel) -> bool:
    parts = kernel.contraction
    sources = {kernel.values[kernel.uncast(id)].dtype for id in (parts.left, parts.right)}
    is_single = kernel.values[parts.total].dtype is DType.FLOAT32
    return sources == {DType.BFLOAT16} and is_single and parts.depth.extent % 2 == 0


def _mirror_schedules(kernel: Kernel, core: Core, lanes: int) -> list[TileSchedule]:
    parts = MirrorSchedule.parts(kernel)
    m, n, deepest = tuned_for(parts.rows), tuned_for(parts.columns), bounds(parts.depth.extent)[1]
    along, across = (plain_stride(kernel, parts.left, loop) for loop in (parts.depth, parts.rows))
    # It turns the results and the other operand in place of this one, so those must be the fewer.
    most = min(m // 2, typical(parts.depth.extent) // 2, MOST_MIRRORED_ROWS)
    if along != 1 or across is None or can_pack(kernel) or not lanes // 4 < n <= most:
        return []
    # A tile has no narrower form, which a named size that turns out small would need.
    if n - bounds(parts.columns.extent)[0] > 2 * lanes:
        return []

    def schedule(tile: Tile) -> TileSchedule:
        """Each chunk packs the other operand again, so there are only as many as the threads and the cache need."""
        row_bytes, all_panels = tile.vectors * core.vector_bytes, ceil_div(n, tile.columns)
        depth = min(deepest, even_share(deepest, min(MOST_BLOCK_DEPTH, BLOCK_BYTES // row_bytes), lanes))
        share = ceil_div(m, ceil_div(core.threads, max(points(parts.batch), 1)))
        chunks = ceil_div(m, share) * ceil_div(share, MIRRORED_CHUNK_ROWS)
        chunk_rows = even_share(m, ceil_div(m, chunks), lcm(tile.rows, lanes))
        panels = even_share(all_panels, max(BLOCK_BYTES // (chunk_rows * row_bytes), 1))
        units = product(matmul_kernel.unit_grid(parts, chunk_rows, panels * tile.columns))
        tasks = core.tasks(_ops(kernel, parts.rows.extent), lanes, units)
        return MirrorSchedule(tile, chunk_rows, depth, Feed.DIRECT, Feed.PACKED, tasks, panels)

    return [schedule(tile) for tile in best_tiles(core, lanes, m, n)[:2]]


def _blocked(
    kernel: Kernel, core: Core, tile: Tile, left: Feed, right: Feed, form: type[TileSchedule] = TileSchedule
) -> TileSchedule:
    """Cuts the product into blocks that stay in cache, and into the units that should take the least time."""
    parts, lanes = kernel.contraction, tile.lanes
    m, n = tuned_for(parts.rows), tuned_for(parts.columns)
    itemsize, all_panels = core.vector_bytes // lanes // form.steps_at_once, ceil_div(n, tile.columns)
    depth = _block_depth(kernel, tile, right, itemsize)
    is_layered = depth < bounds(parts.depth.extent)[1]
    turns_left = left is Feed.PACKED and _depth_stride(kernel, parts.left) != 1
    left_price = _feed_price(kernel, parts.left, left, parts.depth, lanes)
    right_price = _feed_price(kernel, parts.right, right, parts.columns, lanes)

    def chunkings() -> Iterator[tuple[int, int]]:
        step = lcm(tile.rows, lanes) if turns_left and m >= 2 * lanes else tile.rows
        fitting = max(CHUNK_ROWS.start, min(CHUNK_ROWS[-1], 2 * BLOCK_BYTES // (depth * itemsize)))
        for rows in _shares(m, fitting, step, core.threads):
            room = max(2 * BLOCK_BYTES - rows * depth * itemsize, BLOCK_BYTES // 2)
            most = max(room // (rows * tile.vectors * core.vector_bytes), 1) if is_layered else all_panels
            shares_left = left is Feed.PACKED or (is_layered and right is not Feed.PREPARED)
            for panels in _shares(all_panels, most, 1, core.threads) if shares_left else [1]:
                yield rows, panels

    def price(chunking: tuple[int, int]) -> float:
        rows, panels = chunking
        # A named size may turn out small, so the threads must be able to share the rest.
        chunks = ceil_div(m, rows) if isinstance(parts.rows.extent, int) or all_panels < core.threads else 1
        units = max(bounds(volume(parts.batch))[0], 1) * chunks * ceil_div(all_panels, panels)
        turns = ceil_div(units, core.threads)
        longest_share = turns / units * (round_up(m, rows) * round_up(all_panels, panels))
        feeding = 1 + left_price / (panels * tile.columns) + right_price / rows
        return longest_share * (feeding + STRAGGLING / turns)

    chunk_rows, panels = min(chunkings(), key=price)
    units = product(matmul_kernel.unit_grid(parts, chunk_rows, panels * tile.columns))
    tasks = core.tasks(_ops(kernel, round_up(parts.columns.extent, lanes)), lanes, units)
    return form(tile, chunk_rows, depth, left, right, tasks, panels)


def _feed_price(kernel: Kernel, operand: int, feed: Feed, along: Symbol, lanes: int) -> int:
    """Bringing an element into a block takes as long as this many of the multiply-adds that use it."""
    if feed is not Feed.PACKED:
        return READING_PRICE
    cone = kernel.cone([operand])
    arithmetic = sum(op_cost(value.op) for id in cone if isinstance(value := kernel.values[id], Apply))
    return PACKING_PRICE + arithmetic + TURNING_PRICE * gathers(kernel, cone, along, lanes)


def _block_depth(kernel: Kernel, tile: Tile, right: Feed, itemsize: int) -> int:
    parts = kernel.contraction
    m, deepest = tuned_for(parts.rows), bounds(parts.depth.extent)[1]
    most = min(MOST_BLOCK_DEPTH, BLOCK_BYTES // tile.columns // itemsize)
    if right is not Feed.PREPARED and tuned_for(parts.columns) > tile.columns:
        # Each step of a block is another run of memory, and only many rows make up for fetching many at once.
        shallow = next(depth for rows, depth in UNPREPARED_DEPTHS if m <= rows)
        if plain_stride(kernel, parts.left, parts.rows) == 1:
            shallow = min(shallow, TRANSPOSED_LEFT_DEPTH)
        shallow = max(shallow, isqrt(deepest) // 4)  # Adding up very many layers would lose accuracy.
        is_turned = _depth_stride(kernel, parts.right) == 1
        most = min(most, max(shallow, TURNED_BLOCK_ELEMENTS // m) if is_turned else shallow)
    # In a block that is one run of the left operand, no step has to divide.
    run = run_length(kernel, parts.left, parts.depth)
    if run and LEAST_RUN <= run <= most and run % tile.lanes == 0:
        return run
    return min(deepest, even_share(deepest, most, tile.lanes))


def _depth_stride(kernel: Kernel, operand: int) -> Size | None:
    return plain_stride(kernel, kernel.uncast(operand), kernel.contraction.depth)


def _dot_schedules(kernel: Kernel, core: Core, lanes: int) -> list[DotSchedule]:
    parts = kernel.contraction
    m, n = tuned_for(parts.rows), tuned_for(parts.columns)
    left, right = (_depth_stride(kernel, id) for id in (parts.left, parts.right))
    if left != 1 or typical(parts.depth.extent) < 4 * lanes or bounds(parts.depth.extent)[1] > MOST_DOT_DEPTH:
        return []
    is_narrow = bounds(parts.columns.extent)[1] < lanes
    if right == 1 and (is_narrow or (points((parts.rows,)) <= MOST_DOT_ROWS and not can_pack(kernel))):
        feed = Feed.DIRECT
    elif is_narrow and m > 2 * FEW_ROWS:
        feed = Feed.PACKED
    else:
        return []
    columns = power_of_two(n, min(4 if core.registers > 16 else 2, lanes))
    rows = even_share(m, 6 if core.registers > 16 else 4)
    chunk_rows = rows if is_narrow else round_up(m, rows)
    units = product(matmul_kernel.unit_grid(parts, chunk_rows, lanes))
    tasks = core.tasks(_ops(kernel, round_up(parts.columns.extent, columns)), lanes, units)
    return [DotSchedule(rows, columns, lanes, chunk_rows, feed, tasks)]


def _ops(kernel: Kernel, columns: Size) -> Size:
    parts = kernel.contraction
    # One row takes as long as a few, since the right operand must come from memory all the same.
    rows = volume((*parts.batch, parts.rows)) + 4 * volume(parts.batch)
    return rows * columns * (parts.depth.extent + body_cost(kernel))


def _left_feeds(kernel: Kernel) -> list[Feed]:
    parts = kernel.contraction
    step = plain_stride(kernel, parts.left, parts.depth)
    if step is None:
        # A convolution's windows are read in place too: all rows of a tile share each step's offset.
        return [Feed.PACKED] if plain_index(kernel, parts.left) is None else [Feed.DIRECT, Feed.PACKED]
    # Down a column each step is another cache line, and a packed copy may stay in cache where those do not.
    return [Feed.DIRECT] if typical(step) <= 1 or points((parts.rows,)) < 16 else [Feed.DIRECT, Feed.PACKED]


def _right_feeds(kernel: Kernel, lanes: int) -> list[Feed]:
    parts = kernel.contraction
    if can_pack(kernel):
        return [Feed.PREPARED]
    source = kernel.uncast(parts.right)
    if plain_stride(kernel, source, parts.depth) is None or gathers(kernel, [source], parts.columns, lanes):
        return [Feed.PACKED]
    if bounds(parts.rows.extent)[1] <= FEW_ROWS:
        return [Feed.DIRECT]
    is_reused = points((parts.rows,)) > MOST_UNPACKED_ROWS and points((parts.columns,)) > 4 * lanes
    return [Feed.PACKED, Feed.DIRECT] if is_reused else [Feed.DIRECT, Feed.PACKED]


def _shares(total: int, most: int, multiple: int, threads: int) -> list[int]:
    """The sizes that cut `total` into the fewest pieces of about `most`, and into a few more for each thread."""
    fewest = ceil_div(total, most)
    counts = range(fewest, fewest + 4 * threads)
    return list(dict.fromkeys(round_up(ceil_div(total, count), multiple) for count in counts))
