"""Every schedule that the search can pick gives the right result, at sizes that no tile divides."""

import json
import subprocess
import sys

import numpy as np
import pytest
from compiling import AVX2, SAMPLES, compile_document, document, error, evaluate
from cpu_schedules import each_schedule

MATMULS = [
    (1, 1, 1),
    (1, 300, 70),
    (70, 300, 1),
    (2, 33, 2),
    (13, 7, 5),
    (37, 129, 211),
    (300, 2500, 67),
    (96, 64, 128),
]
TRANSPOSED = [("t", "matrix_transpose", ["b"]), ("p", "matmul", ["a", "t"]), ("y", "tanh", ["p"])]
PROLOGUES = [("l", "abs", ["a"]), ("r", "negative", ["b"]), ("y", "matmul", ["l", "r"])]


def check_each_schedule(shapes, nodes, frozen=(), dtype=np.float32):
    rng = np.random.default_rng(0)
    inputs = {name: (rng.standard_normal(shape) / 4).astype(dtype) for name, shape in shapes.items()}
    graph = document(inputs, nodes, frozen=frozen)
    expected = evaluate(graph, inputs)["y"]
    for target in dict.fromkeys(["cpu", AVX2]):
        programs = list(each_schedule(graph, target))
        assert len(programs) <= 8
        for program in programs:
            assert error(program(inputs)["y"], expected) < 2e-6


@pytest.mark.parametrize("frozen", [(), ("b",)])
@pytest.mark.parametrize(("m", "k", "n"), MATMULS)
def test_matmuls(m, k, n, frozen):
    check_each_schedule({"a": (m, k), "b": (k, n)}, [("y", "matmul", ["a", "b"])], frozen)


@pytest.mark.parametrize("frozen", [(), ("b",)])
@pytest.mark.parametrize(
    ("k", "n", "dtype"), [(1024, 8, np.float32), (2048, 7, np.float32), (512, 4, np.float64)]
)
def test_thin_matmuls_whose_rows_share_a_cache_set(k, n, dtype, frozen):
    check_each_schedule({"a": (101, k), "b": (k, n)}, [("y", "matmul", ["a", "b"])], frozen, dtype)


@pytest.mark.parametrize(("k", "rows"), [(1024, 6), (1000, 12)])
def test_a_thin_matmul_starts_from_a_short_tile_only_if_its_rows_share_a_cache_set(k, rows):
    inputs = {"a": np.ones((96, k), np.float32), "b": np.ones((k, 8), np.float32)}
    first = next(iter(each_schedule(document(inputs, [("y", "matmul", ["a", "b"])]), AVX2)))
    assert first.report["kernels"][0]["schedule"].startswith(f"{rows}x8 ")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("m", "k", "n"), MATMULS[1:7])
def test_batched_matmuls_by_a_transpose(m, k, n, dtype):
    check_each_schedule({"a": (3, m, k), "b": (3, n, k)}, TRANSPOSED, dtype=dtype)


@pytest.mark.parametrize(("m", "k", "n"), MATMULS[4:7])
def test_matmuls_of_computed_operands(m, k, n):
    check_each_schedule({"a": (m, k), "b": (k, n)}, PROLOGUES)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shape", [(3, 5), (301, 1031), (1024, 1024), (2, 40_003)])
def test_rows_and_columns(shape, axis):
    check_each_schedule({"x": shape}, [("y", "softmax", ["x"], {"axis": axis})])


@pytest.mark.parametrize("target", ["cpu:aarch64", "cpu:x86-64", "cpu:x86-64-v3", "cpu:x86-64-v4"])
def test_each_kernel_of_a_model_builds_alone_for_other_cpus(target, tmp_path):
    program = compile_document(json.loads((SAMPLES / "minilm.json").read_text()), target)
    for code in program._plan.kernels:
        (tmp_path / f"{code.name}.ll").write_text(code.source)
    script = (
        "import sys, llvmlite.binding as b\nfor p in sys.argv[1:]: b.parse_assembly(open(p).read()).verify()"
    )
    subprocess.run([sys.executable, "-c", script, *tmp_path.iterdir()], check=True)
    assert all(code.binary for code in program._plan.kernels)


@pytest.mark.parametrize("shape", [(2, 9, 8), (3, 131, 70), (1, 64, 256)])
def test_transposes(shape):
    nodes = [("t", "matrix_transpose", ["a"]), ("y", "subtract", ["t", "b"])]
    check_each_schedule({"a": shape, "b": (shape[2], shape[1])}, nodes)
