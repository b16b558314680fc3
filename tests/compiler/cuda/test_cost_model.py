"""Without a GPU to time it on, a plan follows what is known of the target."""

import numpy as np
import pytest
from compiling import compile_document, document


def report_of(nodes, architecture="sm_90", **shapes):
    arrays = {name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes.items()}
    return compile_document(document(arrays, nodes), f"cuda:{architecture}").report


@pytest.mark.parametrize(("columns", "kernels"), [(64, 1), (8192, 2)])
def test_an_operand_is_computed_first_if_many_tiles_would_each_compute_it(columns, kernels):
    nodes = [("t", "tanh", ["a"]), ("y", "matmul", ["t", "b"])]
    assert len(report_of(nodes, a=(4096, 1024), b=(1024, columns))["kernels"]) == kernels


def test_estimates_follow_the_target_s_bandwidth():
    a100, h100 = (report_of([("y", "negative", ["x"])], each, x=(1 << 28,)) for each in ("sm_80", "sm_90"))
    assert a100["microseconds"] / h100["microseconds"] == pytest.approx(3.35 / 2.04, rel=0.1)
