"""`zyxc.compile`."""

import json
import subprocess
import sys

import numpy as np
import pytest
from service_harness import small_graph

import zyxc


def test_a_path_a_dict_and_a_graph_give_one_plan(tmp_path):
    path = tmp_path / "graph.json"
    traced = zyxc.jit(lambda a, b: (a - b) * 2).trace(*np.ones((2, 3, 5), np.float32))
    path.write_text(json.dumps(traced.to_dict()))
    sources = [path, str(path), traced.to_dict(), traced]
    targets = [None, "cpu", ["cpu"], ("cpu", "cpu")]
    programs = [zyxc.compile(s, target=t, budget=0) for s, t in zip(sources, targets, strict=True)]
    assert len({program.report["plan"] for program in programs}) == 1


@pytest.mark.parametrize(
    ("graph", "keywords", "kind"),
    [
        (3, {}, TypeError),
        ("absent.json", {}, ValueError),
        (small_graph(), {"target": 3}, TypeError),
        (small_graph(), {"numerics": "fast"}, ValueError),
        (small_graph(), {"server": "ftp://localhost"}, ValueError),
    ],
)
def test_a_bad_argument_is_a_zyxc_error_and_a_built_in_one(graph, keywords, kind):
    with pytest.raises(kind) as refusal:
        zyxc.compile(graph, **keywords)
    assert isinstance(refusal.value, zyxc.Error)


def test_importing_zyxc_loads_only_its_fork_hooks_until_a_name_is_used():
    script = "import sys, zyxc; print(*[name for name in sys.modules if name.startswith(('zyxc', 'numpy'))])"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split()
    assert sorted(loaded) == ["zyxc", "zyxc.server", "zyxc.server.system", "zyxc.server.system.forks"]
    assert all(hasattr(zyxc, name) for name in zyxc.__all__)
    assert not hasattr(zyxc, "absent")
