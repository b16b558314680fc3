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
from service_harness import Shell, wait_until
from signals import assert_ended_cleanly

import zyxc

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
