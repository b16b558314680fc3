"""Compiles graphs in this process and runs them, on each back end and under timings that a test makes up."""

import random
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from emulated import EmulatedExecutable

from zyxc._program import make_program
from zyxc.compiler.ir import reference
from zyxc.compiler.ir.canonical import canonicalize, named_sizes
from zyxc.compiler.ir.graph_json import read_graph
from zyxc.compiler.options import Options
from zyxc.compiler.pipeline import compile_graph
from zyxc.compiler.timing import Timing
from zyxc.runtime.host import can_run, host_target, resolve_target

SAMPLES = Path(__file__).parents[1] / "bench" / "graphs"
BACK_ENDS = ["cpu", "cuda:sm_90"]
AVX2 = "cpu:x86-64-v3" if can_run(resolve_target("cpu:x86-64-v3")) else "cpu"
"""A machine that cannot run this level gives its turn to its own."""
ARM = "cpu:aarch64"
_SHIM = Path(__file__).with_name("cuda_shim.h")


class MadeUpStopwatch:
    """Gives each kernel the time that `microseconds(trial)` says."""

    hardware = "made up"

    def __init__(self, microseconds):
        self.microseconds = microseconds
        self.trials = []

    def time(self, trials):
        self.trials += trials
        return [Timing(self.microseconds(trial), 0.0, 5) for trial in trials]


def random_stopwatch(seed):
    """Timings as another machine might give them, so that any fusion and any schedule may be picked."""
    return MadeUpStopwatch(lambda trial: 10 ** random.Random(f"{seed}{trial.code.name}").uniform(-1, 5))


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


def compile_document(graph, target="cpu", stopwatch=None, numerics="default", timings=None, **keywords):
    """A Program that runs here.

    CUDA source is built for the CPU, where each block's threads take turns. aarch64 code runs in an emulator.
    """
    named = read_graph(graph)
    canonical = canonicalize(named.graph)
    machine = resolve_target(target)
    machine = replace(machine, threads=3) if machine.device == "cpu" else machine
    plan = compile_graph(canonical.graph, machine, Options(numerics, 1000.0), stopwatch, timings, **keywords)
    program = make_program(_on_cpu(plan) if machine.device == "cuda" else plan, named, canonical, plan.report)
    if target == ARM and not can_run(machine):
        program._executable = EmulatedExecutable(plan, program._attachment.places)
    return program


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


def _on_cpu(plan):
    if not plan.kernels:
        return replace(plan, target=host_target())
    parts = [f'#include "{_SHIM}"']
    for code in plan.kernels:
        parts.append(f"namespace in_{code.name} {{\n{code.source}}}")
        parts.append(f"LAUNCHER({code.name}, {code.tasks}, {code.block_threads})")
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernels.o")
        flags = ["-std=c++17", "-O1", "-fPIC", "-ffp-contract=off", "-fno-exceptions", "-c", "-xc++", "-"]
        subprocess.run(["g++", *flags, "-o", binary], input="\n".join(parts), text=True, check=True)
        built = {"device": "cpu", "binary": binary.read_bytes(), "tasks": 1}
    kernels = tuple(replace(code, name=f"launch_{code.name}", **built) for code in plan.kernels)
    return replace(plan, target=host_target(), kernels=kernels)
