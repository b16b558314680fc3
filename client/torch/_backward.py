"""Leaves out of a backward pass the results that the loss does not depend on.

AOTAutograd gives those a gradient of zeros. A parameter behind them then gets zeros and not None, which weight decay
tells apart, and 0 times an infinite derivative puts NaN into the gradients that they share with the loss.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx
from torch._functorch.autograd_function import autograd_function_apply
from torch.autograd.function import BackwardCFunction
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from zyxc.torch._lowering import example


def may_miss_gradients(captured: fx.Graph) -> bool:
    """Compiled autograd runs the whole backward graph itself, and a subclass's gradient is several tensors."""
    ends = [*captured.find_nodes(op="placeholder"), *captured.output_node().all_input_nodes]
    has_subclasses = any(is_traceable_wrapper_subclass(node.meta.get("example_value")) for node in ends)
    return not has_subclasses and not torch._dynamo.config.compiled_autograd


def tie_custom_gradients(module: fx.GraphModule) -> None:
    """Makes each gradient that an `autograd.Function` gives depend on each that it takes, in a graph of Dynamo's.

    Eager mode runs such a backward whole or not at all, whatever use it makes of them.
    """
    for node in module.graph.find_nodes(op="call_function", target=autograd_function_apply):
        forward, backward = (getattr(module, str(body.target)) for body in node.all_input_nodes[:2])
        count = len(forward.graph.output_node().args[0][0])
        taken, output = backward.graph.find_nodes(op="placeholder")[:count], backward.graph.output_node()
        for given in output.all_input_nodes:
            if ignored := [x for x in taken if not _reaches(x, given)]:
                with backward.graph.inserting_before(output):
                    output.replace_input_with(given, backward.graph.call_function(_tied, (given, *ignored)))
        backward.recompile()


def _reaches(start: fx.Node, end: fx.Node) -> bool:
    reached = {start}
    for node in start.graph.nodes:
        if not reached.isdisjoint(node.all_input_nodes):
            reached.add(node)
    return end in reached


def _tied(gradient: torch.Tensor, *others: Any) -> torch.Tensor:
    for other in others:
        if isinstance(other, torch.Tensor):
            gradient = gradient - other.new_zeros((), dtype=gradient.dtype, device=gradient.device)
    return gradient


def report_missing_gradients(results: Iterable[Any], first_step: int) -> None:
    """Has autograd pass None to the compiled graph that made `results`, for each that gets no gradient.

    `first_step` is autograd's sequence number before the call. Views and copies may lie between the two.
    """
    steps = [getattr(x, "grad_fn", None) for x in results]
    of_this_call = range(first_step, torch._C._autograd._get_sequence_nr())
    while steps:
        step = steps.pop()
        if step is None or step._sequence_nr() not in of_this_call:
            continue
        if isinstance(step, BackwardCFunction):
            step.set_materialize_grads(False)
            return
        steps += (earlier for earlier, _ in step.next_functions)


class Backward:
    """A backward graph, compiled for each set of missing gradients that it meets."""

    def __init__(
        self, module: fx.GraphModule, compile: Callable[[fx.GraphModule], Callable[..., Any]]
    ) -> None:
        self._module, self._compile = module, compile
        inputs = module.graph.find_nodes(op="placeholder")
        self._tangents = {n: node for n, node in enumerate(inputs) if node.name.startswith("tangents")}
        self._variants: dict[tuple[fx.Node, ...], Callable[..., Any]] = {}

    def __call__(self, *args: Any) -> Any:
        missing = tuple(node for position, node in self._tangents.items() if args[position] is None)
        if missing not in self._variants:
            present = [node for node in self._tangents.values() if node not in missing]
            self._variants[missing] = self._compile(_without(self._module, missing, present))
        if missing:
            _guard_hooks(torch._C._current_autograd_node())
        return self._variants[missing](*args)


class _UnlessMissing(NamedTuple):
    """A hook on a tensor's gradient, or on the tensor once its gradient has been accumulated."""

    hook: Callable[[torch.Tensor], Any]
    takes_gradient: bool

    def __call__(self, x: Any) -> Any:
        return None if (x if self.takes_gradient else x.grad) is None else self.hook(x)


def _guard_hooks(step: Any) -> None:
    """Autograd visits each input of a compiled graph, and would call its hooks with a None that they never expect."""
    for earlier, _ in step.next_functions:
        if (leaf := getattr(earlier, "variable", None)) is None:
            continue
        for hooks, takes_gradient in (
            (leaf._backward_hooks, True),
            (leaf._post_accumulate_grad_hooks, False),
        ):
            for key, hook in list(hooks.items()) if hooks else ():
                if not isinstance(hook, _UnlessMissing):
                    hooks[key] = _UnlessMissing(hook, takes_gradient)


def _without(
    module: fx.GraphModule, missing: Collection[fx.Node], present: Collection[fx.Node]
) -> fx.GraphModule:
    """A backward graph is linear in its tangents, so what depends on the missing ones alone is missing too."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    absent, flowing = set(missing), set(present)
    for node in module.graph.find_nodes(op="placeholder"):
        copies[node] = graph.node_copy(node)
    # The partitioner hands a backward graph each symbol of its tangents as an input.
    symbols = {
        example(x).node.expr: copy for x, copy in copies.items() if isinstance(example(x), torch.SymInt)
    }

    def operand(node: fx.Node) -> Any:
        return _zeros(graph, example(node), symbols) if node in absent else copies[node]

    for node in module.graph.nodes:
        if node.op == "output":
            graph.output(fx.node.map_arg(node.args[0], lambda x: None if x in absent else copies[x]))
        elif node.op == "placeholder":
            continue
        elif isinstance(example(node), torch.SymInt):
            copies[node] = graph.node_copy(node, operand)  # A missing gradient still has sizes.
        elif flowing.isdisjoint(node.all_input_nodes) and not absent.isdisjoint(node.all_input_nodes):
            absent.add(node)
        else:
            copies[node] = graph.node_copy(node, operand)
            if not flowing.isdisjoint(node.all_input_nodes):
                flowing.add(node)
    return fx.GraphModule(module, graph)


def _zeros(graph: fx.Graph, like: Any, symbols: Mapping[sympy.Expr, fx.Node]) -> Any:
    """What a missing gradient counts as where it meets one that is there."""
    if not isinstance(like, torch.Tensor):
        return 0
    shape = [size if isinstance(size, int) else _size(graph, size, symbols) for size in like.shape]
    node = graph.call_function(
        torch.ops.aten.zeros.default, (shape,), {"dtype": like.dtype, "device": like.device}
    )
    node.meta["val"] = like
    return node


def _size(graph: fx.Graph, size: torch.SymInt, symbols: Mapping[sympy.Expr, fx.Node]) -> fx.Node:
    expression = size.node.expr
    names = list(expression.free_symbols)

    def evaluate(*values: int) -> int:
        return int(expression.subs(zip(names, values, strict=True)))

    node = graph.call_function(evaluate, tuple(symbols[name] for name in names))
    node.meta["val"] = size
    return node
