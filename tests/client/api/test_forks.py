"""A child that is forked while another thread is at work in zyxc can use all of it."""

import subprocess
import sys

import pytest

SCRIPT = """
import faulthandler, gc, os, sys, threading, time, types
import numpy as np, zyxc

module, name = sys.argv[1:]
reached, forked = threading.Lock(), threading.Lock()
reached.acquire(), forked.acquire()
state = types.SimpleNamespace(w=np.ones(3), calls=0)

def pause():
    reached.release()
    forked.acquire(timeout=0.3)  # The fork may rightly wait for this thread.

def stop_there(frame, event, argument):
    if (frame.f_back.f_globals.get("__name__"), frame.f_back.f_code.co_name) == (module, name):
        sys.settrace(None)
        pause()

@zyxc.jit(budget=0, fallback=False)
def f(x):
    state.calls += 1
    return x * state.w

def work():
    sys.settrace(stop_there)
    f(np.ones(3))
    (zyxc.ones(3) * 2).tolist()

thread = threading.Thread(target=work)
thread.start()
assert reached.acquire(timeout=30)
if (child := os.fork()) == 0:
    faulthandler.dump_traceback_later(20, exit=True)
    before = state.calls
    assert type(state.w) is np.ndarray and type(before) is int and gc.isenabled()
    assert f(np.full(3, 2.0)).tolist() == [2, 2, 2] and state.calls == before + 1
    assert (zyxc.ones(3) * 2).tolist() == [2, 2, 2]
    os._exit(0)
forked.release()
thread.join()
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""

PLACES = {
    "tracing": ("__main__", "f"),
    "compiling": ("zyxc._plans.source", "obtain_plan"),
    "in a cached property": ("functools", "__get__"),
    "in the table of Tensors' plans": ("zyxc._tensor.executables", "find"),
}


def fork_at(*place):
    result = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", SCRIPT, *place],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("place", PLACES)
def test_the_child_neither_hangs_nor_keeps_the_other_threads_trace(place):
    fork_at(*PLACES[place])


@pytest.mark.parametrize(
    "place", [("zyxc._plans.connection", "<module>"), ("zyxc.server.daemon.launcher", "_spawn")]
)
def test_the_child_reaches_a_daemon_that_the_other_thread_was_starting(place, tmp_path, monkeypatch):
    monkeypatch.setenv("ZYXC_HOME", str(tmp_path))
    monkeypatch.delenv("ZYXC_SERVER")
    try:
        fork_at(*place)
    finally:
        subprocess.run([sys.executable, "-m", "zyxc", "daemon", "stop"], capture_output=True, timeout=60)
