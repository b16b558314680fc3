"""Generates attention for a few queries, as flash-decoding does: the keys are shared out, and the shares are merged.

Each key and value is used too few times to be worth a place in shared memory. A team of neighbouring lanes reads one
where it lies, each lane a vector of its width, and keeps a softmax of its own. The teams of a block are merged in
pairs, and then the blocks that share the queries.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

from zyxc.compiler.backends.cuda.attention.layout import sum_dtype_of
from zyxc.compiler.backends.cuda.attention.online_softmax import OnlineSoftmax, across_lanes
from zyxc.compiler.backends.cuda.contraction.staging import Span
from zyxc.compiler.backends.cuda.contraction.tiles import THREAD, unrolled
from zyxc.compiler.backends.cuda.emit.point import Point, Vector, unit_indices
from zyxc.compiler.backends.cuda.emit.split import BlockShare, GridSplit, Reader
from zyxc.compiler.backends.cuda.emit.teams import SMALL_BLOCK
from zyxc.compiler.backends.cuda.emit.writer import Writer
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.sizes import Size, Symbol, ceil_div, fixed, index_symbol
from zyxc.compiler.kernel.description import Kernel, Loops


class Width(NamedTuple):
    """A thread's share of the depth or of the features. Vectors are dealt to the threads of a team in turn."""

    loop: Symbol
    lanes: int
    team: int

    @property
    def elements(self) -> int:
        return ceil_div(fixed(self.loop.extent), self.lanes * self.team) * self.lanes


@dataclass(frozen=True)
class DecodingSchedule:
    rows: int
    """The queries of a block. Every team has them all."""
    depth: Width
    features: Width
    keys: int
    """That a team loads at once."""
    grid: GridSplit

    threads = SMALL_BLOCK

    def __str__(self) -> str:
        queries = "1 query" if self.rows == 1 else f"{self.rows} queries"
        return f"{queries} x {self.step} keys, {self.team} threads for each key{self.grid}"

    @property
    def team(self) -> int:
        return self.depth.team

    @property
    def step(self) -> int:
        """The keys that a block takes at once."""
        return self.threads // self.team * self.keys

    def generate(self, w: Writer) -> None:
        *_, band = loops = band_loops(w.kernel, self.rows)
        steps = ceil_div(w.kernel.attention.columns.extent, self.step)
        with self.grid.blocks(w, steps) as share:
            point = Point(w).at(unit_indices(w, loops, share.unit))
            rows = Span(w.kernel.attention.rows, w.integer(f"{point.names[band]} * {self.rows}"), self.rows)
            _Decoder(self, point, rows).run(share, steps)


def band_loops(kernel: Kernel, rows: int) -> Loops:
    """The batch, and its bands of so many queries."""
    return (*kernel.outer, index_symbol("band", ceil_div(kernel.attention.rows.extent, rows)))


class _Decoder:
    def __init__(self, schedule: DecodingSchedule, point: Point, rows: Span) -> None:
        self.schedule, self.point, self.rows = schedule, point, rows
        self.w, self.parts, self.dtype = point.w, point.w.kernel.attention, sum_dtype_of(point.w.kernel)
        self.softmax = OnlineSoftmax(self.w, self.dtype, rows.length, schedule.features.elements)
        self.board = self.w.shared(
            self.softmax.type, self.dtype.itemsize, self.softmax.slots * schedule.threads
        )
        self.teams, self.member = schedule.threads // schedule.team, f"{THREAD} % {schedule.team}"

    def run(self, share: BlockShare, steps: Size) -> None:
        w, parts, step = self.w, self.parts, self.schedule.step
        queries = {each.total: self._load(each.left, self.schedule.depth, self.rows) for each in parts.scores}
        # The blocks take steps in turn, so that all have work if a mask hides the end of a cache.
        with w.loop(w.size(steps), share.part, share.parts, unroll=1) as number:
            self._take(queries, Span(parts.columns, w.integer(f"{number} * {step}"), step))
        w.barrier_between_shares()
        self._merge_teams()
        with self._across_blocks(share), w.scope(f"if ({THREAD} < {self.schedule.team})"):
            self._store()

    def _take(self, queries: dict[int, str], columns: Span) -> None:
        """All the loads come first, so that they are in flight together."""
        w, parts, schedule, softmax = self.w, self.parts, self.schedule, self.softmax
        assert parts.softmax
        if parts.masked is not None:
            hidden = w.variable("bool", "true", "hidden")
            with unrolled(w, schedule.rows) as i, unrolled(w, schedule.keys) as j:
                w.line(f"{hidden} &= {self._at_score(columns, i, j).value(parts.masked)};")
            w.line(f"if (__all_sync(~0u, {hidden})) continue;")
        keys = {each.total: self._load(each.right, schedule.depth, columns) for each in parts.scores}
        values = self._load(parts.results[0].right, schedule.features, columns)
        with unrolled(w, schedule.rows) as i:
            w.line(f"{softmax.type} {(weights := w.fresh('weights'))}[{schedule.keys}];")
            with unrolled(w, schedule.keys) as j:
                dots = {id: self._dot(f"{queries[id]}[{i}]", f"{keys[id]}[{j}]") for id in keys}
                score = self._at_score(columns, i, j).given(dots).value(parts.softmax.score)
                w.line(f"{weights}[{j}] = {columns.holds(w, self._key(j))} ? {score} : {softmax.lowest};")
            softmax.weigh(i, weights, schedule.keys)
            with unrolled(w, schedule.keys) as j, unrolled(w, schedule.features.elements) as k:
                total = f"{softmax.sums}[{i}][{k}]"
                w.line(f"{total} = fma({weights}[{j}], {values}[{j}][{k}], {total});")

    def _key(self, j: str) -> str:
        return f"{j} * {self.teams} + {THREAD} / {self.schedule.team}"

    def _at_score(self, columns: Span, i: str, j: str) -> Point:
        return self.point.at(self.rows.clamped(self.w, i) | columns.clamped(self.w, self._key(j)))

    def _load(self, id: int, width: Width, lines: Span) -> str:
        """An array of this thread's share of each query, or of each of its team's keys. It is zero past any end."""
        w, name, is_query = self.w, self.w.fresh("operand"), lines.loop == self.rows.loop
        count = self.schedule.rows if is_query else self.schedule.keys
        w.line(f"{self.softmax.type} {name}[{count}][{width.elements}];")
        with unrolled(w, count) as line:
            offset = line if is_query else self._key(line)
            for vector, slots, is_inside in self._vectors(self.point.at(lines.clamped(w, offset)), width):
                for slot, element in zip(slots, vector.value(id), strict=True):
                    w.line(
                        f"{name}[{line}][{slot}] = {is_inside} && {lines.holds(w, offset)} ? {element} : 0;"
                    )
        return name

    def _vectors(self, point: Point, width: Width) -> Iterator[tuple[Vector, range, str]]:
        """Gives each of this thread's, its place in the thread's share, and whether it is inside its loop."""
        w, span = self.w, Span(width.loop, "0", width.elements * width.team)
        for first in range(0, width.elements, width.lanes):
            offset = f"{first * width.team} + {self.member} * {width.lanes}"
            vector = point.at(span.clamped(w, offset, width.lanes)).vector(width.loop, width.lanes)
            yield vector, range(first, first + width.lanes), span.holds(w, offset)

    def _dot(self, query: str, key: str) -> str:
        w, depth = self.w, self.schedule.depth
        total = w.variable(self.softmax.type, "0", "dot")
        with unrolled(w, depth.elements) as k:
            w.line(f"{total} = fma({query}[{k}], {key}[{k}], {total});")
        return across_lanes(w, prims.ADD, total, self.dtype, depth.team)

    def _merge_teams(self) -> None:
        """Leaves all with the first team. A thread writes its own slots just once, so a round takes one barrier."""
        w, threads, half = self.w, self.schedule.threads, self.w.fresh("half")
        w.line("#pragma unroll 1")
        with w.scope(f"for (int {half} = {threads // 2}; {half} >= {self.schedule.team}; {half} /= 2)"):
            with w.scope(f"if ({THREAD} >= {half} && {THREAD} < 2 * {half})"):
                self.softmax.store(lambda slot: f"{self.board}[{slot} * {threads} + {THREAD}]")
            w.barrier()
            with w.scope(f"if ({THREAD} < {half})"):
                self.softmax.merge(lambda slot: f"{self.board}[{slot} * {threads} + {THREAD} + {half}]")

    def _across_blocks(self, share: BlockShare) -> AbstractContextManager[None]:
        """The teams of the last block share the blocks' results, as they did the keys."""
        w, softmax, team = self.w, self.softmax, self.schedule.team

        def store(partials: str) -> None:
            with w.scope(f"if ({THREAD} < {team})"):
                softmax.store(lambda slot: f"{partials}[{slot} * {team} + {THREAD}]")

        def combine(read: Reader) -> None:
            softmax.clear()
            with w.loop(share.parts, f"{THREAD} / {team}", self.teams, unroll=1) as part:
                softmax.merge(lambda slot: read(part, f"{slot} * {team} + {self.member}"))
            self._merge_teams()

        return share.combined(softmax.type, softmax.slots * team, store, combine)

    def _store(self) -> None:
        w, parts, softmax, features = self.w, self.parts, self.softmax, self.schedule.features
        assert parts.softmax
        with unrolled(w, self.rows.length) as i:
            totals = {parts.softmax.highest: softmax.highest(i), parts.softmax.total: softmax.final_total(i)}
            point = self.point.at(self.rows.clamped(w, i)).given(totals)
            for vector, slots, is_inside in self._vectors(point, features):
                sums = [f"{softmax.sums}[{i}][{slot}]" for slot in slots]
                with w.only_if(self.rows.holds(w, i), is_inside):
                    vector.given({parts.results[0].total: sums}).store(*w.kernel.stores)
