"""What the timers find. Times are in nanoseconds of the monotonic clock."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from zyxc.compiler.plan import Provenance
from zyxc.compiler.target import Device

MOST_SPANS = 100_000
"""A loop may launch millions of kernels. Later ones count towards the totals, and leave no span."""
GPU_STREAM = 0
"""In the place of a thread."""


@dataclass(eq=False)
class LaunchSite:
    """A step of a plan, or a statement of its driver, with the totals of all its launches."""

    name: str
    kind: Literal["kernel", "driver", "call", "transfer"]
    device: Device
    provenance: Provenance
    launches: int = 0
    elapsed: float = 0
    """Its part of the call's time. That of a driver leaves out what it launches."""
    busy: float = 0
    """The sum over the threads that worked on it."""


class TimedSpan(NamedTuple):
    site: LaunchSite
    thread: int
    start: int
    end: int
    task: int | None = None
    """None for a whole launch."""


@dataclass
class Timings:
    """Of one plan."""

    sites: list[LaunchSite] = field(default_factory=list)
    spans: list[TimedSpan] = field(default_factory=list)
    dropped_spans: int = 0
