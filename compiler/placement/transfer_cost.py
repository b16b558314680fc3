"""What it costs to move bytes between the CPU and the GPU."""

from collections.abc import Mapping
from dataclasses import dataclass

from zyxc.compiler.profiler import Timing, TimingStore, TransferWatch
from zyxc.compiler.target import Device

SMALL_BYTES = 8
LARGE_BYTES = 16 << 20


@dataclass(frozen=True)
class Link:
    """Its figures are for a copy to each device."""

    latency: Mapping[Device, float]
    """Microseconds."""
    bandwidth: Mapping[Device, float]
    """Bytes for each microsecond."""
    is_measured: bool = False

    def microseconds(self, nbytes: int, to: Device) -> float:
        return self.latency[to] + nbytes / self.bandwidth[to]


ASSUMED_LINK = Link({"cuda": 5.0, "cpu": 10.0}, {"cuda": 12e3, "cpu": 12e3})
"""A guess for PCI Express, in which a copy to the CPU also waits for the stream."""


def measure_link(watch: TransferWatch | None, store: TimingStore | None) -> Link:
    """The line through the times of a small copy and a large one, each way."""
    if watch is None:
        return ASSUMED_LINK
    latency: dict[Device, float] = {}
    bandwidth: dict[Device, float] = {}
    for to in ASSUMED_LINK.latency:
        small, large = (_timing(watch, store, nbytes, to) for nbytes in (SMALL_BYTES, LARGE_BYTES))
        if not (small and large and large.microseconds > small.microseconds):
            return ASSUMED_LINK
        latency[to] = small.microseconds
        bandwidth[to] = (LARGE_BYTES - SMALL_BYTES) / (large.microseconds - small.microseconds)
    return Link(latency, bandwidth, is_measured=True)


def _timing(watch: TransferWatch, store: TimingStore | None, nbytes: int, to: Device) -> Timing | None:
    key = f"transfer-{nbytes}-to-{to}"
    if store is not None and (known := store.get(watch.hardware, key)):
        return known
    timing = watch.time_transfer(nbytes, to)
    if timing and store is not None:
        store.put(watch.hardware, key, timing)
    return timing
