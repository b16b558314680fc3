"""Mends or finds, in a graph of Dynamo's or of `torch.export`, the aliases that AOTAutograd gets wrong."""

import inspect
import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from zyxc.torch._tensors import storages

_DROPOUTS = (functional.dropout, torch.dropout, torch.ops.aten.dropout, torch.ops.aten.dropout.default)
_IN_PLACE_OPERATORS = {operator.setitem} | {
    getattr(operator, f"i{name}")
    for name in (
        "add",
        "and",
        "floordiv",
        "lshift",
        "mod",
        "mul",
        "or",
        "pow",
        "rshift",
        "sub",
        "truediv",
        "xor",
    )
}


def remove_idle_dropouts(module: fx.GraphModule) -> None:
    """In eager mode these give their input itself, and tracing gives a copy."""
    for node in list(module.graph.nodes):
        if node.op == "call_function" and node.target in _DROPOUTS:
            given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
            if given.get("p") == 0 or given.get("training", given.get("train")) is False:
                node.replace_all_uses_with(given["input"])
                module.graph.erase_node(node)
        elif node.target is torch.ops.higher_order.tag_activation_checkpoint:
            remove_idle_dropouts(getattr(module, str(node.all_input_nodes[0].target)))
    module.recompile()


def unfaithful_write(module: fx.GraphModule) -> str | None:
    """Describes a write that AOTAutograd cannot carry back from a view to its base, if there is one.

    It does that by the view's gradient, which zeroes what the view skips and adds up what it repeats.
    """
    for part in module.modules():
        causes: dict[fx.Node, str] = {}
        for node in part.graph.nodes if isinstance(part, fx.GraphModule) else ():
            if written := next((x for x in _written_by(node) if x in causes), None):
                return f"it writes to {causes[written]}"
            bases = (x for x in node.all_input_nodes if x in causes and _memory(x) & _memory(node))
            if cause := next(map(causes.get, bases), None) or _irregularity(node):
                causes[node] = cause
    return None


def writes_in_place(module: fx.GraphModule) -> bool:
    return any(map(_written_by, module.graph.nodes))


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    values = tree_leaves(node.meta.get("example_value", node.meta.get("val")))
    return [
        x for x in values if isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_nested
    ]


def _memory(node: fx.Node) -> set[int]:
    return storages(_tensors(node))


def _name(node: fx.Node) -> str:
    """Of the method, the function or the op."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def _irregularity(node: fx.Node) -> str | None:
    for view in _tensors(node):
        if node.op != "placeholder" and _name(node) == "unfold":
            base = _tensors(node.all_input_nodes[0])[0]
            if _repeats(view) or not statically_known_true(view.numel() == base.numel()):
                return "windows of `unfold` that overlap or leave gaps"
        elif _repeats(view) and (node.op == "placeholder" or _is_view(node)):
            return "a view that holds an element more than once"
    return None


def _is_view(node: fx.Node) -> bool:
    return any(_memory(x) & _memory(node) for x in node.all_input_nodes)


def _repeats(x: torch.Tensor) -> bool:
    """Whether two elements may have one address, at the sizes of the traced call."""
    reach = 1
    for stride, size in sorted(zip(map(_traced, x.stride()), map(_traced, x.shape), strict=True)):
        if size > 1 and stride < reach:
            return 0 not in map(_traced, x.shape)
        reach += stride * max(size - 1, 0)
    return False


def _traced(size: Any) -> int:
    return size if isinstance(size, int) else size.node.hint or 0


def _written_by(node: fx.Node) -> list[fx.Node]:
    if node.op not in ("call_function", "call_method"):
        return []
    name, written = _name(node), [node.kwargs.get("out")]
    is_in_place = name.startswith(("__i", "__setitem")) or (name.endswith("_") and not name.endswith("__"))
    if node.target in _IN_PLACE_OPERATORS or _is_given_inplace(node) or is_in_place:
        written += node.args[:1]
    return [x for x in tree_leaves(written) if isinstance(x, fx.Node)]


def _is_given_inplace(node: fx.Node) -> bool:
    if not inspect.isfunction(node.target) or node.target.__module__ != functional.__name__:
        return False
    return bool(inspect.signature(node.target).bind(*node.args, **node.kwargs).arguments.get("inplace"))
