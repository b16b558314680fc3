"""Makes a plan right whether or not a donated input and its output are the same memory.

The launch that writes such an output waits until nothing else will read the input, and until the plan's checks
are known, so that a call which fails changes nothing. Where it cannot wait, it writes elsewhere, and a copy ends
the call. So it does if much work would follow, since Ctrl-C cannot stop a call that has begun to overwrite its inputs.
"""

import heapq
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, count

from zyxc.compiler.autotune.catalog import Catalog
from zyxc.compiler.egraph.egraph import EGraph
from zyxc.compiler.extract.extraction import Extraction, Launch, copy_launch
from zyxc.compiler.ir import primitives as prims
from zyxc.compiler.kernel.description import Kind, Load
from zyxc.compiler.target import Device

MOST_UNSTOPPABLE_MICROSECONDS = 100_000
"""The estimated work that may follow the first write to an input."""
MOST_COPYING_SHARE = 0.1
"""Copies that keep to that limit may add this share of the work that they let Ctrl-C stop."""


def allow_donation(
    extraction: Extraction, egraph: EGraph, check_count: int, catalogs: Mapping[Device, Catalog]
) -> Extraction:
    if not (donors := _donors(extraction, egraph)):
        return extraction
    checks = set(extraction.outputs[len(extraction.outputs) - check_count :])
    checkers = {step for step, launch in enumerate(extraction.call) if checks.intersection(launch.outputs)}
    readers: defaultdict[int | None, set[int]] = defaultdict(set)
    for step, launch in enumerate(extraction.call):
        for array in launch.inputs:
            readers[array].add(step)

    def awaited(step: int, array: int) -> set[int]:
        """What must be done before a step may write over the donor of `array`. A check of its own never is."""
        return checkers | (readers[donors[array]] - {step})

    waits: dict[int, set[int]] = {}
    for step, launch in enumerate(extraction.call):
        for array in donors.keys() & launch.outputs:
            waits.setdefault(step, set()).update(awaited(step, array) - {step})

    order = _reordered(extraction.call, waits)
    ranks = {step: rank for rank, step in enumerate(order)}
    early = _too_early([extraction.call[step] for step in order], donors, catalogs)
    spare = count(max(len(egraph.classes), *(max(launch.outputs) for launch in extraction.call)) + 1)
    outputs, copies = list(extraction.outputs), []
    for step in waits:
        launch = extraction.call[step]
        catalog = catalogs[launch.device]
        for position, array in enumerate(launch.outputs):
            if array not in donors:
                continue
            is_last = all(ranks[other] < ranks[step] for other in awaited(step, array))
            if array in early or not (is_last and _can_overwrite(launch, catalog, donors[array], position)):
                outputs[outputs.index(array)] = copy = next(spare)
                last = copy_launch(launch.group.output_types[position], array, copy, catalog.backend.roofline)
                copies.append(replace(last, device=launch.device))
    return Extraction(
        extraction.prepare, (*(extraction.call[step] for step in order), *copies), tuple(outputs)
    )


def _donors(extraction: Extraction, egraph: EGraph) -> dict[int, int | None]:
    """For each output that may take an input's memory, the class of that input, or None if nothing reads it."""
    firsts = (eclass.nodes[0] for eclass in egraph.classes)
    input_classes = {node.position: id for id, node in enumerate(firsts) if node.op is prims.INPUT}
    return {
        array: input_classes.get(position)
        for position, spec in enumerate(egraph.inputs)
        if spec.donate is not None and (array := extraction.outputs[spec.donate]) is not None
    }


def _too_early(
    launches: Sequence[Launch], donors: Container[int], catalogs: Mapping[Device, Catalog]
) -> set[int]:
    """The outputs with donors that are written long before the call ends, if they are cheap to copy."""
    backwards = [launch for launch in reversed(launches) if launch.device == "cpu"]
    early, copying, stoppable = set(), 0.0, 0.0
    for launch, rest in zip(backwards, accumulate(launch.estimate for launch in backwards), strict=True):
        for array, type in zip(launch.outputs, launch.group.output_types, strict=True):
            if array in donors and rest > MOST_UNSTOPPABLE_MICROSECONDS:
                early.add(array)
                copying += copy_launch(type, array, array, catalogs["cpu"].backend.roofline).estimate
                stoppable = rest
    return early if copying <= MOST_COPYING_SHARE * stoppable else set()


def _reordered(launches: Sequence[Launch], waits: Mapping[int, set[int]]) -> list[int]:
    """The order nearest to the given one in which launches keep their `waits`, as far as they can."""
    writers = {array: step for step, launch in enumerate(launches) for array in launch.outputs}
    needs = [{writers[array] for array in launch.inputs if array in writers} for launch in launches]
    wishes = [set(waits.get(step, ())) for step in range(len(launches))]
    followers: defaultdict[int, list[int]] = defaultdict(list)
    for step in range(len(launches)):
        for earlier in needs[step] | wishes[step]:
            followers[earlier].append(step)
    queue = sorted((bool(wishes[step]), step) for step in range(len(launches)) if not needs[step])
    order: dict[int, None] = {}
    while queue:
        if (step := heapq.heappop(queue)[1]) not in order:
            order[step] = None
            for later in followers[step]:
                needs[later].discard(step)
                wishes[later].discard(step)
                if not needs[later]:
                    heapq.heappush(queue, (bool(wishes[later]), later))
    return list(order)


def _can_overwrite(launch: Launch, catalog: Catalog, array: int | None, output: int) -> bool:
    """Whether the kernel reads `array` only at the very place where it is about to store that output."""
    lowered = catalog.lowered(launch.group)[0]
    kernel = lowered.kernel
    store = next(store for store in kernel.stores if store.output == output)
    untimely: set[int] = set()  # The values that may be computed after other elements have been stored.
    if kernel.kind is Kind.CONTRACTION:
        untimely = set(kernel.cone([kernel.contraction.total]))
    elif kernel.kind is Kind.SCATTER:
        scattered = kernel.stores[-1]
        untimely = set(kernel.cone([scattered.value, *kernel.looked_up(scattered.index)]))
    elif kernel.kind is not Kind.MAP:
        untimely = set(range(len(kernel.values)))
    return all(
        id not in untimely and value.index == store.index and not launch.start(lowered.sources[value.operand])
        for id, value in enumerate(kernel.values)
        if isinstance(value, Load) and launch.inputs[lowered.sources[value.operand].position] == array
    )
