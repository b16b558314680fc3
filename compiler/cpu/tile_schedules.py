"""Proposes the few tilings of a contraction or of attention that are worth timing, the likeliest first."""

from math import lcm

from zyxc.compiler.cpu import attention_kernel, matmul_kernel
from zyxc.compiler.cpu.access import gathers, plain_index, plain_stride
from zyxc.compiler.cpu.attention_kernel import AttentionSchedule
from zyxc.compiler.cpu.core import Core
from zyxc.compiler.cpu.loop_kernel import LoopSchedule
from zyxc.compiler.cpu.loop_schedules import loop_schedules
from zyxc.compiler.cpu.matmul_kernel import Feed, TileSchedule
from zyxc.compiler.cpu.tiles import Tile
from zyxc.compiler.ir.sizes import Symbol, bounds, fixed, product, round_up, typical
from zyxc.compiler.kernel.description import Kernel
from zyxc.compiler.kernel.packing import can_pack
from zyxc.compiler.kernel.work import body_cost, points, volume

BLOCK_BYTES = 384 << 10
"""An operand's block takes about this much of a core's second-level cache."""
MOST_BLOCK_DEPTH = 2048
CHUNK_ROWS = range(64, 257)
CLOSE_ENOUGH = 1.15
"""A tile is timed if the model puts it within this factor of the best."""
ATTENTION_BLOCKS = ((192, 128), (96, 256), (96, 128))
MASKED_ATTENTION_BLOCKS = ((96, 128), (48, 64), (192, 128))
"""Rows and columns of scores. Large blocks pack and rescale less often, and small ones skip more of a mask."""


def contraction_schedules(kernel: Kernel, core: Core) -> list[LoopSchedule | TileSchedule]:
    parts = kernel.contraction
    tiled = _tile_schedules(kernel, core)
    if min(bounds(parts.rows.extent)[1], bounds(parts.columns.extent)[1]) > 2:
        return [*tiled]
    # A matrix times a vector uses each element once, so it may as well be a row of dot products.
    plain = loop_schedules(kernel, core)[:2]
    is_dot = plain[0].vector_loop != parts.columns and tiled[0].right is not Feed.PREPARED
    return [*plain, *tiled] if is_dot or parts.columns.extent == 1 else [*tiled, *plain]


def attention_schedules(kernel: Kernel, core: Core) -> list[AttentionSchedule]:
    parts = kernel.attention
    lanes = core.lanes([kernel.values[parts.scores[0].total].dtype])
    m, n = _tuned_for(parts.rows), _tuned_for(parts.columns)
    ops = volume((*kernel.outer, parts.rows, parts.columns)) * (parts.depth.extent + parts.features.extent)

    def schedule(most_rows: int, most_columns: int) -> AttentionSchedule:
        columns = _even_share(n, most_columns, lanes)
        score_tile = next(
            tile for tile in _tiles(core, lanes, min(m, most_rows), columns) if tile.rows % 2 == 0
        )
        features = fixed(parts.features.extent)
        result_tile = next(
            tile for tile in _tiles(core, lanes, min(m, most_rows), features) if tile.rows % 2 == 0
        )
        rows = _even_share(m, most_rows, lcm(score_tile.rows, result_tile.rows, lanes))
        units = product(attention_kernel.unit_grid(kernel, rows))
        tasks = core.tasks(ops, lanes, units, 16 * core.threads)
        return AttentionSchedule(
            score_tile, result_tile, rows, fixed(round_up(columns, score_tile.columns)), tasks
        )

    blocks = ATTENTION_BLOCKS if parts.masked is None else MASKED_ATTENTION_BLOCKS
    return list(dict.fromkeys(schedule(*block) for block in blocks))


def _tuned_for(loop: Symbol) -> int:
    """A loop's length, or for a named size one that is typical but leaves no tile or block too small to grow."""
    return (
        loop.extent
        if isinstance(loop.extent, int)
        else min(bounds(loop.extent)[1], max(typical(loop.extent), 48))
    )


def _cycles(tile: Tile, m: int, n: int) -> float:
    """For one step of the depth, on a core that starts two multiply-adds and two loads in a cycle.

    A vector of the right operand comes from the second-level cache, in two.
    """

    def band(rows: int) -> float:
        return (
            max(rows * tile.vectors / 2, (rows + tile.vectors) / 2, 2 * tile.vectors, 4)
            + (rows + 2 * tile.vectors) / 32
        )

    whole, rest = divmod(m, tile.rows)
    return (whole * band(tile.rows) + (band(rest) if rest else 0)) * -(-n // tile.columns)


def _tiles(core: Core, lanes: int, m: int, n: int) -> list[Tile]:
    """The tiles that fit in the registers, the quickest first."""
    spare = 1 if core.registers == 16 else 2
    tiles = [
        Tile(rows, vectors, lanes)
        for vectors in range(1, min(8, -(-n // lanes)) + 1)
        for rows in range(1, min(m + m % 2, 12) + 1)
        if (rows + 1) * vectors + spare <= core.registers
    ]
    return sorted(tiles, key=lambda tile: _cycles(tile, m, n))


def _tile_schedules(kernel: Kernel, core: Core) -> list[TileSchedule]:
    parts = kernel.contraction
    m, n = _tuned_for(parts.rows), _tuned_for(parts.columns)
    lanes = core.lanes(()) if (dtype := kernel.values[parts.total].dtype).bits < 64 else core.lanes(()) // 2
    lefts, rights = _left_feeds(kernel), _right_feeds(kernel, lanes)

    def schedule(tile: Tile, left: Feed, right: Feed) -> TileSchedule:
        deepest = bounds(parts.depth.extent)[1]
        depth = min(
            deepest,
            _even_share(deepest, min(MOST_BLOCK_DEPTH, BLOCK_BYTES // tile.columns // dtype.itemsize), lanes),
        )
        step = tile.rows if left is Feed.DIRECT or m < 2 * lanes else lcm(tile.rows, lanes)
        fitting = 2 * BLOCK_BYTES // (depth * dtype.itemsize)
        chunk_rows = _even_share(m, max(CHUNK_ROWS.start, min(CHUNK_ROWS[-1], fitting)), step)
        batch = max(points(parts.batch), 1)
        panels = batch * -(-n // tile.columns)
        while chunk_rows > 2 * step and not _shares_evenly(panels * -(-m // chunk_rows), core.threads):
            chunk_rows = _even_share(m, chunk_rows - step, step)
        # A packed left operand is packed again by each task that shares its rows.
        chunks = batch * -(-m // chunk_rows)
        most = None if left is Feed.DIRECT or chunks > 4 * core.threads else lcm(chunks, core.threads)
        # One row takes as long as a few, since the right operand must come from memory all the same.
        rows = volume((*parts.batch, parts.rows)) + 4 * volume(parts.batch)
        ops = rows * round_up(parts.columns.extent, lanes) * (parts.depth.extent + body_cost(kernel))
        units = product(matmul_kernel.unit_grid(kernel, chunk_rows, tile.columns))
        return TileSchedule(tile, chunk_rows, depth, left, right, core.tasks(ops, lanes, units, most))

    fitting = [tile for tile in _tiles(core, lanes, m, n) if tile.rows <= m]
    first, *others = sorted({tile.vectors: tile for tile in reversed(fitting)}.values(), key=fitting.index)[
        :3
    ]
    close = [tile for tile in others if _cycles(tile, m, n) < CLOSE_ENOUGH * _cycles(first, m, n)]
    return [
        *(schedule(first, lefts[0], right) for right in rights),
        *(schedule(first, left, rights[0]) for left in lefts[1:]),
        *(schedule(tile, lefts[0], rights[0]) for tile in close),
    ]


def _left_feeds(kernel: Kernel) -> list[Feed]:
    parts = kernel.contraction
    step = plain_stride(kernel, parts.left, parts.depth)
    if step is None:
        # A convolution's windows are read in place too: all rows of a tile share each step's offset.
        return [Feed.PACKED] if plain_index(kernel, parts.left) is None else [Feed.DIRECT, Feed.PACKED]
    if typical(step) <= 1 or points((parts.rows,)) < 16:
        return [Feed.DIRECT]
    # Down a column each step is another cache line, and few of them stay in cache for the next panel.
    return (
        [Feed.PACKED, Feed.DIRECT]
        if min(points((parts.columns,)), typical(step)) > 64
        else [Feed.DIRECT, Feed.PACKED]
    )


def _right_feeds(kernel: Kernel, lanes: int) -> list[Feed]:
    parts = kernel.contraction
    if can_pack(kernel):
        return [Feed.PREPARED]
    if plain_stride(kernel, parts.right, parts.depth) is None or gathers(
        kernel, [parts.right], parts.columns, lanes
    ):
        return [Feed.PACKED]
    is_reused = points((parts.rows,)) > 16 and points((parts.columns,)) > 4 * lanes
    return [Feed.PACKED, Feed.DIRECT] if is_reused else [Feed.DIRECT, Feed.PACKED]


def _shares_evenly(units: int, threads: int) -> bool:
    return units % threads == 0 or units >= 8 * threads


def _even_share(total: int, most: int, multiple: int) -> int:
    """The size, a multiple of `multiple`, that cuts `total` into the fewest even pieces of about `most`."""
    pieces = -(-total // most)
    return -(-total // (pieces * multiple)) * multiple
