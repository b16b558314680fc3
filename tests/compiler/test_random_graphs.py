"""Random graphs, under the model's choices and under those that other machines' timings might lead to."""

import pytest
from compiling import compile_document, evaluate, random_stopwatch
from random_graphs import RandomGraph, assert_agree

from zyxc.runtime.host import can_run, resolve_target

# A level that this machine cannot run gives its turn to the machine's own.
LEVELS = [level if can_run(resolve_target(level)) else "cpu" for level in ("cpu:x86-64-v3", "cpu:x86-64")]
TARGETS = ["cpu", "cpu", "cpu", "cuda:sm_90", *LEVELS]


@pytest.mark.parametrize("seed", range(150))
def test_plans_agree_with_the_reference(seed):
    graph = RandomGraph(seed)
    stopwatch = random_stopwatch(seed) if seed % 5 else None
    program = compile_document(graph.document, TARGETS[seed % len(TARGETS)], stopwatch)
    assert_agree(graph, program(graph.inputs), evaluate(graph.document, graph.inputs))
