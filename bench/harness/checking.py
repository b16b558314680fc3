"""Holds a runner's results to the expected ones. Nothing is timed before it has passed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class RunnerError(Exception):
    """A runner crashed, or its results are wrong."""


def check(actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]], tolerance: float) -> float:
    """The largest relative error among the outputs. Raises `RunnerError` if one is past the tolerance."""
    if [x.shape for x in actual] != [x.shape for x in expected]:
        raise RunnerError("wrong shape")
    errors = [_relative_error(x, reference) for x, reference in zip(actual, expected, strict=True)]
    for error in errors:
        if math.isnan(error) or error > tolerance:
            raise RunnerError(f"wrong by {error:.1e}")
    return max(errors)


def _relative_error(x: NDArray[Any], reference: NDArray[Any]) -> float:
    reference = reference.astype(np.float64)
    return float(np.linalg.norm(x - reference) / (np.linalg.norm(reference) or 1.0))
