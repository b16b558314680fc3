"""zyxc starts on a Python that lacks optional functions and for a user with no home, and says why not on Windows."""

import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from service_harness import PATIENCE_SECONDS, Shell, assert_refused, small_graph

import zyxc

EXAMPLE = """
import numpy as np, zyxc
print(zyxc.jit(lambda x: (x * 2).sum(), budget=0.02, fallback=False)(np.arange(4.0)), (zyxc.ones(()) + 1).item())
"""
NO_PASSWD_ENTRY = """
import pwd

def getpwuid(uid):
    raise KeyError(f"getpwuid(): uid not found: {uid}")

pwd.getpwuid = getpwuid
"""
WINDOWS = """
import logging, os, platform, signal, subprocess, sys, threading

sys.platform, sys.modules["fcntl"], sys.modules["resource"] = "win32", None, None
del os.register_at_fork, os.fork, os.set_blocking, signal.SIGURG, signal.pthread_sigmask
"""


def test_a_search_needs_no_memfd_create_in_os(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path))
    program = zyxc.compile(small_graph(shape=(1,)), budget=0)
    assert program({"a": [5], "b": [2]})["y"].tolist() == [6]


def test_jit_does_not_follow_the_function_that_python_3_14_keeps_for_annotations():
    @dataclass
    class Result:
        total: object

    namespace = dict(vars(Result))
    Result.__annotate_func__ = lambda format: namespace
    assert zyxc.jit(lambda x: Result(x.sum()), budget=0, fallback=False)(np.arange(4.0)).total == 6


@pytest.fixture
def homeless(tmp_path):
    """Every Python that it starts, a daemon too, belongs to a user whom the system does not know."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(NO_PASSWD_ENTRY)
    (tmp_path / "work").mkdir()
    with Shell(tmp_path / "work", tmp_path / "home") as shell:
        shell.environment = {"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path / "site")}
        yield shell


def test_with_no_home_zyxc_runs_uncached_with_one_warning(homeless):
    result = homeless.run(command=[sys.executable, "-c", EXAMPLE])
    assert result.stdout.split() == ["12.0", "2.0"], result.stderr
    [warning] = result.stderr.splitlines()
    assert "caches no plans" in warning and "set HOME or ZYXC_HOME" in warning
    assert list(homeless.folder.iterdir()) == []


def test_with_no_home_but_its_own_the_daemon_compiles(homeless):
    report = homeless.compile(small_graph(), ZYXC_HOME=str(homeless.home))
    assert report["cache"] == "miss" and homeless.stats()["compiles"] == 1


@pytest.mark.parametrize("command", ["cache path", "cache clear", "daemon start"])
def test_a_command_that_needs_a_home_says_how_to_give_one(homeless, command):
    assert_refused(homeless.run(*command.split()), "set HOME or ZYXC_HOME", status=1)


def on_windows(code):
    command = [sys.executable, "-c", WINDOWS + code]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)


def test_on_windows_every_way_in_says_what_zyxc_needs():
    names = ["jit", "compile", "load", "Tensor", "ones", "*"]
    modules = ["nn", "optim", "random", "onnx", "torch"]
    ways = [*(f"from zyxc import {name}" for name in names), *(f"import zyxc.{name}" for name in modules)]
    attempts = (f"try: {way}\nexcept zyxc.Error as error: print(error)\n" for way in ways)
    result = on_windows("import zyxc\n" + "".join(attempts))
    assert result.stdout.count("zyxc needs Linux or macOS") == len(ways), result.stderr
    assert_refused(on_windows("from zyxc._cli import main; main()"), "needs Linux or macOS", status=1)
