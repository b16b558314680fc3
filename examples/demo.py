"""Compiles a transformer's feed-forward block, checks it against NumPy, and times both."""

import statistics
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import zyxc

Array: TypeAlias = NDArray[np.floating[Any]]

GRAPH = Path(__file__).with_name("feed_forward.json")
TOLERANCE = 1e-5


def feed_forward(x: Array, gain: Array, w_gate: Array, w_up: Array, w_down: Array) -> Array:
    """What the graph computes, in NumPy."""
    normed = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * gain
    gate = normed @ w_gate
    hidden = gate / (1 + np.exp(-gate)) * (normed @ w_up)
    y: Array = x + hidden @ w_down
    return y


def milliseconds(call: Callable[[], object]) -> float:
    # The other library's threads spin for a while after their last call.
    time.sleep(0.2)
    return statistics.median(timeit.repeat(call, number=1, repeat=50)) * 1e3


def main() -> None:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((512, 256), np.float32)
    weights = {
        "gain": 1 + rng.standard_normal(256, np.float32) / 16,
        "w_gate": rng.standard_normal((256, 512), np.float32) / 16,
        "w_up": rng.standard_normal((256, 512), np.float32) / 16,
        "w_down": rng.standard_normal((512, 256), np.float32) / 16,
    }

    start = time.perf_counter()
    program = zyxc.compile(GRAPH)
    print(
        f"Compiled {GRAPH.name} to {len(program.report['kernels'])} kernels "
        f"in {time.perf_counter() - start:.2f} s (cache {program.report['cache']})."
    )

    model = program.bind(weights)
    y = model({"x": x})["y"]

    expected = feed_forward(x.astype(np.float64), **weights)
    error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
    if not error <= TOLERANCE:
        sys.exit(f"The result is wrong: its relative error against NumPy in float64 is {error:.1e}.")
    print(f"The result matches NumPy in float64, with a relative error of {error:.1e}.")

    print(f"zyxc   {milliseconds(lambda: model({'x': x})):6.2f} ms")
    print(f"NumPy  {milliseconds(lambda: feed_forward(x, **weights)):6.2f} ms")


if __name__ == "__main__":
    main()
