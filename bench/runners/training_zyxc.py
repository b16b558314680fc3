"""Trains with `zyxc.nn` and `zyxc.optim`, the whole step under one `zyxc.jit` with the default options."""

from typing import Any

import numpy as np

import zyxc
from bench.workloads import training_tasks as tasks
from bench.workloads.training_tasks import Task
from bench.workloads.workload import Call
from zyxc import Tensor, nn, optim


class MLP(nn.Module):
    def __init__(self, layers: int) -> None:
        sizes = [tasks.PIXELS, *[tasks.HIDDEN] * layers, tasks.DIGITS]
        self.layers = nn.ModuleList(map(nn.Linear, sizes, sizes[1:]))

    def forward(self, x: Tensor) -> Any:
        *hidden, last = self.layers
        for layer in hidden:
            x = zyxc.relu(layer(x))
        return last(x)


class Transformer(nn.Module):
    def __init__(self, layers: int) -> None:
        sizes = tasks.WIDTH, tasks.HEADS, tasks.FEED_FORWARD
        self.tokens = nn.Embedding(tasks.VOCABULARY, tasks.WIDTH)
        self.positions = zyxc.asarray(np.zeros((tasks.LENGTH, tasks.WIDTH), np.float32))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                *sizes, dropout=0, activation="gelu", batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(tasks.WIDTH)
        self.head = nn.Linear(tasks.WIDTH, tasks.VOCABULARY)

    def forward(self, tokens: Tensor) -> Any:
        x = self.tokens(tokens) + self.positions
        for layer in self.layers:
            x = layer(x, is_causal=True)
        return self.head(zyxc.reshape(self.norm(x), (-1, tasks.WIDTH)))


def jitted(task: Task) -> Call:
    step, batches = _step(task), task.batches(zyxc.asarray)
    return lambda: [step(*next(batches)).numpy()]


def traced(task: Task) -> zyxc.Graph:
    graph: zyxc.Graph = _step(task).trace(*next(task.batches(zyxc.asarray)))
    return graph


def _step(task: Task) -> Any:
    model = MLP(task.layers) if task.network == "mlp" else Transformer(task.layers)
    model.load_state_dict(task.weights)
    optimizer = optim.Adam(model, tasks.LEARNING_RATE, betas=tasks.BETAS, eps=tasks.EPSILON)

    @zyxc.jit(fallback=False)
    def step(x: Tensor, labels: Tensor) -> Any:
        loss, gradients = nn.value_and_grad(model, lambda: nn.cross_entropy(model(x), labels))()
        optimizer.step(gradients)
        return loss

    return step
