"""Counts what would slow each CUDA kernel's first schedule on a GPU, on the emulator of the tests. Nothing is timed."""

import shutil
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from bench.harness import machine, table
from bench.workloads import counted
from bench.workloads.graph import Arrays
from zyxc._api.compile import read_source
from zyxc._api.compiler import bind_constants
from zyxc._api.program import Program, make_program
from zyxc._privacy.conceal import conceal
from zyxc.compiler.backends.cuda import nvrtc
from zyxc.compiler.backends.cuda.backend import LAUNCH_MICROSECONDS, CudaBackend
from zyxc.compiler.backends.cuda.occupancy import A100, H100, BlockResources
from zyxc.compiler.ir.sizes import typical
from zyxc.compiler.options import Options
from zyxc.compiler.pipeline import compile_graph
from zyxc.runtime.cuda.device import emulating
from zyxc.runtime.host.targets import resolve_target

GPUS = (A100, H100)
LARGE_BYTES = 1_000_000
MOST_SECTORS = 1.1
MOST_WAYS = 2
ENOUGH_MICROSECONDS = 2 * LAUNCH_MICROSECONDS
LEGEND = f"""These are counts on an emulator, and not times. Each column of faults counts distinct kernels:

- Uncoalesced: it moves over 1 MB, is no gather or scatter, and asks for over {MOST_SECTORS} times the ideal sectors.
- Conflicts: some access to shared memory has a bank conflict of more than {MOST_WAYS} ways.
- Spills: ptxas spills registers, for {" or ".join(gpu.architecture for gpu in GPUS)}.
- Underfilled: fewer of its blocks do work than an H100 has multiprocessors, {H100.multiprocessors}. Yet even
  at the peak rates of those that it uses it needs over {ENOUGH_MICROSECONDS:.0f} µs, twice the cost of a launch."""


@dataclass(frozen=True)
class KernelCounts:
    name: str
    ops: list[str]
    schedule: str
    launches: int
    nbytes: int
    flops: int
    blocks: int
    """Those that do work."""
    sectors: tuple[int, int]
    ideal_sectors: tuple[int, int]
    """Of loads and of stores, in a sample of the blocks."""
    worst_conflict: int
    wavefronts: float
    """Of shared memory, over the fewest that would do."""
    resources: dict[str, BlockResources]
    """By GPU."""
    spilled_bytes: int

    @property
    def sector_ratio(self) -> float:
        return _ratio(sum(self.sectors), sum(self.ideal_sectors))

    @property
    def must_coalesce(self) -> bool:
        return self.nbytes > LARGE_BYTES and not any(
            op.startswith(("take", "gather", "scatter")) for op in self.ops
        )

    @property
    def least_microseconds(self) -> float:
        return H100.least_microseconds(self.blocks, self.nbytes, self.flops)

    @property
    def faults(self) -> list[str]:
        return [name for name, has in _FAULTS.items() if has(self)]


_FAULTS: dict[str, Callable[[KernelCounts], bool]] = {
    "uncoalesced": lambda x: x.must_coalesce and x.sector_ratio > MOST_SECTORS,
    "conflicts": lambda x: x.worst_conflict > MOST_WAYS,
    "spills": lambda x: x.spilled_bytes > 0,
    "underfilled": lambda x: x.blocks < H100.multiprocessors and x.least_microseconds > ENOUGH_MICROSECONDS,
}


def can_count() -> bool:
    return sys.platform == "linux" and bool(shutil.which("g++") and nvrtc.toolkit())


def measure(names: Sequence[str], wanted: str = "") -> dict[str, list[KernelCounts]]:
    """A name may be the path of a graph. Only the kernels whose names hold `wanted` are counted."""
    figures = {}
    with patch.object(
        nvrtc, "build", cache(nvrtc.build)
    ):  # The compile has built each kernel for one GPU already.
        for name in names:
            print(f"counting the CUDA kernels of {name}", file=sys.stderr)
            figures[name] = list(_count(counted.SOURCES.get(name) or counted.of_file(Path(name)), wanted))
    return figures


def summary(figures: Mapping[str, Sequence[KernelCounts]]) -> str:
    def row(name: str, kernels: Sequence[KernelCounts]) -> list[str]:
        worst = max((x.sector_ratio for x in kernels if x.must_coalesce), default=None)
        faults = Counter(fault for x in kernels for fault in x.faults)
        return [name, str(len(kernels)), f"{worst:.2f}" if worst else "-", *(str(faults[x]) for x in _FAULTS)]

    everything = {x.name: x for kernels in figures.values() for x in kernels}
    rows = [row(name, kernels) for name, kernels in {**figures, "all": [*everything.values()]}.items()]
    return f"{table.markdown(['workload', 'kernels', 'most sectors / ideal', *_FAULTS], rows)}\n\n{LEGEND}"


def listing(figures: Mapping[str, Sequence[KernelCounts]]) -> str:
    header = ["ops", "launches", "MB", "MFLOP", "sectors / ideal (loads, stores)", "worst conflict"]
    header += ["wavefronts / ideal", "blocks x threads", "registers", "spilled bytes", "shared KB"]
    header += [*(f"{gpu.name} occupancy, waves" for gpu in GPUS), "schedule", "faults"]
    tables = (table.markdown([name, *header], list(map(_row, kernels))) for name, kernels in figures.items())
    return "\n\n".join(tables)


def _row(kernel: KernelCounts) -> list[str]:
    loads, stores = map(_ratio, kernel.sectors, kernel.ideal_sectors)
    block, ops = kernel.resources[H100.name], list(dict.fromkeys(kernel.ops))
    residence = ((gpu, kernel.resources[gpu.name]) for gpu in GPUS)
    return [
        kernel.name,
        " ".join(ops if len(ops) <= 4 else [*ops[:2], "...", *ops[-2:]]),
        str(kernel.launches),
        f"{kernel.nbytes / 1e6:.2f}",
        f"{kernel.flops / 1e6:.1f}",
        f"{kernel.sector_ratio:.2f} ({loads:.2f}, {stores:.2f})",
        *((str(kernel.worst_conflict), f"{kernel.wavefronts:.2f}") if kernel.worst_conflict else "--"),
        f"{kernel.blocks} x {block.threads}",
        str(block.registers),
        str(kernel.spilled_bytes),
        f"{block.shared_bytes / 1024:.1f}",
        *(f"{gpu.occupancy(each):.0%}, {gpu.waves(kernel.blocks, each):.2f}" for gpu, each in residence),
        kernel.schedule,
        " ".join(kernel.faults),
    ]


def _count(source: counted.Source, wanted: str) -> Iterator[KernelCounts]:
    gpu, (graph, given) = _counting_gpu(), source()
    with emulating(gpu):
        program = _with_first_schedules(graph)
        report, codes = program.report, {code.name: code for code in program._plan.kernels}
        entries = {entry["name"]: entry for entry in report["kernels"] if wanted in entry["name"]}
        gpu.wanted = entries.keys()
        _call(program, given)
        gpu.wait()
    launches = Counter(entry["name"] for entry in report["kernels"])
    for name in filter(gpu.launches.__contains__, entries):
        counts, work = gpu.launches[name], report["explanation"]["kernels"][name]
        built = {each.name: nvrtc.build(codes[name].source, name, each.architecture) for each in GPUS}
        yield KernelCounts(
            name,
            entries[name]["ops"],
            entries[name]["schedule"],
            launches[name],
            min(
                work["bytes"], entries[name]["bytes"]
            ),  # A slice lessens one, and a write in place the other.
            work["flops"],
            counts.working_blocks,
            (counts.load_sectors, counts.store_sectors),
            (counts.ideal_load_sectors, counts.ideal_store_sectors),
            counts.worst_conflict,
            _ratio(counts.wavefronts, counts.ideal_wavefronts),
            {on: BlockResources(counts.threads, x.registers, x.shared_bytes) for on, x in built.items()},
            max(x.spilled_bytes for x in built.values()),
        )


def _call(program: Program, given: Arrays) -> None:
    """At the typical sizes, with zeros for the inputs that are not given."""
    types = {x.name: x.type for x in program._attachment.inputs}
    inputs = {
        x.name: given.get(x.name, np.zeros([*map(typical, types[x.name].shape)], x.dtype))
        for x in program.inputs
    }
    program(inputs, sizes={name: size.typical for name, size in program.sizes.items()})


def _with_first_schedules(source: Any) -> Program:
    """A plan for an H100, made without timings. A schedule that spills does not give way to the next, as it would."""
    graph, offered = read_source(source), CudaBackend.variants
    canonical, private = conceal(graph._named.graph)
    with patch.object(CudaBackend, "variants", lambda backend, kernel: offered(backend, kernel)[:1]):
        plan = compile_graph(canonical.graph, resolve_target(f"cuda:{H100.architecture}"), Options(budget=0))
    return bind_constants(make_program(plan, graph._named, canonical, plan.report, private), graph)


def _counting_gpu() -> Any:
    with patch.object(sys, "path", [str(machine.ROOT / "tests" / "support"), *sys.path]):
        return import_module("counting_gpu").CountingGpu()


def _ratio(actual: int, ideal: int) -> float:
    return actual / ideal if ideal else 1.0
