"""Trains in PyTorch: eagerly with fused Adam, or through Inductor with the faster of two Adams."""

import timeit
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from bench.workloads import training_tasks as tasks
from bench.workloads.training_tasks import Task
from bench.workloads.workload import Call

Weights: TypeAlias = Mapping[str, Tensor]
Update: TypeAlias = Callable[[], object]

TRIAL_STEPS = 20

_adam = partial(torch.optim.Adam, lr=tasks.LEARNING_RATE, betas=tasks.BETAS, eps=tasks.EPSILON)


def in_float64(task: Task) -> Call:
    return _training(task, _loss, lambda weights: _adam(weights).step, torch.float64)


def eager(task: Task) -> Call:
    return _training(task, _loss, _fused_adam)


def compiled(task: Task) -> Call:
    adam = min(_fused_adam, _compiled_adam, key=partial(_update_seconds, task))
    # Otherwise each call would also try the guards of the trial's optimizer.
    torch.compiler.reset()
    return _training(task, torch.compile(_loss, fullgraph=True, dynamic=False), adam)


def _fused_adam(weights: list[Tensor]) -> Update:
    return _adam(weights, fused=True).step


def _compiled_adam(weights: list[Tensor]) -> Update:
    optimizer = _adam(weights)
    return torch.compile(lambda: optimizer.step())


def _update_seconds(task: Task, adam: Callable[[list[Tensor]], Update]) -> float:
    weights = [torch.tensor(x, requires_grad=True) for x in task.weights.values()]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    return min(timeit.repeat(adam(weights), number=1, repeat=TRIAL_STEPS))


def _training(
    task: Task,
    loss_of: Callable[..., Any],
    adam: Callable[[list[Tensor]], Update],
    dtype: torch.dtype = torch.float32,
) -> Call:
    weights = {name: torch.nn.Parameter(torch.tensor(x, dtype=dtype)) for name, x in task.weights.items()}
    batches = task.batches(lambda x: torch.tensor(x, dtype=dtype if x.dtype.kind == "f" else None))
    network, update = _mlp if task.network == "mlp" else _transformer, adam(list(weights.values()))

    def step() -> list[Tensor]:
        loss = loss_of(network, weights, task.layers, *next(batches))
        loss.backward()
        update()
        for weight in weights.values():
            weight.grad = None
        return [loss.detach()]

    return step


def _loss(network: Callable[..., Tensor], weights: Weights, layers: int, x: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(network(weights, layers, x), labels)


def _mlp(weights: Weights, layers: int, x: Tensor) -> Tensor:
    for n in range(layers):
        x = torch.relu(_linear(weights, f"layers.{n}.", x))
    return _linear(weights, f"layers.{layers}.", x)


def _transformer(weights: Weights, layers: int, tokens: Tensor) -> Tensor:
    x = functional.embedding(tokens, weights["tokens.weight"]) + weights["positions"]
    for n in range(layers):
        prefix = f"layers.{n}."
        projected = _linear(weights, f"{prefix}self_attn.in_proj_", _norm(weights, f"{prefix}norm1.", x))
        q, k, v = (
            part.view(*tokens.shape, tasks.HEADS, -1).transpose(1, 2) for part in projected.chunk(3, -1)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + _linear(weights, f"{prefix}self_attn.out_proj.", mixed.transpose(1, 2).flatten(2))
        hidden = _linear(weights, f"{prefix}linear1.", _norm(weights, f"{prefix}norm2.", x))
        x = x + _linear(weights, f"{prefix}linear2.", functional.gelu(hidden))
    return _linear(weights, "head.", _norm(weights, "norm.", x).flatten(0, 1))


def _linear(weights: Weights, prefix: str, x: Tensor) -> Tensor:
    return functional.linear(x, weights[f"{prefix}weight"], weights[f"{prefix}bias"])


def _norm(weights: Weights, prefix: str, x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], weights[f"{prefix}weight"], weights[f"{prefix}bias"])
