"""Checks each plan of each case against NumPy on the GPU, while other processes compile the next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic

from bench.gpu.case import Case
from bench.gpu.cases import CASES
from bench.gpu.large_cases import LARGE_CASES
from bench.gpu.plans import concurrently, make_plans, saved_plans
from bench.gpu.workers import CallError, Workers
from zyxc._api.load import open_saved
from zyxc.runtime.host.limits import usable_cores

CHECKS = LARGE_CASES | CASES
"""The slowest to compile come first, so that none is left to run alone at the end."""
SEEDS = (0, 1)
"""Calls alternate between inputs, so that a result left over from the last call cannot pass for a new one."""
REPEATS = 3
PATIENCE_SHARE = 1 / 6
"""Of the time for all checks. A plan that takes longer has hung."""
CORES_FOR_A_CHECKER = 4
MOST_CHECKERS = 4
"""Processes that use the GPU at once. While one waits for a hung kernel, the others go on."""


@dataclass
class Verdict:
    right: int = 0
    """How many of a case's plans are."""
    faults: list[CallError] = field(default_factory=list)


def run_checks(
    names: Sequence[str], saved: Path | None, target: str, seconds: float
) -> Iterator[tuple[str, Verdict]]:
    """Each case as it is done. Without `saved` plans, it compiles them for `target` within the same `seconds`."""
    deadline, cores = monotonic() + seconds, usable_cores()
    count = min(max(cores // CORES_FOR_A_CHECKER, 1), MOST_CHECKERS)
    with (
        TemporaryDirectory(prefix="zyxc-bench-") as scratch,
        Workers(cores, deadline) as compilers,
        Workers(count, deadline, PATIENCE_SHARE * seconds) as checkers,
    ):
        folder = saved or Path(scratch)

        def check_case(name: str) -> Verdict:
            if not saved:
                compilers.call(make_plans, folder, name, target)
            verdict = Verdict()
            for path in saved_plans(folder, name):
                try:
                    if fault := checkers.call(_check_saved, name, path):
                        raise CallError(fault)
                    verdict.right += 1
                except CallError as error:
                    error.add_note(f"plan {path.stem}")
                    verdict.faults.append(error)
            return verdict

        for name, found in concurrently(check_case, names):
            yield name, found if isinstance(found, Verdict) else Verdict(faults=[found])


def check_plan(case: Case, path: Path) -> str | None:
    """What is wrong with its results, and under which schedules."""
    program = open_saved(path, None, to_run=False)  # These kernels, and never new ones.
    schedules = "; ".join(dict.fromkeys(kernel["schedule"] for kernel in program.report["kernels"]))
    inputs = [case.inputs(seed) for seed in SEEDS]
    # A later call may replay what an earlier one recorded.
    first, *later = ([y.copy() for x in inputs for y in program(x).values()] for _ in range(REPEATS))
    for seed, result in zip(SEEDS, first, strict=True):
        if not (error := case.error(result, seed)) <= case.tolerance:
            return f"is WRONG by {error:.1e} ({schedules})"
    if any(x.tobytes() != y.tobytes() for results in later for x, y in zip(first, results, strict=True)):
        return f"DIFFERS from call to call ({schedules})"
    return None


def _check_saved(name: str, path: Path) -> str | None:
    return check_plan(CHECKS[name], path)
