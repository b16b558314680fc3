"""Shows how CPU time and memory grow when a job is ten times its usual size, with a process for each run.

A job sets itself up, and gives the work that is measured.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import zyxc
from bench.harness import machine, table

Work = Callable[[], object]
WIDTH = 512
"""A square float32 matrix of this side is 1 MiB."""


class Run(NamedTuple):
    job: str
    size: int
    seconds: float
    """Of CPU, on one thread."""
    peak_bytes: int
    """Of the whole process, during the work."""


def _input(name: str, *shape: int, frozen: bool = False) -> dict[str, Any]:
    return {"name": name, "dtype": "float32", "shape": shape, "frozen": frozen}


def _chain(op: str, operands: Sequence[str | float], *inputs: dict[str, Any]) -> dict[str, Any]:
    """Applies `op` to the input h0 with each operand in turn."""
    nodes = [{"name": f"h{n + 1}", "op": op, "args": [f"h{n}", x]} for n, x in enumerate(operands)]
    return {"version": 1, "inputs": inputs, "nodes": nodes, "outputs": [f"h{len(nodes)}"]}


def _compile_and_call(graph: dict[str, Any], folder: Path) -> Work:
    (path := folder / "graph.json").write_text(json.dumps(graph))
    arrays = {x["name"]: np.ones(x["shape"], np.float32) for x in graph["inputs"]}
    return lambda: zyxc.compile(path, budget=0)(arrays)


def nodes(count: int, folder: Path) -> Work:
    """compile and call: nodes in a graph.json"""
    return _compile_and_call(_chain("matmul", ["w"] * count, _input("h0", 4, 8), _input("w", 8, 8)), folder)


def inputs(count: int, folder: Path) -> Work:
    """compile and call: inputs, each donated to an output"""
    specs = [_input(f"x{n}", 8 + n % 4) | {"donate": f"y{n}"} for n in range(count)]
    body = [{"name": f"y{n}", "op": "negative", "args": [f"x{n}"]} for n in range(count)]
    graph = {"version": 1, "inputs": specs, "nodes": body, "outputs": [node["name"] for node in body]}
    return _compile_and_call(graph, folder)


def constant(count: int, folder: Path) -> Work:
    """compile and call: elements of a constant"""
    graph = _chain("add", ["c"], _input("h0", count))
    attrs = {"value": np.random.default_rng(0).random(count).tolist(), "dtype": "float32"}
    graph["nodes"].append({"name": "c", "op": "constant", "attrs": attrs})
    return _compile_and_call(graph, folder)


def _weights(count: int) -> dict[str, Any]:
    return {f"w{n}": np.full((WIDTH, WIDTH), 1 / WIDTH, np.float32) for n in range(count)}


def weights(count: int, folder: Path) -> Work:
    """bind, save, load and call: MiB of weights"""
    arrays = _weights(count)
    specs = (_input(name, WIDTH, WIDTH, frozen=True) for name in arrays)
    program = zyxc.compile(_chain("matmul", list(arrays), _input("h0", 8, WIDTH), *specs), budget=0)

    def work() -> object:
        program.bind(arrays).save(folder / "plan.zyxc", weights=True)
        return zyxc.load(folder / "plan.zyxc")({"h0": np.ones((8, WIDTH), np.float32)})

    return work


def onnx_file(count: int, folder: Path) -> Work:
    """compile and call: MiB of an ONNX file"""
    from onnx import TensorProto, helper, numpy_helper, save

    body = [helper.make_node("MatMul", [f"h{n}", f"w{n}"], [f"h{n + 1}"]) for n in range(count)]
    x, y = (helper.make_tensor_value_info(f"h{n}", TensorProto.FLOAT, [8, WIDTH]) for n in (0, count))
    tensors = [numpy_helper.from_array(array, name) for name, array in _weights(count).items()]
    save(helper.make_model(helper.make_graph(body, "chain", [x], [y], tensors)), folder / "model.onnx")
    return lambda: zyxc.compile(folder / "model.onnx", budget=0)({"h0": np.ones((8, WIDTH), np.float32)})


def cached_plans(count: int, folder: Path) -> Work:
    """a miss and then a hit: plans in the cache"""
    os.environ["ZYXC_HOME"] = str(folder)  # A process lists a cache when it first writes there.
    (folder / "plans").mkdir()
    for n in range(count):
        (folder / "plans" / f"{n:064x}.zyxc").touch()
    graph = _chain("add", [2.0], _input("h0", 8))
    return lambda: [zyxc.compile(graph, budget=0) for _ in range(2)]


def tape(count: int, folder: Path) -> Work:
    """record, differentiate and realise: steps on a tape"""
    x, w = (zyxc.asarray(np.eye(8, dtype=np.float32)) for _ in range(2))

    def work() -> None:
        with zyxc.Tape(budget=0) as recording:
            h = x
            for _ in range(count):
                h = zyxc.tanh(h @ w)
            recording.realize(*recording.gradient(zyxc.sum(h), [w]))

    return work


JOBS: dict[Callable[[int, Path], Work], int] = {
    nodes: 500,
    inputs: 200,
    constant: 100_000,
    weights: 30,
    onnx_file: 30,
    cached_plans: 2000,
    tape: 100,
}
"""With the usual size of each."""


def run(job: Callable[[int, Path], Work], size: int) -> Run:
    print(f"{job.__doc__}, {size:,}", file=sys.stderr)
    with machine.scratch_folder() as folder:
        settings = {"ZYXC_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        command = [sys.executable, "-m", "bench.studies.growth", job.__name__, str(size), str(folder)]
        answer = subprocess.check_output(command, env=machine.embedded(folder / "home") | settings)
    return Run(str(job.__doc__), size, *json.loads(answer))


def measure() -> list[tuple[Run, Run]]:
    return [(run(job, size), run(job, 10 * size)) for job, size in JOBS.items()]


def markdown(pairs: Sequence[tuple[Run, Run]]) -> str:
    header = ["embedded, --budget 0", "usual size", "CPU s", "at ten times", "peak MB", "at ten times"]
    rows = [
        [
            pair[0].job,
            f"{pair[0].size:,}",
            *(f"{each.seconds:.2f}" for each in pair),
            *(f"{each.peak_bytes / 1e6:.0f}" for each in pair),
        ]
        for pair in pairs
    ]
    return table.markdown(header, rows)


def main() -> None:
    name, size, folder = sys.argv[1:]
    [job] = (job for job in JOBS if job.__name__ == name)
    _compile_and_call(_chain("add", [1.0], _input("h0", 8)), Path(folder))()  # Pays for the imports.
    work = job(int(size), Path(folder))
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    start = time.process_time()
    work()
    print(json.dumps([time.process_time() - start, machine.status_bytes("VmHWM")]))


if __name__ == "__main__":
    main()
