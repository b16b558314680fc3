"""What timing one runner on one workload found."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # A peer's process must not load the compiler.
    from bench.harness.roofline import Roofline


@dataclass
class Result:
    error: float | None = None
    """The largest relative error among the outputs."""
    rounds: list[float] = field(default_factory=list)
    """The median seconds of a call, in each round."""
    failure: str | None = None
    roofline: Roofline | None = None
    """Of zyxc's plan. What work the peers do is not known."""

    @property
    def seconds(self) -> float | None:
        return statistics.median(self.rounds) if self.rounds and not self.failure else None

    @property
    def share(self) -> float | None:
        """The time that the roofline allows, over the time taken."""
        return self.roofline.seconds / self.seconds if self.roofline and self.seconds else None


def timed(results: Mapping[str, Result]) -> dict[str, float]:
    """The seconds of the runners that were right, and timed."""
    return {runner: result.seconds for runner, result in results.items() if result.seconds}


def lead(results: Mapping[str, Result]) -> tuple[float, str] | None:
    """The best peer's time over zyxc's, and that peer."""
    peers = timed(results)
    ours = peers.pop("zyxc", None)
    return min((seconds / ours, peer) for peer, seconds in peers.items()) if ours and peers else None
