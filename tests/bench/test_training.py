"""The training workloads are the stated networks, and their check notices a wrong update."""

import dataclasses

import numpy as np
import pytest

from bench.harness.checking import RunnerError, check
from bench.harness.race import race
from bench.runners import training_torch
from bench.studies import overheads
from bench.workloads import catalogue, training, training_tasks


@pytest.mark.slow
def test_zyxc_and_jax_train_the_mlp_as_float64_pytorch_does():
    results = race("mlp_step", ["zyxc", "jax"], rounds=0, turn_seconds=0)
    assert {runner: result.failure for runner, result in results.items()} == {"zyxc": None, "jax": None}


def test_a_runner_that_skips_its_updates_fails_the_check():
    task = training_tasks.mlp()
    skipped = training.STEPS_BEFORE_CHECK
    late = dataclasses.replace(task, inputs=task.inputs[skipped:], labels=task.labels[skipped:])
    workload = catalogue.find("mlp_step")
    [expected], [untrained] = workload.expected(), training_torch.eager(late)()
    with pytest.raises(RunnerError, match="wrong by"):
        check([np.asarray(untrained)], [np.asarray(expected)], workload.tolerance)


def test_the_mlp_has_the_stated_sizes():
    task = training_tasks.mlp()
    assert [x.shape for x in task.weights.values() if x.ndim == 2] == [(512, 784), (512, 512), (10, 512)]
    assert task.inputs.shape[1:] == (128, 784)


def test_a_steps_graph_takes_the_parameters_and_adams_state_of_every_layer():
    one, two = (len(training.transformer_step_graph(layers).to_dict()["inputs"]) for layers in (1, 2))
    assert two - one == 12 * 3  # A layer has twelve parameters, and Adam two averages of each.


def test_every_overhead_is_measured_and_has_a_row():
    figures = overheads.measure(["zyxc"], repeats=1)
    assert all(figures[name]["zyxc"] > 0 for name in overheads.MEASURES)
    _, ours, theirs = zip(*overheads.rows(figures, ["zyxc", "jax"]), strict=True)
    assert [cell.split()[1] for cell in ours] == ["us", "us", "us", "ms", "ms"]
    assert set(theirs) == {"-"}
