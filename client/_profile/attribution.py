"""Joins a timeline, which knows nodes by number, with their sources, and sums it by kernel and by source line."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zyxc.runtime.timeline.events import LaunchSite
from zyxc.runtime.timeline.recording import Timeline

GUARD, TRANSFERS, UNKNOWN = "(accuracy guard)", "(transfers)", "(no source)"
"""In the place of a source line."""


@dataclass(frozen=True)
class KernelTime:
    """All the launches of one kernel, driver, called function or kind of transfer."""

    name: str
    kind: str
    device: str
    ops: tuple[str, ...]
    launches: int
    microseconds: float
    threads: float | None
    """How many were at work, on average. None on a GPU, and in ONNX Runtime."""
    sources: tuple[str, ...]
    """Those with the most work first."""
    as_written: bool
    """Whether it ran because the accuracy guard tripped."""


@dataclass(frozen=True)
class LineTime:
    source: str
    microseconds: float
    """With its estimated share of each fused kernel."""
    inclusive_microseconds: float
    """With the whole of each."""
    kernels: tuple[str, ...]
    """The slowest first."""


class AttributedSite(NamedTuple):
    site: LaunchSite
    shares: Mapping[str, float]
    """By source, the largest first. They sum to 1."""
    as_written: bool


def attribute(timeline: Timeline, lines: Mapping[str, str]) -> list[AttributedSite]:
    """`lines` are as `NamedGraph.lines`."""
    return [
        AttributedSite(site, shares_of(site, plan.places, lines), plan.is_as_written)
        for plan in timeline.plans
        for site in plan.timings.sites
    ]


def shares_of(site: LaunchSite, places: Mapping[int, str], lines: Mapping[str, str]) -> dict[str, float]:
    known = (x for x in zip(site.provenance.nodes, site.provenance.shares, strict=True) if x[0] in places)
    work = _summed((_source(places[node], lines), share) for node, share in known)
    if total := sum(work.values()):
        return {source: amount / total for source, amount in work.items()}
    return {GUARD if site.provenance.is_guard else TRANSFERS if site.kind == "transfer" else UNKNOWN: 1.0}


def by_kernel(sites: Iterable[AttributedSite]) -> tuple[KernelTime, ...]:
    groups: defaultdict[tuple[str, bool], list[AttributedSite]] = defaultdict(list)
    for each in sites:
        groups[each.site.name, each.as_written].append(each)
    return tuple(sorted(map(_kernel_time, groups.values()), key=lambda x: -x.microseconds))


def by_line(sites: Iterable[AttributedSite]) -> tuple[LineTime, ...]:
    groups: defaultdict[str, list[tuple[LaunchSite, float]]] = defaultdict(list)
    for site, shares, _ in sites:
        for source, share in shares.items():
            groups[source].append((site, share))
    lines = (
        LineTime(
            source,
            sum(site.elapsed * share for site, share in parts) / 1000,
            sum(site.elapsed for site, _ in parts) / 1000,
            tuple(_summed((site.name, site.elapsed * share) for site, share in parts)),
        )
        for source, parts in groups.items()
    )
    return tuple(sorted(lines, key=lambda x: -x.microseconds))


def _kernel_time(group: Sequence[AttributedSite]) -> KernelTime:
    first, sites = group[0].site, [each.site for each in group]
    elapsed, busy = sum(site.elapsed for site in sites), sum(site.busy for site in sites)
    sources = _summed((x, site.elapsed * share) for site, shares, _ in group for x, share in shares.items())
    return KernelTime(
        first.name,
        first.kind,
        first.device,
        first.provenance.ops,
        sum(site.launches for site in sites),
        elapsed / 1000,
        busy / elapsed if busy and elapsed else None,
        tuple(sources),
        group[0].as_written,
    )


def _source(place: str, lines: Mapping[str, str]) -> str:
    return f"{lines[place]} {place}" if place in lines else place


def _summed(amounts: Iterable[tuple[str, float]]) -> dict[str, float]:
    """By key, the largest first."""
    totals: defaultdict[str, float] = defaultdict(float)
    for key, amount in amounts:
        totals[key] += amount
    return dict(sorted(totals.items(), key=lambda item: -item[1]))
