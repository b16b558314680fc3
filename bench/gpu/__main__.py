"""The command line of the GPU's checks and races."""

import argparse
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import TypeVar

from bench.gpu import report
from bench.gpu.checks import CHECKS, run_checks
from bench.gpu.plans import save_all, saved_plans
from bench.gpu.race import PEERS, WORKLOADS, Standing
from bench.gpu.races import run_races
from bench.gpu.workers import LEAVING_SECONDS, CallError, NotReachedError
from zyxc.compiler.target import Target
from zyxc.runtime.host.limits import usable_cores
from zyxc.runtime.host.targets import NO_GPU, gpu_target

ROUNDS = 9
CHECK_SECONDS = 180
RACE_SECONDS = 300
CLOSING_SECONDS = 2.5 * LEAVING_SECONDS
"""Work stops this long before a limit, which leaves time to end its processes."""
FAILED, UNFINISHED = 1, 3
PHASES = {"checks": list(CHECKS), "race": list(WORKLOADS)}

T = TypeVar("T")


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    if options.save:
        return _save(options)
    if (gpu := gpu_target()) is None:
        print(f"error: {NO_GPU}", file=sys.stderr)
        return FAILED
    (checks, faults), (races, more_faults) = _check(gpu, options), _race(gpu, options)
    print(
        f"\n{gpu.gpu_model} ({gpu.architecture}), with {usable_cores()} CPU cores.",
        *checks,
        *races,
        sep="\n\n",
    )
    return _status([*faults, *more_faults])


def _save(options: argparse.Namespace) -> int:
    saving = save_all(options.save, options.names, options.target)
    found = _as_it_goes(saving, lambda x: str(x) if isinstance(x, CallError) else f"{x:.1f} CPU seconds")
    print(f"Compiling took {sum(x for x in found.values() if isinstance(x, float)):.0f} CPU seconds.")
    return _status([x for x in found.values() if isinstance(x, CallError)])


def _check(gpu: Target, options: argparse.Namespace) -> tuple[list[str], list[CallError]]:
    """Paragraphs for the report, and what went wrong."""
    if not (names := [name for name in options.names if name in CHECKS]):
        return [], []
    print(f"Checking {len(names)} cases, for at most {options.check_seconds:.0f} s", flush=True)
    seconds = options.check_seconds - CLOSING_SECONDS
    found = _as_it_goes(
        run_checks(names, options.plans, f"cuda:{gpu.architecture}", seconds), report.verdict_line
    )
    summary = report.checks_summary({name: found[name] for name in names})
    return [summary], [fault for verdict in found.values() for fault in verdict.faults]


def _race(gpu: Target, options: argparse.Namespace) -> tuple[list[str], list[CallError]]:
    if not (names := [name for name in options.names if name in WORKLOADS]):
        return [], []
    print(
        f"Compiling and racing {len(names)} workloads, for at most {options.race_seconds:.0f} s", flush=True
    )
    seconds = options.race_seconds - CLOSING_SECONDS
    races = run_races(names, options.plans, gpu, seconds, options.rounds, options.peers)
    found = _as_it_goes(races, report.standing_line)
    standings = [x for x in found.values() if isinstance(x, Standing)]
    faults = [x for x in found.values() if isinstance(x, CallError)]
    faults += [CallError(report.standing_line(x)) for x in standings if x.failures or not x.is_right]
    legend = report.LEGEND if any(x.seconds for x in standings) else "Nothing was timed."
    return [legend, report.standings_table({name: found[name] for name in names}, options.peers)], faults


def _as_it_goes(results: Iterable[tuple[str, T]], describe: Callable[[T], str]) -> dict[str, T]:
    began, found = monotonic(), {}
    for name, result in results:
        print(f"{monotonic() - began:4.0f} s  {name}: {describe(result)}", flush=True)
        found[name] = result
    return found


def _status(faults: Sequence[CallError]) -> int:
    if not faults:
        return 0
    return UNFINISHED if all(isinstance(fault, NotReachedError) for fault in faults) else FAILED


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench.gpu",
        description="Checks every kind of CUDA kernel against NumPy under each of its schedules, then races "
        f"PyTorch. The exit status is {FAILED} if anything failed or there is no GPU, and otherwise "
        f"{UNFINISHED} if time ran out.",
    )
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"only the `checks` or some of their cases ({', '.join(CHECKS)}), or only the `race` or some of "
        f"its workloads ({', '.join(WORKLOADS)})",
    )
    folders = parser.add_mutually_exclusive_group()
    folders.add_argument("--save", type=Path, metavar="DIR", help="only write the plans there: needs no GPU")
    folders.add_argument("--plans", type=Path, metavar="DIR", help="run saved plans: needs no compiler")
    parser.add_argument("--target", help="what --save compiles for (default cuda:sm_90)")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="race only these")
    parser.add_argument(
        "--rounds", type=int, default=ROUNDS, help=f"turns for each runner (default {ROUNDS}); 0 only checks"
    )
    for phase, seconds in (("check", CHECK_SECONDS), ("race", RACE_SECONDS)):
        parser.add_argument(
            f"--{phase}-seconds",
            type=float,
            default=seconds,
            metavar="S",
            help=f"the limit (default {seconds})",
        )
    options = parser.parse_args(argv)
    if not all(seconds > 0 for seconds in (options.check_seconds, options.race_seconds)):
        parser.error("a limit must be above 0 seconds")
    if options.target and not (options.save and options.target.startswith("cuda")):
        parser.error("--target takes a CUDA target, and goes with --save")
    if options.rounds < 0:
        parser.error("--rounds cannot be negative")
    options.target = options.target or "cuda:sm_90"
    if not (options.plans or find_spec("egglog")):
        parser.error(
            "the compiler needs egglog: install it, or --save plans elsewhere and give them as --plans"
        )
    known = [*CHECKS, *WORKLOADS]
    if options.plans and not (known := [name for name in known if saved_plans(options.plans, name)]):
        parser.error(f"there are no plans in {options.plans}: write them with --save")
    if unknown := [name for name in options.names if name not in (*known, *PHASES)]:
        parser.error(f"{unknown[0]!r} is none of {', '.join(known)}")
    wanted = {name for word in options.names or PHASES for name in PHASES.get(word, [word])}
    if not (names := [name for name in known if name in wanted]):
        parser.error(f"there are no such plans in {options.plans}: write them with --save")
    options.names = names
    return options


if __name__ == "__main__":
    sys.exit(main())
