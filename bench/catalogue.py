"""The workloads, by name. A new kind of workload is one more entry in `WORKLOADS`."""

from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from bench import training_tasks
from bench.graph import Graph
from bench.training import training_workload
from bench.workload import Call, Workload

GRAPHS = Path(__file__).with_name("graphs")

# Named and not imported, so that a process loads only the one library that it runs.
_GRAPH_RUNNERS = {
    "zyxc": "bench.runners.with_zyxc:compiled",
    "numpy": "bench.runners.with_numpy:eager",
    "torch": "bench.runners.with_torch:eager",
    "torch.compile": "bench.runners.with_torch:compiled",
    "jax": "bench.runners.with_jax:jitted",
    "onnxruntime": "bench.runners.with_onnxruntime:session",
}


def graph_workload(path: Path) -> Workload:
    def set_up(runner: str) -> Call:
        graph = Graph.load(path)
        call: Call = resolve_name(runner)(graph, graph.sample_inputs())
        return call

    return Workload(
        expected=lambda: set_up("bench.runners.with_numpy:in_float64")(),
        runners={name: partial(set_up, runner) for name, runner in _GRAPH_RUNNERS.items()},
    )


WORKLOADS: dict[str, Workload] = {
    **{path.stem: graph_workload(path) for path in sorted(GRAPHS.glob("*.json"))},
    "mlp_step": training_workload(training_tasks.mlp),
    "transformer_step": training_workload(training_tasks.transformer),
}


def find(name: str) -> Workload:
    """The workload of that name, or else the one for the graph.json at that path."""
    return WORKLOADS.get(name) or graph_workload(Path(name))
