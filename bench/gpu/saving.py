"""Writes the plans that the checks and the races run. It needs the compiler, but no GPU."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import zyxc
from bench.gpu.cases import CASES
from bench.gpu.race import WORKLOADS
from bench.gpu.schedules import under_each_schedule
from zyxc._api.program import make_program
from zyxc._privacy.conceal import conceal
from zyxc.compiler.ir.graph_json import read_graph
from zyxc.compiler.options import Options
from zyxc.compiler.pipeline import compile_graph
from zyxc.runtime.host.targets import resolve_target


def save(folder: Path, name: str, target: str) -> None:
    """Makes a folder of that name, with a plan for each schedule of a case, or one for a workload."""
    home = folder / name
    home.mkdir(parents=True, exist_ok=True)
    for stale in home.glob("*.zyxc"):
        stale.unlink()
    programs: Sequence[zyxc.Program]
    if name in CASES:
        programs = list(under_each_schedule(partial(_compile, CASES[name].document(), target)))
    else:
        programs = [zyxc.compile(WORKLOADS[name], target=target, server="embedded")]
    for number, program in enumerate(programs):
        program.save(home / f"{number}.zyxc")


def _compile(document: dict[str, Any], target: str) -> zyxc.Program:
    """Past the cache, which would give the same plan each time."""
    named = read_graph(document)
    canonical, private = conceal(named.graph)
    plan = compile_graph(canonical.graph, resolve_target(target), Options("default", 0))
    return make_program(plan, named, canonical, plan.report, private)
