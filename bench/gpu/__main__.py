"""The command line of the GPU's checks and races."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import zyxc
from bench.gpu.cases import CASES
from bench.gpu.race import PEERS, TOLERANCE, WORKLOADS, Standing, race
from bench.harness.table import markdown, milliseconds
from zyxc._api.load import open_saved
from zyxc.runtime.cuda.device import Gpu, current_gpu

ROUNDS = 9
LEGEND = """Median milliseconds a call. In brackets, that time over zyxc's: above 1, zyxc is faster.
The share is the time of a copy that moves as many bytes, over zyxc's.
A plan that is not tuned was made without this GPU, from estimates alone."""


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    try:
        if options.save:
            _save(options.save, options.names, options.target)
            return 0
        gpu = current_gpu()
        if options.plans:
            return _run(options.plans, gpu, options)
        with TemporaryDirectory(prefix="zyxc-bench-") as folder:
            _save(Path(folder), options.names, f"cuda:{gpu.architecture}")
            return _run(Path(folder), gpu, options)
    except (zyxc.Error, OSError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


def _save(folder: Path, names: Sequence[str], target: str) -> None:
    from bench.gpu.saving import save  # Here, because it needs the compiler.

    for name in names:
        print(f"compiling {name}", file=sys.stderr)
        save(folder, name, target)


def _run(folder: Path, gpu: Gpu, options: argparse.Namespace) -> int:
    print(f"{gpu.name} ({gpu.architecture})\n")
    checks = {name: _check(name, folder) for name in options.names if name in CASES}
    if checks:
        rows = [[name, str(len(_plans(folder, name))), fault or "right"] for name, fault in checks.items()]
        print(markdown(["case", "plans", "against NumPy"], rows), end="\n\n", flush=True)
    standings, device = {}, "cuda" if gpu.is_hardware else "cpu"
    for name in filter(WORKLOADS.__contains__, options.names):
        print(f"racing on {name}", file=sys.stderr)
        program = zyxc.load(_plans(folder, name)[0])
        standings[name] = race(WORKLOADS[name], program, gpu, options.rounds, options.peers, device)
    if standings:
        print(standings_table(standings, options.peers), end="\n\n")
        print(LEGEND if gpu.is_hardware else "Nothing was timed, since this is no real GPU.")
    return any(checks.values()) or not all(each.error <= TOLERANCE for each in standings.values())


def _plans(folder: Path, name: str) -> list[Path]:
    return sorted((folder / name).glob("*.zyxc"))


def _check(name: str, folder: Path) -> str | None:
    """What is wrong with the first of a case's plans that fails."""
    case = CASES[name]
    for path in _plans(folder, name):
        try:
            program = open_saved(path, None, to_run=False)  # These kernels, and never new ones.
            # A later call may replay what the first recorded.
            first, *others = (x for _ in range(3) for x in program(case.inputs()).values())
        except zyxc.Error as failure:
            return f"{path.name} FAILED: {failure}"
        if not (error := case.error(first)) <= case.tolerance:
            return f"{path.name} is WRONG by {error:.1e}"
        if any(x.tobytes() != first.tobytes() for x in others):
            return f"{path.name} DIFFERS from call to call"
    return None


def standings_table(standings: Mapping[str, Standing], peers: Sequence[str]) -> str:
    rows = []
    for name, standing in standings.items():
        times = standing.seconds
        cells = [
            "right" if standing.error <= TOLERANCE else f"WRONG by {standing.error:.1e}",
            "yes" if standing.is_tuned else "no",
            milliseconds(times["zyxc"]) if times else "-",
            *(f"{milliseconds(times[x])} ({times[x] / times['zyxc']:.2f}x)" if times else "-" for x in peers),
            f"{times['copy'] / times['zyxc']:.0%}" if "copy" in times else "-",
        ]
        rows.append([name, *cells])
    return markdown(["workload", "result", "tuned", "zyxc", *peers, "of copy bandwidth"], rows)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench.gpu",
        description="Checks every kind of CUDA kernel against NumPy under each of its schedules, then races "
        "PyTorch. The exit status is 1 if a result is wrong, or there is no GPU.",
    )
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"only these cases to check ({', '.join(CASES)}) or workloads to race ({', '.join(WORKLOADS)})",
    )
    folders = parser.add_mutually_exclusive_group()
    folders.add_argument("--save", type=Path, metavar="DIR", help="only write the plans there: needs no GPU")
    folders.add_argument("--plans", type=Path, metavar="DIR", help="run saved plans: needs no compiler")
    parser.add_argument("--target", help="what --save compiles for (default cuda:sm_90)")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="race only these")
    parser.add_argument(
        "--rounds", type=int, default=ROUNDS, help=f"turns for each runner (default {ROUNDS}); 0 only checks"
    )
    options = parser.parse_args(argv)
    if options.target and not (options.save and options.target.startswith("cuda")):
        parser.error("--target takes a CUDA target, and goes with --save")
    if options.rounds < 0:
        parser.error("--rounds cannot be negative")
    options.target = options.target or "cuda:sm_90"
    known = [*CASES, *WORKLOADS]
    if options.plans and not (known := [name for name in known if _plans(options.plans, name)]):
        parser.error(f"there are no plans in {options.plans}: write them with --save")
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"{unknown[0]!r} is none of {', '.join(known)}")
    options.names = options.names or known
    return options


if __name__ == "__main__":
    sys.exit(main())
