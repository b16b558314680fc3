"""The study of CUDA kernels finds the faults of a bad schedule, and none in a good one."""

import json

import numpy as np
import pytest
from compiling import document

from bench.studies import cuda_counts
from zyxc.compiler.backends.cuda import backend
from zyxc.compiler.backends.cuda.map_kernel import MapSchedule
from zyxc.compiler.kernel.description import Kind

pytestmark = pytest.mark.skipif(not cuda_counts.can_count(), reason="needs Linux, g++ and NVRTC")


def test_a_transpose_is_uncoalesced_and_underfilled_only_under_a_naive_schedule(tmp_path, monkeypatch):
    path = tmp_path / "transpose.json"
    graph = document({"x": np.empty((512, 512), np.float32)}, [("y", "matrix_transpose", ["x"])])
    path.write_text(json.dumps(graph))
    [[tiled]] = cuda_counts.measure([str(path)]).values()
    monkeypatch.setitem(backend._SCHEDULES, Kind.MAP, lambda kernel: [MapSchedule(kernel.outer, 32, 1024)])
    [[naive]] = cuda_counts.measure([str(path)]).values()

    assert (tiled.sector_ratio, tiled.worst_conflict, tiled.blocks, tiled.faults) == (1, 1, 256, [])
    assert (naive.blocks, naive.faults) == (8, ["uncoalesced", "underfilled"])
    figures = {"tiled": [tiled], "naive": [naive]}
    assert cuda_counts.listing(figures).count("uncoalesced underfilled") == 1
    [total] = (line for line in cuda_counts.summary(figures).splitlines() if line.startswith("| all"))
    assert total.replace("|", "").split() == ["all", "2", f"{naive.sector_ratio:.2f}", "1", "0", "0", "1"]


@pytest.mark.parametrize(
    ("dtype", "m", "k", "n", "is_turned"),
    [
        (np.float32, 16, 65536, 16, False),
        (np.float32, 1024, 64, 1024, True),
        (np.int8, 1024, 512, 1024, False),
    ],
)
def test_a_product_s_first_schedule_has_no_fault(tmp_path, dtype, m, k, n, is_turned):
    nodes = [("p", "matmul", ["a", "b"]), ("y", "matrix_transpose" if is_turned else "positive", ["p"])]
    graph = document({"a": np.empty((m, k), dtype), "b": np.empty((k, n), dtype)}, nodes)
    (path := tmp_path / "product.json").write_text(json.dumps(graph))
    [[product]] = cuda_counts.measure([str(path)]).values()
    assert (product.sector_ratio, product.faults) == (1, [])
