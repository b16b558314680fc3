"""Named sizes on the command line, with a real daemon."""

import json

import numpy as np
import pytest
from named_size_cases import Case
from service_harness import Shell

LOOKUP = Case(
    {"words": (1, 50, 99), "length": (0, 6, 20), "count": (0, 2, 9)},
    {"table": ["words", 3], "ids": ("int64", ["length"])},
    [("rows", "take", ["table", "ids"], {"axis": 0}), ("steps", "arange", [], {"stop": "count"})],
    ["rows", "steps"],
)


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    with Shell(tmp_path_factory.mktemp("sizes")) as shell:
        (shell.folder / "graph.json").write_text(json.dumps(LOOKUP.document()))
        shell.summary = shell.ok("compile", "graph.json", "-o", "plan.zyxc", "--budget", 0.3)
        yield shell


def shapes(shell, source, *flags):
    shell.ok("run", source, "--random", "-o", "out.npz", "--budget", 0, *flags)
    with np.load(shell.folder / "out.npz") as outputs:
        return [outputs[name].shape for name in ("rows", "steps")]


def test_made_up_inputs_have_the_sizes_that_are_given_and_else_the_typical(shell):
    np.save(shell.folder / "table.npy", np.ones((2, 3), np.float32))
    assert shapes(shell, "graph.json") == [(6, 3), (2,)]
    assert shapes(shell, "plan.zyxc", "--size", "length=20", "--inputs", "table=table.npy") == [(20, 3), (2,)]
    assert shapes(shell, "graph.json", "--size", "length=0", "--size", "count=9") == [(0, 3), (9,)]
    assert shell.stats()["compiles"] == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["length=21"], "size 'length' (from 0 to 20) is 21"),
        (["length"], "NAME=N"),
        (["width=1"], "unknown size 'width'"),
        (["count=1", "--size", "count=2"], "two values"),
    ],
)
def test_a_bad_size_is_refused(shell, flags, cause):
    result = shell.run("run", "plan.zyxc", "--random", "--size", *flags)
    assert result.returncode == 2
    assert cause in result.stderr


def test_reports_say_at_which_sizes_their_figures_hold_and_kernels_are_checked(shell):
    for text in (shell.summary, shell.ok("explain", "plan.zyxc")):
        assert "length from 0 to 20, costed at 6" in text
    explanation = json.loads(shell.ok("explain", "plan.zyxc", "--json"))
    assert explanation["sizes"]["count"] == {"min": 0, "max": 9, "typical": 2}
    assert {kernel["check"] for kernel in explanation["kernels"]} == {"passed"}
