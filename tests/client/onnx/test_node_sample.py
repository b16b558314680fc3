"""A sample of ONNX's node tests. `make test-onnx` runs all of them through kernels."""

from tests.client.onnx.node_suite import KINDS, cases, outcome, with_kernels, with_reference

EVERY_FOR_KERNELS = 80


def by_kind(chosen, run):
    kinds = {kind: {} for kind in KINDS}
    for case in chosen:
        kind, details = outcome(case, run)
        kinds[kind][case.name] = details
    return kinds


def test_the_graph_of_each_single_node_is_right_or_refused():
    kinds = by_kind((case for case in cases().values() if "_expanded" not in case.name), with_reference)
    assert kinds["wrong"] == kinds["crashed"] == {}
    assert len(kinds["passed"]) >= 1200


def test_a_sample_is_right_or_refused_through_kernels():
    kinds = by_kind(list(cases().values())[::EVERY_FOR_KERNELS], with_kernels)
    assert kinds["wrong"] == kinds["crashed"] == {}
    assert len(kinds["passed"]) > 2 * len(kinds["refused"])
