"""Decides which of the requested targets a graph's kernels run on."""

from collections.abc import Sequence

from zyxc.compiler.ir.errors import BadValueError
from zyxc.compiler.ir.graph import Graph
from zyxc.compiler.target import Target


def choose_target(graph: Graph, targets: Sequence[Target]) -> Target:
    """All kernels of a plan run on one target: the one that the graph's pins name, or else a CPU."""
    if not targets:
        raise BadValueError("at least one target is needed")
    devices = [target.device for target in targets]
    if len(set(devices)) < len(set(targets)):
        raise BadValueError(f"a plan takes one target for each device, not {', '.join(map(str, targets))}")
    pins = {node.device for node in graph.nodes} | {spec.device for spec in graph.inputs}
    pinned = sorted(pin for pin in pins if pin is not None)
    if missing := [pin for pin in pinned if pin not in devices]:
        raise BadValueError(f"the graph pins work to {missing[0]}, but the target is {targets[0]}")
    if len(pinned) > 1:
        raise BadValueError("the graph pins work to both cpu and cuda, but a plan runs on one device")
    wanted = pinned[0] if pinned else "cpu"
    return next((target for target in targets if target.device == wanted), targets[0])
