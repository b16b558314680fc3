"""The race checks results, keeps its runners apart, and reports what it found."""

import json
import subprocess
import sys
from contextlib import closing

import numpy as np
import psutil
import pytest

from bench.harness import machine, table
from bench.harness.checking import RunnerError, check
from bench.harness.contender import Contender
from bench.harness.race import race
from bench.harness.result import Result


def write_graph(folder, op):
    graph = {
        "version": 1,
        "inputs": [{"name": "x", "dtype": "float32", "shape": [4, 8]}],
        "nodes": [{"name": "y", "op": op, "args": ["x"]}],
        "outputs": ["y"],
    }
    (folder / "small.json").write_text(json.dumps(graph))
    return folder / "small.json"


@pytest.mark.slow
def test_the_command_prints_a_table_and_writes_every_figure(tmp_path):
    options = ["--runners", "zyxc", "numpy", "--rounds", "2", "--turn", "0", "--json", tmp_path / "out.json"]
    graph = write_graph(tmp_path, "relu")
    text = subprocess.check_output(
        [sys.executable, "-m", "bench", graph, *options], cwd=machine.ROOT, text=True
    )

    report = json.loads((tmp_path / "out.json").read_text())
    ours, peer = (report["workloads"][str(graph)][runner] for runner in ("zyxc", "numpy"))
    assert (ours["error"], peer["error"]) == (0, 0)
    assert len(ours["rounds"]) == len(peer["rounds"]) == 2
    assert f"{peer['seconds'] / ours['seconds']:.2f}x (numpy)" in text
    roofline = ours["roofline"]
    assert roofline["work"]["bytes"] == 2 * 4 * 8 * 4
    least = max(32 / roofline["flops_a_second"], 256 / roofline["bytes_a_second"])
    assert ours["share"] == pytest.approx(least / ours["seconds"])
    assert report["machine"]["processor"] in text


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_runner_whose_result_cannot_be_confirmed_is_not_timed(tmp_path):
    results = race(str(write_graph(tmp_path, "sqrt")), ["numpy"], rounds=1, turn_seconds=0)
    assert results == {"numpy": Result(failure="wrong by nan")}


@pytest.mark.parametrize("actual", [[np.full(4, 1.001)], [np.ones((1, 4))], [], [np.full(4, np.inf)]])
def test_a_wrong_result_fails_the_check(actual):
    with pytest.raises(RunnerError, match="wrong"):
        check(actual, [np.ones(4)], 1e-5)


def test_a_crash_is_reported(tmp_path):
    graph = str(write_graph(tmp_path, "no_such_op"))
    contender = Contender(graph, "numpy", tmp_path, machine.environment(tmp_path))
    with closing(contender), pytest.raises(RunnerError, match="crashed"):
        contender.first_results()


def test_a_runner_is_stopped_between_its_turns_and_gone_at_the_end(tmp_path):
    graph = str(write_graph(tmp_path, "relu"))
    before = set(psutil.Process().children())
    with closing(Contender(graph, "numpy", tmp_path, machine.environment(tmp_path))) as contender:
        [process] = set(psutil.Process().children()) - before
        contender.first_results()
        assert contender.take_turn(0)
        assert process.status() == psutil.STATUS_STOPPED
    assert not process.is_running()


def test_no_runner_inherits_a_handicap_or_the_users_settings(tmp_path, monkeypatch):
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "ZYXC_EAGER", "OMP_NUM_THREADS", "ZYXC_THREADS"):
        monkeypatch.setenv(name, "999")
    environment = machine.environment(tmp_path)
    assert not {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "ZYXC_EAGER"} & set(environment)
    assert environment["OMP_NUM_THREADS"] == environment["ZYXC_THREADS"] != "999"


def test_the_table_gives_ratios_to_each_peer_and_to_the_best_and_keeps_losses():
    results = {
        "zyxc": Result(rounds=[0.002, 0.009, 0.001]),
        "numpy": Result(rounds=[0.25]),
        "jax": Result(rounds=[0.001]),
        "torch": Result(rounds=[0.0001], failure="crashed"),
    }
    row = table.standings({"w": results}, [*results, "onnxruntime"]).splitlines()[-1]
    cells = [cell.strip() for cell in row.strip("|").split("|")]
    assert cells == ["w", "2.00", "250 (125.00x)", "1.00 (0.50x)", "crashed", "-", "0.50x (jax)", "-"]
