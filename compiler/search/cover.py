"""Turns a selection of kernels into launches in running order, each with the small graph that it computes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import TypeVar

from zyxc.compiler.backend import Roofline
from zyxc.compiler.ir.graph import Graph, Input, Node, TensorType
from zyxc.compiler.search import cost_model
from zyxc.compiler.search.cuts import Candidate
from zyxc.compiler.search.egraph import EGraph
from zyxc.compiler.search.select import Selection

T = TypeVar("T")


@dataclass(frozen=True)
class Launch:
    """Arrays are known by their classes. One that is no class's own has a number beyond theirs."""

    group: Graph
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    estimate: float
    signature: int | None = None


@dataclass(frozen=True)
class Cover:
    prepare: tuple[Launch, ...]
    call: tuple[Launch, ...]
    outputs: tuple[int | None, ...]
    """The array that becomes each output, or None for an empty one."""


def wanted_outputs(egraph: EGraph) -> list[int]:
    return [output for output in egraph.outputs if 0 not in egraph.classes[output].type.shape]


def make_cover(egraph: EGraph, selection: Selection, roofline: Roofline) -> Cover:
    classes, spare = egraph.classes, count(len(egraph.classes))

    def producers(ids: Iterable[int]) -> list[Candidate]:
        return [selection[id] for id in ids if id in selection]

    prepare: list[Launch] = []
    call: list[Launch] = []
    for kernel in _in_order(producers(egraph.outputs), lambda kernel: producers(sorted(kernel.leaves))):
        root, *extras = kernel.outputs
        extras = [id for id in extras if selection.get(id) is kernel]
        group, inputs = _group(egraph, kernel, [root, *extras])
        outputs = (root if selection.get(root) is kernel else next(spare), *extras)
        (prepare if classes[root].frozen else call).append(
            Launch(group, inputs, outputs, kernel.estimate, kernel.signature)
        )

    # Each output owns its memory, so one that is also an input, frozen or another output is a copy.
    results: dict[int, int | None] = {}
    taken: set[int] = set()
    for position, id in enumerate(egraph.outputs):
        type = classes[id].type
        if 0 in type.shape:
            results[position] = None
        elif classes[id].is_given or classes[id].frozen or id in taken:
            results[position] = copy = next(spare)
            call.append(copy_launch(type, id, copy, roofline))
        else:
            results[position] = id
            taken.add(id)
    return Cover(tuple(prepare), tuple(call), tuple(results.values()))


def _in_order(roots: list[T], before: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Depth first, so that an array is read soon after it is written, while it is still in cache."""
    seen: set[T] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        item, is_ready = stack.pop()
        if is_ready:
            yield item
        elif item not in seen:
            seen.add(item)
            stack += [(item, True), *((earlier, False) for earlier in reversed(list(before(item))))]


def _group(egraph: EGraph, kernel: Candidate, outputs: list[int]) -> tuple[Graph, tuple[int, ...]]:
    """The kernel's members as a graph, and the classes that are its inputs."""
    members, in_call = kernel.members, not egraph.classes[outputs[0]].frozen
    numbers: dict[int, int] = {}
    nodes: list[Node] = []
    inputs: dict[int, Input] = {}
    for id in _in_order(outputs, lambda id: members[id].args if id in members else ()):
        numbers[id], eclass = len(nodes), egraph.classes[id]
        if id in members:
            nodes.append(members[id]._replace(args=tuple(numbers[arg] for arg in members[id].args)))
        else:
            nodes.append(Node("input", (), (len(inputs), eclass.type), eclass.type))
            inputs[id] = Input(eclass.type, frozen=eclass.frozen and in_call)
    return Graph(tuple(inputs.values()), tuple(nodes), tuple(numbers[id] for id in outputs)), tuple(inputs)


def copy_launch(type: TensorType, source: int, target: int, roofline: Roofline) -> Launch:
    group = Graph((Input(type),), (Node("input", (), (0, type), type),), (0,))
    estimate = roofline.launch_microseconds + 2 * cost_model.storing_time(type, roofline)
    return Launch(group, (source,), (target,), estimate)
