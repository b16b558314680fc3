"""The examples run as a new user runs them: through the daemon, on an empty cache."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_demo_compiles_checks_its_result_and_prints_both_times(tmp_path):
    environment = os.environ | {"ZYXC_HOME": str(tmp_path / "home")}
    del environment["ZYXC_SERVER"]

    def python(*args):
        return subprocess.check_output([sys.executable, *args], cwd=tmp_path, env=environment, text=True)

    try:
        first, second = python(EXAMPLES / "demo.py"), python(EXAMPLES / "demo.py")
        daemon = python("-m", "zyxc", "daemon", "status")
    finally:
        python("-m", "zyxc", "daemon", "stop")

    assert "cache miss" in first
    assert "cache hit" in second
    assert "compiles 1," in daemon
    assert "matches NumPy" in first
    assert re.findall(r"^(\w+) +\d+\.\d+ ms$", first, re.MULTILINE) == ["zyxc", "NumPy"]


def output_of(example, *args, cwd):
    return subprocess.check_output([sys.executable, EXAMPLES / example, *args], cwd=cwd, text=True)


def test_the_digits_classifier_passes_95_percent_on_held_out_data(tmp_path):
    [accuracy] = re.findall(r"held-out digits: ([\d.]+)%", output_of("digits.py", cwd=tmp_path))
    assert float(accuracy) > 95


@pytest.mark.slow
def test_the_character_gpt_learns_its_text_and_writes_more_of_it(tmp_path):
    output = output_of("char_gpt.py", "--steps", "200", "--budget", "0", cwd=tmp_path)
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < first / 4
    assert len(re.findall(r"^\w+ plus \w+ is \w+\.$", output, re.MULTILINE)) > 3


def test_the_jitted_numpy_function_matches_numpy_from_two_programs(tmp_path):
    assert "matches NumPy, from 2 programs" in output_of("jit_numpy.py", cwd=tmp_path)
