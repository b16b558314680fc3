"""Signals that come while a kernel runs: Ctrl-C stops the call, and a handler that returns costs it nothing."""

import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from signals import sending

import zyxc

SMALL = 1000


def assert_stops(call, after=0.15):
    with sending(after=after) as sent, pytest.raises(KeyboardInterrupt):
        call()
    assert time.monotonic() - sent[0] < 1
    before = time.process_time()
    time.sleep(0.1)
    assert time.process_time() - before < 0.05, "a thread is still at work"


def waves(reduction, rows):
    """Reduces sin(x * i) over the `n` values of i, for each of the rows of x."""
    graph = {
        "version": 1,
        "sizes": {"n": {"min": 1, "max": 10**12, "typical": 10**6}},
        "inputs": [{"name": "x", "dtype": "float32", "shape": [rows, 1]}],
        "nodes": [
            {"name": "i", "op": "arange", "attrs": {"stop": "n", "dtype": "float32"}},
            {"name": "angles", "op": "multiply", "args": ["i", "x"]},
            {"name": "waves", "op": "sin", "args": ["angles"]},
            {"name": "y", "op": reduction, "args": ["waves"], "attrs": {"axis": 1}},
        ],
        "outputs": ["y"],
    }
    program, x = zyxc.compile(graph, budget=0), np.linspace(0.1, 1, rows, dtype=np.float32)[:, None]
    expected = getattr(np, reduction)(np.sin(x * np.arange(SMALL, dtype=np.float32)), axis=1)
    return lambda n: program({"x": x}, sizes={"n": n})["y"], expected


@pytest.mark.parametrize(("threads", "reduction", "rows"), [(1, "sum", 1), (4, "max", 64)])
def test_ctrl_c_stops_a_program_within_one_task_and_it_runs_again(threads, reduction, rows, monkeypatch):
    monkeypatch.setenv("ZYXC_THREADS", str(threads))
    run, expected = waves(reduction, rows)
    run(SMALL)
    for _ in range(2):
        assert_stops(lambda: run(2 * 10**10 // rows))
        np.testing.assert_allclose(run(SMALL), expected, atol=1e-3)


def energy(x, sin=np.sin):
    """Of n elements it takes n * n sines, in one kernel, and no memory."""
    return sin(x[:, None] * x).sum(1)


def test_ctrl_c_stops_a_jitted_function():
    jitted, x = zyxc.jit(energy, budget=0), np.linspace(0, 1, 1 << 18, dtype=np.float32)
    assert_stops(lambda: jitted(x), after=1)
    assert_stops(lambda: jitted(x))
    np.testing.assert_allclose(jitted(x[-100:]), energy(x[-100:]), rtol=1e-5)


def test_ctrl_c_stops_a_product_of_tensors():
    x = zyxc.ones((1 << 12, 1 << 12), dtype="float64")
    assert_stops(lambda: (x @ x).numpy(), after=0.5)
    assert (x[:2] @ x[:, :3]).tolist() == [[4096.0] * 3] * 2


def test_ctrl_c_stops_a_function_under_torch_compile():
    compiled = torch.compile(
        lambda x: energy(x, torch.sin), backend="zyxc", dynamic=True, options={"budget": 0}
    )
    x = torch.linspace(0, 1, 1 << 18)
    small = x[-100:].clone()
    compiled(small)
    assert_stops(lambda: compiled(x), after=0.5)
    torch.testing.assert_close(compiled(small), energy(small, torch.sin))


def test_a_handler_that_returns_runs_during_the_call_and_leaves_its_result_whole():
    run, expected = waves("sum", 64)
    run(SMALL)
    n, seconds, heard = 10**4, 0.0, []
    while seconds < 0.5:
        n, start = 2 * n, time.monotonic()
        undisturbed = run(n)
        seconds = time.monotonic() - start
    with sending(lambda *_: heard.append((run(SMALL), time.monotonic())), after=0.02):
        result = run(n)
        end = time.monotonic()
    np.testing.assert_array_equal(result, undisturbed)
    [(inner, when)] = heard
    np.testing.assert_allclose(inner, expected, atol=1e-3)
    assert when < end - 0.02


def test_ctrl_c_leaves_the_arrays_of_a_long_call_in_place_as_they_were():
    @zyxc.jit(budget=0)
    def step(count, total, x):
        count += 1
        total += energy(x)

    x = np.linspace(0, 1, 1 << 18, dtype=np.float32)
    count, total = np.zeros(3), np.ones_like(x)
    assert_stops(lambda: step(count, total, x), after=1)
    assert_stops(lambda: step(count, total, x))
    assert (count == 0).all() and (total == 1).all()


FORKED = """
import os, signal, sys, threading, time, numpy as np, zyxc

f = zyxc.jit(lambda x: np.sin(x[:, None] * x).sum(1), budget=0)
signal.signal(signal.SIGALRM, lambda *_: sys.exit(7))

def run(seconds):
    signal.setitimer(signal.ITIMER_REAL, seconds)
    f(np.ones(1 << 19, np.float32))

def fork():
    if (child := os.fork()) == 0:
        try:
            run(0.1)
        except SystemExit:
            os._exit(0 if time.monotonic() < start + 2 else 1)
    print(os.waitpid(child, 0)[1])

try:
    run(1)
except SystemExit:
    start = time.monotonic()
    threading.Thread(target=fork).start()
"""


def test_any_handler_that_raises_stops_a_call_in_a_child_forked_from_any_thread(tmp_path):
    command = [sys.executable, "-W", "ignore", "-c", FORKED]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.stdout == "0\n", result.stderr
