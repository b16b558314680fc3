"""A larger budget goes on from what is stored, and its plan must beat the cached one."""

import numpy as np
import pytest
from compiling import MadeUpProfiler, document

import zyxc
from zyxc.compiler.ir.canonical import canonicalize
from zyxc.compiler.ir.graph_json import read_graph
from zyxc.compiler.options import Options
from zyxc.compiler.profiler import Timing
from zyxc.runtime.host.targets import host_target
from zyxc.runtime.profiling.kernel_runner import CpuRunner
from zyxc.server.jobs import search
from zyxc.server.store.local import LocalStore

X = np.random.default_rng(0).standard_normal((256, 512), np.float32)
SOFTMAX = document({"x": X}, [("y", "softmax", ["x"])])
AMPLE = 1000.0


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path))


@pytest.fixture
def profiler(monkeypatch):
    """The first kernel that it times is the slowest, so that the model's choice always has a faster candidate."""
    profiler = MadeUpProfiler(lambda trial: 100 if trial.code.name == profiler.trials[0].code.name else 70)
    monkeypatch.setattr(search, "CpuProfiler", lambda target: profiler)
    return profiler


def race_gives(monkeypatch, *results):
    """Each result is the old plan's time and the new one's."""
    waiting = [each and [Timing(time, 0.01, 9) for time in each] for each in results]
    monkeypatch.setattr(search, "race", lambda graph, plans, seconds: waiting.pop(0))


def kernels(report):
    return [(kernel["name"], kernel["cost"], kernel["microseconds"]) for kernel in report["kernels"]]


@pytest.mark.parametrize(
    "races",
    [[(100, 98)], [(100, 120)], [(100, 50), (100, 99)], [None]],
    ids=["close", "slow", "once", "unrun"],
)
def test_a_plan_that_does_not_clearly_lose_stays_with_the_new_budget_and_timings(
    profiler, monkeypatch, races
):
    [(name, cost, _)] = kernels(zyxc.compile(SOFTMAX, budget=0).report)
    race_gives(monkeypatch, *races)
    report = zyxc.compile(SOFTMAX, budget=AMPLE).report
    assert (cost, report["contest"]["winner"], report["miss_reason"]) == ("estimated", "old", "budget")
    assert (kernels(report), report["microseconds"]) == ([(name, "measured", 100)], 100)
    again = zyxc.compile(SOFTMAX, budget=AMPLE).report
    assert (again["cache"], again["budget"], kernels(again)) == ("hit", AMPLE, kernels(report))


def test_a_plan_that_wins_twice_replaces_the_cached_one(profiler, monkeypatch):
    [(old, *_)] = kernels(zyxc.compile(SOFTMAX, budget=0).report)
    race_gives(monkeypatch, (100, 80), (101, 81))
    report = zyxc.compile(SOFTMAX, budget=AMPLE).report
    assert report["contest"] == {"winner": "new", "old_budget": 0, "old": 101, "new": 81}
    assert report["actual"]["microseconds"] == 81
    [(name, _, microseconds)] = kernels(zyxc.compile(SOFTMAX, budget=0).report)
    assert name != old and microseconds == 70


def test_real_plans_are_raced_and_the_winner_is_right(profiler):
    zyxc.compile(SOFTMAX, budget=0)
    program = zyxc.compile(SOFTMAX, budget=AMPLE)
    assert min(program.report["contest"]["old"], program.report["contest"]["new"]) > 0
    weights = np.exp(X.astype(np.float64))
    np.testing.assert_allclose(program({"x": X})["y"], weights / weights.sum(-1, keepdims=True), 1e-5)


def test_a_larger_budget_times_nothing_that_is_stored(profiler):
    first = zyxc.compile(SOFTMAX, budget=AMPLE).report
    timed = len(profiler.trials)
    second = zyxc.compile(SOFTMAX, budget=2 * AMPLE).report
    assert (second["cache"], kernels(second)) == ("miss", kernels(first))
    assert len(profiler.trials) == timed > 0


def test_timings_and_checks_of_one_graph_serve_the_next(profiler, monkeypatch):
    [known] = kernels(zyxc.compile(SOFTMAX, budget=AMPLE).report)
    profiler.trials.clear()
    ran, run = [], CpuRunner.run
    monkeypatch.setattr(
        CpuRunner, "run", lambda self, code, *rest: ran.append(code.name) or run(self, code, *rest)
    )
    nodes = [("y", "softmax", ["x"]), ("z", "tanh", ["other"])]
    report = zyxc.compile(document({"x": X, "other": X[0]}, nodes, ["y", "z"]), budget=AMPLE).report
    [fresh] = {name for name, *_ in kernels(report)} - {known[0]}
    assert known in kernels(report) and {kernel["check"] for kernel in report["kernels"]} == {"passed"}
    assert known[0] not in {trial.code.name for trial in profiler.trials}
    assert ran == [fresh]


def searched(tmp_path, budget, old=None):
    graph = canonicalize(read_graph(SOFTMAX).graph).graph
    database = LocalStore(tmp_path).measurements
    return search.search(graph, host_target(), Options(budget=budget), database, print, old).plan


def test_a_plan_that_nobody_could_check_does_not_race_one_that_was_checked(profiler, monkeypatch, tmp_path):
    with monkeypatch.context() as foreign:
        foreign.setattr(search, "can_run", lambda target: False)
        unchecked = searched(tmp_path, 0)
    race_gives(monkeypatch, [1, 100], [1, 100])
    report = searched(tmp_path, AMPLE, unchecked).report
    assert "contest" not in report
    assert [kernel["check"] for kernel in report["kernels"]] == ["passed"]


def test_a_machine_that_cannot_check_kernels_keeps_the_plan_that_was_checked(monkeypatch, tmp_path):
    checked = searched(tmp_path, 0)
    monkeypatch.setattr(search, "can_run", lambda target: False)
    monkeypatch.setattr(search, "measures", lambda host, target: False)
    plan = searched(tmp_path, 5, checked)
    assert (plan.options.budget, plan.report["kernels"]) == (5, checked.report["kernels"])
