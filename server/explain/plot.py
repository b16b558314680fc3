"""Plots a plan's timed kernels under the machine's roofline, as SVG."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from zyxc.compiler.report.program import Json
from zyxc.server.explain.explanation import KernelExplanation
from zyxc.server.explain.markup import Markup, tag

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 560, 330, 56, 544, 12, 288


class _Axis(NamedTuple):
    """A logarithmic one, between powers of ten."""

    first: int
    last: int
    start: int
    end: int

    @classmethod
    def over(cls, values: Sequence[float], start: int, end: int) -> "_Axis":
        return cls(
            math.floor(math.log10(min(values) / 1.5)), math.ceil(math.log10(max(values) * 1.5)), start, end
        )

    @property
    def ticks(self) -> list[float]:
        return [10.0**power for power in range(self.first, self.last + 1)]

    def at(self, value: float) -> float:
        return self.start + (self.end - self.start) * (math.log10(value) - self.first) / (
            self.last - self.first
        )


def can_plot(kernel: KernelExplanation) -> bool:
    return kernel.share is not None and kernel.flops > 0


def plot_roofline(
    roofline: Json, kernels: Sequence[KernelExplanation], colour: Callable[[str], str]
) -> Markup:
    """Rates are in GFLOP/s. A dot's area is its kernel's share of the time."""
    peak = roofline["flops"] / 1e3
    slopes = {level: roofline[f"{level}_bandwidth"] / 1e3 for level in ("cache", "memory")}
    points = [(kernel.flops / kernel.bytes, kernel.flops / kernel.microseconds / 1e3) for kernel in kernels]
    ridges = [peak / slope for slope in slopes.values()]
    x = _Axis.over([min(ridges) / 4, 2 * max(ridges), *(point[0] for point in points)], _LEFT, _RIGHT)
    least, most = x.ticks[0], x.ticks[-1]
    y = _Axis.over([peak, least * min(slopes.values()) * 1.5, *(point[1] for point in points)], _BOTTOM, _TOP)

    parts = []
    for tick in x.ticks:
        parts.append(tag("path", d=f"M{x.at(tick):.1f} {_TOP}V{_BOTTOM}", class_="grid"))
        parts.append(tag("text", f"{tick:g}", x=x.at(tick), y=_BOTTOM + 15, text_anchor="middle"))
    for tick in y.ticks:
        parts.append(tag("path", d=f"M{_LEFT} {y.at(tick):.1f}H{_RIGHT}", class_="grid"))
        parts.append(tag("text", f"{tick:g}", x=_LEFT - 6, y=y.at(tick) + 4, text_anchor="end"))
    parts.append(
        tag("text", "FLOPs for each byte", x=(_LEFT + _RIGHT) // 2, y=_HEIGHT - 6, text_anchor="middle")
    )
    parts.append(
        tag("text", "GFLOP/s", transform=f"translate(12 {_BOTTOM // 2}) rotate(-90)", text_anchor="middle")
    )
    for level, slope in slopes.items():
        foot, ridge = (x.at(least), y.at(least * slope)), (x.at(peak / slope), y.at(peak))
        line = "M{:.1f} {:.1f}L{:.1f} {:.1f}H{:.1f}".format(*foot, *ridge, x.at(most))
        angle = math.degrees(math.atan2(ridge[1] - foot[1], ridge[0] - foot[0]))
        along = "translate({:.1f} {:.1f}) rotate({:.1f})".format(*foot, angle)
        parts.append(tag("path", d=line, class_=f"roof {level}"))
        parts.append(tag("text", f"{level}, {slope:.0f} GB/s", x=12, y=-5, transform=along))
    parts.append(tag("text", f"peak, {peak:.0f} GFLOP/s", x=_RIGHT - 4, y=y.at(peak) - 14, text_anchor="end"))
    total = sum(kernel.total_microseconds for kernel in kernels)
    for kernel, (intensity, rate) in zip(kernels, points, strict=True):
        title = tag("title", f"{kernel.name}: {rate:.3g} GFLOP/s, {kernel.share:.0%} of the roofline")
        radius = max(3.5, 12 * math.sqrt(kernel.total_microseconds / total))
        dot = tag("circle", title, cx=x.at(intensity), cy=y.at(rate), r=radius, class_=colour(kernel.name))
        parts.append(tag("a", dot, href=f"#call-{kernel.name}"))
    return tag("svg", parts, id="roofline", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", width=_WIDTH)
