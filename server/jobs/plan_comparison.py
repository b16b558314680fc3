"""Decides between a cached plan and the one that a larger budget has found for the same key."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from zyxc.compiler.plan import Plan
from zyxc.compiler.profiler import Timing
from zyxc.compiler.report.summary import call_microseconds

Race: TypeAlias = Callable[[Sequence[Plan]], Sequence[Timing] | None]
"""Times whole plans in turns, if they can be run."""

WINS_NEEDED = 2


def run_alike(first: Plan, second: Plan) -> bool:
    return (first.kernels, first.prepare, first.call) == (second.kernels, second.prepare, second.call)


def choose_faster(old: Plan, new: Plan, race: Race, timing_of: Callable[[str], Timing | None]) -> Plan:
    """`new` if it wins each race by more than the noise. Else `old`, with the new budget and what is now known.

    `timing_of` gives the timing that a kernel's digest now has.
    """
    for _ in range(WINS_NEEDED):
        timings = race([old, new])
        if not (wins := timings is not None and _beats(timings[1], timings[0])):
            break
    plan = new if wins else _brought_up_to_date(old, new, timing_of)
    outcome = {"winner": "new" if wins else "old", "old_budget": old.options.budget}
    if timings is None:
        return replace(plan, report=plan.report | {"contest": outcome})
    times = {
        side: round(timing.microseconds, 3) for side, timing in zip(("old", "new"), timings, strict=True)
    }
    return with_actual(replace(plan, report=plan.report | {"contest": outcome | times}), timings[wins])


def with_actual(plan: Plan, timing: Timing) -> Plan:
    actual = {"microseconds": round(timing.microseconds, 3), "spread": round(timing.spread, 3)}
    return replace(plan, report=plan.report | {"actual": actual})


def _beats(new: Timing, old: Timing) -> bool:
    return old.microseconds - new.microseconds > (old.noise + new.noise) / 2


def _brought_up_to_date(old: Plan, new: Plan, timing_of: Callable[[str], Timing | None]) -> Plan:
    explanation, lately = old.report["explanation"], new.report["explanation"]["kernels"]
    timings = {name: timing_of(kernel["digest"]) for name, kernel in explanation["kernels"].items()}

    def timed(launch: dict[str, Any]) -> dict[str, Any]:
        timing = timings[launch["name"]]
        return (
            launch | {"microseconds": round(timing.microseconds, 3), "cost": "measured"} if timing else launch
        )

    kernels = [timed(launch) for launch in old.report["kernels"]]
    described = {name: lately.get(name, kernel) for name, kernel in explanation["kernels"].items()}
    changes = {
        "budget": new.options.budget,
        "kernels": kernels,
        "microseconds": call_microseconds(kernels, old.report["transfers"]),
        "explanation": explanation | {"kernels": described},
    }
    return replace(old, options=new.options, report=old.report | changes)
