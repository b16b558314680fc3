"""Writes what the checks and the races found, as lines of progress and as Markdown."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import geometric_mean

from bench.gpu.checks import Verdict
from bench.gpu.race import MEMORY_BOUND, SAMPLES, WORKLOADS, Standing
from bench.gpu.workers import CallError
from bench.harness import table
from bench.harness.table import markdown, milliseconds

LEGEND = f"""{table.LEGEND}
The share is the time of a copy that moves as many bytes, over zyxc's.
A kernel that is not tuned was chosen from estimates alone."""
_GROUPS = {"samples": SAMPLES, "memory-bound": MEMORY_BOUND, "all": WORKLOADS}
_LONGEST_CELL = 100


def verdict_line(verdict: Verdict) -> str:
    return "; ".join([*[f"{verdict.right} plans right"] * bool(verdict.right), *_faults(verdict)])


def standing_line(standing: Standing | CallError) -> str:
    if isinstance(standing, CallError):
        return str(standing)
    times = (f"{runner} {milliseconds(seconds)} ms" for runner, seconds in standing.seconds.items())
    failures = (f"{peer} {failure}" for peer, failure in standing.failures.items())
    return ", ".join([_result(standing), *times, *failures])


def checks_summary(verdicts: Mapping[str, Verdict]) -> str:
    """A sentence, and a table of the cases that are not wholly right."""
    rows = [[name, str(x.right), _cell(_faults(x)[0])] for name, x in verdicts.items() if x.faults]
    sentence = (
        f"{len(verdicts) - len(rows)} of {len(verdicts)} cases agree with NumPy under every schedule, with the "
        f"same bits on every call. {sum(x.right for x in verdicts.values())} plans are right."
    )
    return f"{sentence}\n\n{markdown(['case', 'plans right', 'first fault'], rows)}" if rows else sentence


def standings_table(standings: Mapping[str, Standing | CallError], peers: Sequence[str]) -> str:
    """It ends with the geometric means of the workloads that zyxc and every peer were timed on."""
    rows, timed = [], {}
    for name, standing in standings.items():
        if isinstance(standing, CallError):
            rows.append([name, _cell(str(standing)), *"-" * (len(peers) + 3)])
            continue
        times = standing.seconds
        ours = milliseconds(times["zyxc"]) if times else "-"
        theirs = (
            f"{milliseconds(times[x])} ({_lead([times], x)})" if x in times else "FAILED" if times else "-"
            for x in peers
        )
        tuned = f"{standing.tuned} of {standing.kernels}"
        rows.append([name, _result(standing), tuned, ours, *theirs, _share([times])])
        if times and not standing.failures:
            timed[name] = times
    for group, members in _GROUPS.items():
        if each := [times for name, times in timed.items() if name in members]:
            leads = (_lead(each, peer) for peer in peers)
            rows.append(
                [f"geometric mean, {group}", f"{len(each)} of {len(members)}", "", "", *leads, _share(each)]
            )
    return markdown(["workload", "result", "kernels tuned", "zyxc", *peers, "of copy bandwidth"], rows)


def _faults(verdict: Verdict) -> list[str]:
    return [" ".join([*getattr(fault, "__notes__", ()), str(fault)]) for fault in verdict.faults]


def _result(standing: Standing) -> str:
    return "right" if standing.is_right else f"WRONG by {standing.error:.1e}"


def _cell(text: str) -> str:
    return text[:_LONGEST_CELL].replace("|", "\\|")


def _ratio(races: Iterable[Mapping[str, float]], runner: str) -> float:
    return geometric_mean(times[runner] / times["zyxc"] for times in races)


def _lead(races: Iterable[Mapping[str, float]], peer: str) -> str:
    return f"{_ratio(races, peer):.2f}x"


def _share(races: Sequence[Mapping[str, float]]) -> str:
    return f"{_ratio(races, 'copy'):.0%}" if all("copy" in times for times in races) else "-"
