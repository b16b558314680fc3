"""Selects the cheapest set of kernels that computes the outputs, by local search with reference counts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from zyxc.compiler.search.cuts import Candidate

Selection: TypeAlias = dict[int, Candidate]
"""For each class that is stored, the kernel that stores it."""

MAX_PASSES = 8
MAX_READERS = 6
"""A class with more readers than this is not tried for recomputing in them all."""
_LEAST_GAIN = 1e-7
_LEAST_PASS_GAIN = 2e-3


def select(
    candidates: Sequence[Sequence[Candidate]],
    outputs: Iterable[int],
    cost: Callable[[Candidate], float],
    start: Selection | None = None,
    passes: int = MAX_PASSES,
) -> Selection:
    search = _Search(candidates, outputs, cost, start or {})
    for _ in range(passes):
        before = search.total
        search.switch_kernels()
        search.drop_stored_classes()
        if search.total >= before * (1 - _LEAST_PASS_GAIN):
            break
    return search.selection()


def total_cost(selection: Selection, cost: Callable[[Candidate], float]) -> float:
    return sum(map(cost, dict.fromkeys(selection.values())))


class _Search:
    """Every class has a kernel chosen for it, but only those of classes that are needed count."""

    def __init__(
        self,
        candidates: Sequence[Sequence[Candidate]],
        outputs: Iterable[int],
        cost: Callable[[Candidate], float],
        start: Selection,
    ) -> None:
        self._candidates, self._cost = candidates, cost
        self._alone = {id: own[0] for id, own in enumerate(candidates) if own}
        """For each class, the best kernel found that stores nothing else."""
        self._chosen = self._alone | start
        self._needs = [0] * len(candidates)
        self._uses: dict[Candidate, int] = {}
        wanted = {output for output in outputs if output in self._chosen}
        for output in wanted:
            self._needs[output] = 1
        self.total = self._count([self._chosen[output] for output in sorted(wanted)], 1)

    def selection(self) -> Selection:
        return {id: kernel for id, kernel in self._chosen.items() if self._needs[id]}

    def switch_kernels(self) -> None:
        """Tries each other kernel of each needed class."""
        for id in reversed(self._alone):
            for kernel in self._candidates[id]:
                if self._needs[id] and any(self._chosen[output] is not kernel for output in kernel.outputs):
                    self._try(self._changes([kernel]))

    def drop_stored_classes(self) -> None:
        """Tries having all the readers of a class compute it themselves, which no single switch would show."""
        readers: defaultdict[int, list[int]] = defaultdict(list)
        for id, kernel in self.selection().items():
            for leaf in kernel.leaves:
                readers[leaf].append(id)
        for leaf, ids in readers.items():
            if leaf in self._alone and 1 < len(ids) <= MAX_READERS:
                options = [[k for k in self._candidates[id] if leaf not in k.leaves] for id in ids]
                if all(options):
                    self._try(self._changes([min(each, key=self._added_cost) for each in options]))

    def _added_cost(self, kernel: Candidate) -> float:
        """Its own cost, and that of the kernels that would be needed for its leaves alone."""
        missing = [leaf for leaf in kernel.leaves if leaf in self._chosen and not self._needs[leaf]]
        return self._cost(kernel) + sum(self._cost(self._chosen[leaf]) for leaf in missing)

    def _changes(self, kernels: Sequence[Candidate]) -> dict[int, Candidate]:
        """Gives each kernel its outputs. What the kernels that they replace also stored goes back to its own."""
        replaced = (self._chosen[kernel.outputs[0]] for kernel in kernels)
        changes = {
            id: self._alone[id] for old in replaced for id in old.outputs[1:] if self._chosen[id] is old
        }
        return changes | {id: kernel for kernel in kernels for id in kernel.outputs}

    def _try(self, changes: Mapping[int, Candidate]) -> None:
        before = {id: self._chosen[id] for id in changes}
        if (change := self._apply(changes)) < -_LEAST_GAIN:
            self.total += change
            self._alone |= {id: kernel for id, kernel in changes.items() if len(kernel.outputs) == 1}
        else:
            self._apply(before)

    def _apply(self, changes: Mapping[int, Candidate]) -> float:
        """Returns the change in cost. Adding before removing keeps both walks to what really differs."""
        needed = [id for id in changes if self._needs[id]]
        old = [self._chosen[id] for id in needed]
        self._chosen.update(changes)
        return self._count([changes[id] for id in needed], 1) - self._count(old, -1)

    def _count(self, kernels: list[Candidate], step: int) -> float:
        """Adds or removes a use of each kernel, and returns the cost of all that start or stop being used."""
        total, uses, needs, chosen, edge = 0.0, self._uses, self._needs, self._chosen, int(step > 0)
        while kernels:
            kernel = kernels.pop()
            uses[kernel] = count = uses.get(kernel, 0) + step
            if count == edge:
                total += self._cost(kernel)
                for leaf in kernel.leaves:
                    needs[leaf] += step
                    if needs[leaf] == edge and leaf in chosen:
                        kernels.append(chosen[leaf])
        return total
