"""The start-up benchmark counts all of zyxc's processes, and no others."""

import subprocess
import sys

import pytest

from bench.studies import startup
from bench.studies.startup import Usage
from bench.workloads import catalogue


def test_memory_is_summed_over_descendants_each_once():
    sample = {10: Usage(1, 1), 11: Usage(10, 2), 12: Usage(11, 4), 13: Usage(12, 8), 20: Usage(1, 16)}
    assert startup.family_bytes(sample, {10, 11, 99}) == 15


@pytest.mark.slow
def test_a_cold_compile_counts_the_daemon_and_its_worker(tmp_path):
    code = "import psutil, zyxc._cli.app, zyxc._api.compile; print(psutil.Process().memory_info().rss)"
    client_bytes = int(subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path))
    figures = startup.measure(catalogue.GRAPHS / "mlp.json", cold_runs=1)
    assert figures.cold_bytes > 2 * client_bytes
