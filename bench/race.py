"""Races runners on a workload: checks each one's results, then times them in interleaved rounds."""

import math
import statistics
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench import catalogue, machine
from bench.contender import Contender, RunnerError
from bench.result import Result
from bench.roofline import Gauge, compiled_work


def race(name: str, runners: Sequence[str], rounds: int, turn_seconds: float) -> dict[str, Result]:
    """The result of each of `runners` that the workload has."""
    workload = catalogue.find(name)
    results = {runner: Result() for runner in runners if runner in workload.runners}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="zyxc-bench-")))
        # zyxc starts with no stored plans or timings, and leaves no daemon behind.
        environment = machine.environment(folder) | machine.KEEP_PAGES | {"ZYXC_SERVER": "embedded"}

        def start(runner: str) -> Contender:
            return stack.enter_context(closing(Contender(name, runner, folder, environment)))

        # Peers set up side by side, as none of them tunes by timing. zyxc does, so it comes last and alone.
        contenders = {runner: start(runner) for runner in results if runner != "zyxc"}
        expected = [np.asarray(x) for x in workload.expected()]
        for runner in sorted(results, key=lambda runner: runner == "zyxc"):
            contenders[runner] = contenders.get(runner) or start(runner)
            try:
                actual = contenders[runner].first_results()
                results[runner].error = check(actual, expected, workload.tolerance)
            except RunnerError as error:
                results[runner].failure = str(error)

        gauge = Gauge(work) if rounds and (work := compiled_work(folder)) else None
        for runner in turns(list(results), rounds):
            if results[runner].failure:
                continue
            try:
                results[runner].rounds.append(statistics.median(contenders[runner].take_turn(turn_seconds)))
            except RunnerError as error:
                results[runner].failure = str(error)
            if gauge and runner == "zyxc":
                gauge.take_turn(turn_seconds / 2)
                results[runner].roofline = gauge.roofline()
    return results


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


def turns(runners: list[str], rounds: int) -> list[str]:
    """Every other round goes backwards, so that a drift in the machine's speed favours no runner."""
    return [runner for number in range(rounds) for runner in runners[:: -1 if number % 2 else 1]]
