"""Finds the numbers that Python code spells out, which unlike the data that it reads are no secret."""

import dis
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType
from typing import NamedTuple


class Literal(NamedTuple):
    start: tuple[int, int]
    """A line and a column."""
    number: float


@lru_cache(maxsize=1024)
def literals_in(code: CodeType) -> tuple[Literal, ...]:
    """In the order in which they are loaded. Those of the functions that it defines do not count."""
    return tuple(
        Literal((at.lineno, at.col_offset), number)
        for instruction in dis.get_instructions(code)
        if instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        and (at := instruction.positions) is not None
        and at.lineno is not None
        and at.col_offset is not None
        for number in _numbers(instruction.argval)
    )


def running_literals(frame: FrameType) -> list[float]:
    """The numbers that stand in the expression which the frame is evaluating."""
    first_line, last_line, first_column, last_column = _positions(frame.f_code)[frame.f_lasti // 2]
    if first_line is None or last_line is None or first_column is None or last_column is None:
        return []
    start, end = (first_line, first_column), (last_line, last_column)
    return [literal.number for literal in literals_in(frame.f_code) if start <= literal.start < end]


@lru_cache(maxsize=1024)
def _positions(code: CodeType) -> list[tuple[int | None, int | None, int | None, int | None]]:
    return list(code.co_positions())


def _numbers(constant: object) -> Iterator[float]:
    if isinstance(constant, int | float):
        yield constant
    elif isinstance(constant, tuple):
        for item in constant:
            yield from _numbers(item)
