"""Races a plan against PyTorch on one GPU, and against a plain copy where memory is the bound."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import zyxc
from bench.harness.timing import turns
from bench.workloads.graph import Graph
from zyxc.runtime.cuda.device import Gpu

MEMORY_BOUND = {path.stem: path for path in sorted(Path(__file__).with_name("graphs").glob("*.json"))}
"""Each reads an array far larger than any GPU's cache."""
WORKLOADS = {
    path.stem: path for path in sorted(Path(__file__).parents[1].glob("graphs/*.json"))
} | MEMORY_BOUND
PEERS = ("torch", "torch.compile")
TOLERANCE = 1e-5
TURN_SECONDS = 0.05
WARM_UP_CALLS = 3


@dataclass
class Standing:
    error: float
    """Of zyxc's worst output, against PyTorch's in float64."""
    is_tuned: bool
    """Whether the plan's kernels were chosen by timing them."""
    seconds: dict[str, float] = field(default_factory=dict)
    """For a call of each runner, and for a `copy` that moves as many bytes. Empty if nothing was measured."""


def race(
    path: Path, program: zyxc.Program, gpu: Gpu, rounds: int, peers: Sequence[str], device: str
) -> Standing:
    """`device` is PyTorch's. Every runner finds its inputs there, and leaves its results there."""
    import torch  # Here, so that the checks run without it.

    from bench.runners.with_torch import as_module

    graph = Graph.load(path)
    weights, arrays = graph.split(graph.sample_inputs())
    data = {name: torch.tensor(x, device=device) for name, x in arrays.items()}
    model = program.bind(weights)
    results = [torch.as_tensor(x) for x in model(data).values()]
    with torch.inference_mode():
        wide = (x.double() if x.is_floating_point() else x for x in data.values())
        expected = as_module(graph, weights).to(device).double()(*wide)
        errors = torch.stack([(x - y).norm() / y.norm() for x, y in zip(results, expected, strict=True)])
    is_tuned = all(kernel["cost"] == "measured" for kernel in program.report["kernels"])
    standing = Standing(float(errors.max()), is_tuned)
    if not (gpu.is_hardware and rounds and standing.error <= TOLERANCE):
        return standing

    def wait() -> None:
        gpu.wait()
        torch.get_device_module(device).synchronize()

    torch.compiler.reset()  # Or Dynamo would stop compiling after a few graphs, whose code it takes for the same.
    eager = as_module(graph, weights).to(device)
    compiled = torch.compile(eager, fullgraph=True, dynamic=False)
    contenders: dict[str, Callable[[], Any]] = {
        # A transpose is only a view in PyTorch, where the others must store it.
        "torch": lambda: [x.contiguous() for x in eager(*data.values())],
        "torch.compile": lambda: [x.contiguous() for x in compiled(*data.values())],
    }
    calls: dict[str, Callable[[], Any]] = {
        "zyxc": lambda: model(data),
        **{peer: contenders[peer] for peer in peers},
    }
    if path.stem in MEMORY_BOUND:
        half = sum(x.nbytes for x in (*data.values(), *results)) // 2
        source, target = gpu.allocate(half), gpu.allocate(half)
        calls["copy"] = lambda: gpu.copy(target.pointer, source.pointer, half)
    with torch.inference_mode(), torch._inductor.config.patch(freezing=True):
        standing.seconds = time_in_turns(calls, wait, rounds)
    return standing


def time_in_turns(
    calls: Mapping[str, Callable[[], Any]], wait: Callable[[], None], rounds: int
) -> dict[str, float]:
    """Calls are queued back to back, so each costs the longer of the host's time and the device's."""

    def seconds_each(call: Callable[[], Any], count: int) -> float:
        wait()
        start = perf_counter()
        for _ in range(count):
            call()
        wait()
        return (perf_counter() - start) / count

    counts = {}
    for name, call in calls.items():
        seconds_each(call, WARM_UP_CALLS)
        counts[name] = 1 + int(TURN_SECONDS / seconds_each(call, WARM_UP_CALLS))
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name in turns(calls, rounds):
        times[name].append(seconds_each(calls[name], counts[name]))
    return {name: statistics.median(each) for name, each in times.items()}
