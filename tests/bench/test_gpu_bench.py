"""The command for a person with a GPU, run on the emulated one."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from compiling import without_nvrtc
from emulated_gpu import EmulatedGpu

from bench.gpu.__main__ import main, standings_table
from bench.gpu.cases import CASES
from bench.gpu.race import WORKLOADS, Standing, time_in_turns
from zyxc.runtime.cuda.device import emulating
from zyxc.runtime.host.targets import driver_gpu

ROOT = Path(__file__).parents[2]
NAMES = ["rows", "matmul_bfloat16", "relu_sum"]
ON_A_BARE_MACHINE = """
import sys
absent = "egglog fastapi pydantic uvicorn httpx typer rich ml_dtypes optree platformdirs safetensors scipy psutil"
sys.modules.update(dict.fromkeys(absent.split()))
sys.path.append("tests/support")
from emulated_gpu import EmulatedGpu
from bench.gpu.__main__ import main
from zyxc.runtime.cuda.device import emulating
with emulating(EmulatedGpu()):
    sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    with without_nvrtc(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZYXC_HOME", str(tmp_path_factory.mktemp("home")))
        assert main(["--save", str(folder), *NAMES]) == 0
    for dear in folder.glob("matmul_bfloat16/[1-9].zyxc"):
        dear.unlink()  # One shows that bfloat16 needs no ml_dtypes.
    return str(folder)


def test_saved_plans_are_checked_where_the_compiler_is_missing(plans):
    command = [sys.executable, "-c", ON_A_BARE_MACHINE, "--plans", plans, "rows", "matmul_bfloat16"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert re.search(r"\| rows +\| +[2-9] \| +right \|", done.stdout)


def test_a_race_on_the_emulator_is_checked_but_not_timed(plans, capsys):
    with emulating(EmulatedGpu()):
        assert main(["--plans", plans, "relu_sum"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"\| relu_sum \| +right \| +no (\| +- ){4}\|", printed)
    assert "Nothing was timed" in printed


def test_no_case_shares_its_folder_of_plans_with_a_workload():
    assert not CASES.keys() & WORKLOADS.keys()


def test_a_wrong_result_is_named_and_fails_the_command(plans, monkeypatch, capsys):
    monkeypatch.setitem(CASES, "rows", replace(CASES["rows"], oracle=lambda x: x))
    with emulating(EmulatedGpu()):
        assert main(["--plans", plans, "rows"]) == 1
    assert "0.zyxc is WRONG by" in capsys.readouterr().out


def test_without_a_gpu_the_command_says_so(plans, capsys):
    assert main(["--plans", plans, "rows"]) == (0 if driver_gpu() else 1)
    assert driver_gpu() or "no CUDA GPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--plans", "bench"], "no plans in bench"),
        (["row"], "'row' is none"),
        (["--target", "cpu"], "--save"),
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
    table = standings_table({"large_map": Standing(0.0, True, seconds)}, ["torch"])
    assert re.search(r"\| +2.00 \| 5.00 \(2.50x\) \| +75% \|", table)


@pytest.mark.gpu
def test_every_kind_of_kernel_is_right_on_a_real_gpu():
    assert main(list(CASES)) == 0
