"""What a graph and the requested targets settle before any search: the plan's target, and where its arrays live."""

from collections.abc import Sequence
from typing import NamedTuple, cast

from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.target import Device, Target


class Homes(NamedTuple):
    """The device of each input, and of each output."""

    inputs: tuple[Device, ...]
    outputs: tuple[Device, ...]


def choose_target(graph: Graph, targets: Sequence[Target]) -> Target:
    """A CPU and a GPU become one target, whose plans may use both."""
    if not targets:
        raise BadValueError("at least one target is needed")
    parts = dict.fromkeys(target.on(device) for target in targets for device in target.devices)
    alone = {part.device: part for part in parts}
    if len(alone) < len(parts):
        raise BadValueError(f"a plan takes one target for each device, not {', '.join(map(str, targets))}")
    target = alone["cpu"].beside(alone["cuda"]) if len(alone) > 1 else targets[0]
    if missing := {node.device for node in graph.nodes} - {None, *alone}:
        raise BadValueError(f"the graph pins work to {missing.pop()}, but the target is {target}")
    if "cuda" not in alone and any(spec.device == "cuda" for spec in graph.inputs):
        raise BadValueError(f"an input of the graph lives on cuda, but the target is {target}")
    return target


def find_homes(graph: Graph, target: Target) -> Homes:
    """An output lives where its donor does, or else where its node is pinned, or else follows the changing inputs."""
    inputs = tuple(cast(Device, spec.device or target.device) for spec in graph.inputs)
    placed = list(zip(graph.inputs, inputs, strict=True))
    usual = "cuda" if any(home == "cuda" and not spec.frozen for spec, home in placed) else target.device
    donors = {spec.donate: home for spec, home in placed}
    outputs = (donors.get(j) or graph.nodes[id].device or usual for j, id in enumerate(graph.outputs))
    return Homes(inputs, tuple(cast(Device, home) for home in outputs))
