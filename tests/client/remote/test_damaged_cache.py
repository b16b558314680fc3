"""What a compile makes of a cache whose files are damaged, swapped or cannot be written."""

import numpy as np
import pytest
from service_harness import small_graph

import zyxc


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def compile_and_check(scale=2, budget=0):
    program = zyxc.compile(small_graph(scale=scale), budget=budget)
    a, b = np.random.default_rng(0).integers(99, size=(2, 3, 5)).astype(np.float32)
    np.testing.assert_array_equal(program({"a": a, "b": b})["y"], (a - b) * scale)
    return program.report


def plan_path(home, report):
    return home / "plans" / f"{report['plan']}.zyxc"


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position:][1:]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: flip(data, 0), lambda data: flip(data, -100)],
    ids=["empty", "cut short", "first byte", "late byte"],
)
def test_a_damaged_plan_is_rebuilt(home, damage):
    path = plan_path(home, compile_and_check())
    path.write_bytes(damage(path.read_bytes()))
    assert compile_and_check()["miss_reason"] == "file"
    assert compile_and_check()["cache"] == "hit"


def test_a_whole_plan_under_the_wrong_name_is_not_used(home):
    double, triple = (plan_path(home, compile_and_check(scale)) for scale in (2, 3))
    triple.replace(double)
    assert compile_and_check(2)["cache"] == "miss"


def test_a_plan_serves_budgets_up_to_its_own(home):
    reports = [compile_and_check(budget=budget) for budget in (0, 0.05, 0.05, 0.01, 0)]
    assert [report.get("miss_reason") for report in reports] == ["graph", "budget", None, None, None]


def test_a_home_that_cannot_be_written_costs_only_the_caching(home):
    home.touch()
    assert [compile_and_check(budget=0.05)["cache"] for _ in range(2)] == ["miss", "miss"]
