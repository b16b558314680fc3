"""What the cycle collector runs in the middle of a trace is none of the function's doing."""

import gc
import time

import numpy as np


def test_a_callback_of_the_collector_that_reads_the_clock_does_not_stop_a_trace(jit):
    @jit
    def f(x):
        return x * len([[] for _ in range(20_000)])

    gc.callbacks.append(lambda phase, info: time.perf_counter())
    try:
        assert f(np.ones(2)).tolist() == [20_000, 20_000]
    finally:
        gc.callbacks.pop()
    assert len(f.programs) == 1 and gc.isenabled()
