"""`Profile`, what `profile` of a Program or of a jitted function gives."""

import json
import os
from collections.abc import Mapping
from typing import Any

from zyxc._api.paths import as_path, naming_errors
from zyxc._profile.attribution import KernelTime, LineTime, attribute, by_kernel, by_line
from zyxc._profile.tables import format_profile
from zyxc._profile.trace_events import chrome_trace
from zyxc.compiler.ir.errors import BadValueError
from zyxc.runtime.timeline.recording import Timeline
from zyxc.server.explain.formatting import format_count, format_time
from zyxc.server.system.atomic_file import write_atomically

ROWS_SHOWN = 20


class Profile:
    """Where the time of one call went. It prints as a table by kernel, and one by source line."""

    def __init__(self, timeline: Timeline, lines: Mapping[str, str]) -> None:
        self._timeline, self._lines = timeline, lines
        sites = attribute(timeline, lines)
        self._by_kernel, self._by_line = by_kernel(sites), by_line(sites)

    @property
    def result(self) -> Any:
        """What the call returned."""
        return self._timeline.result

    @property
    def microseconds(self) -> float:
        """Of the whole call, with what Python does before and after the kernels."""
        return (self._timeline.end - self._timeline.start) / 1000

    @property
    def kernels(self) -> tuple[KernelTime, ...]:
        """The slowest first. Each has a `name`, `kind`, `device`, `ops`, `launches`, `microseconds`, `threads`,
        `sources` and `as_written`."""
        return self._by_kernel

    @property
    def lines(self) -> tuple[LineTime, ...]:
        """The slowest first. Each has a `source`, `microseconds`, `inclusive_microseconds` and `kernels`."""
        return self._by_line

    def table(self, rows: int | None = ROWS_SHOWN) -> str:
        """Both tables, each with at most this many rows and a sum of the others. With None, they have all."""
        if rows is not None and (type(rows) is not int or rows < 0):
            raise BadValueError(f"rows must be None or an int of at least 0, not {rows!r}")
        text = format_profile(self.microseconds, self.kernels, self.lines, rows)
        if dropped := self._timeline.dropped_spans:
            text += f"\n\nThe trace leaves out {format_count(dropped, 'span')}. The tables count all."
        return text

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a trace in Chrome's trace event format, which Perfetto opens."""
        file, text = (
            as_path(path),
            json.dumps(chrome_trace(self._timeline, self._lines), separators=(",", ":")),
        )
        with naming_errors(file):
            write_atomically(file, f"{text}\n".encode())

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return f"<zyxc.Profile of {format_count(len(self.kernels), 'kernel')} in {format_time(self.microseconds)}>"
