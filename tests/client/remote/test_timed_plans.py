"""What a compile measures of a whole plan, and of the machine."""

import numpy as np
import pytest
from compiling import document

import zyxc

X = np.random.default_rng(0).standard_normal((256, 512), np.float32)
SOFTMAX = document({"x": X}, [("y", "softmax", ["x"])])


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path))


def test_the_roofline_is_measured_once_for_each_hardware():
    first = zyxc.compile(SOFTMAX, budget=0.01).report["roofline"]
    assert min(first.values()) > 0
    assert zyxc.compile(document({"x": X}, [("y", "exp", ["x"])]), budget=0.01).report["roofline"] == first


def test_a_plan_is_timed_whole_only_if_the_budget_allows():
    assert zyxc.compile(SOFTMAX, budget=0).report.keys().isdisjoint({"actual", "roofline"})
    assert "actual" not in zyxc.compile(SOFTMAX, budget=1e-6, numerics="strict").report
    assert zyxc.compile(SOFTMAX, budget=5).report["actual"]["microseconds"] > 0


def test_a_plan_whose_made_up_indices_are_out_of_range_is_not_timed_whole():
    nodes = [("j", "add", ["i", 1000]), ("y", "take", ["x", "j"], {"axis": 0})]
    report = zyxc.compile(document({"x": X, "i": np.zeros(4, np.int64)}, nodes), budget=5).report
    assert "actual" not in report
