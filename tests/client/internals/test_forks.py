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


FIRST_USE = """
import faulthandler, os, sys, threading, time
import zyxc

reached = threading.Event()

def stop_there(frame, event, argument):
    if frame.f_globals.get("__name__") == sys.argv[1]:
        sys.settrace(None)
        reached.set()
        time.sleep(0.1)

threading.Thread(target=lambda: sys.settrace(stop_there) or zyxc.jit).start()
assert reached.wait(30)
if (child := os.fork()) == 0:
    faulthandler.dump_traceback_later(20, exit=True)
    import numpy as np
    assert zyxc.jit(lambda x: x * 2, budget=0, fallback=False)(np.ones(2)).tolist() == [2, 2]
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def fork_at(*place, script=SCRIPT):
    result = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script, *place],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("place", PLACES)
def test_the_child_neither_hangs_nor_keeps_the_other_threads_trace(place):
    fork_at(*PLACES[place])


@pytest.mark.parametrize("module", ["zyxc._jit.function", "numpy"])
def test_the_child_can_use_a_name_that_the_other_thread_was_first_to_load(module):
    fork_at(module, script=FIRST_USE)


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
