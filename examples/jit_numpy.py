"""Speeds up a plain NumPy function with one decorator, checks its result, and times both."""

import statistics
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import zyxc

Array: TypeAlias = NDArray[np.floating[Any]]

TOLERANCE = 1e-5

rng = np.random.default_rng(0)
centres = rng.standard_normal((64, 32), np.float32)


def memberships(points: Array, temperature: float) -> Array:
    """How much each point belongs to each of the centres."""
    scores: Array = -((points[:, None, :] - centres) ** 2).sum(-1) / temperature
    scores -= scores.max(-1, keepdims=True)
    np.exp(scores, out=scores)
    scores /= scores.sum(-1, keepdims=True)
    return scores


def milliseconds(call: Callable[[], object]) -> float:
    time.sleep(0.2)  # The other library's threads spin for a while after their last call.
    return statistics.median(timeit.repeat(call, number=1, repeat=20)) * 1e3


def main() -> None:
    compiled = zyxc.jit(memberships, budget=0.5)
    points = rng.standard_normal((4096, 32), np.float32)

    # The global array is read afresh in each call, and a number that keeps changing becomes an input.
    for temperature in (32.0, 16.0, 8.0, 4.0):
        centres[0] += 0.5
        expected = memberships(points.astype(np.float64), temperature)
        error = np.linalg.norm(compiled(points, temperature) - expected) / np.linalg.norm(expected)
        if not error <= TOLERANCE:
            sys.exit(f"The result is wrong: its relative error against NumPy in float64 is {error:.1e}.")
    print(f"Each of 4 calls matches NumPy, from {len(compiled.programs)} programs.")

    print(f"zyxc  {milliseconds(lambda: compiled(points, 4.0)):8.2f} ms")
    print(f"NumPy {milliseconds(lambda: memberships(points, 4.0)):8.2f} ms")


if __name__ == "__main__":
    main()
