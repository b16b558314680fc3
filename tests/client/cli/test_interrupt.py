"""Ctrl-C at each stage of a compile or a run, and what the next one finds."""

import gc
import inspect
import os
import signal
import sys
from functools import partial

import numpy as np
import psutil
import pytest
from service_harness import Shell, small_graph, wait_until

import zyxc

RUN = ("run", "graph.json", "--random", "--budget", 0.05, "-o", "out.npz")
INTERRUPTED_AT = """
import importlib, os, signal, sys
from zyxc._cli import main

module, name, mode = sys.argv.pop(1).split(":")
*path, name = name.split(".")
owner = importlib.import_module(module)
for part in path:
    owner = getattr(owner, part)

def interrupt():
    os.killpg(os.getpid(), signal.SIGINT)
    signal.pause()

class Finalized:
    __del__ = lambda self: interrupt()

def interrupted(*args, **keywords):
    if mode == "swallowed":
        Finalized()
        signal.pause()
    try:
        interrupt()
    except KeyboardInterrupt:
        if mode == "converted":
            raise ImportError("as from an extension module") from None
        raise

setattr(owner, name, interrupted)
main()
"""
ENDLESS = {
    "version": 1,
    "inputs": [{"name": "x", "dtype": "float32", "shape": []}],
    "nodes": [
        {"name": "n", "op": "arange", "attrs": {"stop": 10**13, "dtype": "float32"}},
        {"name": "angles", "op": "multiply", "args": ["n", "x"]},
        {"name": "waves", "op": "sin", "args": ["angles"]},
        {"name": "y", "op": "max", "args": ["waves"]},
    ],
    "outputs": ["y"],
}


def assert_ended_cleanly(shell, result):
    assert result.returncode == 130, result.stderr
    assert [line for line in result.stderr.splitlines() if not line.startswith("[")] == []
    assert list(shell.folder.rglob("*.tmp")) == []


@pytest.mark.parametrize(
    "place",
    [
        "zyxc._api.compile:parse_graph:converted",
        "zyxc._api.compile:conceal:swallowed",
        "zyxc.runtime.profiling.cpu:summarize:raised",
        "numpy.lib.format:write_array:raised",
    ],
)
def test_ctrl_c_ends_the_command_in_silence_and_leaves_the_old_output(place, tmp_path):
    shell = Shell(tmp_path)
    shell.write(small_graph())
    shell.write("old", "out.npz")
    result = shell.run(place, *RUN, command=[sys.executable, "-c", INTERRUPTED_AT], ZYXC_SERVER="embedded")
    assert_ended_cleanly(shell, result)
    assert (tmp_path / "out.npz").read_text() == "old"


def test_ctrl_c_ends_a_kernel_that_would_run_for_hours(tmp_path):
    shell = Shell(tmp_path)
    zyxc.compile(ENDLESS, budget=0).save(tmp_path / "plan.zyxc")
    process = shell.start("run", "plan.zyxc", "--random", ZYXC_THREADS="2", OPENBLAS_NUM_THREADS="1")
    watched = psutil.Process(process.pid)
    # Only a kernel gives another thread than the first this much to do.
    try:
        wait_until(lambda: any(x.user_time > 0.1 for x in watched.threads() if x.id != process.pid))
        os.killpg(process.pid, signal.SIGINT)
        assert_ended_cleanly(shell, shell.finish(process))
    finally:
        process.kill()


def interrupted_at_call(number, work):
    """Raises KeyboardInterrupt as `work` enters its Nth function of zyxc's. Says how many it entered."""
    count = 0

    def trace(frame, event, arg):
        nonlocal count
        is_plain = frame.f_code.co_name != "__del__" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_plain and frame.f_globals.get("__name__", "").startswith("zyxc."):
            count += 1
            if count == number:
                raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(None)
    return count


def test_after_a_keyboard_interrupt_anywhere_in_a_jitted_call_the_next_is_right(tmp_path, monkeypatch):
    x = np.arange(12.0).reshape(3, 4)

    def fresh(name):
        monkeypatch.setenv("ZYXC_HOME", str(tmp_path / str(name)))
        return zyxc.jit(lambda x: (x * 2).sum(-1), budget=0)

    fresh("imports")(x)
    total = interrupted_at_call(0, partial(fresh("count"), x))
    for number in np.linspace(1, 0.98 * total, 10, dtype=int):
        jitted = fresh(number)
        with pytest.raises(KeyboardInterrupt):
            interrupted_at_call(number, partial(jitted, x))
        np.testing.assert_array_equal(jitted(x), (x * 2).sum(-1))
        assert len(jitted.programs) == 1 and gc.isenabled()
    assert list(tmp_path.rglob("*.tmp")) == []
