"""Gives each task a device, so that tasks and transfers together take the least time.

A task has a variable that is 1 on the GPU. An array has one for each device, which says whether it is needed there, so
it moves once however many tasks read it. That much is a minimum cut, whose linear program has a whole solution. Only
if that solution does not fit the GPU's memory are rows added for it, which make the program an integer one.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from math import inf
from typing import NamedTuple

import numpy as np

from zyxc.compiler.target import Device

MOST_SECONDS = 2.0
"""After these, the integer program settles for the best that it has."""
_GAP = 1e-6
_TIE = 1e-5
"""Microseconds. What gains no more than this stays on the CPU."""
_MEMORY_UNITS = 1e4
"""The solver's tolerances are absolute, so the memory counts as this many."""


class Task(NamedTuple):
    microseconds: Mapping[Device, float]
    """On each device that may run it."""
    reads: tuple[int, ...]
    writes: tuple[int, ...]


class Datum(NamedTuple):
    nbytes: int
    moving: Mapping[Device, float]
    """The microseconds that it takes to move it to each device."""
    home: Device | None = None
    """Where it is given, if no task writes it."""
    wanted: Device | None = None
    """Where it must end up."""
    lasting: bool = False
    """Whether it holds its memory throughout, and not just from its first task to its last."""


@dataclass(frozen=True)
class Problem:
    tasks: Sequence[Task]
    """In running order."""
    data: Mapping[int, Datum]
    prepared: int = 0
    """How many of the first tasks only make lasting arrays for the others."""

    @cached_property
    def users(self) -> Mapping[int, list[int]]:
        """The tasks that write or read each array, in order."""
        users: dict[int, list[int]] = {array: [] for array in self.data}
        for step, task in enumerate(self.tasks):
            for array in {*task.reads, *task.writes}:
                users[array].append(step)
        return users

    def lifetime(self, array: int) -> range:
        datum, users = self.data[array], self.users[array]
        if datum.lasting or "cuda" in (datum.home, datum.wanted):
            return range(len(self.tasks))
        return range(users[0], len(self.tasks) if datum.wanted else users[-1] + 1)

    def microseconds(self, devices: Sequence[Device]) -> float:
        total = sum(task.microseconds[device] for task, device in zip(self.tasks, devices, strict=True))
        for array, datum in self.data.items():
            visited = [devices[step] for step in self.users[array]]
            total += sum(
                datum.moving[to] for to in {*visited, datum.wanted} - {datum.home or visited[0]} if to
            )
        return total

    def gpu_bytes(self, devices: Sequence[Device]) -> int:
        """The most that the GPU holds at once."""
        changes = [0] * (len(self.tasks) + 1)
        for array, datum in self.data.items():
            if "cuda" in (datum.home, datum.wanted, *(devices[step] for step in self.users[array])):
                life = self.lifetime(array)
                changes[life.start] += datum.nbytes
                changes[life.stop] -= datum.nbytes
        return max(accumulate(changes))

    def leanest(self) -> list[Device]:
        """The devices that take the least of the GPU's memory."""
        return ["cpu" if "cpu" in task.microseconds else "cuda" for task in self.tasks]


def assign(problem: Problem, room: float = inf, seconds: float = MOST_SECONDS) -> list[Device]:
    """The quickest devices that need no more than `room` bytes on the GPU. If none do, the leanest."""
    leanest = problem.leanest()
    if all(len(task.microseconds) == 1 for task in problem.tasks) or problem.gpu_bytes(leanest) > room:
        return leanest
    program = _Program(problem)
    wishes = program.solve() or leanest
    if problem.gpu_bytes(wishes) <= room:
        return wishes
    fitting = (_evict(problem, wishes, order, room) for order in _eviction_orders(problem))
    start = min(fitting, key=problem.microseconds)
    if not seconds:
        return start
    program.limit_memory(room)
    return min(program.solve(start, seconds) or start, start, key=problem.microseconds)


def _eviction_orders(problem: Problem) -> list[list[int]]:
    """From either end, which adds few transfers, and those first that gain the least for their bytes."""

    def density(step: int) -> float:
        times, reads, writes = problem.tasks[step]
        held = sum(problem.data[array].nbytes for array in reads + writes)
        return (times.get("cpu", 0) - times.get("cuda", 0)) / max(held, 1)

    # What is prepared goes with the task that it is prepared for.
    served = list(range(len(problem.tasks)))
    for step in reversed(range(problem.prepared)):
        readers = (user for array in problem.tasks[step].writes for user in problem.users[array][1:])
        served[step] = min((served[reader] for reader in readers), default=step)
    forward = sorted(range(len(served)), key=served.__getitem__)
    return [forward, forward[::-1], sorted(forward, key=lambda step: density(served[step]))]


def _evict(problem: Problem, wishes: Sequence[Device], order: Sequence[int], room: float) -> list[Device]:
    """Takes as few tasks off the GPU as make the rest fit, and then those that no longer gain from staying."""
    leanest = problem.leanest()

    def without(count: int) -> list[Device]:
        evicted = set(order[:count])
        return [leanest[step] if step in evicted else wish for step, wish in enumerate(wishes)]

    kept = without(bisect_left(range(len(order)), True, key=lambda n: problem.gpu_bytes(without(n)) <= room))
    tasks = [
        task if device == "cuda" else task._replace(microseconds={"cpu": task.microseconds["cpu"]})
        for task, device in zip(problem.tasks, kept, strict=True)
    ]
    return _Program(replace(problem, tasks=tasks)).solve() or kept


class _Program:
    """Its first variables are the tasks'."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._costs: list[float] = []
        self._bounds: list[tuple[float, float]] = []
        self._rows: list[tuple[float, float, Mapping[int, float]]] = []
        self._offset = 0.0
        for times, *_ in problem.tasks:
            self._offset += times.get("cpu", 0)
            self._variable(
                times.get("cuda", 0) - times.get("cpu", 0) + _TIE, "cpu" not in times, "cuda" in times
            )
        self._on_gpu = {array: self._add_array(array, datum) for array, datum in problem.data.items()}

    def _variable(self, cost: float, low: float, high: float) -> int:
        self._costs.append(cost)
        self._bounds.append((low, high))
        return len(self._costs) - 1

    def _add_array(self, array: int, datum: Datum) -> int:
        """It pays to be on each device, and gets that back for the one on which it starts."""
        users, fixed = self._problem.users[array], (datum.home, datum.wanted)
        on_gpu = self._variable(datum.moving["cuda"], "cuda" in fixed, 1)
        on_cpu = self._variable(datum.moving["cpu"], "cpu" in fixed, 1)
        self._offset -= datum.moving[datum.home or "cpu"]
        if datum.home is None:
            self._costs[users[0]] += datum.moving["cpu"] - datum.moving["cuda"]
        for task in users:
            self._rows += (0, inf, {on_gpu: 1, task: -1}), (1, inf, {on_cpu: 1, task: 1})
        return on_gpu

    def limit_memory(self, room: float) -> None:
        """A variable for each step holds the bytes in use, as those of the step before and what has changed."""
        changes: defaultdict[int, dict[int, float]] = defaultdict(dict)
        unit = max(room, 1) / _MEMORY_UNITS
        for array, on_gpu in self._on_gpu.items():
            life, size = self._problem.lifetime(array), self._problem.data[array].nbytes / unit
            changes[life.start][on_gpu], changes[life.stop][on_gpu] = size, -size
        before: dict[int, float] = {}
        for step in range(len(self._problem.tasks)):
            held = self._variable(0, -inf, room / unit)
            self._rows.append((0, 0, {held: -1, **before, **changes[step]}))
            before = {held: 1}

    def solve(self, start: Sequence[Device] | None = None, seconds: float = inf) -> list[Device] | None:
        """With a `start` that fits, as an integer program."""
        import highspy  # Here, since a plan for one device needs no solver.

        solver = highspy.Highs()  # type: ignore[no-untyped-call]
        solver.setOptionValue("output_flag", False)
        solver.addVars(len(self._bounds), *map(_reals, zip(*self._bounds, strict=True)))
        solver.changeColsCost(len(self._costs), _indices(range(len(self._costs))), _reals(self._costs))
        solver.changeObjectiveOffset(self._offset)
        lows, highs, rows = zip(*self._rows, strict=True)
        *starts, entries = accumulate(map(len, rows), initial=0)
        columns = _indices(column for row in rows for column in row)
        factors = _reals(factor for row in rows for factor in row.values())
        solver.addRows(len(rows), _reals(lows), _reals(highs), entries, _indices(starts), columns, factors)
        count = len(self._problem.tasks)
        if start is None:
            solver.setOptionValue("solver", "simplex")
        else:
            tasks = _indices(range(count))
            solver.changeColsIntegrality(count, tasks, np.ones(count, np.uint8))
            solver.setSolution(count, tasks, _reals(device == "cuda" for device in start))
            solver.setOptionValue("mip_rel_gap", _GAP)
            solver.setOptionValue("time_limit", seconds)
        solver.run()
        if solver.getInfo().primal_solution_status != highspy.kSolutionStatusFeasible:
            return None
        return ["cuda" if value > 0.5 else "cpu" for value in solver.getSolution().col_value[:count]]


def _reals(values: Iterable[float]) -> np.typing.NDArray[np.float64]:
    return np.fromiter(values, np.float64)


def _indices(values: Iterable[int]) -> np.typing.NDArray[np.int32]:
    return np.fromiter(values, np.int32)
