"""Compiles graphs in this process and runs them, on each back end and under timings that a test makes up."""

import random
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
from emulated import EmulatedExecutable
from emulated_gpu import GUARDS, ORDERS, EmulatedGpu

from zyxc._api.program import make_program
from zyxc._privacy.conceal import conceal
from zyxc.compiler.autotune import catalog
from zyxc.compiler.backends.cuda import nvrtc
from zyxc.compiler.greedy import compile_greedily
from zyxc.compiler.ir import reference
from zyxc.compiler.ir.canonical import named_sizes
from zyxc.compiler.ir.graph_json import read_graph
from zyxc.compiler.options import Options
from zyxc.compiler.pipeline import compile_graph
from zyxc.compiler.profiler import Timing
from zyxc.runtime.cuda.device import emulating
from zyxc.runtime.executable import Executable
from zyxc.runtime.host.targets import can_run, emulated_gpus, resolve_target

SAMPLES = Path(__file__).parents[2] / "bench" / "graphs"
BACK_ENDS = ["cpu", "cuda:sm_90"]
AVX2 = "cpu:x86-64-v3" if can_run(resolve_target("cpu:x86-64-v3")) else "cpu"
"""A machine that cannot run this level gives its turn to its own."""
ARM = "cpu:aarch64"
_build_source = lru_cache(catalog.KEPT_KERNELS)(catalog._build.__wrapped__)


class MadeUpProfiler:
    """Gives each kernel the time that `microseconds(trial)` says."""

    hardware = "made up"

    def __init__(self, microseconds):
        self.microseconds = microseconds
        self.trials = []

    def time(self, trials):
        self.trials += trials
        return [Timing(self.microseconds(trial), 0.0, 5) for trial in trials]


def random_profiler(seed):
    """Timings as another machine might give them, so that any fusion and any schedule may be picked."""
    return MadeUpProfiler(lambda trial: 10 ** random.Random(f"{seed}{trial.code.name}").uniform(-1, 5))


def document(inputs, nodes, outputs=None, frozen=()):
    """A graph.json for these arrays. A node is (name, op, args) or (name, op, args, attrs)."""
    return {
        "version": 1,
        "inputs": [
            {"name": name, "dtype": x.dtype.name, "shape": list(x.shape), "frozen": name in frozen}
            for name, x in inputs.items()
        ],
        "nodes": [dict(zip(("name", "op", "args", "attrs"), node, strict=False)) for node in nodes],
        "outputs": outputs or [nodes[-1][0]],
    }


def graph_of(nodes, outputs=None, frozen=(), **shapes):
    """As `document`, for float32 inputs of these shapes."""
    return document(
        {name: np.empty(shape, np.float32) for name, shape in shapes.items()}, nodes, outputs, frozen
    )


@contextmanager
def without_nvrtc():
    """The emulator needs only source, and NVRTC takes longer than all else. No such code reaches the usual cache."""
    with (
        patch.object(nvrtc, "build", lambda *args: nvrtc.Built()),
        patch.object(catalog, "_build", _build_source),
    ):
        yield


def compile_document(
    graph, target="cpu", profiler=None, numerics="default", timings=None, gpu=None, functions=None, **keywords
):
    """A Program that runs here: aarch64 code in an emulator, and CUDA source, with no cubin, on an emulated GPU.

    That is `gpu`, or the one that stands in already, or else one whose order and guard follow from the graph.
    """
    named = read_graph(graph)
    canonical, private = conceal(named.graph)
    machine = resolve_target(target)
    machine = replace(machine, threads=3) if machine.device == "cpu" else machine
    with without_nvrtc() if machine.device == "cuda" else nullcontext():
        options = Options(numerics, 1000.0)
        plan = compile_graph(canonical.graph, machine, options, profiler, timings, **keywords)
    program = make_program(plan, named, canonical, plan.report, private, functions)
    if machine.device == "cuda":
        _load_on(gpu or _some_gpu(int(plan.hash[:8], 16)), program, canonical.graph)
    elif target == ARM and not can_run(machine):
        _load_with(EmulatedExecutable, program, canonical.graph)
    return program


def _load_on(gpu, program, graph):
    """On an emulated GPU, whether or not that still stands in when an accuracy guard trips."""

    class OnGpu(Executable):
        def __init__(self, *args):
            with emulating(gpu):
                super().__init__(*args)

    _load_with(OnGpu, program, graph)


def _load_with(load, program, graph):
    def as_written(plan):
        with without_nvrtc():
            return compile_greedily(graph, plan.target)

    program._executable = load(
        program._plan, program._attachment.places, as_written, program._attachment.functions
    )


def run(inputs, nodes, outputs=None, target="cpu", frozen=(), **options):
    """The outputs of a graph, or its one output if none are named."""
    results = compile_document(document(inputs, nodes, outputs, frozen), target, **options)(inputs)
    return list(results.values()) if outputs else results[nodes[-1][0]]


def evaluate(graph, inputs, sizes=None):
    named = read_graph(graph)
    given = {s: sizes[s.name] for s in named_sizes(named.graph) if s.name in sizes} if sizes else None
    results = reference.evaluate(named.graph, [inputs[name] for name in named.input_names], given)
    return dict(zip(named.output_names, results, strict=True))


def error(actual, expected):
    """The relative 2-norm of the difference."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / (np.linalg.norm(expected) or 1.0)


def _some_gpu(seed):
    return emulated_gpus[-1] if emulated_gpus else EmulatedGpu(ORDERS[seed % 3], GUARDS[seed % 2], seed)
