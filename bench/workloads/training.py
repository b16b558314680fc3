"""The workloads that take a whole step of training: forward, backward and Adam's update."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np

import zyxc
from bench.workloads import training_tasks
from bench.workloads.graph import Arrays
from bench.workloads.training_tasks import Task
from bench.workloads.workload import Call, Workload

STEPS_BEFORE_CHECK = 3
"""The loss that is checked comes after these, so it is right only if their gradients and updates were."""

# Named and not imported, so that a process loads only the one library that it runs.
_RUNNERS = {
    "zyxc": "bench.runners.training_zyxc:jitted",
    "torch": "bench.runners.training_torch:eager",
    "torch.compile": "bench.runners.training_torch:compiled",
    "jax": "bench.runners.training_jax:jitted",
}


def training_workload(make_task: Callable[[], Task]) -> Workload:
    def set_up(runner: str) -> Call:
        step: Call = resolve_name(runner)(make_task())
        for _ in range(STEPS_BEFORE_CHECK):
            step()
        return step

    return Workload(
        expected=lambda: set_up("bench.runners.training_torch:in_float64")(),
        runners={name: partial(set_up, runner) for name, runner in _RUNNERS.items()},
    )


def transformer_step_graph(layers: int = 2) -> zyxc.Graph:
    """The graph that `zyxc.jit` traces for `transformer_step`, with that many layers."""
    return _graph(training_tasks.transformer(layers))


def step_with_inputs(make_task: Callable[[], Task]) -> tuple[dict[str, Any], Arrays]:
    """A step's graph.json, and inputs for it as from the middle of a run.

    Adam's first step moves by a gradient's sign, which for a gradient near zero is only rounding.
    """
    task = make_task()
    document = _graph(task).to_dict()
    given = {f"model.{name}": x for name, x in task.weights.items()}
    given |= {"x": task.inputs[0], "labels": task.labels[0]}
    given |= {"optimizer._lr": np.array(training_tasks.LEARNING_RATE), "optimizer._steps": np.array(100)}
    averages = {x["name"]: x for x in document["inputs"] if x["name"].startswith("optimizer._state")}
    return document, given | {name: np.full(x["shape"], 1e-6, x["dtype"]) for name, x in averages.items()}


def _graph(task: Task) -> zyxc.Graph:
    from bench.runners.training_zyxc import traced

    return traced(task)
