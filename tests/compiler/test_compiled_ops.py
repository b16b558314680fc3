"""Every op, through each back end's kernels."""

import pytest
from compiling import ARM, AVX2, BACK_ENDS, compile_document
from op_cases import op_cases

from zyxc.compiler.ir.ops import OPS

SHARES = 8


def run_together(cases, target):
    """Joins the cases into one graph, since each compile has a fixed cost."""
    graph, inputs = {"version": 1, "inputs": [], "nodes": [], "outputs": []}, {}
    for number, case in enumerate(cases):

        def renamed(name, number=number):
            return f"{name}.{number}" if isinstance(name, str) else name

        graph["inputs"] += [spec | {"name": renamed(spec["name"])} for spec in case.document["inputs"]]
        for node in case.document["nodes"]:
            graph["nodes"].append(
                node | {"name": renamed(node["name"]), "args": [*map(renamed, node["args"])]}
            )
        graph["outputs"].append(renamed("y"))
        inputs |= {renamed(name): array for name, array in case.inputs.items()}
    return compile_document(graph, target)(inputs).values()


@pytest.mark.parametrize("target", BACK_ENDS)
@pytest.mark.parametrize("op", OPS)
def test_kernels_agree_with_numpy(op, target):
    cases = [case for case in op_cases() if case.op == op]
    assert cases
    for case, result in zip(cases, run_together(cases, target), strict=True):
        case.check(result)


@pytest.mark.parametrize("target", [AVX2, ARM])
@pytest.mark.parametrize("share", range(SHARES))
def test_kernels_for_other_cpus_agree_with_numpy(share, target):
    ops = list(OPS)[share::SHARES]
    cases = [case for case in op_cases() if case.op in ops]
    for case, result in zip(cases, run_together(cases, target), strict=True):
        case.check(result)
