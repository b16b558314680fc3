"""Times zyxc on one thread and on two, while a busy process shares their two cores.

The pool's threads wait for each other, so one that loses its core can stall the rest. Stalls are rare and long,
so these figures are means, and not medians.
"""

import os
import statistics
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from bench.harness import machine, table
from bench.harness.checking import check
from bench.harness.contender import Contender
from bench.harness.timing import turns
from bench.workloads import catalogue

NAMES = ("mlp", "softmax", "minilm", "mlp_step")
THREADS = ("1", "2")
LEGEND = "Mean milliseconds a call, on two cores that a busy process shares."


def measure(names: Iterable[str], rounds: int, turn_seconds: float) -> dict[str, dict[str, list[float]]]:
    """The mean seconds of a call in each round, by workload and then by the number of threads."""
    with _on_two_cores():
        return {name: _rounds(name, rounds, turn_seconds) for name in names}


def markdown(figures: dict[str, dict[str, list[float]]]) -> str:
    rows = []
    for name, rounds in figures.items():
        one, two = map(statistics.mean, rounds.values())
        worst = min(a / b for a, b in zip(*rounds.values(), strict=True))
        rows.append([name, *map(table.milliseconds, (one, two)), f"{one / two:.2f}x", f"{worst:.2f}x"])
    header = ["workload", "one thread", "two threads", "their speed over one's", "in the worst round"]
    return f"{table.markdown(header, rows)}\n\n{LEGEND}"


def _rounds(name: str, rounds: int, turn_seconds: float) -> dict[str, list[float]]:
    print(f"timing {name} beside a busy process", file=sys.stderr)
    workload = catalogue.find(name)
    expected = [np.asarray(x) for x in workload.expected()]
    with ExitStack() as stack:
        contenders = {}
        for threads in THREADS:
            folder = stack.enter_context(machine.scratch_folder())
            environment = machine.embedded(folder) | {"ZYXC_THREADS": threads}
            contenders[threads] = stack.enter_context(closing(Contender(name, "zyxc", folder, environment)))
            check(contenders[threads].first_results(), expected, workload.tolerance)

        # It starts only now, so that each plan was tuned on an idle machine.
        neighbour = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
        stack.callback(neighbour.kill)
        means: dict[str, list[float]] = {threads: [] for threads in THREADS}
        for threads in turns(THREADS, rounds):
            means[threads].append(statistics.mean(contenders[threads].take_turn(turn_seconds)))
    return means


@contextmanager
def _on_two_cores() -> Iterator[None]:
    """The processes that start meanwhile inherit the choice. macOS offers none."""
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
