"""Makes the plans that the checks and the races run, from estimates alone. It needs the compiler, but no GPU."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import zyxc
from bench.gpu.checks import CHECKS
from bench.gpu.plans import saved_plans
from bench.gpu.race import WORKLOADS
from bench.gpu.schedules import under_each_schedule
from zyxc._api.program import make_program
from zyxc._privacy.conceal import conceal
from zyxc.compiler.ir.graph_json import read_graph
from zyxc.compiler.options import Options
from zyxc.compiler.pipeline import compile_graph
from zyxc.compiler.placement.targets import choose_target
from zyxc.runtime.host.targets import host_architecture, resolve_target
from zyxc.server.store.built_kernels import BuiltKernels
from zyxc.server.system.home import find_home

_PORTABLE_CPUS = {"x86_64": "cpu:x86-64-v2", "aarch64": "cpu:aarch64"}


def save(folder: Path, name: str, target: str) -> None:
    """Makes a folder of that name, with a plan for each schedule of a case, or one for a workload."""
    for stale in saved_plans(folder, name):
        stale.unlink()
    if name in CHECKS:
        programs = list(under_each_schedule(partial(_compile, CHECKS[name].document(), target)))
    else:
        programs = [_compile(_workload(name), target)]
    (folder / name).mkdir(parents=True, exist_ok=True)
    for number, program in enumerate(programs):
        program.save(folder / name / f"{number}.zyxc")


def build_candidates(name: str, target: str) -> None:
    """Puts each schedule of a workload's likely kernels in the cache, so that tuning waits less for NVRTC."""
    for _ in under_each_schedule(partial(_compile, _workload(name), target, BuiltKernels(find_home()))):
        pass


def _workload(name: str) -> Any:
    return json.loads(WORKLOADS[name].read_text())


def _compile(document: dict[str, Any], target: str, kernels: BuiltKernels | None = None) -> zyxc.Program:
    """Past the cache of plans, which would give the same one each time."""
    named = read_graph(document)
    canonical, private = conceal(named.graph)
    needs_cpu = any(node.get("device") == "cpu" for node in document["nodes"])
    names = [_PORTABLE_CPUS[host_architecture()], target] if needs_cpu else [target]
    machine = choose_target(canonical.graph, tuple(map(resolve_target, names)))
    plan = compile_graph(canonical.graph, machine, Options("default", 0), kernels=kernels)
    return make_program(plan, named, canonical, plan.report, private)
