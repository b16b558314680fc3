"""The compiler of eager mode."""

import subprocess
import sys

import pytest
from compiling import SAMPLES
from fuzzer.generator import random_case

from zyxc._api.program import make_program
from zyxc.compiler.greedy import compile_greedily
from zyxc.compiler.ir.canonical import canonicalize
from zyxc.compiler.ir.graph_json import parse_graph
from zyxc.runtime.host.targets import host_target


@pytest.mark.parametrize("seed", range(1000, 1030))
def test_greedy_plans_agree_with_the_reference(seed):
    case = random_case(seed, plain=True)
    named = case.named
    canonical = canonicalize(named.graph)
    program = make_program(compile_greedily(canonical.graph, host_target()), named, canonical, {})
    case.check(lambda call: program(call.inputs))


def test_it_fuses():
    graph = canonicalize(parse_graph((SAMPLES / "mlp.json").read_bytes()).graph).graph
    assert len(compile_greedily(graph, host_target()).call.steps) == 3


def test_it_does_not_load_egglog():
    script = "import sys, zyxc.compiler.greedy; sys.exit('egglog' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
