"""The command for a person with a GPU, run on the emulated one."""

import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from compiling import without_nvrtc
from emulated_gpu import EmulatedGpu

from bench.gpu.__main__ import main
from bench.gpu.cases import CASES
from bench.gpu.checks import CHECKS
from bench.gpu.large_cases import LARGE_CASES
from bench.gpu.race import WORKLOADS, Standing, time_in_turns
from bench.gpu.report import standings_table
from bench.gpu.workers import CallError, NotReachedError, Workers
from zyxc.runtime.cuda.device import emulating
from zyxc.runtime.host.targets import driver_gpu

ROOT = Path(__file__).parents[2]
# Each worker imports the script again, and so is as bare.
ON_A_BARE_MACHINE = """
import sys
absent = "egglog fastapi pydantic uvicorn httpx typer rich ml_dtypes optree platformdirs safetensors scipy psutil"
sys.modules.update(dict.fromkeys(absent.split()))
sys.path += [".", "tests/support"]
from emulated_gpu import EmulatedGpu
from bench.gpu.__main__ import main
from zyxc.runtime.host.targets import emulated_gpus
emulated_gpus.append(EmulatedGpu())
if __name__ == "__main__":
    sys.exit(main())
"""


def main_without_workers(*words):
    """Makes their calls in this thread, which has loaded the compiler, the emulator and PyTorch."""
    with emulating(EmulatedGpu()), without_nvrtc(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Workers, "call", lambda workers, function, *args: function(*args))
        patch.setattr("bench.gpu.plans.concurrently", lambda work, names: [(x, work(x)) for x in names])
        return main(words)


@pytest.fixture(scope="module")
def small_workload(tmp_path_factory):
    path = tmp_path_factory.mktemp("graphs") / "relu_sum.json"
    path.write_text(WORKLOADS["relu_sum"].read_text().replace("4096", "4"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(WORKLOADS, "relu_sum", path)
        yield


@pytest.fixture(scope="module")
def plans(tmp_path_factory, small_workload):
    folder = tmp_path_factory.mktemp("plans")
    assert main_without_workers("--save", str(folder), "map") == 0
    with pytest.MonkeyPatch.context() as patch:  # One plan shows that bfloat16 needs no ml_dtypes.
        patch.setattr("bench.gpu.saving.under_each_schedule", lambda compile: [compile()])
        assert main_without_workers("--save", str(folder), "matmul_bfloat16", "relu_sum") == 0
    return str(folder)


def test_saved_plans_are_checked_where_the_compiler_is_missing(plans, tmp_path):
    (script := tmp_path / "bare.py").write_text(ON_A_BARE_MACHINE)
    command = [sys.executable, script, "--plans", plans, "matmul_bfloat16"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 of 1 cases agree with NumPy" in done.stdout


def test_a_race_on_the_emulator_is_checked_but_not_timed(plans, capsys):
    assert main_without_workers("--plans", plans, "race", "--peers", "torch") == 0
    printed = capsys.readouterr().out
    assert re.search(r"\| relu_sum \| +right \| +0 of 1 (\| +- ){3}\|", printed)
    assert "Nothing was timed" in printed


def test_no_two_cases_or_workloads_share_a_folder_of_plans():
    assert len({*CASES, *LARGE_CASES, *WORKLOADS}) == len(CASES) + len(LARGE_CASES) + len(WORKLOADS)


def test_each_wrong_plan_is_named_and_fails_the_command(plans, monkeypatch, capsys):
    monkeypatch.setitem(CHECKS, "map", replace(CHECKS["map"], oracle=lambda x, b: x))
    assert main_without_workers("--plans", plans, "map") == 1
    printed = capsys.readouterr().out
    assert "plan 1 is WRONG by" in printed
    assert re.search(r"\| map +\| +0 \| plan 0 is WRONG by .* threads", printed)


def test_what_a_limit_cuts_off_is_listed_and_has_its_own_status(capsys):
    with emulating(EmulatedGpu()):
        assert main(["rows", "mlp", "--check-seconds", "1e-9", "--race-seconds", "1e-9"]) == 3
    assert re.search(r"(?s)\| rows .* not reached \|.*\| mlp +\| not reached \|", capsys.readouterr().out)


def test_a_call_that_crashes_or_fails_costs_only_its_own_process():
    with Workers(1) as workers:
        with pytest.raises(CallError, match="CRASHED with exit status 7"):
            workers.call(os._exit, 7)
        process = workers.call(os.getpid)
        assert workers.call(os.getpid) == process
        with pytest.raises(CallError, match="FAILED with ValueError"):
            workers.call(int, "one")
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


@pytest.mark.parametrize(("limit", "cause"), [("patience", "HUNG"), ("deadline", "not reached")])
def test_a_call_that_never_ends_is_given_up(limit, cause, monkeypatch):
    monkeypatch.setattr("bench.gpu.workers.monotonic", iter(range(0, 1000, 10)).__next__)
    with Workers(1, **{limit: 5}) as workers, pytest.raises(CallError, match=cause):
        workers.call(signal.pause)


def test_without_a_gpu_the_command_says_so(plans, capsys):
    assert main(["--plans", plans, "map"]) == (0 if driver_gpu() else 1)
    assert driver_gpu() or "no CUDA GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--plans", "bench"], "no plans in bench"),
        (["row"], "'row' is none"),
        (["--target", "cpu"], "--save"),
        (["--race-seconds", "0"], "above 0"),
    ],
)
def test_a_bad_command_line_is_refused_with_its_cause(words, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert cause in capsys.readouterr().err


def test_a_runner_is_charged_for_the_work_that_it_only_queues(monkeypatch):
    clock = {"now": 0.0, "queued": 0.0}
    monkeypatch.setattr("bench.gpu.race.perf_counter", lambda: clock["now"])

    def queuing(seconds):
        return lambda: clock.update(queued=clock["queued"] + seconds)

    def wait():
        clock.update(now=clock["now"] + clock["queued"], queued=0.0)

    seconds = time_in_turns(
        {"zyxc": queuing(0.002), "torch": queuing(0.005), "copy": queuing(0.0015)}, wait, 3
    )
    table = standings_table({"large_map": Standing(0.0, 1, 1, seconds)}, ["torch"])
    assert re.search(r"\| +2.00 \| 5.00 \(2.50x\) \| +75% \|", table)


def test_the_means_say_how_many_workloads_they_cover():
    standings = {
        "mlp": Standing(0.0, 1, 1, {"zyxc": 1.0, "torch.compile": 2.0}),
        "softmax": Standing(0.0, 1, 1, {"zyxc": 1.0, "torch.compile": 8.0}),
        "attention": Standing(0.0, 1, 1, {"zyxc": 1.0}, {"torch.compile": "no Triton"}),
        "minilm": NotReachedError(),
        "large_map": Standing(0.0, 1, 1, {"zyxc": 4.0, "torch.compile": 2.0, "copy": 3.0}),
    }
    table = re.sub(" +", " ", standings_table(standings, ["torch.compile"]))
    assert re.search(r"samples \| 2 of \d+ \| \| \| 4.00x \| - \|", table)
    assert re.search(r"memory-bound \| 1 of \d+ \| \| \| 0.50x \| 75% \|", table)
    assert re.search(r"all \| 3 of \d+ \| \| \| 2.00x \| - \|", table)
    assert "| attention | right | 1 of 1 | 1000 | FAILED |" in table


@pytest.mark.gpu
def test_every_kind_of_kernel_is_right_on_a_real_gpu():
    assert main(["checks"]) == 0
