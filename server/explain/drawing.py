"""Draws a listing as a graph: a row for each line, with the edges between them in a gutter at the left.

One column cannot tangle, however deep the graph, and its text wraps on a narrow screen. A result that only the next
row reads goes straight down, and any other runs in a lane.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count

from zyxc.server.explain.explanation import KernelExplanation
from zyxc.server.explain.line_text import figures, heading, statement_parts
from zyxc.server.explain.listing import Line, sources
from zyxc.server.explain.markup import Markup, tag

MOST_LINES = 400
MOST_LANES = 5

_LANE, _DOT = 6, 14
"""The distance between lanes, and that of a row's dot from its top."""


class Drawing:
    def __init__(
        self, kernels: Mapping[str, KernelExplanation], colour: Callable[[str], str], *, has_devices: bool
    ) -> None:
        """A row links to its kernel if that is among `kernels`."""
        self._kernels, self._colour, self._has_devices = kernels, colour, has_devices
        self._room = MOST_LINES

    def rows(self, lines: Sequence[Line]) -> Markup:
        shown = lines[: max(self._room, 0)]
        reads = [[] if line.is_aside else each for line, each in zip(shown, sources(shown), strict=True)]
        gutter, rows = _Gutter(reads), list[Markup]()
        for number, line in enumerate(lines):
            if self._room <= 0:
                rows.append(tag("li", f"and {len(lines) - number:,} more lines", class_="rest"))
                break
            self._room -= 1
            is_eliminated = " eliminated" * line.is_eliminated
            classes = f"line {line.kind} {self._colour(line.kernel or '')}{is_eliminated}"
            content = self._step(line) if line.formula else self._block(line)
            rows.append(tag("li", gutter.beside(number), content, class_=classes))
        return tag("ol", rows)

    def _block(self, line: Line) -> Markup:
        opened = {} if line.is_aside else {"open": ""}
        return tag("details", tag("summary", heading(line)), self.rows(line.body), **opened)

    def _step(self, line: Line) -> Markup:
        kernel = self._kernels.get(line.kernel or "")
        facts = figures(line, kernel, with_device=self._has_devices)
        content = (
            formula_markup(line),
            tag("small", (tag("span", text, class_=key) for key, text in facts.items())),
        )
        if kernel:
            return tag(
                "a", content, href=f"#{kernel.stage}-{kernel.name}", title=kernel.name, class_="launch"
            )
        return tag("div", content, title=line.place) if line.place else tag("div", content)


def formula_markup(line: Line, *, is_whole: bool = False) -> Markup:
    parts = statement_parts(line, is_whole=is_whole)
    return tag("code", (tag("var", text, title=name) if name else text for text, name in parts))


class _Gutter:
    def __init__(self, reads: Sequence[Sequence[int]]) -> None:
        self._reads = reads
        self._last = {w: reader for reader, each in enumerate(reads) for w in each if w != reader - 1}
        self._lanes: dict[int, int] = {}
        """For each row that a later one than the next reads, while lanes last. Short ones lie inside."""
        last = self._last
        for writer in sorted(last, key=lambda w: last[w] - w):
            taken = {n for other, n in self._lanes.items() if other <= last[writer] and writer <= last[other]}
            if (lane := next(lane for lane in count() if lane not in taken)) < MOST_LANES:
                self._lanes[writer] = lane
        self._axis = (max(self._lanes.values(), default=-1) + 1) * _LANE + 5

    def beside(self, row: int) -> Markup:
        dot = tag("circle", cx=self._axis, cy=_DOT, r=3.5)
        return tag("svg", self._wires(row), dot, width=self._axis + 6, class_="gutter", aria_hidden="true")

    def _wires(self, row: int) -> Iterator[Markup]:
        def down(x: int, start: int, end: int | str) -> Markup:
            return tag("line", x1=x, x2=x, y1=start, y2=end)

        if row - 1 in self._reads[row]:
            yield down(self._axis, 0, _DOT)
        if any(row in following for following in self._reads[row + 1 : row + 2]):
            yield down(self._axis, _DOT, "100%")
        for writer, lane in self._lanes.items():
            x, last = self._axis - (lane + 1) * _LANE - 2, self._last[writer]
            if row == writer:
                yield tag("path", d=f"M{self._axis} {_DOT}Q{x} {_DOT} {x} {_DOT + 9}")
                yield down(x, _DOT + 9, "100%")
            elif writer < row <= last:
                yield down(x, 0, "100%" if row < last else _DOT - 9)
                if writer in self._reads[row] and writer != row - 1:
                    yield tag("path", d=f"M{x} {_DOT - 9}Q{x} {_DOT} {self._axis} {_DOT}")
