"""The profile of a jitted function has its lines, within loops and gradients too, and is one call as any other."""

import linecache
from collections import Counter

import numpy as np
import pytest
from profiles import assert_adds_up, launches_by_source, trace_of

import zyxc
from zyxc import nn, optim
from zyxc.compiler.plan.file import encode_plan
from zyxc.runtime.timeline import probes

rng = np.random.default_rng(0)
X, A, B = (rng.standard_normal((48, 48)) / 7 for _ in range(3))


def jit(function, **keywords):
    return zyxc.jit(function, fallback=False, budget=0, target="cpu", **keywords)


def code_of(source):
    file, _, line = source.rpartition(":")
    assert file == __file__
    return linecache.getline(file, int(line)).strip()


def launches_by_code(profile, op):
    return {code_of(source): count for source, count in launches_by_source(profile, op).items()}


def recurrence(x, a, b):
    for _ in range(7):
        y = np.tanh(x @ a)
        x = np.tanh(y @ b)
    return np.linalg.solve(a, x)


@pytest.fixture(scope="module")
def fast_recurrence():
    return jit(recurrence)


def test_two_lines_of_a_loop_that_share_a_kernel_each_get_their_own_launches(fast_recurrence, tmp_path):
    profile = fast_recurrence.profile(X, A, B)
    np.testing.assert_allclose(profile.result, recurrence(X, A, B), rtol=1e-9)
    [driver], [product] = ([x for x in profile.kernels if op in x.ops] for op in ("loop", "matmul"))
    events = [x for x in trace_of(profile, tmp_path) if (x["name"], x["cat"]) == (product.name, "kernel")]
    assert [code_of(x["args"]["source"]) for x in events] == ["y = np.tanh(x @ a)", "x = np.tanh(y @ b)"] * 7
    assert {x["parent"] for x in events} == {driver.name} and product.launches == 14
    assert launches_by_code(profile, "getrf") == {"return np.linalg.solve(a, x)": 1}
    assert "y = np.tanh(x @ a)" in str(profile)
    assert_adds_up(profile)


def test_no_line_is_in_the_plan_that_a_server_would_hold(fast_recurrence):
    fast_recurrence(X, A, B)
    assert b"test_function_profiles" not in encode_plan(fast_recurrence.programs[0]._plan)


def test_totals_stay_exact_when_the_trace_is_full(fast_recurrence, monkeypatch, tmp_path):
    monkeypatch.setattr(probes, "MOST_SPANS", 4)
    profile = fast_recurrence.profile(X, A, B)
    assert sum(launches_by_source(profile, "matmul").values()) == 14
    kinds = Counter(x["cat"] for x in trace_of(profile, tmp_path))
    assert kinds["kernel"] <= 4 and kinds["driver"] == 1 and "The trace leaves out" in str(profile)


def test_equal_bodies_share_a_plan_and_keep_their_own_lines():
    def first(x, a):
        return zyxc.scan(lambda s, _: (s @ a, s[0, 0]), x, zyxc.zeros(3))[0]

    def second(x, a):
        return zyxc.scan(lambda t, _: (t @ a, t[0, 0]), x, zyxc.zeros(3))[0]

    functions, args = [jit(first), jit(second)], (zyxc.asarray(X), zyxc.asarray(A))
    [[one], [other]] = (launches_by_code(each.profile(*args), "matmul") for each in functions)
    assert "s @ a" in one and "t @ a" in other
    reports = [each.programs[0].report for each in functions]
    assert (reports[1]["hash"], reports[1]["cache"]) == (reports[0]["hash"], "hit")


def test_a_parallel_loop_counts_the_launches_of_all_threads(tmp_path):
    def rows(a):
        for i in range(a.shape[0]):
            for _ in range(3):
                a[i] = np.sin(a[i]) + a[i].sum()

    a = rng.standard_normal((16, 8192))
    rows(expected := a.copy())
    profile = (fast := jit(rows)).profile(a)
    np.testing.assert_allclose(a, expected, rtol=1e-6)
    assert launches_by_code(profile, "sin") == {"a[i] = np.sin(a[i]) + a[i].sum()": 16 * 3}
    forks = [x for x in trace_of(profile, tmp_path) if (x["name"], x["cat"]) == ("parallel loop", "driver")]
    assert len(forks) == fast.programs[0].report["loops"]["parallel"]
    assert_adds_up(profile)


def test_a_gradient_goes_to_the_line_that_it_differentiates():
    def loss(w, x):
        h = x @ w
        return zyxc.tanh(h).sum()

    profile = jit(zyxc.grad(loss), wait=False).profile(zyxc.asarray(A), zyxc.asarray(X))
    assert launches_by_code(profile, "matmul") == {"h = x @ w": 2}


def test_a_training_step_is_taken_once():
    def trained(last_call):
        zyxc.random.seed(0)
        optimizer = optim.Adam(model := nn.Linear(48, 4), 0.1)

        @jit
        def step(x):
            optimizer.step(nn.value_and_grad(model, lambda x: (model(x) ** 2).mean())(x)[1])

        step(x := X.astype(np.float32))
        last_call(step, x)
        return model.weight.numpy()

    assert np.array_equal(trained(lambda step, x: step.profile(x)), trained(lambda step, x: step(x)))


def test_a_method_draws_and_changes_its_state_once():
    class Walk:
        def __init__(self):
            self.rng, self.position = np.random.default_rng(1), np.zeros(100)

        @jit
        def step(self):
            self.position += self.rng.standard_normal(100)

    profile = (walk := Walk()).step.profile()
    draws = np.random.default_rng(1)
    assert np.array_equal(walk.position, draws.standard_normal(100)) and walk.rng.random() == draws.random()
    [call] = (kernel for kernel in profile.kernels if kernel.kind == "call")
    assert (call.launches, code_of(call.sources[0])) == (1, "self.position += self.rng.standard_normal(100)")


def test_a_function_that_runs_uncompiled_has_no_profile():
    with pytest.raises(zyxc.Error, match="cannot be compiled"):
        zyxc.jit(lambda x: str(x)).profile(X)
