"""Chooses the schedule of each statement that is a kernel of its own: the fastest that agrees with the reference."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from zyxc.compiler.autotune.catalog import Catalog, ScheduleCandidate, ScheduleCandidates
from zyxc.compiler.autotune.measure import Timer
from zyxc.compiler.autotune.schedule_tuner import Meter, is_faster
from zyxc.compiler.ir.dtypes import Array
from zyxc.compiler.ir.graph import Graph, expressions
from zyxc.compiler.ir.primitives.attributes import Slice
from zyxc.compiler.ir.sizes import Shape, Symbol, typical, value_of
from zyxc.compiler.kernel.lower import Lowered
from zyxc.compiler.loops.places import AxisRange, Box
from zyxc.compiler.profiler import Checker
from zyxc.compiler.verify.kernels import VariantCheck, Verdicts, best_that_passes


class LoweredStatement(NamedTuple):
    """Its sizes have ranges in numbers. The group's output goes into `box` of an array of `shape`."""

    group: Graph
    shape: Shape
    box: Box
    lowered: Lowered

    def trial_sizes(self) -> list[dict[Symbol, int]]:
        """Only the typical ones, if they are valid together: their true ranges depend on each other."""
        nodes = self.group.nodes
        reads = (
            (AxisRange(*x.attrs[1:]), nodes[x.args[0]].type.shape[x.attrs.axis])
            for x in nodes
            if isinstance(x.attrs, Slice)
        )
        are_valid = all(typical(size) > 0 for node in nodes for size in node.type.shape) and all(
            0 <= typical(at) < typical(extent)
            for cut, extent in (*reads, *zip(self.box, self.shape, strict=True))
            for at in (cut.start, cut.start + cut.step * (cut.length - 1))
        )
        used = expressions((*(tuple(node.sizes) for node in nodes), self.shape, self.box))
        return [{x: typical(x.expr) for size in used for x in size.symbols}] * are_valid


class Selector:
    def __init__(self, catalog: Catalog, meter: Meter | None, checker: Checker | None) -> None:
        self._catalog, self._checker = catalog, checker
        self.timer = Timer(catalog, meter.profiler, meter.store, cold=False) if meter else None
        self._seconds_left = meter.budget if meter else 0
        self.verdicts = Verdicts()
        self.schedules: dict[ScheduleCandidate, ScheduleCandidates] = {}
        """For each that was chosen, those that it was chosen from."""
        self._chosen: set[ScheduleCandidates] = set()

    def choose(self, statement: LoweredStatement) -> ScheduleCandidate:
        schedules, catalog = self._catalog.schedules(statement.lowered.kernel), self._catalog
        if schedules not in self._chosen and statement.trial_sizes():
            self._chosen.add(schedules)
            schedules.entries = [entry for entry in schedules.entries if not entry.variant.packers]
            if self.timer and self._seconds_left > 0:
                self._tune(self.timer, schedules)
            if checker := self._checker:
                best_that_passes(
                    schedules, catalog, lambda x: _PlacedCheck(statement, x, catalog, checker), self.verdicts
                )
        self.schedules[best := catalog.best(schedules)] = schedules
        return best

    def _tune(self, timer: Timer, schedules: ScheduleCandidates) -> None:
        began = time.monotonic()
        if not timer.recall(schedules.entries):
            timer.race(schedules.entries)
        if (fastest := schedules.fastest()) is not schedules.best:
            timer.race([fastest, schedules.best])
            if is_faster({fastest: 1}, {schedules.best: 1}):
                schedules.best = fastest
        self._seconds_left -= time.monotonic() - began


class _PlacedCheck(VariantCheck):
    def __init__(
        self, statement: LoweredStatement, entry: ScheduleCandidate, catalog: Catalog, checker: Checker
    ) -> None:
        super().__init__(statement.group, 0, entry, catalog, checker)
        self._statement = statement

    def trial_sizes(self) -> list[dict[Symbol, int]]:
        return self._statement.trial_sizes()

    def lowered(self) -> Lowered:
        return self._statement.lowered

    def stored(self, outputs: Sequence[Array], sizes: Mapping[Symbol, int]) -> list[Array]:
        [output], (_, shape, box, _) = outputs, self._statement
        places = (value_of(x.start, sizes) + x.step * np.arange(value_of(x.length, sizes)) for x in box)
        return [output.reshape([value_of(n, sizes) for n in shape])[np.ix_(*places)].reshape(-1)]
