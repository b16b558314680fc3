"""The backend of `torch.compile`: AOTAutograd makes graphs of ATen ops, and these become compiled parts."""

import operator
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext

from zyxc.compiler.ir.errors import BadValueError
from zyxc.torch._call import UnsupportedError
from zyxc.torch._compiled_part import CompiledPart
from zyxc.torch._lowering import example
from zyxc.torch._numbers import Literals, mark_literals, traced_literals
from zyxc.torch._partition import Part, Partition, partition
from zyxc.torch._resizing import keep_uncertain_resizes
from zyxc.torch._settings import Settings
from zyxc.torch._table import decompositions
from zyxc.torch._tensors import storage_order


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(module, backend="zyxc", options=...)` calls for each graph that it captures.

    Options:
        fallback: With False, an op that zyxc lacks is an error, and does not run in PyTorch.
        frozen: With True, inference packs weights once, and again only if PyTorch records a change.
        target, server, numerics, budget: As for `zyxc.compile`.
    """
    if mode is not None:
        raise BadValueError(
            f"zyxc has no mode {mode!r}; options={{'budget': SECONDS}} sets how long it tunes"
        )
    settings = Settings.read(options or {})
    keep_uncertain_resizes(module)
    literals = traced_literals()
    compiler = aot_autograd(
        fw_compiler=partial(_compile, settings, literals, False),
        inference_compiler=partial(_compile, settings, literals, settings.frozen),
        decompositions=decompositions(),
        partition_fn=min_cut_rematerialization_partition,
    )
    return compiler(module, example_inputs)


def _compile(
    settings: Settings, literals: Literals, frozen: bool, module: fx.GraphModule, example_inputs: object
) -> Any:
    mark_literals(module.graph, literals)
    division = partition(module.graph)
    if lacking := ", ".join(division.lacking):
        if not settings.fallback:
            raise UnsupportedError(f"fallback is off, and zyxc lacks these ops: {lacking}")
        warnings.warn(f"zyxc lacks these ops, so they run in PyTorch: {lacking}", stacklevel=1)
    weights = _weights(module.graph) if frozen else ()
    return make_boxed_func(_assemble(module, division, weights, settings).forward)


def _weights(graph: fx.Graph) -> set[fx.Node]:
    """The parameters and buffers that the graph only reads."""
    inputs, known = graph.find_nodes(op="placeholder"), TracingContext.get().fw_metadata
    assert known
    kept = set(known.static_input_indices).difference(known.mutated_inp_runtime_indices)
    return {inputs[position] for position in kept}


def _assemble(
    module: fx.GraphModule, division: Partition, weights: Collection[fx.Node], settings: Settings
) -> fx.GraphModule:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for step in division.steps:
        if not isinstance(step, Part):
            copies[step] = graph.node_copy(step, copies.__getitem__)
            continue
        part = CompiledPart(step, division.sources, weights, settings)
        sizes = [
            copies[node] if axis is None else graph.call_method("size", (copies[node], axis))
            for node, axis in (division.sources[symbol] for symbol in part.symbols)
        ]
        results = graph.call_function(part.__call__, (sizes, *(copies[node] for node in step.inputs)))
        for position, node in enumerate(step.outputs):
            copies[node] = graph.call_function(operator.getitem, (results, position))
            strides = example(node).stride()
            if storage_order(example(node)) is None and all(type(n) is int for n in strides):
                copies[node] = graph.call_function(_restride, (copies[node], strides))
    return fx.GraphModule(module, graph)


def _restride(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """For the few results that PyTorch lays out with gaps, or with one element in several places."""
    y = x.new_empty_strided(x.shape, strides)
    once = tuple(slice(None if stride else 1) for stride in strides)
    y[once] = x[once]
    return y
