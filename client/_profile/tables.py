"""Lays out a profile as text: a table by kernel, and one by source line."""

import linecache
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from zyxc._profile.attribution import KernelTime, LineTime
from zyxc.server.explain.formatting import format_count, format_time, printable

MOST_OPS = 4
WIDEST_CODE = 60

_BY_KERNEL, _BY_LINE = ("Launches", "Threads", "Kernel", "Ops", "Source"), ("Inclusive", "Source line")
_NUMERIC = {"Time", "Share", "Launches", "Threads", "Inclusive"}
_PYTHON_LINE = re.compile(r"(?!node )(.+):(\d+)")


def format_profile(
    microseconds: float, kernels: Sequence[KernelTime], lines: Sequence[LineTime], most_rows: int | None
) -> str:
    def timed(part: float) -> list[str]:
        return [format_time(part), f"{part / microseconds:.1%}"]

    def table(columns: Sequence[str], times: Sequence[float], cells: Sequence[list[str]]) -> Iterator[str]:
        """`cells` are those of the rows that are shown."""
        rows = [timed(time) + row for time, row in zip(times, cells, strict=False)]
        if others := times[len(cells) :]:
            rows.append([*timed(sum(others)), *[""] * (len(columns) - 1), f"and {len(others):,} more"])
        return _aligned(("Time", "Share", *columns), rows)

    by_kernel = table(
        _BY_KERNEL, [x.microseconds for x in kernels], list(map(_kernel_cells, kernels[:most_rows]))
    )
    by_line = table(_BY_LINE, [x.microseconds for x in lines], list(map(_line_cells, lines[:most_rows])))
    return "\n".join([*_summary(microseconds, kernels), "", *by_kernel, "", *by_line])


def _summary(microseconds: float, kernels: Sequence[KernelTime]) -> Iterator[str]:
    launches, inside = sum(x.launches for x in kernels), sum(x.microseconds for x in kernels)
    counted = f"{launches:,} launch{'es' * (launches != 1)} of {format_count(len(kernels), 'kernel')}"
    yield f"The call took {format_time(microseconds)}, with {format_time(inside)} in {counted}."
    if again := sum(x.microseconds for x in kernels if x.as_written):
        yield f"Its accuracy guard tripped, so it ran again as written, for {format_time(again)}."


def _kernel_cells(kernel: KernelTime) -> list[str]:
    ops = " ".join(kernel.ops[:MOST_OPS]) + " ..." * (len(kernel.ops) > MOST_OPS)
    others = f" and {len(kernel.sources) - 1} more" * (len(kernel.sources) > 1)
    threads = kernel.device if kernel.threads is None else f"{kernel.threads:.1f}"
    name = kernel.name + " (as written)" * kernel.as_written
    return [f"{kernel.launches:,}", threads, name, ops, _shortened(kernel.sources[0]) + others]


def _line_cells(line: LineTime) -> list[str]:
    place = _PYTHON_LINE.fullmatch(line.source)
    code = linecache.getline(place[1], int(place[2])).strip() if place and place[1].endswith(".py") else ""
    code = code if len(code) <= WIDEST_CODE else f"{code[: WIDEST_CODE - 3]}..."
    return [format_time(line.inclusive_microseconds), f"{_shortened(line.source)}  {code}"]


def _shortened(source: str) -> str:
    return source.removeprefix(f"{Path.cwd()}/")


def _aligned(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    texts = [list(map(printable, row)) for row in (columns, *rows)]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    for row in texts:
        cells = zip(row, widths, columns, strict=True)
        yield "  ".join(x.rjust(n) if column in _NUMERIC else x.ljust(n) for x, n, column in cells).rstrip()
