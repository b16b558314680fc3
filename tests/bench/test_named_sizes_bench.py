"""The benchmark of named sizes runs."""

import pytest

from bench.studies import named_sizes
from zyxc.compiler.ir.graph_json import read_graph


@pytest.mark.parametrize("name", named_sizes.CASES)
def test_at_its_typical_size_a_case_is_the_sample_graph(name):
    case = named_sizes.CASES[name]
    assert case.graph(case.typical) == named_sizes._load(name)
    limits = {"min": 1, "max": 4 * case.typical, "typical": case.typical}
    graph = read_graph(case.graph(case.size) | {"sizes": {case.size: limits}}).graph
    assert not all(spec.type.is_fixed for spec in graph.inputs)


def test_a_case_is_timed_at_three_sizes():
    case = named_sizes.CASES["softmax"]._replace(typical=4)
    figures = named_sizes.measure(1, 0.0, {"softmax": case})
    assert [figure[:3] for figure in figures] == [("softmax", "rows", count) for count in (1, 4, 16)]
    ratios = [f"{figure.named_seconds / figure.fixed_seconds:.2f}" for figure in figures]
    assert named_sizes.rows(figures) == [["softmax", "rows 4", *ratios]]
