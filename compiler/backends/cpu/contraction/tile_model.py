"""Ranks the tiles that fit a core's registers, by a model of the cycles that they take."""

from zyxc.compiler.backends.cpu.contraction.tiles import Tile
from zyxc.compiler.backends.cpu.core import Core
from zyxc.compiler.ir.sizes import Symbol, bounds, ceil_div, round_up, typical

CLOSE_ENOUGH = 1.1
"""A tile is timed if the model puts it within this factor of the best."""


def tuned_for(loop: Symbol) -> int:
    """A loop's length, or for a named size one that is typical but leaves no tile or block too small to grow."""
    if isinstance(loop.extent, int):
        return loop.extent
    return min(bounds(loop.extent)[1], max(typical(loop.extent), 48))


def fitting_tiles(core: Core, lanes: int, m: int, n: int) -> list[Tile]:
    """For `m` rows by `n` columns, the quickest first."""
    spare = 1 if core.registers == 16 else 2
    tiles = [
        Tile(rows, vectors, lanes)
        for vectors in range(1, min(8, ceil_div(n, lanes)) + 1)
        for rows in range(1, min(round_up(m, 2), 12) + 1)
        if (rows + 1) * vectors + spare <= core.registers
    ]
    return sorted(tiles, key=lambda tile: _cycles(tile, m, n))


def best_tiles(core: Core, lanes: int, m: int, n: int) -> list[Tile]:
    """The quickest, and those of other widths that come close to it."""
    by_width: dict[int, Tile] = {}
    for tile in fitting_tiles(core, lanes, m, n):
        if tile.rows <= m:
            by_width.setdefault(tile.vectors, tile)
    tiles = list(by_width.values())[:3]
    return [tile for tile in tiles if _cycles(tile, m, n) < CLOSE_ENOUGH * _cycles(tiles[0], m, n)]


def _cycles(tile: Tile, m: int, n: int) -> float:
    """For one step of the depth, on a core that starts two multiply-adds and two loads in a cycle.

    A vector of the right operand comes from the second-level cache, in two.
    """

    def band(rows: int) -> float:
        slowest = max(rows * tile.vectors / 2, (rows + tile.vectors) / 2, 2 * tile.vectors, 4)
        return slowest + (rows + 2 * tile.vectors) / 32

    whole, rest = divmod(m, tile.rows)
    return (whole * band(tile.rows) + (band(rest) if rest else 0)) * ceil_div(n, tile.columns)
