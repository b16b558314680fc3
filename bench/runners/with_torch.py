"""Runs a graph in PyTorch, eagerly or through Inductor with frozen weights."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor, fx, nn
from torch.nn import functional

from bench.workloads.graph import Arrays, Graph, Ops, slice_axis
from bench.workloads.workload import Call


def eager(graph: Graph, inputs: Arrays) -> Call:
    weights, data = graph.split(inputs)
    return _inference(as_module(graph, weights), data)


def compiled(graph: Graph, inputs: Arrays) -> Call:
    weights, data = graph.split(inputs)
    # Dynamo reads this setting too, so it cannot be one of `torch.compile`'s options.
    torch._inductor.config.freezing = True
    return _inference(torch.compile(as_module(graph, weights), fullgraph=True, dynamic=False), data)


def _inference(module: Callable[..., list[Tensor]], data: Arrays) -> Call:
    tensors = [torch.tensor(x) for x in data.values()]
    return torch.inference_mode()(lambda: module(*tensors))


def as_module(graph: Graph, weights: Arrays) -> nn.Module:
    """A module whose `forward` is straight-line Python, so that no call pays for the interpreter."""
    code = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(code)
    parameters, values = {}, {}
    for position, entry in enumerate(graph.inputs):
        name = f"input_{position}"
        if entry.frozen:
            parameters[name] = nn.Parameter(torch.tensor(weights[entry.name]), requires_grad=False)
        values[entry.name] = fx.Proxy(code.get_attr(name) if entry.frozen else code.placeholder(name), tracer)
    code.output([result.node for result in graph.with_linear_layers().interpret(OPS, values)])
    return fx.GraphModule(parameters, code).eval()


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axis=(), keepdims=False: function(x, dim=axis, keepdim=keepdims)


def _take(x: Any, indices: Any, axis: int) -> Any:
    if axis == 0:
        return functional.embedding(indices, x)
    return x.index_select(axis, indices)


OPS: Ops = {
    "add": operator.add,
    "astype": lambda x, dtype: x.to(getattr(torch, dtype)),
    "divide": operator.truediv,
    "exp": torch.exp,
    "expand_dims": lambda x, axis=0: x.unsqueeze(axis),
    "gelu": functional.gelu,
    "layer_norm": lambda x, weight, bias, eps=1e-5: functional.layer_norm(x, weight.shape, weight, bias, eps),
    "linear": lambda x, matrix, bias: functional.linear(x, matrix.t(), bias),
    "matmul": torch.matmul,
    "matrix_transpose": lambda x: x.transpose(-2, -1),
    "max": _reduction(torch.amax),
    "mean": _reduction(torch.mean),
    "multiply": operator.mul,
    "permute_dims": lambda x, axes: x.permute(axes),
    "relu": torch.relu,
    "reshape": lambda x, shape: x.reshape(shape),
    "slice": slice_axis,
    "softmax": lambda x, axis=-1: functional.softmax(x, axis),
    "sqrt": torch.sqrt,
    "subtract": operator.sub,
    "sum": _reduction(torch.sum),
    "take": _take,
}
