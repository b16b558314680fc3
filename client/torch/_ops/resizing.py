"""Finds the resizes for which PyTorch's decomposition gives other values than its kernels, and keeps those whole.

The kernels round `uint8` between their passes. Some also ignore a scale that leaves an axis as long as it was, or
twice as long. Which kernel runs depends on the machine, the sizes and the layout, so only PyTorch has the answer.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.nn import functional


def keep_uncertain_resizes(module: fx.GraphModule) -> None:
    """Changes a graph of Dynamo's, before AOTAutograd decomposes it."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.find_nodes(op="call_function", target=functional.interpolate):
                node.target = _interpolate
            part.recompile()


def has_uncertain_resize(graph: fx.Graph) -> bool:
    """For a graph of `torch.export`, in which a resize's last argument is its scales."""
    return any(
        _is_uncertain(str(node.target), node.all_input_nodes[0].meta["val"], node.meta["val"], node.args[-1])
        for node in graph.nodes
        if str(node.target).startswith("aten.upsample_") and str(node.target).endswith(".vec")
    )


def _is_uncertain(op: str, x: torch.Tensor, y: torch.Tensor, scales: Any) -> bool:
    if "nearest" not in op and x.dtype is torch.uint8:
        return True
    multiples = (1, 2) if "nearest" in op else (1,)
    axes = zip(scales or (), x.shape[2:], y.shape[2:], strict=False)
    return any(n < scale < n + 1 and new == n * old for scale, old, new in axes for n in multiples)


def _interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    y = functional.interpolate(
        input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    )
    rank, scales = input.ndim - 2, []
    if scale_factor is not None and not recompute_scale_factor:
        scales = list(scale_factor) if isinstance(scale_factor, Sequence) else [scale_factor] * rank
    op = f"upsample_{mode}{rank}d"
    if antialias or mode in ("area", "nearest-exact") or not _is_uncertain(op, input, y, scales):
        return y
    alignment = [] if mode == "nearest" else [bool(align_corners)]
    return _eager_resize(input, op, list(y.shape[2:]), alignment, scales)


def _resize(
    x: torch.Tensor, op: str, size: list[int], alignment: list[bool], scales: list[float]
) -> torch.Tensor:
    y: torch.Tensor = getattr(torch.ops.aten, op).default(x, size, *alignment, *scales)
    return y


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, ctx.op, size, alignment, scales = inputs
    ctx.settings = size, x.shape, *alignment, *scales


def _resize_backward(ctx: Any, g: torch.Tensor) -> tuple[Any, ...]:
    return getattr(torch.ops.aten, f"{ctx.op}_backward")(g, *ctx.settings), None, None, None, None


# Tracing decomposes ATen's own resizes whatever a backend asks for, but it cannot see into a custom op.
_eager_resize = torch.library.custom_op("zyxc::eager_resize", _resize, mutates_args=())
_eager_resize.register_fake(_resize)
_eager_resize.register_autograd(_resize_backward, setup_context=_remember)
