"""Times calls, and orders the turns of candidates."""

from collections.abc import Iterable
from time import perf_counter
from typing import TypeVar

from bench.workloads.workload import Call

FEWEST_CALLS = 3
WARM_UP_SHARE = 0.25
"""Of a turn's length: spent first, to wake the threads and to fill the caches that the last runner took."""

T = TypeVar("T")


def time_calls(call: Call, seconds: float, fewest: int) -> list[float]:
    times: list[float] = []
    deadline = perf_counter() + seconds
    while len(times) < fewest or perf_counter() < deadline:
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return times


def time_turn(call: Call, seconds: float, fewest: int = FEWEST_CALLS) -> list[float]:
    time_calls(call, seconds * WARM_UP_SHARE, fewest=1)
    return time_calls(call, seconds, fewest)


def turns(candidates: Iterable[T], rounds: int) -> list[T]:
    """Every other round goes backwards, so that a drift in the machine's speed favours no candidate."""
    forwards = list(candidates)
    return [candidate for number in range(rounds) for candidate in forwards[:: -1 if number % 2 else 1]]
