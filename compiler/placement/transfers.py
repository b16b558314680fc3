"""Adds the transfers that runs on two devices need. An array moves once, and a frozen one in the prepare stage."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from zyxc.compiler.assemble.execution_schedule import ExecutionSchedule, Move, Run
from zyxc.compiler.egraph.egraph import EGraph
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.ir.sizes import Size
from zyxc.compiler.placement.topology import Topology
from zyxc.compiler.target import Device, opposite


def add_transfers(
    egraph: EGraph, prepare: Sequence[Run], call: Sequence[Run], outputs: Sequence[int | None], site: Topology
) -> ExecutionSchedule:
    if site.target.devices == ("cpu",):
        return ExecutionSchedule(prepare, call, outputs)
    checks = outputs[len(site.homes.outputs) :]
    router = _Router(egraph, [*prepare, *call], site.homes.inputs, checks)
    early = [*router.route(prepare), *router.move_weights()]
    late = list(router.route(call))
    donated = {spec.donate for spec in egraph.inputs}
    results = list(outputs)
    for position, array in enumerate(outputs):
        if array is not None and router.devices[array] != site.destination(position):
            # A donor's memory is written last of all, when nothing will read it and no check can fail.
            if array not in router.copies or position in donated:
                late.append(router.move(array))
            results[position] = router.copies[array]
    return ExecutionSchedule(early, late, results)


class _Router:
    def __init__(
        self, egraph: EGraph, runs: Sequence[Run], homes: Sequence[Device], checks: Sequence[int | None]
    ) -> None:
        self.devices: dict[int, Device] = {}
        """Where each array starts. A constant is on both devices, and so is not here."""
        self.copies: dict[int, int] = {}
        self._nbytes: dict[int, Size] = {}
        self._weights: list[int] = []
        for id, eclass in enumerate(egraph.classes):
            if (node := eclass.nodes[0]).op is prims.INPUT:
                self.devices[id], self._nbytes[id] = homes[node.position], node.type.nbytes
                if eclass.frozen:
                    self._weights.append(id)
        for run in runs:
            self.devices.update(dict.fromkeys(run.outputs, run.device))
            self._nbytes.update(run.written)
        self._crossing = {
            use.array for run in runs for use in run.inputs if self._is_away(use.array, run.device)
        }
        self._crossing.update(x for x in checks if x is not None and self._is_away(x, "cpu"))
        self._spare = count(min([0, *self.devices]) - 1, -1)

    def route(self, runs: Sequence[Run]) -> Iterator[Run | Move]:
        """An input moves when it is first needed, and a result as soon as it is made."""
        for run in runs:
            uses = []
            for use in run.inputs:
                if self._is_away(use.array, run.device):
                    if use.array not in self.copies:
                        yield self.move(use.array)
                    use = use._replace(array=self.copies[use.array])
                uses.append(use)
            yield replace(run, inputs=tuple(uses))
            yield from (self.move(array) for array in run.outputs if array in self._crossing)

    def move_weights(self) -> list[Move]:
        """Those that only calls read on the other device."""
        return [self.move(id) for id in self._weights if id in self._crossing and id not in self.copies]

    def move(self, array: int) -> Move:
        self.copies[array] = copy = next(self._spare)
        return Move(array, copy, self._nbytes[array], opposite(self.devices[array]))

    def _is_away(self, array: int, device: Device) -> bool:
        return self.devices.get(array, device) != device
