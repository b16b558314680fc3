"""Races a plan against PyTorch on one GPU, and against a plain copy where memory is the bound."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import zyxc
from bench.gpu.workers import describe_failure
from bench.harness.timing import turns
from bench.workloads.graph import Graph
from zyxc.runtime.cuda.device import Gpu, current_gpu

MEMORY_BOUND = {path.stem: path for path in sorted(Path(__file__).with_name("graphs").glob("*.json"))}
"""Each reads an array far larger than any GPU's cache."""
SAMPLES = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("graphs/*.json"))}
WORKLOADS = SAMPLES | MEMORY_BOUND
PEERS = ("torch", "torch.compile")
TOLERANCE = 1e-5
TURN_SECONDS = 0.05
WARM_UP_CALLS = 3


@dataclass
class Standing:
    error: float
    """Of zyxc's worst output, against PyTorch's in float64."""
    tuned: int
    """How many of the plan's kernels were chosen by timing them."""
    kernels: int
    seconds: dict[str, float] = field(default_factory=dict)
    """For a call of each runner, and for a `copy` that moves as many bytes. Empty if nothing was measured."""
    failures: dict[str, str] = field(default_factory=dict)
    """Of the peers that could not run."""

    @property
    def is_right(self) -> bool:
        return self.error <= TOLERANCE


class _InPyTorch:
    """A workload on PyTorch's device, where every runner finds its inputs and leaves its results."""

    def __init__(self, name: str, gpu: Gpu) -> None:
        import torch  # Here, so that the checks run without it.

        self.device = "cuda" if gpu.is_hardware else "cpu"
        self._graph = Graph.load(WORKLOADS[name])
        self.weights, arrays = self._graph.split(self._graph.sample_inputs())
        self.data = {name: torch.tensor(x, device=self.device) for name, x in arrays.items()}

    def error(self, results: Sequence[Any]) -> float:
        import torch

        with torch.inference_mode():
            wide = (x.double() if x.is_floating_point() else x for x in self.data.values())
            pairs = zip(results, self._module().double()(*wide), strict=True)
            return float(torch.stack([(x - y).norm() / y.norm() for x, y in pairs]).max())

    def runner(self, peer: str) -> Callable[[], Any]:
        """It has run once, so it is compiled. Call it in inference mode."""
        import torch

        module = self._module()
        if peer == "torch.compile":
            torch.compiler.reset()  # Or Dynamo would stop compiling after a few graphs, taking them for the same.
            module = torch.compile(module, fullgraph=True, dynamic=False)

        def call() -> Any:
            # A transpose is only a view in PyTorch, where the others must store it.
            return [x.contiguous() for x in module(*self.data.values())]

        with torch.inference_mode(), torch._inductor.config.patch(freezing=True):
            call()
        return call

    def _module(self) -> Any:
        from bench.runners.with_torch import as_module

        return as_module(self._graph, self.weights).to(self.device)


def compile_peer(name: str) -> None:
    """Fills Inductor's cache, for the process that will race."""
    _InPyTorch(name, current_gpu()).runner("torch.compile")


def race(name: str, saved: Path | None, rounds: int, peers: Sequence[str]) -> Standing:
    """Without a `saved` plan, it tunes one as `zyxc.compile` does by default. Nothing else may use the GPU."""
    import torch

    gpu = current_gpu()
    program = zyxc.load(saved) if saved else zyxc.compile(WORKLOADS[name], target="cuda", server="embedded")
    theirs = _InPyTorch(name, gpu)
    model = program.bind(theirs.weights)
    results = [torch.as_tensor(x) for x in model(theirs.data).values()]
    costs = [kernel["cost"] for kernel in program.report["kernels"]]
    standing = Standing(theirs.error(results), costs.count("measured"), len(costs))
    if not (gpu.is_hardware and rounds and standing.is_right):
        return standing

    def wait() -> None:
        gpu.wait()
        torch.get_device_module(theirs.device).synchronize()

    calls: dict[str, Callable[[], Any]] = {"zyxc": lambda: model(theirs.data)}
    for peer in peers:
        try:
            calls[peer] = theirs.runner(peer)
        except RuntimeError as error:
            standing.failures[peer] = describe_failure(error)
    if name in MEMORY_BOUND:
        half = sum(x.nbytes for x in (*theirs.data.values(), *results)) // 2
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
