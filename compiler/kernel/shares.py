"""Cuts a loop's length into the pieces that schedules give to vectors, tiles and threads."""

from zyxc.compiler.ir.sizes import Symbol, ceil_div, round_up


def is_ragged(loop: Symbol, length: int) -> bool:
    """Whether a loop may end in the middle of a piece of this length."""
    return loop.extent % length != 0


def power_of_two(at_least: int, limit: int) -> int:
    """The least power of two that reaches `at_least`, unless `limit` is less."""
    return min(1 << max(at_least - 1, 0).bit_length(), limit)


def even_share(total: int, most: int, multiple: int = 1) -> int:
    """The length, a multiple of `multiple`, that cuts `total` into the fewest even pieces of about `most`."""
    return round_up(ceil_div(total, ceil_div(total, most)), multiple)
