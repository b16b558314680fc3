"""The benchmark's command line."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bench import catalogue, machine, named_sizes, overheads, startup, table
from bench.race import race
from bench.workload import RUNNERS

STARTUP = "startup"
OVERHEADS = "overheads"
NAMED_SIZES = "named_sizes"


def main() -> int:
    options = _parse()
    host = machine.describe()
    report: dict[str, Any] = {"machine": host._asdict()}
    races = {}
    for name in options.workloads:
        if name not in (STARTUP, OVERHEADS, NAMED_SIZES):
            print(f"racing on {name}", file=sys.stderr)
            races[name] = race(name, options.runners, options.rounds, options.turn)
    if races:
        print(table.standings(races, options.runners), table.LEGEND, sep="\n\n", end="\n\n")
        report["workloads"] = {
            name: {runner: {"seconds": r.seconds, **asdict(r)} for runner, r in results.items()}
            for name, results in races.items()
        }
    if STARTUP in options.workloads:
        print("timing start-up", file=sys.stderr)
        figures = startup.measure(catalogue.GRAPHS / "minilm.json")
        print(table.markdown(["minilm", "median"], figures.rows()), end="\n\n")
        report[STARTUP] = asdict(figures)
    if OVERHEADS in options.workloads:
        print("timing overheads", file=sys.stderr)
        libraries = [library for library in overheads.LIBRARIES if library in options.runners]
        report[OVERHEADS] = overheads.measure(libraries, repeats=max(options.rounds, 1))
        print(
            table.markdown(["median", *libraries], overheads.rows(report[OVERHEADS], libraries)), end="\n\n"
        )
    if NAMED_SIZES in options.workloads:
        print("timing named sizes", file=sys.stderr)
        pairs = named_sizes.measure(max(options.rounds, 1), options.turn)
        print(table.markdown(named_sizes.HEADER, named_sizes.rows(pairs)), end="\n\n")
        report[NAMED_SIZES] = [pair._asdict() for pair in pairs]
    print(host)
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    return any(result.failure for results in races.values() for result in results.values())


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description="Races zyxc against its peers, each on all the cores that this process may use. "
        "The exit status is 1 if a runner crashes or is wrong.",
    )
    parser.add_argument(
        "workloads",
        nargs="*",
        type=_workload,
        default=list(catalogue.WORKLOADS),
        metavar="WORKLOAD",
        help=f"any of {', '.join(catalogue.WORKLOADS)} (the default is all of them); the path of a "
        f"graph.json of the same ops; {STARTUP}, for zyxc's cold compile and warm start; {OVERHEADS}, "
        f"for the costs of tracing, of a cached jit call and of an import; or {NAMED_SIZES}, for plans with "
        "named sizes against those with fixed ones",
    )
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=RUNNERS, help="only these")
    parser.add_argument(
        "--rounds", type=int, default=9, help="turns for each runner (default 9); 0 only checks results"
    )
    parser.add_argument(
        "--turn", type=float, default=0.2, metavar="SECONDS", help="the length of a turn (default 0.2)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure there too")
    return parser.parse_args()


def _workload(name: str) -> str:
    if name not in (STARTUP, OVERHEADS, NAMED_SIZES, *catalogue.WORKLOADS) and not Path(name).is_file():
        raise argparse.ArgumentTypeError(f"{name!r} is neither a workload nor a file")
    return name


if __name__ == "__main__":
    sys.exit(main())
