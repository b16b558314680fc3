"""Reductions and what follows from them: a team of threads runs the passes of each row or column."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from zyxc.compiler.backends.cuda.emit.accumulators import Accumulator, TeamPartials, merge_team
from zyxc.compiler.backends.cuda.emit.point import Vector, unit_indices, units
from zyxc.compiler.backends.cuda.emit.split import BlockShare, GridSplit
from zyxc.compiler.backends.cuda.emit.teams import Teams
from zyxc.compiler.backends.cuda.emit.writer import Writer
from zyxc.compiler.ir.sizes import bounds, ceil_div, fixed
from zyxc.compiler.kernel.description import Kernel, Loops, Pass
from zyxc.compiler.kernel.shares import is_ragged


@dataclass(frozen=True)
class ReductionSchedule:
    outer: Loops
    inner: Loops
    teams: Teams
    lanes: int = 1
    """Along the last outer loop if the teams are interleaved, and else along the last inner one."""
    holds: bool = False
    """Whether the row stays in registers from pass to pass. Its length is then fixed, and whole vectors."""
    parts: int = 1
    """How many blocks share a team's row, at the typical sizes. If several, only one pass has loops."""

    def __str__(self) -> str:
        return f"{self.teams}, vectors of {self.lanes}{', in registers' * self.holds}{self.grid}"

    @property
    def threads(self) -> int:
        return self.teams.threads

    @property
    def inner_lanes(self) -> int:
        return 1 if self.teams.interleaved else self.lanes

    @property
    def grid(self) -> GridSplit:
        return GridSplit(self.teams.blocks(self.outer, self.lanes // self.inner_lanes), self.parts)

    @property
    def most_steps(self) -> int:
        """How many vectors of a row one thread may have."""
        sharers = self.teams.size * (self.parts if isinstance(self.grid.parts, int) else 1)
        return bounds(ceil_div(units(self.inner, self.inner_lanes), sharers))[1]

    def generate(self, w: Writer) -> None:
        steps = ceil_div(units(self.inner, self.inner_lanes), self.teams.size)
        with self.grid.blocks(w, steps) as share, ExitStack() as in_last_block:
            row = _RowPasses(w, self, share, in_last_block)
            for each, kept in zip(w.kernel.passes, kept_values(w.kernel), strict=True):
                if each.loops:
                    row.sweep(each, kept if self.holds else [])
                else:
                    row.once(each)


def kept_values(kernel: Kernel) -> list[list[int]]:
    """For each pass, the values along the row that it computes and that a later one would compute again."""
    first_pass: dict[int, int] = {}
    kept: set[int] = set()
    for number, each in enumerate(kernel.passes):
        roots = kernel.roots(each)
        new = kernel.cone(roots, lambda id: id in first_pass or id in kernel.reductions)
        new = [id for id in new if not kernel.varies_with[id].isdisjoint(each.loops)]
        kept.update(id for id in (*roots, *(n for id in new for n in kernel.needs[id])) if id in first_pass)
        first_pass.update(dict.fromkeys(new, number))
    return [sorted(id for id in kept if first_pass[id] == number) for number in range(len(kernel.passes))]


class _Iteration(NamedTuple):
    vector: Vector
    number: str = ""
    is_inside: str | None = None


class _RowPasses:
    def __init__(self, w: Writer, schedule: ReductionSchedule, share: BlockShare, scopes: ExitStack) -> None:
        """`scopes` gets the scope of the block that has a split row's results, in which later passes run."""
        self._w, self._schedule, self._share, self._scopes = w, schedule, share, scopes
        self._thread = schedule.teams.assign(
            w, schedule.outer, share.unit, schedule.lanes // schedule.inner_lanes
        )
        self._results = self._thread.vector
        self._held: dict[int, str] = {}

    def once(self, each: Pass) -> None:
        """A pass without loops, in which a reduction has one term."""
        accumulators = self._accumulators(each)
        self._take(accumulators, self._results, ())
        self._finish(accumulators)
        if each.stores:
            with self._w.only_if(self._thread.is_needed, f"{self._thread.member} == 0"):
                self._results.store(*each.stores)

    def sweep(self, each: Pass, kept: list[int]) -> None:
        w, kernel, schedule = self._w, self._w.kernel, self._schedule
        roots = kernel.roots(each)
        needed = kernel.cone(roots, lambda id: id in self._held or id in self._results.points[0].known)
        unchanging = [id for id in needed if kernel.varies_with[id].isdisjoint(each.loops)]
        self._results = self._results.computed(unchanging)
        accumulators, arrays = self._accumulators(each), {id: w.fresh("row") for id in kept}
        for id, array in arrays.items():
            w.line(f"{w.type_of(id)} {array}[{schedule.most_steps}][{schedule.lanes}];")
        for step in self._held_steps() if schedule.holds else self._steps():
            vector = step.vector.computed([*roots, *kept])
            for id, array in arrays.items():
                for lane, name in enumerate(vector.value(id)):
                    w.line(f"{array}[{step.number}][{lane}] = {name};")
            with w.only_if(step.is_inside):
                self._take(accumulators, vector, each.loops)
                if each.stores:
                    with w.only_if(self._thread.is_needed):
                        vector.store(*each.stores)
        self._held |= arrays
        self._merge([a for lanes in accumulators.values() for a in lanes])
        self._finish(accumulators)

    def _merge(self, accumulators: list[Accumulator]) -> None:
        """Over the team, and then over the blocks that share its row."""
        w, teams, share = self._w, self._schedule.teams, self._share
        merge_team(w, accumulators, teams, self._thread)
        partials = TeamPartials(w, accumulators, teams, self._thread)
        self._scopes.enter_context(
            share.combined(
                partials.type, partials.elements, partials.store, partial(partials.merge, share.parts)
            )
        )

    def _steps(self) -> Iterator[_Iteration]:
        w, member, team = self._w, self._thread.member, str(self._schedule.teams.size)
        if self._schedule.parts > 1:  # The blocks' teams take turns along the row, as one team would.
            member, team = (
                w.integer(f"{self._share.part} * {team} + {member}"),
                f"{self._share.parts} * {team}",
            )
        inner, lanes = self._schedule.inner, self._schedule.inner_lanes
        last = inner[-1]
        has_tail = is_ragged(last, lanes)
        whole = last.extent // lanes if has_tail else units(inner, lanes)
        with w.loop(w.size(whole), member, team, unroll=4 if self._schedule.lanes > 1 else 8) as unit:
            yield _Iteration(self._vector(unit))
        if has_tail:
            with w.loop(w.size(last.extent), f"{w.size(whole * lanes)} + {member}", team, unroll=1) as index:
                yield _Iteration(self._results.at({last: index}))

    def _held_steps(self) -> Iterator[_Iteration]:
        """A step past the end repeats the last vector, so that no branch keeps the loads from overlapping."""
        w, schedule = self._w, self._schedule
        count = fixed(units(schedule.inner, schedule.inner_lanes))
        with w.loop(schedule.most_steps, unroll=schedule.most_steps) as number:
            unit, is_inside = w.integer(f"{number} * {schedule.teams.size} + {self._thread.member}"), None
            if count % schedule.teams.size:
                is_inside = w.let("bool", f"{unit} < {count}", "inside")
                unit = w.integer(f"{is_inside} ? {unit} : {count - 1}")
            lanes = range(schedule.lanes)
            held = {id: [f"{array}[{number}][{lane}]" for lane in lanes] for id, array in self._held.items()}
            yield _Iteration(self._vector(unit).given(held), number, is_inside)

    def _vector(self, unit: str) -> Vector:
        inner, lanes = self._schedule.inner, self._schedule.inner_lanes
        vector = self._results.at(unit_indices(self._w, inner, unit, lanes))
        return vector if lanes == 1 else vector.points[0].vector(inner[-1], lanes)

    def _accumulators(self, each: Pass) -> dict[int, list[Accumulator]]:
        """For each reduction, one for each lane of results."""
        w, steps, lanes = self._w, self._schedule.most_steps, self._results.points
        return {id: [Accumulator(w, w.kernel.reductions[id], steps) for _ in lanes] for id in each.reductions}

    def _take(self, accumulators: dict[int, list[Accumulator]], vector: Vector, loops: Loops) -> None:
        places = [point.names[loops[0]] if loops else self._w.integer("0") for point in vector.points]
        for id, lanes in accumulators.items():
            values = vector.value(self._w.kernel.reductions[id].arg)
            for lane, accumulator in enumerate(lanes):
                accumulator.take(values[lane :: len(lanes)], places[lane :: len(lanes)])

    def _finish(self, accumulators: dict[int, list[Accumulator]]) -> None:
        results = {id: [each.result() for each in lanes] for id, lanes in accumulators.items()}
        self._results = self._results.given(results)
