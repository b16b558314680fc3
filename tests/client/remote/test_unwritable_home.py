"""A home that is read-only or full costs only the caching, and gets one warning."""

import errno
import os
import sys

import numpy as np
import pytest
from service_harness import Shell, small_graph

import zyxc

A, B = np.arange(30, dtype=np.float32).reshape(2, 3, 5)
FULL = """
import resource, runpy
resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024))
runpy.run_module("zyxc", run_name="__main__")
"""
FORKED = """
import os, signal, sys, numpy as np, zyxc

def total(scale):
    return float(zyxc.jit(lambda x: (x * scale).sum(), budget=0)(np.arange(4.0)))

first = total(2)
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
signal.alarm(100)
print(first, total(3))
"""


@pytest.fixture(params=[errno.EROFS, errno.ENOSPC], ids=errno.errorcode.get)
def cause(request, tmp_path, monkeypatch):
    """Permissions do not bind root, so the system's refusal to make a folder is put on."""
    home, mkdir = tmp_path / "home", os.mkdir

    def refuse(path, *args, **keywords):
        if os.fspath(path).startswith(str(home)):
            raise OSError(request.param, os.strerror(request.param))
        mkdir(path, *args, **keywords)

    monkeypatch.setattr(os, "mkdir", refuse)
    monkeypatch.setenv("ZYXC_HOME", str(home))
    monkeypatch.delenv("ZYXC_SERVER")
    return os.strerror(request.param)


def test_programs_jit_tapes_and_eager_mode_work_and_share_one_warning(cause, caplog):
    program = zyxc.compile(small_graph(), budget=0.02)
    np.testing.assert_array_equal(program({"a": A, "b": B})["y"], (A - B) * 2)
    np.testing.assert_array_equal(zyxc.jit(lambda a: a * 3, budget=0)(A), A * 3)
    np.testing.assert_array_equal((zyxc.asarray(A) + 1).numpy(), A + 1)
    with zyxc.Tape(budget=0):
        y = zyxc.asarray(A) - 4
    np.testing.assert_array_equal(y.numpy(), A - 4)
    [warning] = caplog.messages
    assert "cannot be written" in warning and cause in warning


def test_a_search_needs_no_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tempfile.tempdir", str(tmp_path / "missing" if sys.platform == "linux" else tmp_path)
    )
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path))
    np.testing.assert_array_equal(zyxc.compile(small_graph(), budget=0)({"a": A, "b": B})["y"], (A - B) * 2)


def test_a_daemon_on_a_full_disk_serves_and_its_client_warns_once(tmp_path):
    np.savez(tmp_path / "in.npz", a=A, b=B)
    with Shell(tmp_path) as shell:
        args = "run", shell.write(small_graph()), "--inputs", "in.npz", "--budget", 0.02, "-o", "out.npz"
        result = shell.run(*args, command=[sys.executable, "-c", FULL], PYTHONDONTWRITEBYTECODE="1")
        assert result.returncode == 0, result.stderr
        assert shell.stats()["compiles"] == 1
    [warning] = [line for line in result.stderr.splitlines() if not line.startswith("[")]
    assert "cannot be written" in warning
    assert list((shell.home / "plans").iterdir()) == []
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"], (A - B) * 2)


def test_a_child_that_is_forked_after_a_compile_in_its_parent_compiles_too_and_exits(tmp_path):
    shell = Shell(tmp_path)
    shell.home.touch()
    assert shell.ok(command=[sys.executable, "-c", FORKED]).split() == ["12.0", "18.0"]
