"""Works out how much faster a plan is than its graph as written, from timings or else from a roofline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from zyxc.compiler.backends.interface import Roofline
from zyxc.compiler.profiler import Timing
from zyxc.compiler.target import Target
from zyxc.server.explain.listing import Line, depends_on_data, executed, totals

Timings: TypeAlias = Mapping[str, Timing]
"""Of whole calls that were timed in turns, from the plainest plan to the chosen one."""


@dataclass
class Gain:
    speedup: float
    cost: str
    """`measured` or `estimated`."""
    is_within_noise: bool = False
    spread: float = 0.0
    """The largest among the timings."""
    microseconds: dict[str, float] = field(default_factory=dict)
    """If it is measured: a call of the `unfused` plan, of the `fused` one and of the `chosen` one."""


def measured_gain(timings: Timings) -> Gain:
    written, *_, chosen = timings.values()
    is_close = abs(written.microseconds - chosen.microseconds) <= (written.noise + chosen.noise) / 2
    spread = round(max(timing.spread for timing in timings.values()), 3)
    times = {name: round(timing.microseconds, 3) for name, timing in timings.items()}
    return Gain(written.microseconds / chosen.microseconds, "measured", is_close, spread, times)


def estimated_gain(written: Sequence[Line], chosen: Sequence[Line], target: Target) -> Gain | None:
    """None if the data decides how much work there is."""
    if depends_on_data(written):
        return None
    from zyxc.compiler.backends.registry import backend_for  # Here, so that a server starts without LLVM.

    roofline = backend_for(target).roofline
    # Any plan checks indices and copies outputs, though nobody wrote those steps.
    steps = max(totals(written).steps, totals([line for line in chosen if not line.is_aside]).steps)
    before = _microseconds(written, steps, roofline)
    after = _microseconds(chosen, totals(chosen).steps, roofline)
    return Gain(before / after, "estimated") if before and after else None


def _microseconds(lines: Sequence[Line], launches: int, roofline: Roofline) -> float:
    def one_run(line: Line) -> float:
        bandwidth = roofline.far_bytes if roofline.spills(line.bytes) else roofline.bytes
        return max(line.flops / roofline.flops, line.bytes / bandwidth)

    return launches * roofline.launch_microseconds + sum(runs * one_run(x) for x, runs in executed(lines))
