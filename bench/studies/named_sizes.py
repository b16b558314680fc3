"""Times plans with named sizes against plans that were compiled for one size, in turns."""

import json
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

import zyxc
from bench.harness.checking import check
from bench.harness.machine import scratch_folder
from bench.harness.timing import time_turn, turns
from bench.workloads.catalogue import GRAPHS
from bench.workloads.workload import Call
from zyxc.compiler.ir.graph_json import read_graph
from zyxc.runtime.profiling.random_inputs import make_up_inputs

Document = dict[str, Any]
Length = int | str

HEADER = ("named / fixed", "tuned for", "at a quarter", "at that size", "at four times")
TOLERANCE = 1e-4


def minilm(batch: Length, length: Length) -> Document:
    """minilm.json, which is written for one sentence of 128 tokens, with other sizes."""
    graph = _load("minilm")
    for spec in graph["inputs"]:
        if not spec.get("frozen"):
            spec["shape"] = [batch, length]
    for attrs in (node.get("attrs", {}) for node in graph["nodes"]):
        if "shape" in attrs:
            attrs["shape"] = [batch, *(length if size == 128 else size for size in attrs["shape"][1:])]
        if attrs.get("stop") == 128:
            attrs["stop"] = length
    return graph


def _along(name: str, axis: int) -> Callable[[Length], Document]:
    """A sample graph with another size for one axis of each input that is not frozen."""

    def resized(size: Length) -> Document:
        graph = _load(name)
        for spec in graph["inputs"]:
            if not spec.get("frozen"):
                spec["shape"][axis] = size
        return graph

    return resized


def _load(name: str) -> Document:
    graph: Document = json.loads((GRAPHS / f"{name}.json").read_text())
    return graph


class Case(NamedTuple):
    graph: Callable[[Length], Document]
    size: str
    typical: int


CASES = {
    "minilm": Case(lambda length: minilm(1, length), "length", 128),
    "mlp": Case(_along("mlp", 0), "batch", 128),
    "softmax": Case(_along("softmax", 0), "rows", 4096),
    "attention": Case(_along("attention", 1), "length", 1024),
}


class Figure(NamedTuple):
    workload: str
    size: str
    value: int
    fixed_seconds: float
    named_seconds: float

    @property
    def slowdown(self) -> str:
        return f"{self.named_seconds / self.fixed_seconds:.2f}"


def measure(rounds: int, turn_seconds: float, cases: Mapping[str, Case] = CASES) -> list[Figure]:
    """Each case at a quarter of its typical size, at that size, and at four times it."""
    # zyxc starts with no stored plans or timings, and leaves no daemon behind.
    with scratch_folder() as home, patch.dict("os.environ", ZYXC_HOME=str(home), ZYXC_SERVER="embedded"):
        return [figure for name, case in cases.items() for figure in _race(name, case, rounds, turn_seconds)]


def rows(figures: Sequence[Figure]) -> list[list[str]]:
    cases = (list(three) for _, three in groupby(figures, key=lambda figure: figure.workload))
    return [
        [tuned.workload, f"{tuned.size} {tuned.value}", *(each.slowdown for each in (small, tuned, large))]
        for small, tuned, large in cases
    ]


def _race(name: str, case: Case, rounds: int, turn_seconds: float) -> Iterator[Figure]:
    limits = {"min": 1, "max": 4 * case.typical, "typical": case.typical}
    named = zyxc.compile(case.graph(case.size) | {"sizes": {case.size: limits}})
    for value in (case.typical // 4, case.typical, 4 * case.typical):
        document = case.graph(value)
        weights, inputs = _made_up(document)
        calls = [_call(program.bind(weights), inputs) for program in (zyxc.compile(document), named)]
        expected, actual = ([np.asarray(x) for x in call()] for call in calls)
        check(actual, expected, TOLERANCE)
        medians: dict[Call, list[float]] = {call: [] for call in calls}
        for call in turns(calls, rounds):
            medians[call].append(statistics.median(time_turn(call, turn_seconds, fewest=1)))
        yield Figure(name, case.size, value, *map(statistics.median, medians.values()))


def _made_up(document: Document) -> tuple[dict[str, Any], dict[str, Any]]:
    """The frozen inputs, and the others."""
    graph = read_graph(document).graph
    arrays = list(zip(document["inputs"], make_up_inputs(graph, range(len(graph.inputs))), strict=True))
    weights = {spec["name"]: array for spec, array in arrays if spec.get("frozen")}
    return weights, {spec["name"]: array for spec, array in arrays if not spec.get("frozen")}


def _call(program: zyxc.Program, inputs: Mapping[str, Any]) -> Call:
    return lambda: program(inputs).values()
